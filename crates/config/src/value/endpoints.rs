//! URLs of servers and datastores. People put passwords in URLs, so no error here repeats one.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use url::{Host, Url};

use super::{Invalid, Secret};

/// `https://HOST:PORT` and nothing more.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ServerUrl {
    host: Host,
    port: u16,
}

impl ServerUrl {
    /// A name or an address; an IPv6 address has no brackets.
    pub fn host(&self) -> String {
        match &self.host {
            Host::Ipv6(address) => address.to_string(),
            other => other.to_string(),
        }
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn with_port(&self, port: u16) -> Self {
        Self { port, ..self.clone() }
    }

    /// `HOST:PORT`, ready to dial.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

impl From<std::net::SocketAddr> for ServerUrl {
    fn from(address: std::net::SocketAddr) -> Self {
        let host = match address.ip() {
            std::net::IpAddr::V4(ip) => Host::Ipv4(ip),
            std::net::IpAddr::V6(ip) => Host::Ipv6(ip),
        };
        Self { host, port: address.port() }
    }
}

impl FromStr for ServerUrl {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let (host, port) = host_and_port(given, "https", 443)
            .map_err(|fault| Invalid::unquoted(format!("{fault}; write it like https://192.0.2.10:6443")))?;
        Ok(Self { host, port })
    }
}

impl fmt::Display for ServerUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "https://{}", self.authority())
    }
}

fn host_and_port(given: &str, scheme: &str, default_port: u16) -> Result<(Host, u16), String> {
    if !given.split_once("://").is_some_and(|(start, _)| start.eq_ignore_ascii_case(scheme)) {
        return Err(format!("a URL does not start with {scheme}://"));
    }
    let url = Url::parse(given).map_err(|error| format!("a URL is not valid ({error})"))?;
    if !url.username().is_empty() || url.password().is_some() {
        return Err("a URL holds a user name or password".into());
    }
    if url.path() != "/" || url.query().is_some() || url.fragment().is_some() {
        return Err("a URL goes on after its port".into());
    }
    match (url.host(), url.port().unwrap_or(default_port)) {
        (Some(host), port @ 1..) => Ok((host.to_owned(), port)),
        _ => Err("a URL has no host, or port 0".into()),
    }
}

/// Where the cluster's state is kept.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DatastoreEndpoint {
    /// The database file. In finished settings the path is absolute.
    Sqlite(PathBuf),
    /// `http(s)://HOST:PORT` of each member, all with one scheme.
    Etcd(Vec<String>),
    Postgres(Secret),
    Mysql(Secret),
}

impl FromStr for DatastoreEndpoint {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let (scheme, rest) = given.split_once("://").unwrap_or_default();
        let scheme = scheme.to_ascii_lowercase();
        match scheme.as_str() {
            // What follows '?' tunes the Go driver that k3s uses.
            "sqlite" => match rest.split('?').next().unwrap_or_default() {
                "" => Ok(Self::Sqlite("db/state.db".into())),
                path => Ok(Self::Sqlite(path.into())),
            },
            "http" | "https" => {
                let default_port = if scheme == "http" { 80 } else { 443 };
                let member = |url: &str| {
                    let url = if url.contains("://") { url.to_owned() } else { format!("{scheme}://{url}") };
                    let (host, port) = host_and_port(&url, &scheme, default_port).map_err(|fault| {
                        Invalid::unquoted(format!(
                            "{fault}; list etcd's members like {scheme}://a:2379,{scheme}://b:2379"
                        ))
                    })?;
                    Ok(format!("{scheme}://{host}:{port}"))
                };
                let members = given.split(',').map(str::trim).filter(|url| !url.is_empty());
                members.map(member).collect::<Result<_, _>>().map(Self::Etcd)
            }
            "postgres" | "postgresql" => Ok(Self::Postgres(Secret::new(given))),
            "mysql" => Ok(Self::Mysql(Secret::new(given))),
            _ => Err(Invalid::unquoted(
                "the scheme is not known; write sqlite://PATH, postgres://…, mysql://…, or https://HOST:2379 for etcd",
            )),
        }
    }
}
