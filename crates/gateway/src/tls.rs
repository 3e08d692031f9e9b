//! TLS settings for both sides of the gateway.

use std::sync::{Arc, LazyLock};

use rustls::client::Resumption;
use rustls::client::danger::HandshakeSignatureValid;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::NoServerSessionStorage;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig, SignatureScheme,
};

use crate::aggregated::ByName;
use crate::identity::signature;
use crate::{Aggregated, Credentials, Policy};

pub static PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(rustls::crypto::aws_lc_rs::default_provider()));

pub fn server(policy: &Policy, credentials: &Credentials, aggregated: Option<&Aggregated>) -> ServerConfig {
    let other = aggregated.map(|api| (api.host, api.certificate.clone()));
    let mut provider = CryptoProvider::clone(&PROVIDER);
    provider.cipher_suites.retain(|suite| policy.allows(suite));
    let versions: &[_] = if policy.allows_tls12() { &[&TLS13, &TLS12] } else { &[&TLS13] };
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(versions)
        .expect("every policy keeps the suites of TLS 1.3")
        .with_client_cert_verifier(Arc::new(ProofOfKey { authorities: credentials.client_ca_names.clone() }))
        .with_cert_resolver(Arc::new(ByName { usual: credentials.serving.clone(), other }));
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    // A resumed session would bring back the certificate that its client has since renewed.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    config
}

pub fn client(credentials: &Credentials, presenting: Option<&Arc<CertifiedKey>>) -> ClientConfig {
    let builder = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .with_root_certificates(credentials.upstream_roots.clone());
    let mut config = match presenting {
        Some(key) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone()))),
        None => builder.with_no_client_auth(),
    };
    // A resumed session carries the certificate of the one it resumes.
    config.resumption = Resumption::disabled();
    config
}

/// The handshake proves only that the caller holds its certificate's key. What the certificate
/// is worth is decided for each request, in [`crate::identity`].
#[derive(Debug)]
struct ProofOfKey {
    authorities: Vec<DistinguishedName>,
}

impl ClientCertVerifier for ProofOfKey {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.authorities
    }

    fn verify_client_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        Ok(ClientCertVerified::assertion())
    }

    // rustls's own checks take a whole certificate, and refuse those of version 1. These use only its key.
    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let mapping = PROVIDER.signature_verification_algorithms.mapping;
        let algorithms = mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme).flat_map(|(_, all)| *all);
        if signature::verifies(algorithms.copied(), parse(leaf)?.public_key(), message, signed.signature()) {
            Ok(HandshakeSignatureValid::assertion())
        } else {
            Err(CertificateError::BadSignature.into())
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = parse(leaf)?.tbs_certificate.subject_pki.raw.into();
        let algorithms = &PROVIDER.signature_verification_algorithms;
        rustls::crypto::verify_tls13_signature_with_raw_key(message, &key, signed, algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}

fn parse(der: &[u8]) -> Result<x509_parser::certificate::X509Certificate<'_>, Error> {
    crate::identity::parse(der).ok_or(CertificateError::BadEncoding.into())
}
