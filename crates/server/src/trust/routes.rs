//! `/v1-k3s/cert/*`.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_gateway::{Body, Caller, Routes, body, status};
use coracle_join::{Holdings, STANDING_PATH, Standing};
use coracle_pki::Passwd;
use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::revocation::Revocations;
use coracle_pki::server::Ca;
use futures::future::BoxFuture;
use http::header::{AUTHORIZATION, CONTENT_TYPE};
use http::{HeaderValue, Request, Response, StatusCode, request};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;

use super::Trust;
use super::rollout::Source;

const PREFIX: &str = "/v1-k3s/cert/";
/// Five bundles with their keys.
const LARGEST_BODY: usize = 256 << 10;
const LARGEST_OF_OTHERS: usize = 16 << 10;
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// After this a node asks anew, with the leaves that it has by then.
const LONGEST_WAIT: Duration = Duration::from_secs(3600);

type Refusal = (StatusCode, String);

fn bad_request(error: impl ToString) -> Refusal {
    (StatusCode::BAD_REQUEST, error.to_string())
}

/// k3s's status for a rotation that fails its checks.
fn failure(error: impl std::fmt::Display) -> Refusal {
    (StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}"))
}

impl Routes for Trust {
    fn claims(&self, head: &request::Parts) -> bool {
        let path = head.uri.path();
        // A node that has the new authorities must not be handed the old ones again.
        path.starts_with(PREFIX) || (path.starts_with("/v1-k3s/") && path.ends_with(".crt") && self.is_outdated())
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        Box::pin(async { self.route(request).await.unwrap_or_else(|(code, message)| status(code, &message)) })
    }
}

impl Trust {
    async fn route(&self, request: Request<Incoming>) -> Result<Response<Body>, Refusal> {
        let (head, content) = request.into_parts();
        let is_server = self.has_server_token(&head);
        let limit = if is_server { LARGEST_BODY } else { LARGEST_OF_OTHERS };
        // Before any refusal: some clients lose a reply that comes while they are still sending.
        let content = tokio::time::timeout(BODY_TIMEOUT, Limited::new(content, limit).collect()).await;
        let content = content.ok().and_then(Result::ok).map(|content| content.to_bytes());
        let Some(name) = head.uri.path().strip_prefix(PREFIX) else {
            return Err((StatusCode::SERVICE_UNAVAILABLE, "this server is about to restart with new CAs".into()));
        };
        let is_standing = head.uri.path() == STANDING_PATH;
        if is_standing && node(&head).is_none() {
            return Err((StatusCode::FORBIDDEN, "this route needs a kubelet's certificate".into()));
        }
        if !is_standing && !is_server {
            return Err((StatusCode::UNAUTHORIZED, "this route needs the server token".into()));
        }
        let content = content.ok_or_else(|| bad_request(format!("send the body at once, in at most {limit} bytes")))?;
        let entry = || serde_json::from_slice(&content).map_err(bad_request);
        let mut query = head.uri.query().unwrap_or_default().split('&');
        let force =
            query.any(|pair| matches!(pair.strip_prefix("force="), Some("1" | "t" | "T" | "true" | "True" | "TRUE")));
        match (head.method.as_str(), name) {
            ("POST", "standing") => {
                let holdings: Holdings = serde_json::from_slice(&content).map_err(bad_request)?;
                let standing = self.standing(node(&head).unwrap_or_default(), &holdings).await?;
                return Ok(json(serde_json::to_vec(&standing).map_err(failure)?));
            }
            ("GET", "revoked") => return Ok(json(self.list().to_json())),
            ("PUT", "revoked") => self.revoke(entry()?).await.map_err(failure)?,
            ("DELETE", "revoked") => self.unrevoke(entry()?).await.map_err(failure)?,
            ("PUT", "cacerts") => {
                let given = Bootstrap::from_json(&content).map_err(bad_request)?;
                self.rotate(Source::Given(given), force).await.map_err(failure)?;
            }
            ("PUT", "generate") => self.rotate(Source::Generated, force).await.map_err(failure)?,
            ("PUT", "retire") => self.rotate(Source::Retired, force).await.map_err(failure)?,
            (_, "standing" | "revoked" | "cacerts" | "generate" | "retire") => {
                return Err((StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method".into()));
            }
            _ => return Err((StatusCode::NOT_FOUND, "this server has no such route".into())),
        }
        let mut response = Response::new(body::empty());
        *response.status_mut() = StatusCode::NO_CONTENT;
        Ok(response)
    }

    /// No certificate will do, since an administrator's can be used to get any other.
    fn has_server_token(&self, head: &request::Parts) -> bool {
        let group = || {
            let (scheme, encoded) = head.headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            let decoded = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
            let (user, password) = decoded.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
            self.keyring.passwd().borrow().group_of(user, password)
        };
        group() == Some(Passwd::SERVER_GROUP)
    }

    async fn standing(&self, node: &str, holdings: &Holdings) -> Result<Standing, Refusal> {
        let [server_ca, client_ca] = [Ca::Server, Ca::Client].map(|ca| self.issuer.authority(ca).bundle());
        let judge = |list: &Revocations| holdings.judge(server_ca, client_ca, list);
        let mut list = self.revoked.subscribe();
        if !judge(&self.list()).outdated {
            self.note_node(node).await.map_err(failure)?;
        }
        let news = async {
            // The node will ask again when this server restarts.
            while self.is_outdated() || judge(&self.list()) == Standing::default() {
                if list.changed().await.is_err() {
                    break;
                }
            }
            judge(&self.list())
        };
        Ok(tokio::time::timeout(LONGEST_WAIT, news).await.unwrap_or_default())
    }
}

fn node(head: &request::Parts) -> Option<&str> {
    head.extensions.get::<Caller>()?.identity.as_deref()?.node()
}

fn json(content: Vec<u8>) -> Response<Body> {
    let mut response = Response::new(body::full(content));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
