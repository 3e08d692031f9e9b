//! The gateway's certificates and keys, parsed and checked once.

use std::fmt::Display;
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{DistinguishedName, RootCertStore};

/// The contents of the PEM files. Keys may be SEC1, PKCS#1 or PKCS#8.
#[derive(Clone, Copy)]
pub struct Pem<'a> {
    pub serving_chain: &'a [u8],
    pub serving_key: &'a [u8],
    /// Empty if no caller is to be known by certificate.
    pub client_cas: &'a [u8],
    pub front_proxy_chain: &'a [u8],
    pub front_proxy_key: &'a [u8],
    /// These verify kube-apiserver, whose certificate must name the address that is dialled.
    pub upstream_roots: &'a [u8],
}

#[derive(Debug, thiserror::Error)]
#[error("cannot use the {what}: {cause}; restore that file from a backup or replace it")]
pub struct CredentialsError {
    what: &'static str,
    cause: String,
}

#[derive(Debug)]
pub struct Credentials {
    pub(crate) serving: Arc<CertifiedKey>,
    pub(crate) client_cas: Vec<CertificateDer<'static>>,
    pub(crate) client_ca_names: Vec<DistinguishedName>,
    pub(crate) front_proxy: Arc<CertifiedKey>,
    pub(crate) upstream_roots: Arc<RootCertStore>,
}

impl Credentials {
    pub fn from_pem(pem: Pem<'_>) -> Result<Self, CredentialsError> {
        let client_cas = match pem.client_cas {
            [] => Vec::new(),
            bundle => certificates(bundle, "client CA bundle")?,
        };
        let client_ca_names = client_cas
            .iter()
            .map(|der| x509_parser::parse_x509_certificate(der).map(|(_, ca)| ca.subject().as_raw().to_vec().into()))
            .collect::<Result<_, _>>()
            .map_err(unusable("client CA bundle"))?;
        let mut upstream_roots = RootCertStore::empty();
        for root in certificates(pem.upstream_roots, "server CA bundle")? {
            upstream_roots.add(root).map_err(unusable("server CA bundle"))?;
        }
        Ok(Self {
            serving: with_key(certificates(pem.serving_chain, "serving certificate")?, pem.serving_key, "serving key")?,
            client_cas,
            client_ca_names,
            front_proxy: with_key(
                certificates(pem.front_proxy_chain, "front-proxy certificate")?,
                pem.front_proxy_key,
                "front-proxy key",
            )?,
            upstream_roots: Arc::new(upstream_roots),
        })
    }
}

fn certificates(pem: &[u8], what: &'static str) -> Result<Vec<CertificateDer<'static>>, CredentialsError> {
    let found: Vec<_> =
        CertificateDer::pem_slice_iter(without_bom(pem)).collect::<Result<_, _>>().or(Err(unusable(what)(BAD_PEM)))?;
    if found.is_empty() {
        return Err(unusable(what)("it holds no PEM certificate"));
    }
    Ok(found)
}

/// The parser's own errors quote lines of the file, which may be a key's.
const BAD_PEM: &str = "it is not valid PEM of that kind";

fn with_key(
    chain: Vec<CertificateDer<'static>>,
    key: &[u8],
    what: &'static str,
) -> Result<Arc<CertifiedKey>, CredentialsError> {
    let key = PrivateKeyDer::from_pem_slice(without_bom(key)).or(Err(unusable(what)(BAD_PEM)))?;
    match CertifiedKey::from_der(chain, key, &crate::tls::PROVIDER) {
        Ok(pair) => Ok(Arc::new(pair)),
        Err(rustls::Error::InconsistentKeys(_)) => Err(unusable(what)("it does not belong to its certificate")),
        Err(error) => Err(unusable(what)(error)),
    }
}

fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text)
}

fn unusable<E: Display>(what: &'static str) -> impl Fn(E) -> CredentialsError {
    move |cause| CredentialsError { what, cause: cause.to_string() }
}
