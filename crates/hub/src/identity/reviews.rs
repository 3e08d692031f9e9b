//! Asks the hub's own kube-apiserver whose a token is, and which clusters someone may use.

use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use k8s_openapi::api::authorization::v1::SubjectAccessReview;
use kube::Api;
use serde_json::json;
use tokio::sync::Semaphore;

use super::User;
use super::cache::Cache;

/// As long as kube-apiserver itself remembers a token. A right that is taken away lasts this long.
const YES: Duration = Duration::from_secs(10);
/// A right that is granted works almost at once.
const NO: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(10);
/// Of each kind, so that strangers with bad tokens hold up nobody who has a certificate.
const AT_ONCE: usize = 64;

pub struct Reviews {
    api: kube::Client,
    /// By the token's hash.
    tokens: Cache<Vec<u8>, Option<Arc<User>>>,
    rights: Cache<(Arc<User>, String), bool>,
    paths: Cache<(Arc<User>, &'static str), bool>,
    token_turns: Semaphore,
    right_turns: Semaphore,
}

impl Reviews {
    pub fn new(api: kube::Client) -> Self {
        let (token_turns, right_turns) = (Semaphore::new(AT_ONCE), Semaphore::new(AT_ONCE));
        Self {
            api,
            tokens: Cache::default(),
            rights: Cache::default(),
            paths: Cache::default(),
            token_turns,
            right_turns,
        }
    }

    /// `None` for a token that is not valid.
    pub async fn owner(&self, token: &str) -> Result<Option<Arc<User>>, String> {
        let key = digest(&SHA256, token.as_bytes()).as_ref().to_vec();
        if let Some(known) = self.tokens.get(&key) {
            return Ok(known);
        }
        let spec = TokenReviewSpec { token: Some(token.to_owned()), audiences: None };
        let status = self.ask(&self.token_turns, TokenReview { spec, ..Default::default() }).await?.status;
        let user = status.filter(|status| status.authenticated == Some(true)).and_then(|status| status.user);
        let user = user.and_then(|user| {
            let name = user.username.filter(|name| !name.is_empty())?;
            Some(Arc::new(User {
                name,
                uid: user.uid,
                groups: user.groups.unwrap_or_default(),
                extra: user.extra.unwrap_or_default(),
            }))
        });
        self.tokens.put(key, user.clone(), if user.is_some() { YES } else { NO });
        Ok(user)
    }

    /// With an empty name: whether they may use every cluster.
    pub async fn may_use(&self, user: &Arc<User>, cluster: &str) -> Result<bool, String> {
        let key = (Arc::clone(user), cluster.to_owned());
        if let Some(known) = self.rights.get(&key) {
            return Ok(known);
        }
        let question =
            json!({"verb": "use", "group": "cluster.kubesphere.io", "resource": "clusters", "name": cluster});
        let allowed = self.allows(user.access_review(question)).await?;
        self.rights.put(key, allowed, if allowed { YES } else { NO });
        Ok(allowed)
    }

    /// Whether they may read a non-resource URL.
    pub async fn may_get(&self, user: &Arc<User>, path: &'static str) -> Result<bool, String> {
        let key = (Arc::clone(user), path);
        if let Some(known) = self.paths.get(&key) {
            return Ok(known);
        }
        let mut review = user.access_review(serde_json::Value::Null);
        review["spec"]["nonResourceAttributes"] = json!({"verb": "get", "path": path});
        let allowed = self.allows(review).await?;
        self.paths.put(key, allowed, if allowed { YES } else { NO });
        Ok(allowed)
    }

    async fn allows(&self, review: serde_json::Value) -> Result<bool, String> {
        let review: SubjectAccessReview = serde_json::from_value(review).map_err(|error| error.to_string())?;
        Ok(self.ask(&self.right_turns, review).await?.status.is_some_and(|status| status.allowed))
    }

    async fn ask<K>(&self, turns: &Semaphore, review: K) -> Result<K, String>
    where
        K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + serde::Serialize + serde::de::DeserializeOwned,
    {
        let asking = async {
            let _turn = turns.acquire().await;
            Api::all(self.api.clone()).create(&Default::default(), &review).await.map_err(coracle_watch::describe)
        };
        tokio::time::timeout(TIMEOUT, Box::pin(asking)).await.unwrap_or_else(|_| Err("it did not answer".to_owned()))
    }
}
