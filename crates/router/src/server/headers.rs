//! Tells a backend who is calling, and keeps callers from saying so themselves.

use std::cell::RefCell;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::rc::Rc;

use bytes::Bytes;
use coracle_gateway::proxy::hop;
use http::header::{COOKIE, FORWARDED, HOST};
use http::{HeaderMap, HeaderName, HeaderValue, Version, request};

use crate::limits;

const FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");
/// RFC 8586. `Via` would make some backends stop compressing.
const LOOP: HeaderName = HeaderName::from_static("cdn-loop");
const OUR_MARK: &str = "coracle";

/// Where the requests of one connection come from.
pub struct Origin {
    pub secure: bool,
    caller: IpAddr,
    local: SocketAddr,
    /// Most connections ask for one host only.
    latest: RefCell<Option<Rc<Site>>>,
}

/// The host that a request asks for, and the headers that follow from it.
pub struct Site {
    /// In lower case, without a port or a last dot.
    pub name: String,
    host: HeaderValue,
    caller: HeaderValue,
    scheme: HeaderValue,
    port: HeaderValue,
    forwarded: HeaderValue,
}

impl Origin {
    pub fn new(caller: IpAddr, local: SocketAddr, secure: bool) -> Self {
        let local = SocketAddr::new(local.ip().to_canonical(), local.port());
        Self { secure, caller, local, latest: RefCell::new(None) }
    }

    /// `None` unless the request names one valid host.
    pub fn site(&self, head: &request::Parts) -> Option<Rc<Site>> {
        let mut headers = head.headers.get_all(HOST).iter();
        let host = match (head.uri.authority(), headers.next(), headers.next()) {
            (_, _, Some(_)) => return None,
            (Some(authority), ..) => authority.as_str().as_bytes(),
            (None, Some(host), _) => host.as_bytes(),
            (None, None, _) if head.version == Version::HTTP_10 => return self.new_site(&self.local.to_string()),
            (None, None, _) => return None,
        };
        let mut latest = self.latest.borrow_mut();
        if latest.as_ref().is_none_or(|site| site.host != *host) {
            *latest = self.new_site(str::from_utf8(host).ok()?);
        }
        latest.clone()
    }

    fn new_site(&self, host: &str) -> Option<Rc<Site>> {
        let value = |text: String| HeaderValue::from_maybe_shared(Bytes::from(text)).ok();
        let scheme = if self.secure { "https" } else { "http" };
        let node = if self.caller.is_ipv6() { format!("\"[{}]\"", self.caller) } else { self.caller.to_string() };
        Some(Rc::new(Site {
            name: name_of(host)?,
            host: value(host.to_owned())?,
            caller: value(self.caller.to_string())?,
            scheme: HeaderValue::from_static(scheme),
            port: self.local.port().into(),
            forwarded: value(format!("for={node};host=\"{host}\";proto={scheme}"))?,
        }))
    }
}

fn name_of(host: &str) -> Option<String> {
    let name = match host.rsplit_once(':') {
        Some((name, port)) if port.len() <= 5 && port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => host,
    };
    let name = name.strip_suffix('.').unwrap_or(name);
    let is_label = |label: &str| {
        !label.is_empty() && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_'))
    };
    let is_valid = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<Ipv6Addr>().is_ok(),
        None => name.len() <= 253 && name.split('.').all(is_label),
    };
    is_valid.then(|| name.to_ascii_lowercase())
}

pub fn has_looped(headers: &HeaderMap) -> bool {
    let marks = headers.get_all(LOOP).into_iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    marks.filter(|mark| mark.trim_ascii() == OUR_MARK.as_bytes()).count() >= limits::HOPS
}

/// Makes a caller's headers those for the backend.
pub fn rewrite(head: &mut request::Parts, site: &Site) {
    let headers = &mut head.headers;
    hop::remove(headers);
    remove_claims(headers);
    // HTTP/2 may split what HTTP/1.1 must have on one line.
    if head.version == Version::HTTP_2 && headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<&[u8]> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
    headers.reserve(8);
    headers.insert(HOST, site.host.clone());
    headers.insert(FOR, site.caller.clone());
    headers.insert(REAL_IP, site.caller.clone());
    headers.insert(PROTO, site.scheme.clone());
    headers.insert(FORWARDED_HOST, site.host.clone());
    headers.insert(PORT, site.port.clone());
    headers.insert(FORWARDED, site.forwarded.clone());
    headers.append(LOOP, HeaderValue::from_static(OUR_MARK));
}

pub fn remove_claims(headers: &mut HeaderMap) {
    let claims: Vec<HeaderName> = headers.keys().filter(|name| is_claim(name.as_str())).cloned().collect();
    claims.into_iter().for_each(|name| _ = headers.remove(name));
}

/// CGI and its heirs read any punctuation in a name as a dash, and `Proxy` as the variable `HTTP_PROXY`.
fn is_claim(name: &str) -> bool {
    let spelt = || name.bytes().map(|byte| if byte.is_ascii_alphanumeric() { byte } else { b'-' });
    matches!(name, "forwarded" | "proxy")
        || (name.starts_with('x') && (spelt().take(11).eq(*b"x-forwarded") || spelt().eq(*b"x-real-ip")))
}
