//! Signs a node's four leaves. The subject is always ours to choose; a request gives only its public key.

use std::collections::BTreeSet;
use std::net::IpAddr;

use coracle_config::NodeName;
use coracle_pki::{Key, PublicKey};
use http::{Method, StatusCode, request};
use ipnet::IpNet;

use super::{JoinRoutes, Refusal, auth};
use crate::{ADDRESS_HEADER, NAME_HEADER, NodeIdentity, NodeLeaf, PASSWORD_HEADER};

const MOST_ADDRESSES: usize = 32;
const LONGEST_PASSWORD: usize = 256;

/// What clients know the API by. Kubelets' serving certificates come from the same authority as the
/// API's, so a node that got one of these names could pose as the API.
#[derive(Clone, Debug, Default)]
pub struct Reserved {
    /// The names and addresses in this server's own certificate.
    pub names: BTreeSet<String>,
    pub service_ranges: Vec<IpNet>,
}

impl JoinRoutes {
    pub(super) async fn certificate(
        &self,
        leaf: NodeLeaf,
        head: &request::Parts,
        body: bytes::Bytes,
    ) -> Result<String, Refusal> {
        let request = match head.method {
            Method::POST => body,
            Method::GET => bytes::Bytes::new(),
            _ => return Err(Refusal::new(StatusCode::METHOD_NOT_ALLOWED, "this route takes POST or GET")),
        };
        let subject = if leaf.is_personal() {
            let (node, mut addresses) = (claimed_identity(head)?, claimed_addresses(head)?);
            if !self.passwords.is_own(&node.name) {
                if self.reserved.names.contains(node.name.as_str()) {
                    return Err(Refusal::bad_request(format!(
                        "{} is a name of the server; choose another --node-name",
                        node.name
                    )));
                }
                addresses.retain(|address| !self.is_reserved(*address));
            }
            self.passwords.admit(&node, auth::certified_node(head).is_some()).await?;
            leaf.subject(node.name.as_str(), &addresses)
        } else {
            leaf.subject("", &[])
        };
        if let Some(key) = PublicKey::from_request(&request) {
            return Ok(self.issuer.sign(leaf.issuer(), &subject, &key)?);
        }
        // An older agent sends no request and expects a key. k3s hands all of them the same one, with
        // which each could use the others' certificates; this one is made for the caller alone.
        let key = Key::generate()?;
        Ok(self.issuer.sign(leaf.issuer(), &subject, &key.public())? + key.pem())
    }

    fn is_reserved(&self, address: IpAddr) -> bool {
        self.reserved.names.contains(&address.to_string())
            || self.reserved.service_ranges.iter().any(|range| range.contains(&address))
            || self.api_servers.borrow().iter().any(|server| server.ip() == address)
    }
}

fn header<'a>(head: &'a request::Parts, name: &str) -> &'a str {
    head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
}

fn claimed_identity(head: &request::Parts) -> Result<NodeIdentity, Refusal> {
    let (name, password) = (header(head, NAME_HEADER), header(head, PASSWORD_HEADER));
    if name.is_empty() || password.is_empty() || password.len() > LONGEST_PASSWORD {
        return Err(Refusal::bad_request(format!(
            "send the headers K3s-Node-Name and K3s-Node-Password (at most {LONGEST_PASSWORD} bytes)"
        )));
    }
    let name: NodeName =
        name.parse().map_err(|error| Refusal::bad_request(format!("the node's name is not valid: {error}")))?;
    match auth::certified_node(head) {
        Some(certified) if certified != name.as_str() => {
            Err(Refusal::bad_request(format!("the client certificate is that of the node {certified}, not of {name}")))
        }
        _ => Ok(NodeIdentity { name, password: password.to_owned() }),
    }
}

fn claimed_addresses(head: &request::Parts) -> Result<Vec<IpAddr>, Refusal> {
    let listed = header(head, ADDRESS_HEADER).split(',').map(str::trim).filter(|address| !address.is_empty());
    let addresses: Option<Vec<IpAddr>> =
        listed.map(|address| Some(address.parse::<IpAddr>().ok()?.to_canonical())).collect();
    addresses.filter(|addresses| addresses.len() <= MOST_ADDRESSES).ok_or_else(|| {
        Refusal::bad_request(format!("K3s-Node-IP must list at most {MOST_ADDRESSES} addresses, separated by commas"))
    })
}
