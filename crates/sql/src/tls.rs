//! Reads the TLS files, anew for each connection, and checks a database's certificate.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, aws_lc_rs};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, DigitallySignedStruct, InconsistentKeys, RootCertStore, SignatureScheme};

use crate::address::TlsMode;
use crate::{Address, Error};

pub(crate) const HALF_A_PAIR: &str = "a client certificate for the database needs its key, and a key its certificate: \
                                      give both --datastore-certfile and --datastore-keyfile";

/// PEM files.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TlsFiles {
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
}

pub(crate) struct Identity {
    pub certificate_pem: Vec<u8>,
    pub key_pem: Vec<u8>,
    signer: Arc<CertifiedKey>,
}

pub(crate) struct Tls {
    /// `None` if any server will do.
    pub trusted: Option<Vec<CertificateDer<'static>>>,
    checks_name: bool,
    pub identity: Option<Identity>,
}

impl Tls {
    /// `None` if TLS is off.
    pub async fn read(address: &Address) -> Result<Option<Self>, Error> {
        let (mode, files) = (address.tls_mode(), address.files.clone());
        if mode == TlsMode::Disable {
            return Ok(None);
        }
        let read = tokio::task::spawn_blocking(move || Self::read_files(mode, &files)).await;
        read.map_err(|error| Error::Unavailable(error.to_string()))?.map(Some)
    }

    fn read_files(mode: TlsMode, files: &TlsFiles) -> Result<Self, Error> {
        let system = files.ca.as_deref() == Some(Path::new("system"));
        let trusted = match (mode, &files.ca) {
            (TlsMode::Disable | TlsMode::Allow | TlsMode::Prefer, _) | (TlsMode::Require, None) => None,
            (_, Some(path)) if !system => Some(authorities(certificates(&read(path)?), &path.display().to_string())?),
            _ => Some(authorities(rustls_native_certs::load_native_certs().certs, "this machine's trust store")?),
        };
        let identity = match (&files.certificate, &files.key) {
            (Some(certificate), Some(key)) => Some(identity(certificate, key)?),
            (None, None) => None,
            _ => return Err(Error::Refused(HALF_A_PAIR.into())),
        };
        Ok(Self { trusted, checks_name: mode == TlsMode::VerifyFull || system, identity })
    }

    pub fn client_config(&self) -> Result<ClientConfig, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.trusted.iter().flatten().cloned());
        let verifier = Verifier {
            trusted: self.trusted.clone(),
            roots,
            checks_name: self.checks_name,
            algorithms: provider.signature_verification_algorithms,
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| explain(&error))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        Ok(match &self.identity {
            Some(own) => builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own.signer.clone()))),
            None => builder.with_no_client_auth(),
        })
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Error> {
    let bytes = coracle_host::fs::read(path)
        .map_err(|error| Error::Refused(format!("{error}; check the paths of the datastore's TLS files")))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

fn certificates(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect()
}

fn authorities(mut found: Vec<CertificateDer<'static>>, place: &str) -> Result<Vec<CertificateDer<'static>>, Error> {
    found.retain(|certificate| RootCertStore::empty().add(certificate.clone()).is_ok());
    if found.is_empty() {
        return Err(Error::Refused(format!(
            "{place} holds no PEM certificate; give the database's CA with --datastore-cafile"
        )));
    }
    Ok(found)
}

fn identity(certificate: &Path, key: &Path) -> Result<Identity, Error> {
    let (certificate_pem, key_pem) = (read(certificate)?, read(key)?);
    let (certificate, key) = (certificate.display(), key.display());
    let chain = certificates(&certificate_pem);
    if chain.is_empty() {
        return Err(Error::Refused(format!("{certificate} holds no PEM certificate; check --datastore-certfile")));
    }
    let parsed = PrivateKeyDer::from_pem_slice(&key_pem).ok();
    let Some(signing) = parsed.and_then(|der| aws_lc_rs::sign::any_supported_type(&der).ok()) else {
        return Err(Error::Refused(format!("{key} holds no unencrypted PEM private key; check --datastore-keyfile")));
    };
    let signer = Arc::new(CertifiedKey::new(chain, signing));
    if signer.keys_match() == Err(InconsistentKeys::KeyMismatch.into()) {
        return Err(Error::Refused(format!(
            "{key} is not the key of {certificate}; give a pair that belongs together"
        )));
    }
    Ok(Identity { certificate_pem, key_pem, signer })
}

pub(crate) fn explain(error: &rustls::Error) -> Error {
    use CertificateError::{NotValidForName, NotValidForNameContext};
    Error::Refused(match error {
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => format!(
            "the database's certificate is for another host ({error}); put one of its subject alternative names in \
             the endpoint"
        ),
        rustls::Error::InvalidCertificate(_) => format!(
            "the database's certificate does not verify ({error}); it must be a current X.509 version 3 certificate \
             from the CA in --datastore-cafile"
        ),
        rustls::Error::AlertReceived(_) => format!(
            "the database ended the TLS handshake ({error}); check --datastore-certfile and --datastore-keyfile, and \
             that it offers TLS 1.2 or 1.3"
        ),
        // Bytes that were damaged or cut short on the way.
        rustls::Error::DecryptError | rustls::Error::InvalidMessage(_) => {
            return Error::Unavailable(format!("the TLS connection to the database broke: {error}"));
        }
        _ => format!("TLS with the database failed ({error}); check its TLS settings"),
    })
}

#[derive(Debug)]
struct Verifier {
    trusted: Option<Vec<CertificateDer<'static>>>,
    roots: RootCertStore,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trusted) = &self.trusted else { return Ok(ServerCertVerified::assertion()) };
        let parsed = ParsedCertificate::try_from(leaf)?;
        match verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, intermediates, now, self.algorithms.all) {
            // PostgreSQL's manual has a server present its self-signed CA, which the web's rules forbid.
            Err(rustls::Error::InvalidCertificate(CertificateError::Other(_))) if trusted.contains(leaf) => {}
            outcome => outcome?,
        }
        if self.checks_name {
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
