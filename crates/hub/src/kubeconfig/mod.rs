//! Where one kube-apiserver is, how to know it, and what to show it.
//!
//! A stored kubeconfig is somebody's input: [`Kubeconfig::parse`] lets it neither run a program nor read a file.
//! No error and no `Debug` output quotes a credential.

mod address;
mod file;
#[cfg(test)]
mod tests;
mod tls;

use std::fmt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::HeaderValue;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;

pub(crate) use address::{Address, Proxy};
pub(crate) use tls::public_and;

/// No Kubernetes object can hold more.
pub const LARGEST: usize = 1 << 20;
const POD_CA: &str = "/var/run/secrets/kubernetes.io/serviceaccount/ca.crt";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KubeconfigError {
    #[error(
        "the kubeconfig is larger than {LARGEST} bytes; `kubectl config view --minify --flatten` prints one context"
    )]
    TooLarge,
    #[error("the kubeconfig is not text; in a Cluster it must be encoded in base64 exactly once")]
    NotText,
    #[error("this is not a kubeconfig in YAML or JSON; the fault is at line {line}, column {column}")]
    Malformed { line: u64, column: u64 },
    #[error("this is not a kubeconfig: line {line}: {cause}")]
    Mistyped { line: usize, cause: &'static str },
    #[error("the kubeconfig has {0} contexts and no current-context; choose one with `kubectl config use-context`")]
    NoContext(usize),
    #[error("the kubeconfig must define the {kind} {name:?} once, and does so {found} times")]
    Undefined { kind: &'static str, name: String, found: usize },
    #[error(
        "the kubeconfig runs a program (`{0}`), which a stored one may not; `coracle hub add` sets up an account instead"
    )]
    RunsProgram(&'static str),
    #[error("the kubeconfig names a local file (`{0}`), which a stored one may not; put the content in its place")]
    NamesFile(&'static str),
    #[error(
        "the kubeconfig impersonates (`{0}`), which would clash with the hub's impersonating its callers; remove that"
    )]
    Impersonates(&'static str),
    #[error("`{field}` {complaint}")]
    Unfit { field: &'static str, complaint: &'static str },
    #[error("cannot read {}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: String },
    #[error("this is not a pod: KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not both set")]
    NotInPod,
}

pub(crate) const fn unfit(field: &'static str, complaint: &'static str) -> KubeconfigError {
    KubeconfigError::Unfit { field, complaint }
}

/// What a [`Kubeconfig`] is made of.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Parts {
    /// May have a base path.
    pub server: String,
    /// PEM. Without it, the system's roots are trusted.
    pub ca: Option<Vec<u8>>,
    pub insecure: bool,
    pub server_name: Option<String>,
    pub proxy_url: Option<String>,
    pub certificate: Option<Certificate>,
    pub login: Option<Login>,
}

/// A client's, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub struct Certificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Login {
    Token(String),
    Password { user: String, password: String },
}

/// Checked, and so ready to connect with.
#[derive(Clone)]
pub struct Kubeconfig {
    parts: Parts,
    pub(crate) address: Address,
    pub(crate) server_name: Option<ServerName<'static>>,
    pub(crate) proxy: Option<Proxy>,
    pub(crate) tls: ClientConfig,
}

impl Kubeconfig {
    /// Takes the current context, or the only one. The others may hold anything.
    pub fn parse(bytes: &[u8]) -> Result<Self, KubeconfigError> {
        Self::new(file::parse(bytes)?)
    }

    pub fn new(parts: Parts) -> Result<Self, KubeconfigError> {
        let address = Address::parse(&parts.server, "server")?;
        let proxy = parts.proxy_url.as_deref().map(Proxy::parse).transpose()?;
        let server_name = parts.server_name.clone().map(ServerName::try_from).transpose();
        let server_name = server_name.or(Err(unfit("tls-server-name", "is neither a host name nor an address")))?;
        if !address.is_secure() && (parts.login.is_some() || parts.certificate.is_some()) {
            return Err(unfit("server", "must begin with https:// for a credential to be sent there"));
        }
        parts.login.as_ref().map(Login::header).transpose()?;
        Ok(Self { tls: tls::client(&parts)?, parts, address, server_name, proxy })
    }

    /// The cluster of the pod that this runs in, with no credential.
    pub fn in_cluster() -> Result<Self, KubeconfigError> {
        let variable =
            |name| std::env::var(name).ok().filter(|value| !value.is_empty()).ok_or(KubeconfigError::NotInPod);
        let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
        let server =
            if host.contains(':') { format!("https://[{host}]:{port}") } else { format!("https://{host}:{port}") };
        Self::anonymous(&server, Some(Path::new(POD_CA)))
    }

    /// With no credential.
    pub fn anonymous(server: &str, ca_file: Option<&Path>) -> Result<Self, KubeconfigError> {
        Self::new(Parts { server: server.to_owned(), ca: ca_file.map(read).transpose()?, ..Parts::default() })
    }

    pub fn parts(&self) -> &Parts {
        &self.parts
    }

    pub fn token(&self) -> Option<&str> {
        match &self.parts.login {
            Some(Login::Token(token)) => Some(token),
            _ => None,
        }
    }

    /// The same server, with `token` as the only credential.
    pub fn with_token(&self, token: &str) -> Result<Self, KubeconfigError> {
        Self::new(Parts { login: Some(Login::Token(token.to_owned())), certificate: None, ..self.parts.clone() })
    }

    /// Whether connections made under one serve the other too, once given its token.
    pub fn same_but_for_token(&self, other: &Self) -> bool {
        let both_have_one = self.token().and(other.token()).is_some();
        let rest = |parts: &Parts| Parts { login: parts.login.clone().filter(|_| !both_have_one), ..parts.clone() };
        rest(&self.parts) == rest(&other.parts)
    }

    /// With its credentials, as JSON, which every reader of kubeconfigs takes.
    pub fn render(&self) -> String {
        file::render(&self.parts)
    }
}

impl PartialEq for Kubeconfig {
    fn eq(&self, other: &Self) -> bool {
        self.parts == other.parts
    }
}

impl Eq for Kubeconfig {}

impl fmt::Debug for Kubeconfig {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Kubeconfig").field("server", &self.parts.server).finish_non_exhaustive()
    }
}

impl Login {
    /// The value of `Authorization`.
    pub(crate) fn header(&self) -> Result<HeaderValue, KubeconfigError> {
        match self {
            Self::Token(token) => bearer(token.as_bytes()),
            Self::Password { user, password } => basic(format!("{user}:{password}").as_bytes()),
        }
    }
}

fn bearer(token: &[u8]) -> Result<HeaderValue, KubeconfigError> {
    match token.trim_ascii() {
        word @ [_, ..] if word.iter().all(u8::is_ascii_graphic) => sensitive(&[b"Bearer ", word].concat()),
        _ => Err(unfit("token", "must be one word of printable ASCII")),
    }
}

fn basic(pair: &[u8]) -> Result<HeaderValue, KubeconfigError> {
    sensitive(format!("Basic {}", STANDARD.encode(pair)).as_bytes())
}

fn sensitive(text: &[u8]) -> Result<HeaderValue, KubeconfigError> {
    let mut value =
        HeaderValue::from_bytes(text).or(Err(unfit("user", "has a credential that no header can carry")))?;
    value.set_sensitive(true);
    Ok(value)
}

fn read(path: &Path) -> Result<Vec<u8>, KubeconfigError> {
    std::fs::read(path).map_err(|error| KubeconfigError::Unreadable { path: path.to_owned(), cause: error.to_string() })
}
