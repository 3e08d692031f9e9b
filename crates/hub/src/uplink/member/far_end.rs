//! The one place that a tunnel leads to: the member's kube-apiserver, or its gateway.

use std::sync::Arc;

use coracle_gateway::proxy::{Failure, Options, TcpDial, Upgrade, Upstream, hop};
use coracle_gateway::{Body, body, status, try_again};
use futures::FutureExt;
use http::header::AUTHORIZATION;
use http::uri::Scheme;
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::sync::watch;
use url::{Position, Url};

use super::dial::{system_roots, unbracketed};
use super::{ApiServer, ConnectorError};

const LARGEST_ANSWER: usize = 64 << 10;

pub struct FarEnd {
    upstream: Upstream,
    /// Goes before every path.
    base: String,
    /// For a gateway, which says nothing of Kubernetes's version to one who has no token.
    beside_gateway: Option<kube::Client>,
    credential: watch::Sender<Credential>,
    renewal_failure: Mutex<Option<String>>,
}

#[derive(Default)]
struct Credential {
    bearer: Option<HeaderValue>,
    refused: bool,
}

impl FarEnd {
    pub fn api_server(api: &ApiServer) -> Result<Self, ConnectorError> {
        let unusable = |cause| ConnectorError::FarEnd { what: "the member's kube-apiserver", cause };
        if api.url.scheme() != "https" {
            return Err(unusable("its address must start with https://, since tokens are sent there".to_owned()));
        }
        Self::new(api, None).map_err(unusable)
    }

    pub fn gateway(url: &Url, client: kube::Client) -> Result<Self, ConnectorError> {
        Self::new(&ApiServer { url: url.clone(), ca: None, server_name: None }, Some(client))
            .map_err(|cause| ConnectorError::FarEnd { what: "the member's gateway", cause })
    }

