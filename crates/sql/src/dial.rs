//! Tries an endpoint's hosts in turn, and says why none would do.

use std::net::SocketAddr;
use std::path::PathBuf;

use crate::address::Host;
use crate::{Address, Error, patience};

#[derive(Clone)]
pub enum Target {
    Tcp { name: String, at: SocketAddr },
    Unix(PathBuf),
}

pub async fn first_that_works<T, F>(address: &Address, attempt: impl Fn(Target) -> F) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let mut failures = Vec::new();
    for host in &address.hosts {
        let targets = resolve(host).await.unwrap_or_else(|error| {
            failures.push((host, error));
            Vec::new()
        });
        for target in targets {
            match attempt(target).await {
                Ok(connection) => return Ok(connection),
                Err(error) => failures.push((host, error)),
            }
        }
    }
    failures.dedup();
    let causes = failures.iter().map(|(host, error)| format!("{} at {host}: {error}", address.engine()));
    let text = causes.collect::<Vec<_>>().join("; ");
    Err(if failures.iter().any(|(_, error)| matches!(error, Error::Refused(_))) {
        Error::Refused(text)
    } else if failures.iter().any(|(_, error)| matches!(error, Error::Full(_))) {
        Error::Full(text)
    } else {
        Error::Unavailable(text)
    })
}

async fn resolve(host: &Host) -> Result<Vec<Target>, Error> {
    let (name, port) = match host {
        Host::Unix(path) => return Ok(vec![Target::Unix(path.clone())]),
        Host::Tcp(name, port) => (name, *port),
    };
    // Long enough for the resolver to give up on its first name server.
    match tokio::time::timeout(patience::ANSWER, tokio::net::lookup_host((name.as_str(), port))).await {
        Ok(Ok(found)) => Ok(found.map(|at| Target::Tcp { name: name.clone(), at }).collect()),
        Ok(Err(error)) => Err(Error::Unavailable(format!("cannot resolve its name: {error}"))),
        Err(_) => Err(Error::Unavailable("cannot resolve its name: the name server does not answer".into())),
    }
}

pub fn read_only() -> Error {
    Error::Unavailable("the database is read-only, as a standby is; the endpoint must lead to the primary".into())
}

/// Judges a failure below the database's protocol.
pub fn broken(error: &std::io::Error) -> Error {
    match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(error) => crate::tls::explain(error),
        None => Error::Unavailable(format!("{error}; check that the database runs and can be reached")),
    }
}
