//! Where the data lives, as `--datastore-endpoint` spells it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use coracle_sql::{Address, TlsFiles};
use percent_encoding::percent_decode_str;

/// Driver options that k3s endpoints carry. They tune locking and syncing, which the store always sets itself.
const DRIVER_OPTIONS: &[&str] =
    &["_journal", "_journal_mode", "_synchronous", "_sync", "_busy_timeout", "_timeout", "_txlock", "cache"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint(Place);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    File(PathBuf),
    Database(Box<Address>),
}

/// Never repeats the endpoint, which may hold a password.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EndpointError {
    #[error("{0}")]
    Address(String),
    #[error("SQLite has no TLS; leave out --datastore-cafile, --datastore-certfile and --datastore-keyfile")]
    TlsForFile,
    #[error("the datastore endpoint must start with sqlite://, postgres:// or mysql://")]
    UnknownScheme,
    #[error("the datastore endpoint must name a file, as in sqlite:///var/lib/coracle/server/db/state.db")]
    NoFile,
    #[error("the SQLite option `{0}` is not supported; remove it from the datastore endpoint")]
    UnknownOption(String),
    #[error("`{0}` is not supported: the store always syncs a write-ahead log; remove it from the datastore endpoint")]
    WeakerDurability(String),
}

impl Endpoint {
    pub fn sqlite(path: impl Into<PathBuf>) -> Self {
        Self(Place::File(path.into()))
    }

    pub fn with_tls(self, files: TlsFiles) -> Result<Self, EndpointError> {
        match self.0 {
            Place::Database(address) => Self::database(address.with_tls(files)),
            Place::File(_) if files.ca.or(files.certificate).or(files.key).is_some() => Err(EndpointError::TlsForFile),
            Place::File(_) => Ok(self),
        }
    }

    /// Whether several servers can use it at once.
    pub fn is_shared(&self) -> bool {
        matches!(self.0, Place::Database(_))
    }

    /// SQLite's.
    pub fn file(&self) -> Option<&std::path::Path> {
        if let Place::File(path) = &self.0 { Some(path) } else { None }
    }

    /// A shared database's.
    pub fn address(&self) -> Option<&Address> {
        if let Place::Database(address) = &self.0 { Some(address) } else { None }
    }

    pub(crate) fn place(&self) -> &Place {
        &self.0
    }

    fn database(parsed: Result<Address, coracle_sql::AddressError>) -> Result<Self, EndpointError> {
        let address = parsed.map_err(|error| EndpointError::Address(error.to_string()))?;
        Ok(Self(Place::Database(Box::new(address))))
    }
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(given: &str) -> Result<Self, Self::Err> {
        let (scheme, rest) = given.split_once("://").ok_or(EndpointError::UnknownScheme)?;
        match scheme.to_ascii_lowercase().as_str() {
            "sqlite" => {}
            "postgres" | "postgresql" | "mysql" => return Self::database(given.parse()),
            _ => return Err(EndpointError::UnknownScheme),
        }
        let (path, options) = rest.split_once('?').unwrap_or((rest, ""));
        options.split('&').filter(|option| !option.is_empty()).try_for_each(check_option)?;
        // As in k3s's driver, only a `file:` URI is percent-encoded.
        let path = match path.strip_prefix("file:") {
            Some(uri) => percent_decode_str(uri).decode_utf8().map_err(|_| EndpointError::NoFile)?,
            None => path.into(),
        };
        if path.is_empty() || path == ":memory:" || path.ends_with('/') {
            return Err(EndpointError::NoFile);
        }
        Ok(Self::sqlite(&*path))
    }
}

fn check_option(option: &str) -> Result<(), EndpointError> {
    let (name, value) = option.split_once('=').unwrap_or((option, ""));
    match (name, value.to_ascii_lowercase().as_str()) {
        ("_journal" | "_journal_mode", "wal") | ("_synchronous" | "_sync", "full" | "2") | ("mode", "rwc") => Ok(()),
        ("_journal" | "_journal_mode" | "_synchronous" | "_sync", _) => {
            Err(EndpointError::WeakerDurability(option.to_owned()))
        }
        _ if DRIVER_OPTIONS.contains(&name) => Ok(()),
        _ => Err(EndpointError::UnknownOption(name.to_owned())),
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Place::File(path) => write!(formatter, "sqlite://{}", path.display()),
            Place::Database(address) => address.fmt(formatter),
        }
    }
}
