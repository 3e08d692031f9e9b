//! Why a join does not get through, each cause with its own fix.

use std::error::Error;
use std::io;

use coracle_config::{NodeName, ServerUrl};
use http::StatusCode;
use rustls::CertificateError;

use crate::NodeIdentity;

#[derive(Debug, thiserror::Error)]
pub enum JoinError {
    #[error(
        "cannot reach {server} ({cause}); check --server (the usual port is 6443), that the server runs, and that its port is open"
    )]
    Unreachable { server: ServerUrl, cause: String },

    #[error(
        "the CA of {server} does not match the hash in the token, so no credential was sent. The token is from \
         another cluster, or something stands in between; copy the token again from that server"
    )]
    OtherCluster { server: ServerUrl },

    #[error(
        "{server} rejects the token's password; copy the token again from server/{file} in its data directory (a path goes in --token-file)"
    )]
    WrongToken { server: ServerUrl, file: &'static str },

    #[error(
        "{server} rejects the bootstrap token {id}: it has expired or was deleted; make another with `coracle token create`"
    )]
    ExpiredToken { server: ServerUrl, id: String },

    #[error(
        "by this machine's clock, which reads {now}, the certificate of {server} {verdict}; \
         compare the clocks of the two machines, and turn on NTP"
    )]
    Clock { server: ServerUrl, now: String, verdict: &'static str },

    #[error("the certificate of {server} lacks that name; use one of its addresses, or start it with --tls-san {}", server.host())]
    UnknownName { server: ServerUrl },

    #[error(
        "the cluster knows another machine as {node}. If that machine still exists, start this one with a different \
         --node-name or with --with-node-id. Only if this one was reinstalled or lost {}, run \
         `kubectl delete node {node}`, and it joins by itself",
        NodeIdentity::PASSWORD_FILE
    )]
    NameTaken { node: NodeName },

    #[error("{server} answers {status}: {message}")]
    Refused { server: ServerUrl, status: StatusCode, message: String },

    #[error("{server} sent an unusable {what} ({cause}); check that --server names a Coracle or k3s server")]
    Nonsense { server: ServerUrl, what: &'static str, cause: String },

    #[error(
        "the certificate of {server} is not from a CA that this node trusts; check --server and --server-ca-file, or if the cluster was made anew, give its whole token"
    )]
    UnknownAuthority { server: ServerUrl },

    #[error("{server} no longer accepts this node's certificate; give a token with --token to join again")]
    NeedsToken { server: ServerUrl },

    #[error("{server} does not serve the certificates API, so it cannot admit a node")]
    NoCertificatesApi { server: ServerUrl },

    #[error(
        "the certificate request {name} is not approved and signed yet; `kubectl certificate approve {name}` approves it"
    )]
    Unapproved { name: String },

    #[error(
        "the certificate request {name} was turned down ({reason}); delete it with `kubectl delete csr {name}` to ask again"
    )]
    Denied { name: String, reason: String },

    #[error("gave up joining after {seconds} s: {causes}")]
    TimedOut { seconds: u64, causes: String },

    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),

    #[error(transparent)]
    Io(#[from] io::Error),
}

impl JoinError {
    pub(super) fn from_transport(server: &ServerUrl, error: &(dyn Error + 'static)) -> Self {
        let server = server.clone();
        let now = coracle_pki::clock::now().date().to_string();
        match certificate_error(error) {
            Some(CertificateError::Expired | CertificateError::ExpiredContext { .. }) => {
                Self::Clock { server, now, verdict: "has expired" }
            }
            Some(CertificateError::NotValidYet | CertificateError::NotValidYetContext { .. }) => {
                Self::Clock { server, now, verdict: "is not valid yet" }
            }
            Some(CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. }) => {
                Self::UnknownName { server }
            }
            Some(CertificateError::UnknownIssuer | CertificateError::BadSignature) => Self::UnknownAuthority { server },
            _ => Self::Unreachable { server, cause: coracle_watch::describe_chain(error) },
        }
    }

    /// Waiting may be all that it takes.
    pub(super) fn is_passing(&self) -> bool {
        matches!(self, Self::Unreachable { .. } | Self::Unapproved { .. })
            || self.has_status(StatusCode::SERVICE_UNAVAILABLE)
    }

    pub(super) fn is_revocation(&self) -> bool {
        matches!(self, Self::Refused { message, .. } if message == coracle_pki::revocation::REFUSAL)
    }

    pub(super) fn has_status(&self, wanted: StatusCode) -> bool {
        matches!(self, Self::Refused { status, .. } if *status == wanted)
    }
}

fn certificate_error<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a CertificateError> {
    if let Some(rustls::Error::InvalidCertificate(found)) = error.downcast_ref() {
        return Some(found);
    }
    // `source` skips the error that an `io::Error` wraps.
    match error.downcast_ref::<io::Error>() {
        Some(error) => certificate_error(error.get_ref()?),
        None => certificate_error(error.source()?),
    }
}
