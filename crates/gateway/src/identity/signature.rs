//! Signature checks, by the algorithms that rustls trusts. SHA-1 and short RSA keys are not among them.

use rustls::pki_types::SignatureVerificationAlgorithm;
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::SubjectPublicKeyInfo;

use crate::tls::PROVIDER;

const SEQUENCE: u8 = 0x30;
const BIT_STRING: u8 = 0x03;

pub fn verifies(
    algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
    key: &SubjectPublicKeyInfo<'_>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let kind_of_key =
        element(key.raw, SEQUENCE).and_then(|(fields, _)| element(fields, SEQUENCE)).map(|(kind, _)| kind);
    algorithms
        .filter(|algorithm| Some(algorithm.public_key_alg_id().as_ref()) == kind_of_key)
        .any(|algorithm| algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok())
}

pub fn is_signed_by(certificate: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let Some((named, signature)) = envelope(certificate.as_raw()) else { return false };
    let all = PROVIDER.signature_verification_algorithms.all.iter().copied();
    let algorithms = all.filter(|algorithm| algorithm.signature_alg_id().as_ref() == named);
    certificate.signature_algorithm == certificate.tbs_certificate.signature
        && verifies(algorithms, issuer.public_key(), certificate.tbs_certificate.as_ref(), signature)
}

/// A certificate's algorithm and signature. No signature covers these bytes, and x509-parser is lax about them:
/// it would accept copies of a certificate that have another fingerprint, and that Go refuses.
fn envelope(certificate: &[u8]) -> Option<(&[u8], &[u8])> {
    let (fields, _) = element(certificate, SEQUENCE)?;
    let (_signed, fields) = element(fields, SEQUENCE)?;
    let (algorithm, fields) = element(fields, SEQUENCE)?;
    match element(fields, BIT_STRING)? {
        ([0, signature @ ..], []) => Some((algorithm, signature)),
        _ => None,
    }
}

/// The content of the first DER element, and what follows it. TLS limits a chain to lengths of two bytes.
fn element(der: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    match der.strip_prefix(&[tag])? {
        [length @ 0..=0x7f, rest @ ..] | [0x81, length @ 0x80..=0xff, rest @ ..] => {
            rest.split_at_checked(usize::from(*length))
        }
        [0x82, high @ 1..=0xff, low, rest @ ..] => rest.split_at_checked(u16::from_be_bytes([*high, *low]).into()),
        _ => None,
    }
}
