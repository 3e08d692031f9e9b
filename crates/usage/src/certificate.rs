//! A certificate that is made when a handshake needs it, and whose key is never written down.

use std::sync::Arc;

use coracle_pki::server::{Ca, Issuer};
use coracle_pki::{Certificate, Chain, Key, Subject, clock};
use parking_lot::Mutex;
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

pub(crate) struct Minted {
    issuer: Arc<Issuer>,
    ca: Ca,
    subject: Subject,
    last: Mutex<Option<(Certificate, Arc<CertifiedKey>)>>,
}

impl Minted {
    pub(crate) fn new(issuer: Arc<Issuer>, ca: Ca, subject: Subject) -> Arc<Self> {
        Arc::new(Self { issuer, ca, subject, last: Mutex::new(None) })
    }

    fn current(&self) -> Option<Arc<CertifiedKey>> {
        let mut last = self.last.lock();
        if last.as_ref().is_none_or(|(leaf, _)| clock::now() >= self.issuer.lifetime().renewal_time(leaf)) {
            match self.mint() {
                Ok(new) => *last = Some(new),
                Err(error) => tracing::warn!("Cannot make a certificate for {}: {error}", self.subject.common_name),
            }
        }
        last.as_ref().map(|(_, pair)| pair.clone())
    }

    fn mint(&self) -> Result<(Certificate, Arc<CertifiedKey>), Box<dyn std::error::Error>> {
        let key = Key::generate()?;
        let chain = Chain::parse(self.issuer.sign(self.ca, &self.subject, &key.public())?.as_bytes())?;
        let pair = CertifiedKey::from_der(
            chain.certificates().iter().map(|certificate| certificate.der.clone()).collect(),
            PrivateKeyDer::from_pem_slice(key.pem().as_bytes())?,
            &rustls::crypto::aws_lc_rs::default_provider(),
        )?;
        Ok((chain.first().clone(), Arc::new(pair)))
    }
}

impl std::fmt::Debug for Minted {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.subject.fmt(out)
    }
}

impl ResolvesServerCert for Minted {
    fn resolve(&self, _hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl ResolvesClientCert for Minted {
    fn resolve(&self, _issuers: &[&[u8]], _schemes: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.current()
    }

    fn has_certs(&self) -> bool {
        true
    }
}
