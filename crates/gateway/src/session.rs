//! Answers the requests of one connection.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use http::header::UPGRADE;
use http::{Method, Request, Response, StatusCode, Version, request};
use http_body::Body as _;
use hyper::body::Incoming;
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio_util::sync::CancellationToken;

use crate::gateway::Door;
use crate::identity::{self, Judgement, Verdict, Verified};
use crate::proxy::{Failure, Upgrade};
use crate::status::{status, try_again};
use crate::strangers::Seat;
use crate::{Aggregated, Body, Caller, Credentials, OwnApi, body, headers, pace};

/// A kubelet that started without an API reports its node as soon as it has registered again, and as not Ready if
/// its CSI set-up, which waited for the API too, is not done. That takes running pods out of their Services for 10 s.
const KUBELET_HEAD_START: Duration = Duration::from_millis(1500);

pub struct Session {
    door: Arc<Door>,
    pub address: SocketAddr,
    presented: Vec<CertificateDer<'static>>,
    /// At the handshake. A later revocation breaks the connection instead.
    is_revoked: bool,
    /// The last judgement of `presented`, and the credentials that it was made under.
    judged: Mutex<Option<(Arc<Credentials>, Judgement)>>,
    /// The same under the CAs of proxies.
    judged_as_proxy: Mutex<Option<Judgement>>,
    upgrading: AtomicBool,
    pub seat: Seat,
    /// Cancelled when the caller had better connect anew.
    pub spent: CancellationToken,
}

impl Session {
    pub fn new(
        door: Arc<Door>,
        address: SocketAddr,
        presented: Vec<CertificateDer<'static>>,
        is_revoked: bool,
        seat: Seat,
    ) -> Self {
        let (judged, judged_as_proxy, upgrading, spent) = Default::default();
        Self { door, address, presented, is_revoked, judged, judged_as_proxy, upgrading, seat, spent }
    }

    pub fn is_upgrading(&self) -> bool {
        self.upgrading.load(Relaxed)
    }

    pub fn certificate_expiry(&self) -> Option<i64> {
        match self.verdict() {
            Verdict::Verified(verified) => Some(verified.expires),
            _ => None,
        }
    }

    /// Signatures are checked again only when the CAs change, or the clock passes some certificate's start or end.
    fn verdict(&self) -> Verdict {
        if self.presented.is_empty() || self.is_revoked {
            return Verdict::Absent;
        }
        let config = &self.door.shared.config;
        let (credentials, now) = (config.credentials.borrow().clone(), unix_now());
        let mut judged = self.judged.lock();
        judged.take_if(|(under, judgement)| !Arc::ptr_eq(under, &credentials) || !judgement.stands.contains(&now));
        let (_, judgement) = judged.get_or_insert_with(|| {
            let judgement = identity::judge(&self.presented, &credentials.client_cas, &config.policy, now);
            if matches!(judgement.verdict, Verdict::Verified(_)) {
                self.seat.prove();
            }
            (credentials, judgement)
        });
        judgement.verdict.clone()
    }

    /// The aggregated API, if the caller is a kube-apiserver that acts as a proxy.
    fn aggregated(&self, verified: Option<&Verified>) -> Option<&Aggregated> {
        let shared = &self.door.shared;
        let api = shared.aggregated.as_ref()?;
        if self.presented.is_empty() || verified.is_some_and(|known| known.identity.user != api.proxy_name) {
            return None;
        }
        let (mut judged, now) = (self.judged_as_proxy.lock(), unix_now());
        judged.take_if(|judgement| !judgement.stands.contains(&now));
        let judge = || identity::judge(&self.presented, &api.proxy_cas, &shared.config.policy, now);
        let verdict = &judged.get_or_insert_with(judge).verdict;
        matches!(verdict, Verdict::Verified(proxy) if proxy.identity.user == api.proxy_name).then_some(api)
    }

