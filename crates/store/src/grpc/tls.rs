//! Mutual TLS from files that may be replaced while the store runs.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::{InconsistentKeys, RootCertStore, ServerConfig};

/// Several times the bundle of all public authorities.
const LARGEST_FILE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot use {} for TLS: {cause}", path.display())]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

fn unusable(path: &Path, cause: impl ToString) -> TlsError {
    TlsError { path: path.to_owned(), cause: cause.to_string() }
}

/// The certificate, its key and the clients' authorities, in that order.
type Paths = [PathBuf; 3];
type Contents = [Vec<u8>; 3];

/// Admits only clients whose certificate comes from a trusted authority.
pub struct MutualTls {
    paths: Paths,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    /// What the last look at the files found, usable or not.
    seen: Result<Contents, TlsError>,
    config: Arc<ServerConfig>,
}

impl MutualTls {
    pub fn load(certificate: &Path, key: &Path, trusted: &Path) -> Result<Self, TlsError> {
        let paths = [certificate, key, trusted].map(PathBuf::from);
        let contents = read_all(&paths)?;
        let config = configure(&paths, &contents)?;
        Ok(Self { paths, loaded: Mutex::new(Loaded { seen: Ok(contents), config }) })
    }

    /// Reads the files. While they do not fit together, as halfway through a renewal, the last that did stay in use.
    pub(super) fn current(&self) -> Arc<ServerConfig> {
        let mut loaded = self.loaded.lock();
        let seen = read_all(&self.paths);
        if seen != loaded.seen {
            match seen.clone().and_then(|contents| configure(&self.paths, &contents)) {
                Ok(config) => {
                    tracing::info!("the datastore has loaded its changed TLS files");
                    loaded.config = config;
                }
                Err(error) => tracing::warn!("{error}; the datastore keeps its previous certificates"),
            }
            loaded.seen = seen;
        }
        loaded.config.clone()
    }
}

fn read_all([certificate, key, trusted]: &Paths) -> Result<Contents, TlsError> {
    Ok([read(certificate)?, read(key)?, read(trusted)?])
}

fn read(path: &Path) -> Result<Vec<u8>, TlsError> {
    let mut content = Vec::new();
    let outcome = File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut content));
    if outcome.map_err(|error| unusable(path, error))? as u64 > LARGEST_FILE {
        return Err(unusable(path, format!("it is larger than {} MiB", LARGEST_FILE >> 20)));
    }
    // Some editors begin a file with a byte order mark, and joining such files leaves some inside.
    Ok(String::from_utf8_lossy(&content).replace('\u{feff}', "").into_bytes())
}

fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    match CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => Err(unusable(path, "it holds no PEM certificate")),
        Ok(found) => Ok(found),
        Err(_) => Err(unusable(path, "it is not valid PEM")),
    }
}

fn configure(paths: &Paths, [chain, key, trusted]: &Contents) -> Result<Arc<ServerConfig>, TlsError> {
    let [chain_path, key_path, trusted_path] = paths;
    let chain = certificates(chain_path, chain)?;
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| unusable(key_path, "it holds no PEM private key without a passphrase"))?;
    let mut roots = RootCertStore::empty();
    for root in certificates(trusted_path, trusted)? {
        roots.add(root).map_err(|error| unusable(trusted_path, error))?;
    }
    let provider = Arc::new(aws_lc_rs::default_provider());
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .build()
        .map_err(|error| unusable(trusted_path, error))?;
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .and_then(|builder| builder.with_client_cert_verifier(clients).with_single_cert(chain, key))
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => {
                unusable(key_path, format!("it is not the key of {}", chain_path.display()))
            }
            rustls::Error::InvalidCertificate(_) => unusable(chain_path, error),
            _ => unusable(key_path, error),
        })?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would admit a client whose certificate has expired since.
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config))
}
