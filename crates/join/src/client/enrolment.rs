//! Gets a node its cluster's settings and its certificates, and keeps those current.

use std::net::IpAddr;
use std::time::Duration;

use coracle_config::ServerUrl;
use coracle_host::fs;
use coracle_pki::server::Ca;
use coracle_pki::{Certificate, Chain, Key, Lifetime, Token, clock};
use coracle_supervise::{Backoff, Supervisor};
use http::{Method, StatusCode};
use time::OffsetDateTime;

use super::JoinError;
use super::contact::{Contact, nonsense};
use crate::{ADDRESS_HEADER, ClusterConfig, NAME_HEADER, NodeFiles, NodeIdentity, NodeLeaf, PASSWORD_HEADER};

const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

#[derive(Clone)]
pub struct Enrolment {
    pub server: ServerUrl,
    pub token: Token,
    pub identity: NodeIdentity,
    pub files: NodeFiles,
}

pub struct Membership {
    pub config: ClusterConfig,
    contact: Contact,
}

impl Enrolment {
    /// Tries until a server answers with its settings.
    pub async fn find_cluster(&self, supervisor: &Supervisor) -> Membership {
        supervisor.retry("a server", RETRY, || self.contact()).await
    }

    /// Tries until the node has both CAs and four good certificates. Returns when the first is due.
    pub async fn obtain_certificates(
        &self,
        supervisor: &Supervisor,
        membership: &Membership,
        addresses: &[IpAddr],
    ) -> OffsetDateTime {
        supervisor.retry("this node's certificates", RETRY, || self.refresh(membership, addresses)).await
    }

    /// Renews each certificate before it expires. Never returns.
    pub async fn keep_certificates(&self, supervisor: &Supervisor, addresses: &[IpAddr], mut due: OffsetDateTime) {
        loop {
            while clock::now() < due {
                tokio::time::sleep(clock::nap_until(due)).await;
            }
            let renew = || async { self.refresh(&self.contact().await?, addresses).await };
            due = supervisor.retry("renewed certificates", Backoff::REMOTE, renew).await;
        }
    }

    async fn contact(&self) -> Result<Membership, JoinError> {
        let contact = Contact::open(&self.server, &self.token).await?;
        let own = self.files.leaf(NodeLeaf::KubeletClient);
        let name = NodeLeaf::KubeletClient.subject(self.identity.name.as_str(), &[]).common_name;
        let is_ours = Chain::load(&own.certificate).is_ok_and(|chain| chain.first().common_name == name);
        let contact = if is_ours { contact.presenting(Some(own))? } else { contact };
        let config = serde_json::from_slice(&contact.get("config").await?);
        Ok(Membership { config: config.map_err(|error| nonsense(&contact.server, "configuration", error))?, contact })
    }

    async fn refresh(
        &self,
        Membership { config, contact }: &Membership,
        addresses: &[IpAddr],
    ) -> Result<OffsetDateTime, JoinError> {
        let (server_ca, client_ca) = tokio::try_join!(contact.get("server-ca.crt"), contact.get("client-ca.crt"))?;
        let parse = |pem: &[u8]| Chain::parse(pem).map_err(|error| nonsense(&contact.server, "CA", error));
        let (servers, clients) = (parse(&server_ca)?, parse(&client_ca)?);
        let (lifetime, mut due) = (config.certificate_lifetime(), Vec::new());
        for leaf in NodeLeaf::ALL {
            let issuers = if leaf.issuer() == Ca::Server { &servers } else { &clients };
            let current = match self.good_leaf(leaf, addresses, issuers, lifetime)? {
                // Asked for all the same: this is how the server learns, or checks, the node's password.
                Some(good) if leaf == NodeLeaf::KubeletClient => {
                    self.request(contact, leaf, addresses).await.map(|_| good)?
                }
                Some(good) => good,
                None => self.store(contact, leaf, &self.request(contact, leaf, addresses).await?)?,
            };
            // A server that issues shorter certificates than we assume must not be asked in a loop.
            let soonest = clock::now() + (current.not_after - clock::now()).max(time::Duration::MINUTE) / 10_u32;
            due.push(lifetime.renewal_time(&current).max(soonest));
        }
        fs::write_if_changed(&self.files.server_ca(), &server_ca, 0o600)?;
        fs::write_if_changed(&self.files.client_ca(), &client_ca, 0o600)?;
        Ok(due.into_iter().min().unwrap_or_else(clock::now))
    }

    fn good_leaf(
        &self,
        leaf: NodeLeaf,
        addresses: &[IpAddr],
        issuers: &Chain,
        lifetime: Lifetime,
    ) -> Result<Option<Certificate>, JoinError> {
        let (pair, subject) = (self.files.leaf(leaf), leaf.subject(self.identity.name.as_str(), addresses));
        let key = Key::load_or_create(&pair.key)?.public();
        let present = Chain::load(&pair.certificate).ok().map(|chain| chain.first().clone());
        Ok(present.filter(|present| {
            subject.reason_to_issue(present, &key, issuers.certificates(), lifetime, clock::now()).is_none()
        }))
    }

    async fn request(
        &self,
        contact: &Contact,
        leaf: NodeLeaf,
        addresses: &[IpAddr],
    ) -> Result<bytes::Bytes, JoinError> {
        let request = Key::load_or_create(&self.files.leaf(leaf).key)?.request()?;
        let ask = async |contact: &Contact| {
            let mut head = contact.request(Method::POST, &format!("{}.crt", leaf.stem()));
            if leaf.is_personal() {
                let addresses: Vec<String> = addresses.iter().map(IpAddr::to_string).collect();
                head = head
                    .header(NAME_HEADER, self.identity.name.as_str())
                    .header(PASSWORD_HEADER, &self.identity.password);
                head = head.header(ADDRESS_HEADER, addresses.join(","));
            }
            contact.send(head, request.clone()).await
        };
        let reply = match ask(contact).await {
            // Our certificate's Node was deleted. The token alone may still do.
            Err(error) if error.has_status(StatusCode::UNAUTHORIZED) => ask(&contact.presenting(None)?).await,
            other => other,
        };
        reply.map_err(|error| match leaf.is_personal() && error.has_status(StatusCode::FORBIDDEN) {
            true => JoinError::NameTaken { node: self.identity.name.clone() },
            false => contact.explain(error),
        })
    }

    fn store(&self, contact: &Contact, leaf: NodeLeaf, reply: &[u8]) -> Result<Certificate, JoinError> {
        let pair = self.files.leaf(leaf);
        let chain = Chain::parse(reply).map_err(|error| nonsense(&contact.server, "certificate", error))?;
        // An older server passes over our request, and sends a key of its own choosing.
        let key = Key::parse(reply).or_else(|_| Key::load_or_create(&pair.key))?;
        if chain.first().key != key.public() {
            return Err(nonsense(&contact.server, "certificate", "it is for another key"));
        }
        fs::write_if_changed(&pair.key, key.pem(), 0o600)?;
        fs::write_atomic(&pair.certificate, chain.pem(), 0o600)?;
        Ok(chain.first().clone())
    }
}
