//! A server whose CA has been checked, and requests to it.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use coracle_config::ServerUrl;
use coracle_pki::{Chain, Credential, Pair, Token, tls};
use coracle_watch::Https;
use http::header::AUTHORIZATION;
use http::{Method, Request, StatusCode, request};
use http_body_util::{BodyExt, Full, Limited};
use serde::de::DeserializeOwned;

use super::JoinError;

const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_REPLY: usize = 1 << 20;
/// The same two, for work such as sending a snapshot to S3 or listing thousands.
const LONG_WORK: (Duration, usize) = (Duration::from_hours(1), 64 << 20);

/// Whom to believe, and who to be.
#[derive(Clone)]
pub(super) struct Access {
    pub(super) token: Option<Token>,
    /// CAs that are known already. Without them the server's own are taken, if the token's hash agrees.
    pub(super) roots: Option<Vec<u8>>,
    /// Sent with a password, whatever user the token names.
    pub(super) user: &'static str,
    /// Presented beside the token, which may have expired by now.
    pub(super) identity: Option<Pair>,
}

#[derive(Clone)]
pub(super) struct Contact {
    pub(super) server: ServerUrl,
    pub(super) roots: Vec<u8>,
    access: Access,
    client: Https,
}

impl Contact {
    /// Sends no credential.
    pub(super) async fn open(server: &ServerUrl, access: &Access) -> Result<Self, JoinError> {
        let hash = access.token.as_ref().and_then(|token| token.ca_hash.as_ref());
        let mut roots = access.roots.clone();
        if hash.is_some() || roots.is_none() {
            let anonymous = coracle_watch::https(tls::unverified_client()?);
            let bundle = send(&anonymous, server, head(server, Method::GET, "/cacerts"), Vec::new()).await?;
            let chain = Chain::parse(&bundle).map_err(|error| nonsense(server, "CA", error))?;
            let offered = match hash {
                Some(hash) => {
                    hash.vouched(&bundle).ok_or_else(|| JoinError::OtherCluster { server: server.clone() })?
                }
                None => chain.pem(),
            };
            roots.get_or_insert(offered.into_bytes());
        }
        Self::new(server.clone(), roots.unwrap_or_default(), access.clone())
    }

    fn new(server: ServerUrl, roots: Vec<u8>, access: Access) -> Result<Self, JoinError> {
        Ok(Self { client: coracle_watch::https(tls::client(&roots, access.identity.clone())?), server, roots, access })
    }

    /// The same server, called with the token alone, if there is one.
    pub(super) fn without_certificate(&self) -> Result<Self, JoinError> {
        if self.access.token.is_none() {
            return Err(JoinError::NeedsToken { server: self.server.clone() });
        }
        Self::new(self.server.clone(), self.roots.clone(), Access { identity: None, ..self.access.clone() })
    }

    pub(super) fn request(&self, method: Method, path: &str) -> request::Builder {
        let head = head(&self.server, method, path);
        match self.credential() {
            Some(Credential::Password(password)) => head.header(
                AUTHORIZATION,
                format!("Basic {}", STANDARD.encode(format!("{}:{password}", self.access.user))),
            ),
            Some(Credential::Bootstrap(token)) => head.header(AUTHORIZATION, format!("Bearer {}", token.reveal())),
            None => head,
        }
    }

    pub(super) async fn get(&self, path: &str) -> Result<Bytes, JoinError> {
        self.send(self.request(Method::GET, path), Vec::new()).await.map_err(|error| self.explain(error))
    }

    pub(super) async fn get_json<T: DeserializeOwned>(&self, path: &str, what: &'static str) -> Result<T, JoinError> {
        serde_json::from_slice(&self.get(path).await?).map_err(|error| nonsense(&self.server, what, error))
    }

    pub(super) async fn send(&self, request: request::Builder, body: Vec<u8>) -> Result<Bytes, JoinError> {
        send(&self.client, &self.server, request, body).await
    }

    pub(super) async fn send_patiently(&self, request: request::Builder, body: Vec<u8>) -> Result<Bytes, JoinError> {
        send_within(&self.client, &self.server, request, body, LONG_WORK).await.map_err(|error| self.explain(error))
    }

    /// Turns a bare refusal into what it means for this kind of token.
    pub(super) fn explain(&self, error: JoinError) -> JoinError {
        let (server, rejected) = (self.server.clone(), error.has_status(StatusCode::UNAUTHORIZED));
        match self.credential() {
            _ if error.is_revocation() => error,
            Some(Credential::Password(_)) if rejected => JoinError::WrongToken {
                server,
                file: if self.access.user == "server" { "token" } else { "agent-token" },
            },
            Some(Credential::Bootstrap(token)) if rejected => JoinError::ExpiredToken { server, id: token.id.clone() },
            None if rejected => JoinError::NeedsToken { server },
            _ => error,
        }
    }

    pub(super) fn ca_hash(&self) -> Option<&coracle_pki::CaHash> {
        self.access.token.as_ref()?.ca_hash.as_ref()
    }

    fn credential(&self) -> Option<&Credential> {
        self.access.token.as_ref().map(|token| &token.credential)
    }
}

pub(super) fn nonsense(server: &ServerUrl, what: &'static str, cause: impl ToString) -> JoinError {
    JoinError::Nonsense { server: server.clone(), what, cause: cause.to_string() }
}

fn head(server: &ServerUrl, method: Method, path: &str) -> request::Builder {
    Request::builder().method(method).uri(format!("https://{}{path}", server.authority()))
}

async fn send(
    client: &Https,
    server: &ServerUrl,
    request: request::Builder,
    body: Vec<u8>,
) -> Result<Bytes, JoinError> {
    send_within(client, server, request, body, (TIMEOUT, LARGEST_REPLY)).await
}

async fn send_within(
    client: &Https,
    server: &ServerUrl,
    request: request::Builder,
    body: Vec<u8>,
    (patience, largest_reply): (Duration, usize),
) -> Result<Bytes, JoinError> {
    let exchange = async {
        let request = request.body(Full::from(body)).map_err(|error| JoinError::from_transport(server, &error))?;
        let response = client.request(request).await.map_err(|error| JoinError::from_transport(server, &error))?;
        let status = response.status();
        let body = Limited::new(response.into_body(), largest_reply).collect().await;
        let body = body.map_err(|error| JoinError::from_transport(server, &*error))?.to_bytes();
        if status.is_success() {
            Ok(body)
        } else {
            Err(JoinError::Refused { server: server.clone(), status, message: message(&body) })
        }
    };
    let silent =
        || JoinError::Unreachable { server: server.clone(), cause: format!("no answer in {} s", patience.as_secs()) };
    tokio::time::timeout(patience, exchange).await.map_err(|_| silent())?
}

/// The message of a `Status`, or the start of whatever else came, made safe to print.
fn message(body: &[u8]) -> String {
    let status = serde_json::from_slice::<serde_json::Value>(body).ok();
    let text = status
        .as_ref()
        .and_then(|status| status["message"].as_str())
        .map_or_else(|| String::from_utf8_lossy(body), Into::into);
    text.trim().chars().filter(|letter| !letter.is_control()).take(300).collect()
}
