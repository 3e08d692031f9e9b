//! Finds a node's cluster, and gets the node admitted.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use coracle_config::ServerUrl;
use coracle_pki::{Chain, Pair, Token};
use coracle_supervise::{Board, Wait};
use http::StatusCode;

use super::contact::{Access, Contact};
use super::race::{RETRY, race};
use super::{Certified, JoinError, Membership, certificates, plain};
use crate::{NodeFiles, NodeIdentity, NodeLeaf};

#[derive(Clone)]
pub struct Enrolment {
    /// A node that has joined can do without one.
    pub token: Option<Token>,
    /// The content of `--server-ca-file`.
    pub given_roots: Option<Vec<u8>>,
    pub identity: NodeIdentity,
    pub files: NodeFiles,
    /// For a first join.
    pub timeout: Option<Duration>,
}

/// The outcome of a join.
pub struct Found {
    pub membership: Membership,
    pub certified: Certified,
    /// Every API server, as far as the one that answered knows.
    pub api_servers: Vec<SocketAddr>,
}

impl Enrolment {
    /// From an earlier join under this name.
    pub fn remembered(&self) -> Option<Membership> {
        self.own_certificate().and(Membership::load(&self.files)).filter(|_| self.files.server_ca().exists())
    }

    /// Races `servers` and gets this node's certificates from the winner, until that works. `addresses` gives the
    /// node's own, which depend on the cluster's ranges.
    ///
    /// Only a first join can fail: at its time-out, or when no server matches the token's hash.
    pub async fn join<Addresses>(
        &self,
        board: &Board,
        servers: &[ServerUrl],
        addresses: impl Fn(Membership) -> Addresses,
    ) -> Result<Found, JoinError>
    where
        Addresses: Future<Output = std::io::Result<Vec<IpAddr>>>,
    {
        let (wait, is_first) = (board.wait("a server to admit this node"), self.remembered().is_none());
        let attempts = async {
            let (mut backoff, mut last_cause) = (RETRY, String::new());
            loop {
                let hopeless = |error: &JoinError| is_first && matches!(error, JoinError::OtherCluster { .. });
                let (contact, membership) = race(&wait, servers, |server| self.qualify(server), hopeless).await?;
                let admit = async { self.admit(&contact, membership.clone(), &addresses(membership).await?).await };
                match admit.await {
                    Ok(found) => return Ok(found),
                    Err(error) => note(&wait, &error, &mut last_cause),
                }
                backoff.sleep().await;
            }
        };
        let Some(limit) = self.timeout.filter(|_| is_first) else { return attempts.await };
        let outcome = tokio::time::timeout(limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(JoinError::TimedOut { seconds: limit.as_secs(), causes: wait.cause() }))
    }

    pub(super) async fn qualify(&self, server: ServerUrl) -> Result<(Contact, Membership), JoinError> {
        // With no hash to go by, the CA of the first join is the one to trust from then on.
        let unpinned = self.token.as_ref().is_none_or(|token| token.ca_hash.is_none());
        let stored = || std::fs::read(self.files.server_ca()).ok().filter(|_| unpinned);
        let roots = self.given_roots.clone().or_else(stored);
        let may_be_plain = match &self.token {
            Some(token) => token.password().is_none() && self.given_roots.is_some(),
            None => self.remembered().is_some_and(|membership| membership.config.is_none()),
        };
        let access = Access { token: self.token.clone(), roots, user: "node", identity: self.own_certificate() };
        let mut contact = self.open(&server, access).await?;
        if may_be_plain {
            plain::qualify(&contact).await?;
        }
        let mut config = contact.get_json("/v1-k3s/config", "configuration").await;
        if config.as_ref().is_err_and(JoinError::is_revocation) {
            // A thief has only the key. This machine also has the token and its node password.
            self.files.leaf(NodeLeaf::KubeletClient).order_new_key()?;
            contact = contact.without_certificate()?;
            config = contact.get_json("/v1-k3s/config", "configuration").await;
        }
        let config = match config {
            // kube-apiserver has no such path, and does not let a node ask for it.
            Err(error)
                if may_be_plain
                    && [StatusCode::NOT_FOUND, StatusCode::FORBIDDEN].iter().any(|code| error.has_status(*code)) =>
            {
                None
            }
            Err(error) if self.token.is_none() && error.has_status(StatusCode::FORBIDDEN) => {
                return Err(JoinError::NeedsToken { server });
            }
            other => Some(other?),
        };
        Ok((contact, Membership { server, config }))
    }

    /// Once the CA that the token names is retired, its successors stand in for it, if this node has followed them.
    async fn open(&self, server: &ServerUrl, mut access: Access) -> Result<Contact, JoinError> {
        let outcome = Contact::open(server, &access).await;
        if !matches!(outcome, Err(JoinError::OtherCluster { .. })) {
            return outcome;
        }
        let hash = access.token.as_mut().and_then(|token| token.ca_hash.take()).map(|hash| hash.to_string());
        match std::fs::read(self.files.server_ca()) {
            Ok(roots) if std::fs::read_to_string(self.files.former_hash()).ok() == hash => {
                access.roots.get_or_insert(roots);
                Contact::open(server, &access).await
            }
            _ => outcome,
        }
    }

    async fn admit(&self, contact: &Contact, membership: Membership, addresses: &[IpAddr]) -> Result<Found, JoinError> {
        let (certified, api_servers) = match &membership.config {
            None => (plain::refresh(contact, &self.identity, &self.files).await?, Vec::new()),
            Some(config) => {
                let refresh =
                    certificates::Refresh { contact, identity: &self.identity, files: &self.files, addresses };
                // Servers from before this route are found through the API alone.
                let list = contact.get_json::<Option<Vec<SocketAddr>>>("/v1-k3s/apiservers", "list of servers");
                let (certified, list) = tokio::join!(refresh.run(config.certificate_lifetime()), list);
                (certified?, list.ok().flatten().unwrap_or_default())
            }
        };
        membership.save(&self.files)?;
        Ok(Found { membership, certified, api_servers })
    }

    fn own_certificate(&self) -> Option<Pair> {
        let (pair, wanted) = (
            self.files.leaf(NodeLeaf::KubeletClient),
            NodeLeaf::KubeletClient.subject(self.identity.name.as_str(), &[]),
        );
        Chain::load(&pair.certificate)
            .is_ok_and(|chain| chain.first().common_name == wanted.common_name)
            .then_some(pair)
    }
}

fn note(wait: &Wait, error: &JoinError, last_cause: &mut String) {
    let cause = error.to_string();
    wait.because(&cause);
    if std::mem::replace(last_cause, cause) != *last_cause && !error.is_passing() {
        tracing::warn!("{error}");
    }
}
