//! Where a database is and how to log in, read from an endpoint in one of k3s's forms.
//!
//! A mistyped endpoint can have its password anywhere, so errors repeat nothing of it but the name of an option.

mod mysql;
mod postgres;
#[cfg(test)]
mod tests;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use crate::plain::{Plain, Session};
use crate::{Connection, Error, TlsFiles, patience};

const DEFAULT_DATABASE: &str = "kubernetes";
const LONGEST_ENDPOINT: usize = 16 * 1024;

/// Shown without its password and its options.
#[derive(Clone, PartialEq, Eq)]
pub struct Address {
    pub(crate) driver: Driver,
    /// Tried in order.
    pub(crate) hosts: Vec<Host>,
    pub(crate) user: Option<String>,
    pub(crate) password: Option<String>,
    pub(crate) database: String,
    /// As the endpoint gave it. `tls_mode` has the one in force.
    tls: Option<TlsMode>,
    pub(crate) files: TlsFiles,
    pub(crate) connect_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Driver {
    Postgres(PostgresOptions),
    Mysql(MysqlOptions),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct PostgresOptions {
    pub application_name: Option<String>,
    pub search_path: Option<String>,
    pub options: Option<String>,
    pub channel_binding: Option<tokio_postgres::config::ChannelBinding>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct MysqlOptions {
    /// Nothing followed `mysql://`.
    bare: bool,
    pub cleartext_passwords: bool,
    pub largest_packet: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Host {
    Tcp(String, u16),
    Unix(PathBuf),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TlsMode {
    Disable,
    /// Only if the server insists.
    Allow,
    /// If the server offers it.
    Prefer,
    /// Verified only if a CA is given.
    Require,
    VerifyCa,
    VerifyFull,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct AddressError(String);

fn refuse<T>(why: impl Into<String>) -> Result<T, AddressError> {
    Err(AddressError(why.into()))
}

impl Address {
    fn new(driver: Driver) -> Self {
        Self {
            driver,
            hosts: Vec::new(),
            user: None,
            password: None,
            database: String::new(),
            tls: None,
            files: TlsFiles::default(),
            connect_timeout: patience::CONNECT,
        }
    }

    /// Adds the files of the TLS flags. One that the endpoint itself names wins, as in k3s.
    pub fn with_tls(mut self, files: TlsFiles) -> Result<Self, AddressError> {
        self.files = TlsFiles {
            ca: self.files.ca.or(files.ca),
            certificate: self.files.certificate.or(files.certificate),
            key: self.files.key.or(files.key),
        };
        if self.files.certificate.is_some() != self.files.key.is_some() {
            return refuse(crate::tls::HALF_A_PAIR);
        }
        if let Driver::Mysql(options) = &self.driver
            && self.files != TlsFiles::default()
        {
            if options.bare {
                self.hosts = vec![mysql::local_tcp()];
            }
            self.tls = Some(TlsMode::VerifyFull);
            mysql::check_tls(&self)?;
        }
        Ok(self)
    }

    pub fn engine(&self) -> &'static str {
        match self.driver {
            Driver::Postgres(_) => "PostgreSQL",
            Driver::Mysql(_) => "MySQL",
        }
    }

    /// Connects to the first host that takes writes, and creates the database there if it is missing.
    pub async fn connect(&self) -> Result<Box<dyn Connection>, Error> {
        Ok(match &self.driver {
            Driver::Postgres(options) => Box::new(crate::postgres::connect(self, options, true).await?),
            Driver::Mysql(options) => Box::new(crate::mysql::connect(self, options, true).await?),
        })
    }

    /// As [`Self::connect`], but a database that is missing is an error.
    pub async fn connect_plainly(&self) -> Result<Plain, Error> {
        Ok(Plain(match &self.driver {
            Driver::Postgres(options) => {
                let postgres = crate::postgres::connect(self, options, false).await?;
                postgres.suit_whole_tables().await?;
                Session::Postgres(postgres)
            }
            Driver::Mysql(options) => {
                let mut mysql = crate::mysql::connect(self, options, false).await?;
                // It serves nobody, so it must not count among `others`.
                mysql.ask_plainly("DO RELEASE_LOCK(CONCAT('coracle-connection-', CONNECTION_ID()))", 0).await?;
                Session::Mysql(mysql)
            }
        }))
    }

    pub(crate) fn no_such_database(&self) -> Error {
        Error::Refused(format!("the database {} does not exist; correct the endpoint", self.database))
    }

    pub(crate) fn tls_mode(&self) -> TlsMode {
        self.tls.unwrap_or(match self.driver {
            _ if self.files != TlsFiles::default() => TlsMode::VerifyFull,
            Driver::Postgres(_) => TlsMode::Prefer,
            Driver::Mysql(_) => TlsMode::Disable,
        })
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(given: &str) -> Result<Self, AddressError> {
        if given.len() > LONGEST_ENDPOINT {
            return refuse("the datastore endpoint is longer than 16 KiB");
        }
        let given = given.trim();
        if given.contains(char::is_control) {
            return refuse("the datastore endpoint holds a line break or another control character");
        }
        let (mut address, longest_name) = match given.split_once("://") {
            Some(("postgres" | "postgresql", rest)) => (postgres::parse(rest)?, 63),
            Some(("mysql", rest)) => (mysql::parse(rest)?, 64),
            _ => return refuse("a database's endpoint starts with postgres:// or mysql://"),
        };
        if address.database.is_empty() {
            address.database = DEFAULT_DATABASE.into();
        }
        // PostgreSQL would cut the name short, and so could open another database.
        let length = match address.driver {
            Driver::Postgres(_) => address.database.len(),
            Driver::Mysql(_) => address.database.chars().count(),
        };
        if length > longest_name {
            return refuse(format!("the database's name is too long; {} takes {longest_name}", address.engine()));
        }
        Ok(address)
    }
}

impl fmt::Display for Host {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(name, port) if name.contains(':') => write!(out, "[{name}]:{port}"),
            Self::Tcp(name, port) => write!(out, "{name}:{port}"),
            Self::Unix(path) => write!(out, "{}", path.display()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let user = self.user.as_ref().map(|user| format!("{user}@")).unwrap_or_default();
        let show = |host: &Host| match (&self.driver, host) {
            (Driver::Postgres(_), Host::Tcp(..)) => host.to_string(),
            (Driver::Mysql(_), Host::Tcp(..)) => format!("tcp({host})"),
            (_, Host::Unix(_)) => format!("unix({host})"),
        };
        let hosts = self.hosts.iter().map(show).collect::<Vec<_>>().join(",");
        let scheme = if matches!(self.driver, Driver::Postgres(_)) { "postgres" } else { "mysql" };
        write!(out, "{scheme}://{user}{hosts}/{}", self.database)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Address({self})")
    }
}

fn decode(text: &str) -> Result<String, AddressError> {
    let whole = |after: &str| after.get(..2).is_some_and(|digits| digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    if !text.split('%').skip(1).all(whole) {
        return refuse("the datastore endpoint has a % without two hexadecimal digits; write a % itself as %25");
    }
    match percent_encoding::percent_decode_str(text).decode_utf8() {
        Ok(text) if !text.contains('\0') => Ok(text.into_owned()),
        _ => refuse("the datastore endpoint has a percent-encoded part that is not text"),
    }
}

/// Hands each option to `take`, which says whether it knows the name.
fn each_option(
    query: &str,
    mut take: impl FnMut(&str, String) -> Result<bool, AddressError>,
) -> Result<(), AddressError> {
    let mut after_password = false;
    for option in query.split('&').filter(|option| !option.is_empty()) {
        let (name, value) = option.split_once('=').unwrap_or((option, ""));
        if !take(name, decode(&value.replace('+', " "))?)? {
            let plain = option.contains('=') && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
            return refuse(if plain && !after_password {
                format!("the datastore endpoint's option {name} is not supported; remove it")
            } else {
                "the datastore endpoint has an option that is not supported; write a & in a password as %26".into()
            });
        }
        after_password |= name == "password";
    }
    Ok(())
}

/// `name`, `name:port`, `[v6]` or `[v6]:port`.
fn split_port(text: &str) -> Result<(&str, Option<u16>), AddressError> {
    let parts = match text.strip_prefix('[') {
        Some(rest) => rest.strip_suffix(']').map(|name| (name, "")).or_else(|| rest.split_once("]:")),
        None => Some(text.split_once(':').unwrap_or((text, ""))),
    };
    match parts {
        Some((name, "")) => Ok((name, None)),
        Some((name, port)) => Ok((name, Some(parse_port(port)?))),
        None => refuse(BAD_HOST),
    }
}

const BAD_HOST: &str = "the datastore endpoint's host is not valid; write NAME:PORT or [IPV6]:PORT, with a port from 1 \
                        to 65535, and USER:PASSWORD@ before it";

fn parse_port(text: &str) -> Result<u16, AddressError> {
    match text.parse() {
        Ok(port) if port > 0 => Ok(port),
        _ => refuse(BAD_HOST),
    }
}

fn tcp_host(name: &str, port: u16) -> Result<Host, AddressError> {
    let named = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte));
    let unzoned = name.split_once('%').map_or(name, |(address, _zone)| address);
    if name.is_empty() || !(named || unzoned.parse::<std::net::Ipv6Addr>().is_ok()) {
        return refuse(BAD_HOST);
    }
    Ok(Host::Tcp(name.into(), port))
}

fn filled(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}
