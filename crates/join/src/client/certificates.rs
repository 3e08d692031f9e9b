//! Gets both CAs and a node's four leaves from the supervisor's routes.

use std::net::IpAddr;

use bytes::Bytes;
use coracle_host::fs;
use coracle_pki::server::Ca;
use coracle_pki::{Certificate, Chain, Key, Lifetime, Pair, clock};
use http::{Method, StatusCode};
use time::OffsetDateTime;

use super::JoinError;
use super::contact::{Contact, nonsense};
use crate::{ADDRESS_HEADER, NAME_HEADER, NodeFiles, NodeIdentity, NodeLeaf, PASSWORD_HEADER, PREFIX};

#[derive(Clone, Copy, Debug)]
pub struct Certified {
    /// When the first leaf is to be renewed.
    pub due: OffsetDateTime,
    /// A client certificate or a CA had to be replaced.
    pub replaced: bool,
}

/// A server that issues shorter certificates than we assume must not be asked in a loop.
pub(super) fn due(leaf: &Certificate, lifetime: Lifetime) -> OffsetDateTime {
    let soonest = clock::now() + (leaf.not_after - clock::now()).max(time::Duration::MINUTE) / 10_u32;
    lifetime.renewal_time(leaf).max(soonest)
}

pub(super) fn store(contact: &Contact, pair: &Pair, reply: &[u8]) -> Result<Certificate, JoinError> {
    let chain = Chain::parse(reply).map_err(|error| nonsense(&contact.server, "certificate", error))?;
    // An older server passes over our request, and sends a key of its own choosing.
    let key = Key::parse(reply).or_else(|_| pair.wanted_key())?;
    if chain.first().key != key.public() {
        return Err(nonsense(&contact.server, "certificate", "it is for another key"));
    }
    pair.replace(&chain.pem(), &key)?;
    Ok(chain.first().clone())
}

pub(super) struct Refresh<'a> {
    pub(super) contact: &'a Contact,
    pub(super) identity: &'a NodeIdentity,
    pub(super) files: &'a NodeFiles,
    pub(super) addresses: &'a [IpAddr],
}

impl Refresh<'_> {
    /// Leaves that are still good stay as they are.
    pub(super) async fn run(&self, lifetime: Lifetime) -> Result<Certified, JoinError> {
        let contact = self.contact;
        let (server_ca, client_ca) =
            tokio::try_join!(contact.get("/v1-k3s/server-ca.crt"), contact.get("/v1-k3s/client-ca.crt"))?;
        let parse = |pem: &[u8]| Chain::parse(pem).map_err(|error| nonsense(&contact.server, "CA", error));
        let (servers, clients) = (parse(&server_ca)?, parse(&client_ca)?);
        let (mut dues, mut replaced) = (Vec::new(), false);
        for leaf in NodeLeaf::ALL {
            let issuers = if leaf.issuer() == Ca::Server { &servers } else { &clients };
            let current = match self.good_leaf(leaf, issuers, lifetime)? {
                // Asked for all the same: this is how the server learns, or checks, the node's password.
                Some(good) if leaf == NodeLeaf::KubeletClient => self.request(leaf).await.map(|_| good)?,
                Some(good) => good,
                None => {
                    replaced |= leaf.issuer() == Ca::Client;
                    store(contact, &self.files.leaf(leaf), &self.request(leaf).await?)?
                }
            };
            dues.push(due(&current, lifetime));
        }
        if let Some(hash) = contact.ca_hash().filter(|_| servers.certificates().len() > 1) {
            fs::write_if_changed(&self.files.former_hash(), hash.to_string(), 0o600)?;
        }
        replaced |= fs::write_if_changed(&self.files.server_ca(), &server_ca, 0o600)?;
        replaced |= fs::write_if_changed(&self.files.client_ca(), &client_ca, 0o600)?;
        Ok(Certified { due: dues.into_iter().min().unwrap_or_else(clock::now), replaced })
    }

    fn good_leaf(&self, leaf: NodeLeaf, issuers: &Chain, lifetime: Lifetime) -> Result<Option<Certificate>, JoinError> {
        let (pair, subject) = (self.files.leaf(leaf), leaf.subject(self.identity.name.as_str(), self.addresses));
        let key = pair.wanted_key()?.public();
        let present = Chain::load(&pair.certificate).ok().map(|chain| chain.first().clone());
        // The rest of the bundle may be predecessors, whose leaves end with their retirement.
        let signer = std::slice::from_ref(issuers.first());
        Ok(present.filter(|present| subject.reason_to_issue(present, &key, signer, lifetime, clock::now()).is_none()))
    }

    async fn request(&self, leaf: NodeLeaf) -> Result<Bytes, JoinError> {
        let reply = match self.ask(self.contact, leaf).await {
            // Our certificate's Node was deleted. The token alone may still do.
            Err(error) if error.has_status(StatusCode::UNAUTHORIZED) => {
                self.ask(&self.contact.without_certificate()?, leaf).await
            }
            other => other,
        };
        reply.map_err(|error| match leaf.is_personal() && error.has_status(StatusCode::FORBIDDEN) {
            true => JoinError::NameTaken { node: self.identity.name.clone() },
            false => self.contact.explain(error),
        })
    }

    async fn ask(&self, contact: &Contact, leaf: NodeLeaf) -> Result<Bytes, JoinError> {
        let mut head = contact.request(Method::POST, &format!("{PREFIX}{}.crt", leaf.stem()));
        if leaf.is_personal() {
            let addresses: Vec<String> = self.addresses.iter().map(IpAddr::to_string).collect();
            head =
                head.header(NAME_HEADER, self.identity.name.as_str()).header(PASSWORD_HEADER, &self.identity.password);
            head = head.header(ADDRESS_HEADER, addresses.join(","));
        }
        contact.send(head, self.files.leaf(leaf).wanted_key()?.request()?).await
    }
}
