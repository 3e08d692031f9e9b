//! TLS settings for Coracle's own clients.

use std::sync::Arc;

use rustls::client::ResolvesClientCert;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme, WantsVerifier};

use crate::{Error, Pair};

/// Trusts every certificate of `roots`. The identity's files are read at each handshake, so a new
/// connection always has the renewed certificate; while they are missing, none is sent.
pub fn client(roots: &[u8], identity: Option<Pair>) -> Result<ClientConfig, Error> {
    let mut store = RootCertStore::empty();
    if store.add_parsable_certificates(CertificateDer::pem_slice_iter(roots).flatten()).0 == 0 {
        return Err(Error::malformed("the CA file holds no PEM certificate"));
    }
    let builder = builder()?.with_root_certificates(store);
    let mut config = match identity {
        Some(pair) => builder.with_client_cert_resolver(Arc::new(FromFiles(pair))),
        None => builder.with_no_client_auth(),
    };
    // A resumed session would carry the old certificate past its renewal.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(config)
}

/// Trusts anyone. Only for fetching a CA that is then held against a hash: send no credential with it.
pub fn unverified_client() -> Result<ClientConfig, Error> {
    let verifier = Arc::new(AnyServer(aws_lc_rs::default_provider()));
    Ok(builder()?.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth())
}

fn builder() -> Result<ConfigBuilder<ClientConfig, WantsVerifier>, Error> {
    let builder = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    builder.with_safe_default_protocol_versions().map_err(|error| Error::malformed(error.to_string()))
}

#[derive(Debug)]
struct FromFiles(Pair);

impl ResolvesClientCert for FromFiles {
    fn resolve(&self, _issuers: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        let chain = CertificateDer::pem_file_iter(&self.0.certificate).ok()?.flatten().collect();
        let key = PrivateKeyDer::from_pem_file(&self.0.key).ok()?;
        CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider()).ok().map(Arc::new)
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct AnyServer(CryptoProvider);

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _leaf: &CertificateDer<'_>,
        _intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.0.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.0.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.signature_verification_algorithms.supported_schemes()
    }
}