    fn new(
        ApiServer { url, ca, server_name }: &ApiServer,
        beside_gateway: Option<kube::Client>,
    ) -> Result<Self, String> {
        let bad_address = || "its address must be http[s]://HOST[:PORT][/PATH]".to_owned();
        let (host, port) = url.host_str().zip(url.port_or_known_default()).ok_or_else(bad_address)?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(bad_address());
        }
        let dial = TcpDial::new([format!("{host}:{port}")]);
        let (dial, scheme) = match url.scheme() {
            "http" => (dial, Scheme::HTTP),
            "https" => {
                let tls = match ca {
                    Some(ca) => coracle_pki::tls::client(ca, None).map_err(|error| error.to_string())?,
                    None => system_roots().ok_or("it has no CA, and this machine has no root certificates")?,
                };
                let name = server_name.as_deref().unwrap_or(unbracketed(host)).to_owned();
                (dial.with_tls(&tls, ServerName::try_from(name).map_err(|error| error.to_string())?), Scheme::HTTPS)
            }
            _ => return Err(bad_address()),
        };
        let authority = url[Position::BeforeHost..Position::AfterPort].parse().map_err(|_| bad_address())?;
        let upstream =
            Upstream::with(Arc::new(dial), Options { scheme, authority: Some(authority), ..Options::default() });
        let (base, (credential, renewal_failure)) = (url.path().trim_end_matches('/').to_owned(), Default::default());
        Ok(Self { upstream, base, beside_gateway, credential, renewal_failure })
    }

    pub fn is_gateway(&self) -> bool {
        self.beside_gateway.is_some()
    }

    /// Ends whatever is under way.
    pub fn interrupt(&self) {
        self.upstream.interrupt();
    }

    pub fn set_token(&self, token: &str) -> Result<(), String> {
        let mut bearer = HeaderValue::try_from(format!("Bearer {token}")).or(Err("the API gave a malformed token"))?;
        bearer.set_sensitive(true);
        self.credential.send_replace(Credential { bearer: Some(bearer), refused: false });
        *self.renewal_failure.lock() = None;
        Ok(())
    }

    pub fn set_renewal_failure(&self, cause: String) {
        *self.renewal_failure.lock() = Some(cause);
    }

    /// Returns once the API has refused the present token.
    pub async fn token_refused(&self) {
        let _ = self.credential.subscribe().wait_for(|credential| credential.refused).await;
    }

    pub async fn forward(&self, request: Request<Incoming>) -> Response<Body> {
        let (mut head, content) = request.into_parts();
        if head.method == Method::CONNECT {
            return status(StatusCode::METHOD_NOT_ALLOWED, "a connector leads only to its cluster's API");
        }
        if let Some(upgrade) = Upgrade::take(&mut head) {
            head.extensions.insert(upgrade);
        }
        hop::remove(&mut head.headers);
        let bearer = self.credential.borrow().bearer.clone();
        if bearer.is_none() && !self.is_gateway() {
            return try_again("the connector has no token for its cluster yet");
        }
        // The hub still takes us for a gateway, and so names no caller: they would act as the account itself.
        if !self.is_gateway() && head.headers.contains_key(AUTHORIZATION) {
            return try_again("the connector no longer leads to a gateway, and the hub has yet to learn that");
        }
        match self.send(head, body::boxed(content), bearer.as_ref()).await {
            Ok(response) => match bearer.filter(|_| response.status() == StatusCode::UNAUTHORIZED) {
                Some(bearer) if self.was_refused(&bearer).await => try_again("the connector is renewing its token"),
                _ => response,
            },
            Err(Failure::NotDelivered(cause)) => {
                try_again(&format!("the connector cannot reach {}: {cause}", self.what()))
            }
            Err(Failure::NoAnswer(cause)) => status(
                StatusCode::BAD_GATEWAY,
                &format!("{} gave the connector no answer, but may have acted on the request: {cause}", self.what()),
            ),
        }
    }

    /// A 401 may also be the word of a pod that the API proxies to, which is the caller's to hear.
    async fn was_refused(&self, bearer: &HeaderValue) -> bool {
        matches!(self.ask_version(Some(bearer)).await, Ok((StatusCode::UNAUTHORIZED, _)))
    }

    /// Kubernetes's, or why the far end cannot be used. It waits for a token that has not been refused.
    pub async fn version(&self) -> Result<String, String> {
        let answered = |code, answer: &Value| {
            let message = answer["message"].as_str().map(|message| format!(": {message}")).unwrap_or_default();
            format!("{} answered {code}{message}", self.what())
        };
        if let Some(client) = &self.beside_gateway {
            let (code, answer) = self.ask_version(None).await?;
            if code.is_server_error() {
                return Err(answered(code, &answer));
            }
            let failed = |error| format!("the connector cannot use kube-apiserver: {}", coracle_watch::describe(error));
            return Ok(client.apiserver_version().await.map_err(failed)?.git_version);
        }
        let mut credential = self.credential.subscribe();
        loop {
            let usable = credential.wait_for(|credential| credential.bearer.is_some() && !credential.refused).await;
            let bearer = usable.map_err(|error| error.to_string()).map(|credential| credential.bearer.clone())?;
            match self.ask_version(bearer.as_ref()).await? {
                (StatusCode::UNAUTHORIZED, _) => {}
                (StatusCode::OK, answer) => return Ok(answer["gitVersion"].as_str().unwrap_or_default().to_owned()),
                (code, answer) => return Err(answered(code, &answer)),
            }
        }
    }

    /// Why [`Self::version`] takes so long.
    pub fn explain_silence(&self) -> String {
        let credential = self.credential.borrow();
        let lacks_token = !self.is_gateway() && (credential.bearer.is_none() || credential.refused);
        match self.renewal_failure.lock().as_ref() {
            Some(cause) if lacks_token => format!("the connector has no token for the hub's account: {cause}"),
            None if credential.refused => "kube-apiserver refuses the tokens of the hub's account".to_owned(),
            _ => format!("{} does not answer the connector", self.what()),
        }
    }

    async fn ask_version(&self, bearer: Option<&HeaderValue>) -> Result<(StatusCode, Value), String> {
        let (head, ()) = Request::get("/version").body(()).map_err(|error| error.to_string())?.into_parts();
        let unreachable =
            |cause: &dyn std::fmt::Display| format!("the connector cannot reach {}: {cause}", self.what());
        let response = self.send(head, body::empty(), bearer).await.map_err(|failure| unreachable(&failure))?;
        let code = response.status();
        if code == StatusCode::UNAUTHORIZED {
            self.credential.send_if_modified(|credential| {
                let is_present = bearer.is_some() && credential.bearer.as_ref() == bearer;
                is_present && !std::mem::replace(&mut credential.refused, true)
            });
        }
        let answer = Limited::new(response.into_body(), LARGEST_ANSWER).collect().boxed().await;
        let answer = answer.map_err(|error| unreachable(&error))?.to_bytes();
        Ok((code, serde_json::from_slice(&answer).unwrap_or_default()))
    }

    async fn send(
        &self,
        mut head: request::Parts,
        content: Body,
        bearer: Option<&HeaderValue>,
    ) -> Result<Response<Body>, Failure> {
        if let Some(bearer) = bearer {
            head.headers.insert(AUTHORIZATION, bearer.clone());
        }
        if !self.base.is_empty() {
            let rest = head.uri.path_and_query().map_or("/", |rest| rest.as_str());
            head.uri =
                format!("{}{rest}", self.base).parse().map_err(|error| Failure::NotDelivered(Box::new(error)))?;
        }
        self.upstream.forward(head, content).await
    }

    fn what(&self) -> &'static str {
        if self.is_gateway() { "the gateway" } else { "kube-apiserver" }
    }
}
