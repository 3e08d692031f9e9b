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

use super::JoinError;
use crate::PREFIX;

const TIMEOUT: Duration = Duration::from_secs(10);
const LARGEST_REPLY: usize = 1 << 20;

#[derive(Clone)]
pub(super) struct Contact {
    pub(super) server: ServerUrl,
    roots: String,
    credential: Credential,
    client: Https,
}

impl Contact {
    /// Fetches the server's CA with no credential, and holds it against the token's hash.
    pub(super) async fn open(server: &ServerUrl, token: &Token) -> Result<Self, JoinError> {
        let anonymous = coracle_watch::https(tls::unverified_client()?);
        let bundle = send(&anonymous, server, head(server, Method::GET, "/cacerts"), Vec::new()).await?;
        let chain = Chain::parse(&bundle).map_err(|error| nonsense(server, "CA", error))?;
        let roots = match &token.ca_hash {
            Some(hash) => hash.vouched(&bundle).ok_or_else(|| JoinError::OtherCluster { server: server.clone() })?,
            None => chain.pem(),
        };
        let client = coracle_watch::https(tls::client(roots.as_bytes(), None)?);
        Ok(Self { server: server.clone(), roots, credential: token.credential.clone(), client })
    }

    /// The same server, called with a certificate as well as the token, which may have expired by now.
    pub(super) fn presenting(&self, identity: Option<Pair>) -> Result<Self, JoinError> {
        Ok(Self { client: coracle_watch::https(tls::client(self.roots.as_bytes(), identity)?), ..self.clone() })
    }

    pub(super) fn request(&self, method: Method, route: &str) -> request::Builder {
        let authorization = match &self.credential {
            Credential::Password(password) => format!("Basic {}", STANDARD.encode(format!("node:{password}"))),
            Credential::Bootstrap(token) => format!("Bearer {}", token.reveal()),
        };
        head(&self.server, method, &format!("{PREFIX}{route}")).header(AUTHORIZATION, authorization)
    }

    pub(super) async fn get(&self, route: &str) -> Result<Bytes, JoinError> {
        self.send(self.request(Method::GET, route), Vec::new()).await.map_err(|error| self.explain(error))
    }

    pub(super) async fn send(&self, request: request::Builder, body: Vec<u8>) -> Result<Bytes, JoinError> {
        send(&self.client, &self.server, request, body).await
    }

    /// Turns a bare 401 into what it means for this kind of token.
    pub(super) fn explain(&self, error: JoinError) -> JoinError {
        let server = self.server.clone();
        match &self.credential {
            _ if !error.has_status(StatusCode::UNAUTHORIZED) => error,
            Credential::Password(_) => JoinError::WrongToken { server },
            Credential::Bootstrap(token) => JoinError::ExpiredToken { server, id: token.id.clone() },
        }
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
    let exchange = async {
        let request = request.body(Full::from(body)).map_err(|error| JoinError::from_transport(server, &error))?;
        let response = client.request(request).await.map_err(|error| JoinError::from_transport(server, &error))?;
        let status = response.status();
        let body = Limited::new(response.into_body(), LARGEST_REPLY).collect().await;
        let body = body.map_err(|error| JoinError::from_transport(server, &*error))?.to_bytes();
        if status.is_success() {
            Ok(body)
        } else {
            Err(JoinError::Refused { server: server.clone(), status, message: message(&body) })
        }
    };
    let silent =
        || JoinError::Unreachable { server: server.clone(), cause: format!("no answer in {} s", TIMEOUT.as_secs()) };
    tokio::time::timeout(TIMEOUT, exchange).await.map_err(|_| silent())?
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