    pub async fn answer(self: &Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let busy = (!self.seat.is_proven()).then(|| self.seat.busy());
        let is_http2 = request.version() == Version::HTTP_2;
        self.upgrading.store(request.headers().contains_key(UPGRADE), Relaxed);

        let response = match self.verdict() {
            _ if self.is_revoked => status(StatusCode::UNAUTHORIZED, coracle_pki::revocation::REFUSAL),
            Verdict::Unfit(unfit) => status(StatusCode::UNAUTHORIZED, &unfit.to_string()),
            Verdict::Verified(verified) => self.route(request, Some(&verified)).await,
            Verdict::Absent => self.route(request, None).await,
        };

        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            self.upgrading.store(false, Relaxed);
        }
        // The caller may have a better certificate by now, which it can show only in a new handshake.
        let certificate_failed = response.status() == StatusCode::UNAUTHORIZED && !self.presented.is_empty();
        if certificate_failed || (is_http2 && fastrand::f64() < self.door.shared.config.policy.goaway_chance) {
            self.spent.cancel();
        }
        match busy {
            Some(busy) => response.map(|content| body::holding(content, busy)),
            None => response,
        }
    }

    async fn route(self: &Arc<Self>, request: Request<Incoming>, verified: Option<&Verified>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        if let Some(api) = self.aggregated(verified).filter(|api| api.routes.claims(&head)) {
            self.seat.prove();
            return api.routes.handle(Request::from_parts(head, body)).await;
        }
        let Some(routes) = self.door.routes.iter().find(|routes| routes.claims(&head)) else {
            return self.forward(head, self.paced(body::boxed(body)), verified, &self.door.shutdown).await;
        };
        headers::remove_claims(&mut head.headers, &self.door.shared.config.policy);
        let identity = verified.map(|verified| verified.identity.clone());
        head.extensions.insert(Caller { address: self.address, identity });
        head.extensions.insert(OwnApi(Arc::clone(self)));
        routes.handle(Request::from_parts(head, body)).await
    }

    fn paced(self: &Arc<Self>, body: Body) -> Body {
        if self.seat.is_proven() || body.is_end_stream() {
            return body;
        }
        let session = self.clone();
        pace::paced(body, self.door.shared.config.limits.body_timeout, move || session.seat.evict_unless_proven())
    }

    pub async fn forward_as_caller(
        &self,
        head: request::Parts,
        body: Body,
        stop: &CancellationToken,
    ) -> Response<Body> {
        match self.verdict() {
            Verdict::Unfit(unfit) => status(StatusCode::UNAUTHORIZED, &unfit.to_string()),
            Verdict::Verified(verified) => self.forward(head, body, Some(&verified), stop).await,
            Verdict::Absent => self.forward(head, body, None, stop).await,
        }
    }

    async fn forward(
        &self,
        mut head: request::Parts,
        body: Body,
        verified: Option<&Verified>,
        stop: &CancellationToken,
    ) -> Response<Body> {
        let shared = &self.door.shared;
        if head.method == Method::CONNECT {
            return status(StatusCode::METHOD_NOT_ALLOWED, "this is a Kubernetes API server, not a forward proxy");
        }
        let is_held_registration = head.method == Method::POST
            && head.uri.path() == "/api/v1/nodes"
            && verified.is_some_and(|known| known.identity.user.starts_with("system:node:"))
            && !*shared.config.ready.borrow();
        if shared.config.upstream.is_some() && !shared.becomes_ready(verified.is_some()).await {
            return try_again("kube-apiserver is not ready; `coracle status` on the server says what it waits for");
        }
        let generation = shared.generation();
        let Some(lanes) = &generation.lanes else {
            return try_again("this server runs no kube-apiserver; use one that does");
        };

        let upgrade = Upgrade::take(&mut head);
        let identity = verified.map(|verified| &verified.headers);
        headers::rewrite(&mut head.headers, &shared.config.policy, self.address.ip(), identity);
        let has_token = headers::has_bearer_token(&head.headers);
        let (upstream, is_known) = match verified {
            Some(_) => (&lanes.certified, true),
            None if has_token && self.seat.is_proven() => (&lanes.proven, true),
            None => (&lanes.unproven, false),
        };
        let outcome = match upgrade {
            Some(upgrade) => Box::pin(upstream.upgrade(head, body, upgrade, stop.clone())).await,
            None if is_known && ends_soon(&head.uri) => upstream.send_brief(head, body).await,
            None => upstream.send(head, body).await,
        };

        match outcome {
            Ok(response) => {
                if is_held_registration && response.status() == StatusCode::CONFLICT {
                    tokio::time::sleep(KUBELET_HEAD_START).await;
                }
                if has_token && follows_authentication(response.status()) {
                    self.seat.prove();
                }
                response
            }
            Err(Failure::NotDelivered(cause)) => try_again(&format!("cannot reach kube-apiserver: {cause}")),
            Err(Failure::NoAnswer(cause)) => status(
                StatusCode::BAD_GATEWAY,
                &format!("kube-apiserver gave no answer, but may have acted on the request: {cause}"),
            ),
        }
    }
}

/// A guess, on which only speed depends.
fn ends_soon(uri: &http::Uri) -> bool {
    let (path, query) = (uri.path(), uri.query().unwrap_or_default());
    path.starts_with("/api")
        && !path.split('/').any(|segment| segment == "watch" || segment == "proxy")
        && !query.split('&').any(|pair| pair.starts_with("watch=") || pair.starts_with("follow="))
}

fn follows_authentication(status: StatusCode) -> bool {
    status.is_success() || status == StatusCode::FORBIDDEN || status == StatusCode::NOT_FOUND
}

pub fn unix_now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs().cast_signed())
}
