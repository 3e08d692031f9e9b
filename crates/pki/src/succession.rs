//! How one authority takes over from another without cutting anyone off.

use std::sync::Arc;

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, DnValue, IsCa, Issuer, KeyIdMethod, KeyUsagePurpose,
};
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::{ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use time::OffsetDateTime;
use x509_parser::certificate::X509Certificate;
use x509_parser::der_parser::asn1_rs::Tag;
use x509_parser::extensions::ParsedExtension;

use crate::{Authority, Certificate, Chain, Error, Key, Lifetime, Subject, Usage, encode_pem};

fn parsed(certificate: &Certificate) -> Result<X509Certificate<'_>, Error> {
    let parsed = x509_parser::parse_x509_certificate(&certificate.der);
    parsed.map(|(_, parsed)| parsed).map_err(|error| Error::malformed(error.to_string()))
}

/// Names are compared byte for byte, so each value keeps its kind of string.
fn same_name(certificate: &X509Certificate<'_>) -> Result<DistinguishedName, Error> {
    let mut name = DistinguishedName::new();
    for attribute in certificate.subject().iter_attributes() {
        let kind: Vec<u64> = attribute.attr_type().iter().into_iter().flatten().collect();
        let text = attribute.as_str().map_err(|_| Error::malformed("its name is not text"))?;
        let value = match attribute.attr_value().tag() {
            Tag::PrintableString => DnValue::PrintableString(text.try_into()?),
            Tag::Ia5String => DnValue::Ia5String(text.try_into()?),
            _ => DnValue::Utf8String(text.to_owned()),
        };
        name.push(DnType::from_oid(&kind), value);
    }
    Ok(name)
}

impl Authority {
    /// This bundle, then this authority as signed by `old`, then what is still valid of `old`'s bundle.
    pub fn bundle_bridged_from(&self, old: &Self, now: OffsetDateTime) -> Result<Vec<u8>, Error> {
        let old_chain = Chain::parse(old.bundle())?;
        for certificate in old_chain.path() {
            let limit =
                parsed(certificate)?.basic_constraints().ok().flatten().and_then(|it| it.value.path_len_constraint);
            if limit.is_some() {
                return Err(Error::malformed(
                    "the present CA's chain limits its length, so it cannot sign a successor; have your root issue one",
                ));
            }
        }
        let own = parsed(self.certificate())?;
        let mut params = CertificateParams::default();
        params.distinguished_name = same_name(&own)?;
        (params.not_before, params.not_after) = (self.certificate().not_before, old.certificate().not_after);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyCertSign];
        params.serial_number = Some(crate::authority::random_serial());
        params.use_authority_key_identifier_extension = true;
        for extension in own.extensions() {
            if let ParsedExtension::SubjectKeyIdentifier(id) = extension.parsed_extension() {
                params.key_identifier_method = KeyIdMethod::PreSpecified(id.0.to_vec());
            }
        }
        let issuer = Issuer::from_ca_cert_der(&old.certificate().der, &old.key().pair)?;
        let bridge = encode_pem("CERTIFICATE", params.signed_by(&self.key().pair, &issuer)?.der());
        let kept = old_chain.certificates().iter().filter(|certificate| certificate.not_after > now);
        Ok((Chain::parse(self.bundle())?.pem() + &bridge + &kept.map(Certificate::pem).collect::<String>())
            .into_bytes())
    }

    /// Whether someone who trusts only `other`'s bundle accepts this authority's leaves. It is tried with one.
    pub fn is_trusted_by(&self, other: &Self, usage: Usage, now: OffsetDateTime) -> Result<bool, Error> {
        const NAME: &str = "probe.invalid";
        let subject = Subject { usage, ..Subject::server(NAME, [NAME]) };
        let pem = self.sign(&subject, &Key::generate()?.public(), Lifetime::DEFAULT, now)?;
        let chain = Chain::parse(pem.as_bytes())?;
        let above: Vec<_> = chain.certificates()[1..].iter().map(|certificate| certificate.der.clone()).collect();
        let (mut roots, trusted) = (RootCertStore::empty(), Chain::parse(other.bundle())?);
        let valid = trusted.certificates().iter().filter(|certificate| certificate.not_after > now);
        roots.add_parsable_certificates(valid.map(|certificate| certificate.der.clone()));
        let (roots, provider) = (Arc::new(roots), Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
        let (leaf, at) =
            (&chain.first().der, UnixTime::since_unix_epoch((now - OffsetDateTime::UNIX_EPOCH).unsigned_abs()));
        Ok(if usage == Usage::Server {
            let name = ServerName::try_from(NAME).map_err(|error| Error::malformed(error.to_string()))?;
            let verifier = WebPkiServerVerifier::builder_with_provider(roots, provider).build();
            verifier.is_ok_and(|verifier| verifier.verify_server_cert(leaf, &above, &name, &[], at).is_ok())
        } else {
            let verifier = WebPkiClientVerifier::builder_with_provider(roots, provider).build();
            verifier.is_ok_and(|verifier| verifier.verify_client_cert(leaf, &above, at).is_ok())
        })
    }
}
