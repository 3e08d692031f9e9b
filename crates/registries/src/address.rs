//! Registries' names and endpoints' URLs, read as k3s and containerd read them.

use std::net::IpAddr;

use http::uri::Authority;

use crate::WILDCARD;

const DOCKER_HUB: &str = "docker.io";
const DOCKER_HUB_HOST: &str = "registry-1.docker.io";
pub const USUAL_PATH: &str = "/v2";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    /// With its port, if one is written. containerd looks credentials up by this.
    pub host: String,
    pub url: String,
}

impl Address {
    /// The complaint never quotes `text`, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, rest) = text.split_once("://").map_or((None, text), |(scheme, rest)| (Some(scheme), rest));
        if rest.contains('@') {
            return Err("holds a user's name; put credentials under `configs`");
        }
        let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let authority = authority(host).ok_or("is not a URL; write it like https://mirror.example.com:5000")?;
        if !path.chars().all(|c| c.is_ascii_alphanumeric() || "/-._~%+:".contains(c)) {
            return Err("has more than a path after its host; write it like https://mirror.example.com/v2/project");
        }
        let scheme = match scheme.map(str::to_ascii_lowercase).as_deref() {
            Some("http") => "http",
            None if is_local(&authority) && authority.port_u16().is_some_and(|port| port != 443) => "http",
            Some("https") | None => "https",
            Some(_) => return Err("must start with https:// or http://"),
        };
        let host = reached_at(host).to_owned();
        let path = Some(path.trim_end_matches('/')).filter(|path| !path.is_empty()).unwrap_or(USUAL_PATH);
        Ok(Self { url: format!("{scheme}://{host}{path}"), host })
    }

    pub fn has_usual_path(&self) -> bool {
        self.url.split_once("://").and_then(|(_, rest)| rest.strip_prefix(&self.host)) == Some(USUAL_PATH)
    }
}

/// A key of `mirrors` or `configs`. People often write it as a URL. It is safe as a directory's name.
pub fn registry_name(key: &str) -> Option<&str> {
    let bare = key.strip_prefix("https://").or(key.strip_prefix("http://")).unwrap_or(key).trim_end_matches('/');
    let bare = bare.strip_suffix(USUAL_PATH).unwrap_or(bare);
    (bare == WILDCARD || authority(bare).is_some()).then_some(bare)
}

pub fn reached_at(name: &str) -> &str {
    if name == DOCKER_HUB { DOCKER_HUB_HOST } else { name }
}

/// As images are named.
pub fn known_as(host: &str) -> &str {
    if host == DOCKER_HUB_HOST { DOCKER_HUB } else { host }
}

fn authority(text: &str) -> Option<Authority> {
    let is_plain = text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[')
        && text.len() <= 255
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-._:[]".contains(c));
    let authority: Authority = text.parse().ok().filter(|_| is_plain)?;
    (authority.host() == text || authority.port_u16().is_some_and(|port| port != 0)).then_some(authority)
}

fn is_local(authority: &Authority) -> bool {
    let host = authority.host().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}
