//! An aggregated API that answers behind the gateway's own ports.

use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

use crate::Routes;

#[derive(Clone)]
pub struct Aggregated {
    /// Whoever asks for this name in the handshake is shown `certificate`.
    pub host: &'static str,
    pub certificate: Arc<dyn ResolvesServerCert>,
    /// These sign the certificate that kube-apiserver shows as a proxy.
    pub proxy_cas: Vec<CertificateDer<'static>>,
    /// That certificate's common name.
    pub proxy_name: String,
    /// Is offered only requests that come with that certificate, and these keep their identity headers.
    pub routes: Arc<dyn Routes>,
}

#[derive(Debug)]
pub(crate) struct ByName {
    pub usual: Arc<CertifiedKey>,
    pub other: Option<(&'static str, Arc<dyn ResolvesServerCert>)>,
}

impl ResolvesServerCert for ByName {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        match &self.other {
            Some((host, other)) if hello.server_name() == Some(*host) => other.resolve(hello),
            _ => Some(self.usual.clone()),
        }
    }
}
