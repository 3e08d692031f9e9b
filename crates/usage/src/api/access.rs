//! Asks kube-apiserver whether the user whom it names may read these metrics.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use coracle_watch::describe;
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::Refusal;
use super::query::Query;
use crate::{GROUP, VERSION};

/// A right that is taken away lasts this long. A refusal is not kept: kube-apiserver refuses first.
const REMEMBERED: Duration = Duration::from_secs(10);
const MOST_REMEMBERED: usize = 1000;
const REVIEWS: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

pub(super) struct Access {
    client: kube::Client,
    /// By the review's hash.
    allowed: Mutex<HashMap<String, Instant>>,
}

impl Access {
    pub(super) fn new(client: kube::Client) -> Self {
        Self { client, allowed: Mutex::default() }
    }

    pub(super) async fn check(&self, headers: &HeaderMap, query: &Query) -> Result<(), Refusal> {
        let review = review(headers, query).ok_or((StatusCode::UNAUTHORIZED, "Unauthorized".to_owned()))?;
        let key = coracle_pki::sha256_hex(review.to_string().as_bytes());
        if self.allowed.lock().get(&key).is_some_and(|at| at.elapsed() < REMEMBERED) {
            return Ok(());
        }
        let failed = |error| (StatusCode::SERVICE_UNAVAILABLE, format!("cannot review access: {}", describe(error)));
        let answer = coracle_addon::send(&self.client, Method::POST, REVIEWS, Some(&review)).await.map_err(failed)?;
        if answer["status"]["allowed"] != true {
            let (spec, resource) = (&review["spec"], query.resource.plural());
            let (user, verb) = (&spec["user"], spec["resourceAttributes"]["verb"].as_str().unwrap_or_default());
            return Err((StatusCode::FORBIDDEN, format!("user {user} may not {verb} {resource}.{GROUP} here")));
        }
        let mut allowed = self.allowed.lock();
        allowed.retain(|_, at| at.elapsed() < REMEMBERED);
        if allowed.len() < MOST_REMEMBERED {
            allowed.insert(key, Instant::now());
        }
        Ok(())
    }
}

fn review(headers: &HeaderMap, query: &Query) -> Option<Value> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).into_owned();
    let mut extra = BTreeMap::<_, Vec<_>>::new();
    for (name, value) in headers {
        if let Some(key) = name.as_str().strip_prefix("x-remote-extra-") {
            extra.entry(percent_encoding::percent_decode_str(key).decode_utf8_lossy()).or_default().push(text(value));
        }
    }
    Some(json!({"spec": {
        "user": headers.get("x-remote-user").map(text).filter(|user| !user.is_empty())?,
        "uid": headers.get("x-remote-uid").map(text),
        "groups": headers.get_all("x-remote-group").iter().map(text).collect::<Vec<_>>(),
        "extra": extra,
        "resourceAttributes": {
            "verb": if query.name.is_some() { "get" } else { "list" },
            "group": GROUP, "version": VERSION, "resource": query.resource.plural(),
            "namespace": query.namespace, "name": query.only_name(),
        },
    }}))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_review_is_about_the_whole_user_and_the_very_request() {
        let mut headers = HeaderMap::new();
        let path = "/apis/metrics.k8s.io/v1beta1/namespaces/shop/pods/web";
        let query = Query::parse(&path.parse().unwrap(), &headers).unwrap();
        assert_eq!(review(&headers, &query), None);
        for (name, value) in [("user", "zoë"), ("group", "a"), ("group", "b"), ("extra-example.com%2fscope", "x")] {
            let name: http::HeaderName = format!("x-remote-{name}").parse().unwrap();
            headers.append(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
        }
        let wanted = json!({
            "user": "zoë", "uid": null, "groups": ["a", "b"], "extra": {"example.com/scope": ["x"]},
            "resourceAttributes": {
                "verb": "get", "group": "metrics.k8s.io", "version": "v1beta1", "resource": "pods",
                "namespace": "shop", "name": "web",
            },
        });
        assert_eq!(review(&headers, &query).unwrap()["spec"], wanted);
    }
}
