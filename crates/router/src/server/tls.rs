//! Certificates by SNI, and TLS towards callers and endpoints.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::sync::{Arc, LazyLock, OnceLock};

use arc_swap::ArcSwap;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::{ClientHello, NoServerSessionStorage, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use rustls::{ClientConfig, DigitallySignedStruct, Error, InconsistentKeys, ServerConfig, SignatureScheme};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::routes::ByHost;
use crate::table::Certificate;

static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| Arc::new(aws_lc_rs::default_provider()));

/// Whether the router can serve with it. The reason why not quotes nothing of the key.
pub fn check_certificate(certificate: &Certificate) -> Result<(), String> {
    parse(certificate).map(drop)
}

pub fn parse(certificate: &Certificate) -> Result<Arc<CertifiedKey>, String> {
    let [chain, key] = [&certificate.chain, &certificate.key].map(|pem| pem.replace('\u{feff}', ""));
    let chain = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<Vec<_>, _>>();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or("tls.crt holds no certificate in PEM")?;
    let key = PrivateKeyDer::from_pem_slice(key.as_bytes()).map_err(|_| "tls.key holds no unencrypted key in PEM")?;
    let key = PROVIDER.key_provider.load_private_key(key);
    let key = key.map_err(|_| "tls.key is neither RSA of 2048 bits or more, ECDSA nor Ed25519")?;
    let pair = CertifiedKey::new(chain, key);
    match pair.keys_match() {
        Ok(()) => Ok(Arc::new(pair)),
        Err(Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => {
            Err("tls.key is not the key of the first certificate in tls.crt".to_owned())
        }
        Err(error) => Err(format!("the first certificate in tls.crt is not valid X.509 version 3: {error}")),
    }
}

#[derive(Default)]
pub struct Tls {
    keys: Arc<Keys>,
    /// Made at the first handshake, so that a router without one never touches that code.
    acceptor: OnceCell<TlsAcceptor>,
}

#[derive(Debug, Default)]
struct Keys {
    given: ArcSwap<ByHost<Arc<CertifiedKey>>>,
    self_signed: OnceLock<Option<Arc<CertifiedKey>>>,
}

impl Tls {
    pub fn update(&self, is_whole: bool, changes: HashMap<String, Option<Arc<CertifiedKey>>>) {
        if is_whole || !changes.is_empty() {
            let mut keys = if is_whole { ByHost::default() } else { ByHost::clone(&self.keys.given.load()) };
            changes.into_iter().for_each(|(host, key)| keys.set(host, key));
            self.keys.given.store(Arc::new(keys));
        }
    }

    pub fn acceptor(&self) -> &TlsAcceptor {
        self.acceptor.get_or_init(|| {
            let mut config = ServerConfig::builder_with_provider(PROVIDER.clone())
                .with_safe_default_protocol_versions()
                .expect("the default provider supports the default versions")
                .with_no_client_auth()
                .with_cert_resolver(self.keys.clone());
            config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
            // Tickets resume a session without our holding anything for it.
            config.session_storage = Arc::new(NoServerSessionStorage {});
            if let Ok(ticketer) = aws_lc_rs::Ticketer::new() {
                config.ticketer = ticketer;
            }
            TlsAcceptor::from(Arc::new(config))
        })
    }

    /// Whether one site's certificate would vouch for another site, which has its own.
    pub fn is_misdirected(&self, greeted: &str, asked: &str) -> bool {
        greeted != asked && {
            let keys = self.keys.given.load();
            let (shown, due) = (keys.named(greeted).next(), keys.named(asked).next());
            shown.zip(due).is_some_and(|(shown, due)| shown.cert.first() != due.cert.first())
        }
    }
}

impl ResolvesServerCert for Keys {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let keys = self.given.load();
        let named = hello.server_name().and_then(|name| keys.named(name.trim_end_matches('.')).next());
        named.or(keys.any.as_ref()).cloned().or_else(|| self.self_signed.get_or_init(self_signed).clone())
    }
}

fn self_signed() -> Option<Arc<CertifiedKey>> {
    let key = rcgen::KeyPair::generate().ok()?;
    let mut parameters = rcgen::CertificateParams::new(["ingress.invalid".to_owned()]).ok()?;
    parameters.distinguished_name.push(rcgen::DnType::CommonName, "Coracle default certificate");
    parse(&Certificate { chain: parameters.self_signed(&key).ok()?.pem().into(), key: key.serialize_pem().into() }).ok()
}

/// Towards endpoints, whose certificates name no pod's address.
pub fn connector(offers_http2: bool) -> TlsConnector {
    static CONNECTORS: [OnceLock<TlsConnector>; 2] = [OnceLock::new(), OnceLock::new()];
    let make = || {
        let mut config = ClientConfig::builder_with_provider(PROVIDER.clone())
            .with_safe_default_protocol_versions()
            .expect("the default provider supports the default versions")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyCertificate))
            .with_no_client_auth();
        config.alpn_protocols.extend(offers_http2.then(|| b"h2".to_vec()));
        config.alpn_protocols.push(b"http/1.1".to_vec());
        TlsConnector::from(Arc::new(config))
    };
    CONNECTORS[usize::from(offers_http2)].get_or_init(make).clone()
}

#[derive(Debug)]
struct AnyCertificate;

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &PROVIDER.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
