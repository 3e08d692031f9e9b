//! Private keys, and the public halves that requests carry.

use std::path::Path;

use aws_lc_rs::encoding::{AsDer, EcPrivateKeyRfc5915Der};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use coracle_host::fs;
use rcgen::{CertificateParams, DistinguishedName, KeyPair, PublicKeyData};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;

use crate::{Error, encode_pem};

pub struct Key {
    pub(crate) pair: KeyPair,
    pem: String,
}

impl Key {
    /// ECDSA P-256, written as SEC1.
    pub fn generate() -> Result<Self, Error> {
        let pair =
            EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).map_err(|_| rcgen::Error::RingUnspecified)?;
        let der: EcPrivateKeyRfc5915Der = pair.private_key().as_der().map_err(|_| rcgen::Error::RingUnspecified)?;
        Self::parse(encode_pem("EC PRIVATE KEY", der.as_ref()).as_bytes())
    }

    /// RSA 2048, written as PKCS#1: service-account tokens are verified by outsiders who expect RS256.
    pub fn generate_rsa() -> Result<Self, Error> {
        let pkcs8 = KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048)?.serialize_der();
        // PKCS#8 is a version, an algorithm and then the PKCS#1 key.
        let fields = x509_parser::der_parser::parse_der(&pkcs8).ok().map(|(_, fields)| fields);
        let pkcs1 = fields.as_ref().and_then(|fields| fields.as_sequence().ok()?.get(2)?.as_slice().ok());
        Self::parse(encode_pem("RSA PRIVATE KEY", pkcs1.ok_or(rcgen::Error::CouldNotParseKeyPair)?).as_bytes())
    }

    /// The first private key in a PEM stream, which may hold other things too.
    pub fn parse(pem: &[u8]) -> Result<Self, Error> {
        let der = PrivateKeyDer::from_pem_slice(pem).map_err(|_| Error::malformed("it holds no PEM private key"))?;
        let tag = match der {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let pair = KeyPair::try_from(&der).map_err(|_| Error::malformed("its key is not RSA, ECDSA or Ed25519"))?;
        Ok(Self { pair, pem: encode_pem(tag, der.secret_der()) })
    }

    /// The key of a leaf. Nothing depends on it, so a missing or damaged one is replaced.
    pub fn load_or_create(path: &Path) -> Result<Self, Error> {
        if let Some(key) = fs::read_optional(path)?.and_then(|pem| Self::parse(&pem).ok()) {
            return Ok(key);
        }
        let key = Self::generate()?;
        fs::write_atomic(path, key.pem(), 0o600)?;
        Ok(key)
    }

    pub fn pem(&self) -> &str {
        &self.pem
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.pair.subject_public_key_info())
    }

    /// A DER request with an empty subject, as the supervisor's routes take it.
    pub fn request(&self) -> Result<Vec<u8>, Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        Ok(params.serialize_request(&self.pair)?.der().to_vec())
    }

    /// A PEM request for `subject`, as Kubernetes's certificates API takes it.
    pub fn request_for(&self, subject: &crate::Subject) -> Result<String, Error> {
        Ok(subject.params()?.serialize_request(&self.pair)?.pem()?)
    }
}

/// A DER `SubjectPublicKeyInfo`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(crate) Vec<u8>);

impl PublicKey {
    /// The key of a DER request whose signature holds. Its subject, names and extensions are the
    /// caller's wishes, and are dropped here.
    pub fn from_request(der: &[u8]) -> Option<Self> {
        let (_, request) = X509CertificationRequest::from_der(der).ok()?;
        request.verify_signature().ok()?;
        Some(Self(request.certification_request_info.subject_pki.raw.to_vec()))
    }
}

/// The node whose kubelet's client certificate a PEM request asks for, if that is all its subject says.
pub fn requested_node(pem: &[u8]) -> Option<String> {
    let block = pem::parse(pem).ok()?;
    let (_, request) = X509CertificationRequest::from_der(block.contents()).ok()?;
    let subject = &request.certification_request_info.subject;
    let (names, groups): (Vec<_>, Vec<_>) =
        (subject.iter_common_name().collect(), subject.iter_organization().collect());
    let ([name], [group]) = (&names[..], &groups[..]) else { return None };
    name.as_str().ok()?.strip_prefix("system:node:").filter(|_| group.as_str() == Ok("system:nodes")).map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn keys_are_written_in_the_forms_that_k3s_uses() {
        assert!(Key::generate().unwrap().pem().starts_with("-----BEGIN EC PRIVATE KEY-----\n"));
        assert!(Key::generate_rsa().unwrap().pem().starts_with("-----BEGIN RSA PRIVATE KEY-----\n"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_tampered_request_never_yields_another_key(at: prop::sample::Index, flip in 1..=255u8) {
            let key = Key::generate().unwrap();
            let mut request = key.request().unwrap();
            prop_assert_eq!(PublicKey::from_request(&request), Some(key.public()));
            *at.get_mut(&mut request) ^= flip;
            prop_assert!(PublicKey::from_request(&request).is_none_or(|found| found == key.public()));
        }
    }
}
