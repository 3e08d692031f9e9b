//! Whether this server's kube-apiserver takes requests.

use std::net::SocketAddr;
use std::time::Duration;

use coracle_supervise::{Backoff, Board, Child, Supervisor, Tier};
use coracle_watch::{Https, describe_chain};
use http_body_util::{BodyExt, Limited};
use rustls::ClientConfig;
use tokio::sync::watch;

const PROBE: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(50));
const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
const RECHECK: Duration = Duration::from_secs(10);
/// A start that takes longer than this is stuck, and gains nothing from eager probes.
const EAGER: Duration = Duration::from_secs(30);

/// True from the moment that `/readyz` passes until the process exits. kube-apiserver cannot
/// notify, so while it starts it is asked over and over.
pub fn follow_readiness(
    supervisor: &Supervisor,
    child: &Child,
    address: SocketAddr,
    tls: ClientConfig,
) -> watch::Receiver<bool> {
    let (ready, seen) = watch::channel(false);
    let (board, mut pid) = (supervisor.board().clone(), child.pid());
    let url = format!("https://{address}/readyz");
    supervisor.background(Tier::Api, async move {
        loop {
            let client = coracle_watch::https(tls.clone());
            let (wait, began, mut backoff) = (board.wait("kube-apiserver"), tokio::time::Instant::now(), PROBE);
            loop {
                pid.mark_unchanged();
                let Err(cause) = probe(&client, &url).await else { break };
                wait.because(cause);
                tokio::time::sleep(backoff.next_delay() * if began.elapsed() < EAGER { 1 } else { 10 }).await;
            }
            drop((wait, client));
            ready.send_replace(true);
            tokio::select! {
                changed = pid.changed() => if changed.is_err() { return },
                () = report_lapses(&board, &tls, &url) => {}
            }
            ready.send_replace(false);
        }
    });
    seen
}

/// Returns once kube-apiserver has loaded and answers at all. It then idles for a second before it makes its roles.
pub async fn first_answer(address: SocketAddr, tls: ClientConfig) {
    let (client, mut backoff) = (coracle_watch::https(tls), PROBE);
    let Ok(uri) = format!("https://{address}/livez/ping").parse() else { return };
    while !tokio::time::timeout(PROBE_TIMEOUT, client.get(Clone::clone(&uri))).await.is_ok_and(|answer| answer.is_ok())
    {
        backoff.sleep().await;
    }
}

/// For a server without an API: true once `/readyz` has passed behind the balancer at `address`.
pub fn follow_remote_readiness(
    supervisor: &Supervisor,
    address: SocketAddr,
    tls: ClientConfig,
) -> watch::Receiver<bool> {
    const PACE: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_millis(500));
    let (ready, seen) = watch::channel(false);
    let (waiter, client, url) = (supervisor.clone(), coracle_watch::https(tls), format!("https://{address}/readyz"));
    supervisor.background(Tier::Api, async move {
        let attempt =
            || async { probe(&client, &url).await.map_err(|_| "none is ready; join one that runs kube-apiserver") };
        waiter.retry("a server with an API", PACE, attempt).await;
        ready.send_replace(true);
        ready.closed().await;
    });
    seen
}

/// A kube-apiserver that runs may still hang, or lose its datastore. Requests go on to it, but `status` must say so.
async fn report_lapses(board: &Board, tls: &ClientConfig, url: &str) {
    let mut wait = None;
    loop {
        tokio::time::sleep(if wait.is_some() { RECHECK / 10 } else { RECHECK }).await;
        // A new connection, since a kept one would outlast its certificate.
        match probe(&coracle_watch::https(tls.clone()), url).await {
            Ok(()) => wait = None,
            Err(cause) => _ = wait.get_or_insert_with(|| board.wait("kube-apiserver")).because(cause),
        }
    }
}

async fn probe(client: &Https, url: &str) -> Result<(), String> {
    tokio::time::timeout(PROBE_TIMEOUT, ask(client, url)).await.unwrap_or_else(|_| Err("it does not answer".to_owned()))
}

async fn ask(client: &Https, url: &str) -> Result<(), String> {
    let uri = url.parse().map_err(|error| describe_chain(&error))?;
    let response = client.get(uri).await.map_err(|error| match error.is_connect() {
        true => format!("it does not listen yet ({})", describe_chain(&error)),
        false => describe_chain(&error),
    })?;
    let status = response.status();
    let body =
        Limited::new(response.into_body(), 64 << 10).collect().await.map_err(|error| error.to_string())?.to_bytes();
    if status.is_success() {
        return Ok(());
    }
    let text = String::from_utf8_lossy(&body);
    let failing: Vec<&str> = text.lines().filter_map(|line| line.strip_prefix("[-]")?.split(' ').next()).collect();
    Err(if failing.is_empty() {
        format!("it answers {status}")
    } else {
        format!("its checks {} fail", failing.join(", "))
    })
}
