//! `coracle store`: the datastore alone, for any kube-apiserver.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, ensure};
use coracle_store::{Endpoint, Options, Store};
use tokio::net::{TcpListener, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Serve etcd's v3 API from a SQL database
    Serve(Serve),
}

#[derive(clap::Args)]
struct Serve {
    /// The database, as sqlite://PATH; created if it does not exist
    #[arg(long, value_name = "URL")]
    endpoint: String, // Parsed later: clap would print a refused one, password included.
    /// Where to listen: unix://PATH, or HOST:PORT on loopback
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Address,
    /// How often a quiet watch hears of the current revision
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_interval)]
    watch_progress_notify_interval: Duration,
    /// Log in more detail
    #[arg(long)]
    debug: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

enum Listener {
    Unix(UnixListener),
    Tcp(TcpListener),
}

fn parse_address(given: &str) -> anyhow::Result<Address> {
    if let Some(path) = given.strip_prefix("unix://") {
        ensure!(!path.is_empty(), "name the socket, as in unix:///run/coracle/store.sock");
        return Ok(Address::Unix(path.into()));
    }
    let numeric = given.strip_prefix("localhost:").map_or(given.to_owned(), |port| format!("127.0.0.1:{port}"));
    let address = numeric.parse::<SocketAddr>().ok();
    address.filter(|address| address.ip().is_loopback()).map(Address::Tcp).context(
        "use unix://PATH or a loopback address such as 127.0.0.1:2379: the store has no TLS yet, so anyone \
         who could reach another address could read and change all of its data",
    )
}

fn parse_interval(given: &str) -> anyhow::Result<Duration> {
    let interval = humantime::parse_duration(given)?;
    ensure!((Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval), "use 100ms to 1h");
    Ok(interval)
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Command::Serve(args) = args.command;
    let endpoint = args.endpoint.parse()?;
    crate::logging::init(args.debug);
    tokio::runtime::Runtime::new()?.block_on(serve(&endpoint, &args))?;
    Ok(ExitCode::SUCCESS)
}

async fn serve(endpoint: &Endpoint, args: &Serve) -> anyhow::Result<()> {
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signals.recv().await;
            shutdown.cancel();
        });
    }
    // Binding comes first, so that a taken address leaves no new database behind.
    let (listener, address) = bind(&args.listen).await?;
    let outcome = async {
        let options = Options { progress_interval: args.watch_progress_notify_interval, ..Options::default() };
        let store = Store::open_with(endpoint, options).await?;
        let stats = store.stats();
        tracing::info!(revision = stats.revision, keys = stats.keys, "serving {endpoint} on {address}");
        let served = match listener {
            Listener::Unix(listener) => store.serve_unix(listener, shutdown).await,
            Listener::Tcp(listener) => store.serve_tcp(listener, shutdown).await,
        };
        store.close().await;
        Ok(served?)
    }
    .await;
    // A successor may have bound the path since our listener closed.
    if let Address::Unix(path) = &args.listen
        && coracle_host::socket::connect(path).is_err()
    {
        let _ = std::fs::remove_file(path);
    }
    outcome
}

async fn bind(address: &Address) -> anyhow::Result<(Listener, String)> {
    match address {
        Address::Unix(path) => {
            let listener = UnixListener::from_std(coracle_host::socket::bind_private(path)?)?;
            Ok((Listener::Unix(listener), format!("unix://{}", path.display())))
        }
        Address::Tcp(address) => {
            let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
            let name = listener.local_addr()?.to_string();
            Ok((Listener::Tcp(listener), name))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_sockets_and_loopback_are_listened_on() {
        assert_eq!(parse_address("unix:///run/a b/s.sock").unwrap(), Address::Unix("/run/a b/s.sock".into()));
        assert_eq!(parse_address("localhost:2379").unwrap(), parse_address("127.0.0.1:2379").unwrap());
        assert!(parse_address("[::1]:2379").is_ok());
        for public in ["0.0.0.0:2379", "[::]:2379", ":2379", "192.0.2.1:2379", "example.com:2379"] {
            assert!(parse_address(public).unwrap_err().to_string().contains("no TLS"), "{public}");
        }
    }
}
