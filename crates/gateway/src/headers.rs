//! Which headers stop at the gateway, and which it adds.

use std::net::IpAddr;

use http::header::{AUTHORIZATION, CONTENT_LENGTH, FORWARDED, HOST};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::Policy;
use crate::proxy::hop;

const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");

/// Removes whatever a caller says about who or where it is.
pub fn remove_claims(headers: &mut HeaderMap, policy: &Policy) {
    let is_claim = |name: &&HeaderName| {
        is_forwarding(name)
            || name.as_str().starts_with("x-remote-")
            || policy.identity_headers.contains(name)
            || policy.identity_prefixes.iter().any(|prefix| name.as_str().starts_with(prefix.as_str()))
    };
    for name in headers.keys().filter(is_claim).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}

/// Makes a caller's headers into those for kube-apiserver. Ours come last, so `Connection` cannot name them away.
pub fn rewrite(headers: &mut HeaderMap, policy: &Policy, address: IpAddr, identity: Option<&HeaderMap>) {
    hop::remove(headers);
    remove_claims(headers, policy);
    if let Ok(address) = HeaderValue::try_from(address.to_string()) {
        headers.insert(FORWARDED_FOR, address);
    }
    if let Some(identity) = identity {
        // A certificate wins over a token, and must still if kube-apiserver ever doubts the gateway's own.
        headers.remove(AUTHORIZATION);
        for (name, value) in identity {
            headers.append(name, value.clone());
        }
    }
}

/// Whether kube-apiserver will find a token here, and so answer 401 unless it is good.
pub fn has_bearer_token(headers: &HeaderMap) -> bool {
    let mut words = headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()).unwrap_or("").trim().split(' ');
    words.next().is_some_and(|scheme| scheme.eq_ignore_ascii_case("bearer"))
        && words.next().is_some_and(|token| !token.is_empty())
}

pub fn has_another_meaning(name: &HeaderName) -> bool {
    hop::NAMES.contains(name) || [AUTHORIZATION, CONTENT_LENGTH, HOST, FORWARDED_FOR].contains(name)
}

fn is_forwarding(name: &HeaderName) -> bool {
    name == FORWARDED || name == "x-real-ip" || name.as_str().starts_with("x-forwarded-")
}
