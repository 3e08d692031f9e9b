//! Reading certificates.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::path::Path;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use time::OffsetDateTime;
use x509_parser::extensions::GeneralName;
use x509_parser::x509::AttributeTypeAndValue;

use crate::{Error, PublicKey, encode_pem};

#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub common_name: String,
    pub organizations: Vec<String>,
    /// DNS names and addresses, as text.
    pub names: BTreeSet<String>,
    pub not_before: OffsetDateTime,
    pub not_after: OffsetDateTime,
    pub key: PublicKey,
    pub is_authority: bool,
}

impl Certificate {
    pub fn from_der(der: CertificateDer<'static>) -> Result<Self, Error> {
        let (_, parsed) = x509_parser::parse_x509_certificate(&der)
            .map_err(|error| Error::malformed(format!("it holds a damaged certificate ({error})")))?;
        let text = |attribute: &AttributeTypeAndValue| attribute.as_str().unwrap_or_default().to_owned();
        let alternatives = parsed.subject_alternative_name().ok().flatten();
        let common_name = parsed.subject().iter_common_name().last().map(text).unwrap_or_default();
        Ok(Self {
            common_name,
            organizations: parsed.subject().iter_organization().map(text).collect(),
            names: alternatives.iter().flat_map(|names| &names.value.general_names).filter_map(name_text).collect(),
            not_before: parsed.validity().not_before.to_datetime(),
            not_after: parsed.validity().not_after.to_datetime(),
            key: PublicKey(parsed.public_key().raw.to_vec()),
            is_authority: parsed.is_ca(),
            der: der.clone(),
        })
    }

    pub fn is_signed_by(&self, issuer: &Self) -> bool {
        let parsed = (x509_parser::parse_x509_certificate(&self.der), x509_parser::parse_x509_certificate(&issuer.der));
        matches!(parsed, (Ok((_, own)), Ok((_, issuer)))
            if own.issuer().as_raw() == issuer.subject().as_raw() && own.verify_signature(Some(issuer.public_key())).is_ok())
    }

    /// In k3s's words.
    pub fn usages(&self) -> Vec<&'static str> {
        let Ok((_, parsed)) = x509_parser::parse_x509_certificate(&self.der) else { return Vec::new() };
        let extended = parsed.extended_key_usage().ok().flatten().map(|usage| usage.value);
        let usages = [
            ("CertSign", parsed.key_usage().ok().flatten().is_some_and(|usage| usage.value.key_cert_sign())),
            ("ServerAuth", extended.is_some_and(|usage| usage.server_auth)),
            ("ClientAuth", extended.is_some_and(|usage| usage.client_auth)),
        ];
        usages.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }

    pub fn issuer_name(&self) -> String {
        let parsed = x509_parser::parse_x509_certificate(&self.der).ok();
        let name = parsed.as_ref().and_then(|(_, parsed)| parsed.issuer().iter_common_name().last()?.as_str().ok());
        name.unwrap_or_default().to_owned()
    }

    pub fn pem(&self) -> String {
        encode_pem("CERTIFICATE", &self.der)
    }
}

fn name_text(name: &GeneralName) -> Option<String> {
    match *name {
        GeneralName::DNSName(name) => Some(name.to_owned()),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok().map(|address| address.to_string())
        }
        _ => None,
    }
}

/// The certificates of one PEM stream, in order: at least one.
#[derive(Clone, Debug)]
pub struct Chain(Vec<Certificate>);

impl Chain {
    /// Far above any real bundle; it bounds the search for the root.
    const LONGEST: usize = 64;

    pub fn parse(pem: &[u8]) -> Result<Self, Error> {
        let certificates = CertificateDer::pem_slice_iter(pem).map(|der| {
            Certificate::from_der(der.map_err(|error| Error::malformed(format!("it is not valid PEM ({error})")))?)
        });
        let certificates: Vec<Certificate> = certificates.take(Self::LONGEST + 1).collect::<Result<_, _>>()?;
        match certificates.len() {
            0 => Err(Error::malformed("it holds no PEM certificate")),
            1..=Self::LONGEST => Ok(Self(certificates)),
            _ => Err(Error::malformed(format!("it holds more than {} certificates", Self::LONGEST))),
        }
    }

    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::parse(&coracle_host::fs::read(path)?).map_err(|error| error.in_file(path))
    }

    pub fn first(&self) -> &Certificate {
        &self.0[0]
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    pub fn pem(&self) -> String {
        self.0.iter().map(Certificate::pem).collect()
    }

    /// Without a root that is also there cross-signed: OpenSSL would stop at it, and never reach the one it trusts.
    pub(crate) fn pem_to_present(&self) -> String {
        let has_twin = |own: &Certificate| {
            self.0.iter().any(|other| other.key == own.key && other.der != own.der && !other.is_signed_by(other))
        };
        self.0.iter().filter(|own| !(has_twin(own) && own.is_signed_by(own))).map(Certificate::pem).collect()
    }

    /// The first certificate and its issuers, as far as they are here.
    pub(crate) fn path(&self) -> Vec<&Certificate> {
        let mut path = vec![self.first()];
        while let Some(last) = path.last().copied().filter(|last| !last.is_signed_by(last)) {
            let is_next =
                |issuer: &&Certificate| last.is_signed_by(issuer) && path.iter().all(|it| it.der != issuer.der);
            let Some(issuer) = self.0.iter().find(is_next) else { break };
            path.push(issuer);
        }
        path
    }

    /// The self-signed certificate that the first one chains to.
    pub fn root(&self) -> Option<&Certificate> {
        let mut current = self.first();
        for _ in &self.0 {
            if current.is_signed_by(current) {
                return Some(current);
            }
            current = self.0.iter().find(|issuer| current.is_signed_by(issuer))?;
        }
        None
    }
}
