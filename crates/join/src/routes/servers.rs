//! The routes that only a server's token opens.

use coracle_gateway::{Body, Caller, body};
use futures::future::BoxFuture;
use http::{Method, Response, request};
use serde::{Deserialize, Serialize};

use super::auth::Audience;
use super::{JoinRoutes, Refusal, json, only_reads, reply};

const BOOTSTRAP: &str = "/v1-k3s/server-bootstrap";
const TOKEN: &str = "/v1-k3s/token";
const ENCRYPTION_STATUS: &str = "/v1-k3s/encrypt/status";
const ENCRYPTION_CONFIG: &str = "/v1-k3s/encrypt/config";
const MEMBERS: &str = "/db/info";
const SNAPSHOTS: &str = "/db/snapshot";

/// What the server role does for these routes. An error's text reaches the caller.
pub trait ServerSide: Send + Sync + 'static {
    /// The bootstrap data as JSON, in clear. `Ok(None)` without managed etcd.
    fn bootstrap(&self) -> Result<Option<Vec<u8>>, String>;

    /// `Ok(None)` without managed etcd.
    fn etcd_members(&self) -> BoxFuture<'_, Result<Option<Vec<EtcdMember>>, String>>;

    /// Both the request and the answer are k3s's JSON.
    fn snapshots(&self, _request: bytes::Bytes) -> BoxFuture<'_, Result<serde_json::Value, String>> {
        Box::pin(async { Err("this server keeps no snapshots".to_owned()) })
    }

    /// Agents may ask this too.
    fn versions(&self) -> BoxFuture<'_, Result<coracle_components::skew::Survey, String>> {
        Box::pin(async { Err("this server does not tell its cluster's versions".to_owned()) })
    }

    fn encryption_status(&self) -> BoxFuture<'_, Result<serde_json::Value, String>> {
        Box::pin(async { Err("this server cannot encrypt Secrets".to_owned()) })
    }

    /// Takes the request's body as it came.
    fn configure_encryption<'a>(&'a self, _json: &'a [u8]) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async { Err("this server cannot encrypt Secrets".to_owned()) })
    }

    /// `password` is already taken out of its token, and is random if the caller gave none.
    fn rotate_token(&self, password: String) -> BoxFuture<'_, Result<(), String>>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct EtcdMember {
    #[serde(rename = "ID")]
    pub id: u64,
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    #[serde(rename = "clientURLs")]
    pub client_urls: Vec<String>,
    #[serde(rename = "isLearner")]
    pub is_learner: bool,
}

#[derive(Deserialize)]
struct Rotation {
    #[serde(rename = "newToken")]
    new_token: Option<String>,
}

pub(super) fn claims(path: &str) -> bool {
    matches!(path, BOOTSTRAP | ENCRYPTION_STATUS | ENCRYPTION_CONFIG | TOKEN | MEMBERS | SNAPSHOTS)
}

impl JoinRoutes {
    pub(super) async fn for_servers(
        &self,
        head: &request::Parts,
        content: bytes::Bytes,
    ) -> Result<Response<Body>, Refusal> {
        let path = head.uri.path();
        let is_local =
            head.extensions.get::<Caller>().is_some_and(|caller| caller.address.ip().to_canonical().is_loopback());
        if !(path == MEMBERS && is_local) {
            self.authorize(head, Audience::Servers).await?;
        }
        if path == SNAPSHOTS {
            if head.method != Method::POST {
                return Err(Refusal::new(http::StatusCode::METHOD_NOT_ALLOWED, "this route takes POST"));
            }
            return Ok(json(&self.servers.snapshots(content).await.map_err(Refusal::bad_request)?));
        }
        if path == TOKEN {
            if head.method != Method::PUT {
                return Err(Refusal::new(http::StatusCode::METHOD_NOT_ALLOWED, "this route takes PUT"));
            }
            self.servers.rotate_token(new_password(&content)?).await.map_err(Refusal::unavailable)?;
            return Ok(Response::new(body::empty()));
        }
        if path == ENCRYPTION_CONFIG {
            if head.method != Method::PUT {
                return Err(Refusal::new(http::StatusCode::METHOD_NOT_ALLOWED, "this route takes PUT"));
            }
            self.servers.configure_encryption(&content).await.map_err(Refusal::bad_request)?;
            return Ok(Response::new(body::empty()));
        }
        only_reads(head)?;
        if path == ENCRYPTION_STATUS {
            return Ok(json(&self.servers.encryption_status().await.map_err(Refusal::unavailable)?));
        }
        let answer = match path {
            BOOTSTRAP => self.servers.bootstrap().map(|data| data.map(|data| reply("application/json", data))),
            _ => self
                .servers
                .etcd_members()
                .await
                .map(|list| list.map(|members| json(&serde_json::json!({"members": members})))),
        };
        answer.map_err(Refusal::unavailable)?.ok_or_else(|| {
            Refusal::bad_request(
                "this server has no managed etcd, so no other server can join through it; start the first server with \
                 --cluster-init, or give every server the same --datastore-endpoint",
            )
        })
    }
}

fn new_password(body: &[u8]) -> Result<String, Refusal> {
    let rotation: Rotation =
        serde_json::from_slice(body).map_err(|_| Refusal::bad_request(r#"send {"newToken": "…"}"#))?;
    let Some(text) = rotation.new_token.filter(|text| !text.is_empty()) else {
        return Ok(coracle_pki::random_hex::<16>());
    };
    let token: coracle_pki::Token =
        text.parse().map_err(|error| Refusal::bad_request(format!("the new token: {error}")))?;
    let password = token.password().map(str::to_owned);
    password.ok_or_else(|| Refusal::bad_request("the new token has the form of a bootstrap token; choose another"))
}
