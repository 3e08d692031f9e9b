//! `coracle store`: the datastore alone, for any kube-apiserver.

mod flags;
mod monitor;

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use coracle_store::{Endpoint, Listener, MutualTls, Options, Store};
use coracle_supervise::Backoff;
use flags::{Address, Serve};
use monitor::Monitor;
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
    Serve(Box<Serve>),
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Command::Serve(args) = args.command;
    let endpoint = args.endpoint(|name| std::env::var_os(name))?;
    let tls = args.tls()?.map(Arc::new);
    crate::logging::init(args.debug);
    keep_freed_memory();
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(serve(&endpoint, tls, &args));
    // An interrupted opening may still be waiting for a database or a name server.
    runtime.shutdown_timeout(Duration::from_secs(1));
    outcome.map(|()| ExitCode::SUCCESS)
}

/// Each group of writes frees what the next one needs, and glibc would hand it to the kernel in between.
fn keep_freed_memory() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 4 << 20), (libc::M_TRIM_THRESHOLD, 16 << 20)] {
        // SAFETY: it takes two numbers, and may be called at any time.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

async fn serve(endpoint: &Endpoint, tls: Option<Arc<MutualTls>>, args: &Serve) -> anyhow::Result<()> {
    let shutdown = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, shutdown) = (signal(kind)?, shutdown.clone());
        tokio::spawn(async move {
            signals.recv().await;
            shutdown.cancel();
        });
    }
    // Binding comes first, so that a taken address leaves no new database behind.
    let (mut sockets, mut listeners) = (Sockets(Vec::new()), Vec::new());
    for address in &args.listen {
        listeners.push(bind(address, tls.clone(), &mut sockets).await?);
    }
    let options = Options { progress_interval: args.watch_progress_notify_interval, ..Options::default() };
    let monitor = Monitor::new(&options.metrics);
    if let Some(address) = args.metrics_listen {
        let listener = bind_tcp(address).await?;
        tracing::info!("metrics and health are at http://{}", listener.local_addr()?);
        tokio::spawn(monitor.clone().serve(listener));
    }
    let Some(store) = shutdown.run_until_cancelled(open(endpoint, &options, &monitor)).await.transpose()? else {
        return Ok(());
    };
    monitor.follow(store.trouble());

    let (stats, (listeners, names)): (_, (Vec<_>, Vec<_>)) = (store.stats(), listeners.into_iter().unzip());
    tracing::info!(revision = stats.revision, keys = stats.keys, "serving {endpoint} on {}", names.join(", "));
    let serving = listeners.into_iter().map(|listener| async {
        let _all_end_together = shutdown.clone().drop_guard();
        store.serve(listener, &args.advertise_client_urls, shutdown.clone()).await
    });
    let outcomes = futures::future::join_all(serving).await;
    store.close().await;
    Ok(outcomes.into_iter().collect::<Result<(), _>>()?)
}

/// Waits for as long as waiting could help.
async fn open(endpoint: &Endpoint, options: &Options, monitor: &Monitor) -> anyhow::Result<Store> {
    let (mut backoff, mut said) = (Backoff::REMOTE, String::new());
    loop {
        match Store::open_with(endpoint, options.clone()).await {
            Err(error) if error.may_pass() => {
                let reason = crate::describe(&error.into());
                if reason != said {
                    tracing::warn!("waiting for the database: {reason}");
                    monitor.waiting(&reason);
                    said = reason;
                }
                backoff.sleep().await;
            }
            outcome => return Ok(outcome?),
        }
    }
}

/// The unix sockets that were bound, to be removed at the end.
struct Sockets(Vec<std::path::PathBuf>);

impl Drop for Sockets {
    fn drop(&mut self) {
        // A successor may have bound a path since our listener closed.
        for path in self.0.iter().filter(|path| coracle_host::socket::connect(path).is_err()) {
            let _ = std::fs::remove_file(path);
        }
    }
}

async fn bind(
    address: &Address,
    tls: Option<Arc<MutualTls>>,
    sockets: &mut Sockets,
) -> anyhow::Result<(Listener, String)> {
    match address {
        Address::Unix(path) => {
            let listener = UnixListener::from_std(coracle_host::socket::bind_private(path)?)?;
            sockets.0.push(path.clone());
            Ok((Listener::Unix(listener), format!("unix://{}", path.display())))
        }
        Address::Tcp(address) => {
            let listener = bind_tcp(*address).await?;
            let bound = listener.local_addr()?;
            if let Some(tls) = tls {
                return Ok((Listener::Tls(listener, tls), format!("https://{bound}")));
            }
            if !bound.ip().is_loopback() {
                tracing::warn!("{bound} has no TLS: anyone who can reach it can read and change all of the data");
            }
            Ok((Listener::Tcp(listener), bound.to_string()))
        }
    }
}

async fn bind_tcp(address: SocketAddr) -> anyhow::Result<TcpListener> {
    TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))
}
