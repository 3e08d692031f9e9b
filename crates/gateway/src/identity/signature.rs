//! Signature checks, by the algorithms that rustls trusts. SHA-1 and short RSA keys are not among them.

use rustls::pki_types::SignatureVerificationAlgorithm;
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::certificate::X509Certificate;
use x509_parser::x509::SubjectPublicKeyInfo;

use crate::tls::PROVIDER;

pub fn verifies(
    algorithms: impl Iterator<Item = &'static dyn SignatureVerificationAlgorithm>,
    key: &SubjectPublicKeyInfo<'_>,
    message: &[u8],
    signature: &[u8],
) -> bool {
    let kind_of_key = field(key.raw, 0);
    algorithms
        .filter(|algorithm| Some(algorithm.public_key_alg_id().as_ref()) == kind_of_key)
        .any(|algorithm| algorithm.verify_signature(&key.subject_public_key.data, message, signature).is_ok())
}

pub fn is_signed_by(certificate: &X509Certificate<'_>, issuer: &X509Certificate<'_>) -> bool {
    let named = field(certificate.as_raw(), 1);
    let all = PROVIDER.signature_verification_algorithms.all.iter().copied();
    certificate.signature_algorithm == certificate.tbs_certificate.signature
        && verifies(
            all.filter(|algorithm| Some(algorithm.signature_alg_id().as_ref()) == named),
            issuer.public_key(),
            certificate.tbs_certificate.as_ref(),
            &certificate.signature_value.data,
        )
}

/// The content of one field of a DER sequence.
fn field(sequence: &[u8], index: usize) -> Option<&[u8]> {
    let mut fields = Any::from_der(sequence).ok()?.1.data;
    for _ in 0..index {
        fields = Any::from_der(fields).ok()?.0;
    }
    Some(Any::from_der(fields).ok()?.1.data)
}
