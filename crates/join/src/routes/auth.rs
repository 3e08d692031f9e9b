//! Who may call a supervisor route: by the token's password, a client certificate, or a bearer token
//! that kube-apiserver accepts. One good credential is enough.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_gateway::{Caller, Identity};
use coracle_pki::Passwd;
use http::header::AUTHORIZATION;
use http::{StatusCode, request};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::Api;
use tokio::sync::Semaphore;

use super::{JoinRoutes, Refusal};

/// Anyone can cause a review, and each takes a connection to kube-apiserver.
const REVIEWS_AT_ONCE: usize = 64;
static REVIEW_TURNS: Semaphore = Semaphore::const_new(REVIEWS_AT_ONCE);

#[derive(Clone, Copy)]
pub(super) enum Audience {
    Agents,
    Servers,
}

impl Audience {
    fn groups(self) -> &'static [&'static str] {
        match self {
            Self::Agents => &[Passwd::AGENT_GROUP, "system:nodes", "system:bootstrappers"],
            Self::Servers => &[Passwd::SERVER_GROUP],
        }
    }

    fn admits(self, groups: &[String]) -> bool {
        groups.iter().any(|group| self.groups().contains(&group.as_str()))
    }
}

pub(super) fn certified(head: &request::Parts) -> Option<&Identity> {
    head.extensions.get::<Caller>()?.identity.as_deref()
}

/// The node whose kubelet certificate the caller presented.
pub(super) fn certified_node(head: &request::Parts) -> Option<&str> {
    certified(head)?.node()
}

impl JoinRoutes {
    pub(super) async fn authorize(&self, head: &request::Parts, audience: Audience) -> Result<(), Refusal> {
        if certified(head).is_some_and(|identity| audience.admits(&identity.groups)) {
            return Ok(());
        }
        let groups = match head.headers.get(AUTHORIZATION) {
            Some(header) => self.groups_of(header.to_str().unwrap_or_default()).await?,
            None => Vec::new(),
        };
        if audience.admits(&groups) {
            return Ok(());
        }
        let needed = audience.groups().join(", ");
        Err(Refusal::new(
            StatusCode::FORBIDDEN,
            format!("this route needs a token or certificate of one of the groups {needed}"),
        ))
    }

    async fn groups_of(&self, authorization: &str) -> Result<Vec<String>, Refusal> {
        let (scheme, value) = authorization.split_once(' ').unwrap_or_default();
        let groups = match scheme.to_ascii_lowercase().as_str() {
            "basic" => self.basic(value.trim()).map(|group| vec![group.to_owned()]),
            "bearer" => self.review(value.trim()).await?,
            _ => None,
        };
        groups.ok_or_else(|| Refusal::new(StatusCode::UNAUTHORIZED, "the token is not valid"))
    }

    fn basic(&self, encoded: &str) -> Option<&'static str> {
        let decoded = String::from_utf8(STANDARD.decode(encoded).ok()?).ok()?;
        let (user, password) = decoded.split_once(':')?;
        self.passwd.borrow().group_of(user, password)
    }

    async fn review(&self, token: &str) -> Result<Option<Vec<String>>, Refusal> {
        if !*self.api_ready.borrow() {
            return Err(Refusal::api_not_ready());
        }
        review(self.api.clone(), token).await
    }
}

async fn review(api: kube::Client, token: &str) -> Result<Option<Vec<String>>, Refusal> {
    let _turn = REVIEW_TURNS.acquire().await;
    let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
    let review = TokenReview { spec, ..Default::default() };
    let status = Api::all(api).create(&Default::default(), &review).await?.status.unwrap_or_default();
    Ok((status.authenticated == Some(true)).then(|| status.user.and_then(|user| user.groups).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_of_wrong_tokens_reaches_kube_apiserver_a_few_at_a_time() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let api = tower::service_fn(|_: http::Request<kube::client::Body>| async {
            assert!(RUNNING.fetch_add(1, SeqCst) < REVIEWS_AT_ONCE);
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
            RUNNING.fetch_sub(1, SeqCst);
            let refusal = serde_json::to_vec(&TokenReview::default()).unwrap();
            Ok::<_, Infallible>(http::Response::new(kube::client::Body::from(refusal)))
        });
        let api = kube::Client::new(api, "default");
        let answers = futures::future::join_all((0..200).map(|_| review(api.clone(), "wrong"))).await;
        assert!(answers.into_iter().all(|groups| groups.unwrap().is_none()));
    }
}
