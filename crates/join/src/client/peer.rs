//! A running server, as seen by one that joins it, or by a command that holds the server's token.

use coracle_config::ServerUrl;
use coracle_pki::Token;
use coracle_pki::bootstrap::Bootstrap;
use coracle_supervise::Supervisor;
use http::Method;
use serde::Deserialize;

use super::JoinError;
use super::contact::{Access, Contact, nonsense};
use super::race::race;
use crate::{ClusterConfig, EtcdMember, NAME_HEADER, NodeIdentity, PASSWORD_HEADER};

pub struct Peer(Contact);

#[derive(Deserialize)]
struct Members {
    members: Vec<EtcdMember>,
}

impl Peer {
    /// Checks the server's CA against the token. Sends no credential.
    pub async fn connect(server: &ServerUrl, token: &Token) -> Result<Self, JoinError> {
        let access = Access { token: Some(token.clone()), roots: None, user: "server", identity: None };
        Contact::open(server, &access).await.map(Self)
    }

    /// The first of `servers` that hands over its bootstrap data. Waits for one, unless waiting cannot help:
    /// every one is of another cluster, rejects the token, or has no managed etcd.
    pub async fn find(servers: &[ServerUrl], token: &Token, supervisor: &Supervisor) -> Result<Self, JoinError> {
        let qualify = |server: ServerUrl| async move {
            let peer = Self::connect(&server, token).await?;
            peer.bootstrap().await.map(|_| peer)
        };
        let hopeless = |error: &JoinError| {
            matches!(error, JoinError::OtherCluster { .. } | JoinError::WrongToken { .. })
                || error.has_status(http::StatusCode::BAD_REQUEST)
        };
        race(&supervisor.board().wait("a server to join"), servers, qualify, hopeless).await
    }

    pub fn server(&self) -> &ServerUrl {
        &self.0.server
    }

    pub async fn bootstrap(&self) -> Result<Bootstrap, JoinError> {
        let json = self.0.get("/v1-k3s/server-bootstrap").await?;
        Bootstrap::from_json(&json).map_err(|error| nonsense(self.server(), "copy of the cluster's keys", error))
    }

    pub async fn config(&self) -> Result<ClusterConfig, JoinError> {
        self.as_agent().await?.get_json("/v1-k3s/config", "configuration").await
    }

    /// `None` if it does not tell.
    pub async fn versions(&self) -> Result<Option<coracle_components::skew::Survey>, JoinError> {
        let agent = self.as_agent().await?;
        super::versions::ask(&agent, Some(&agent.get_json("/v1-k3s/config", "configuration").await?)).await
    }

    /// Fails if another machine has this name. A server admits its own node unasked, so it has to ask before it joins.
    pub async fn check_name(&self, identity: &NodeIdentity) -> Result<(), JoinError> {
        let agent = self.as_agent().await?;
        let head = agent.request(Method::GET, "/v1-k3s/client-kubelet.crt");
        let head = head.header(NAME_HEADER, identity.name.as_str()).header(PASSWORD_HEADER, &identity.password);
        match agent.send(head, Vec::new()).await {
            Err(error) if error.has_status(http::StatusCode::FORBIDDEN) => {
                Err(JoinError::NameTaken { node: identity.name.clone() })
            }
            // There may be no API yet, and then there is no node either.
            _ => Ok(()),
        }
    }

    /// For the agents' routes. Their password is among the bootstrap data.
    async fn as_agent(&self) -> Result<Contact, JoinError> {
        let passwd = self
            .bootstrap()
            .await?
            .passwd()
            .ok_or_else(|| nonsense(self.server(), "password file", "it is incomplete"))?;
        let token = Token { ca_hash: None, credential: coracle_pki::Credential::Password(passwd.agent) };
        let access = Access { token: Some(token), roots: Some(self.0.roots.clone()), user: "node", identity: None };
        Contact::open(self.server(), &access).await
    }

    pub async fn etcd_members(&self) -> Result<Vec<EtcdMember>, JoinError> {
        Ok(self.0.get_json::<Members>("/db/info", "list of members").await?.members)
    }

    /// Has the server save, list, prune or delete snapshots.
    pub async fn snapshots(&self, request: &serde_json::Value) -> Result<serde_json::Value, JoinError> {
        let reply = self.0.send_patiently(self.0.request(Method::POST, "/db/snapshot"), request.to_string().into());
        serde_json::from_slice(&reply.await?).map_err(|error| nonsense(self.server(), "answer about snapshots", error))
    }

    /// Calls a route below `/v1-k3s/cert/`.
    pub async fn certificates(&self, method: Method, route: &str, body: Vec<u8>) -> Result<bytes::Bytes, JoinError> {
        self.0.send_patiently(self.0.request(method, &format!("/v1-k3s/cert/{route}")), body).await
    }

    pub async fn encryption_status<T: serde::de::DeserializeOwned>(&self) -> Result<T, JoinError> {
        self.0.get_json("/v1-k3s/encrypt/status", "status of its encryption").await
    }

    pub async fn configure_encryption(&self, json: Vec<u8>) -> Result<(), JoinError> {
        let reply = self.0.send(self.0.request(Method::PUT, "/v1-k3s/encrypt/config"), json).await;
        reply.map(drop).map_err(|error| self.0.explain(error))
    }

    /// `None` lets the server choose.
    pub async fn rotate_token(&self, new: Option<&str>) -> Result<(), JoinError> {
        let body = serde_json::json!({"newToken": new.unwrap_or_default()}).to_string();
        let reply = self.0.send(self.0.request(Method::PUT, "/v1-k3s/token"), body.into()).await;
        reply.map(drop).map_err(|error| self.0.explain(error))
    }
}
