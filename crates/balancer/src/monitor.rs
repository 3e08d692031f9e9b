//! Probes the servers in rounds, and applies what the choice makes of the answers.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::balancer::Shared;
use crate::choice::{Names, Verdicts};
use crate::{Probe, Servers};

/// From the start of one round to the start of the next.
const INTERVAL: Duration = Duration::from_secs(3);
/// However many dials fail, rounds are this far apart.
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_millis(3500);
/// When an answer takes this long the others are probed too, so that a successor is known in time.
const SUSPICION: Duration = Duration::from_millis(500);
/// Answers this close together are judged together, or every agent would pick the nearest server.
const GATHER: Duration = Duration::from_millis(200);

pub(crate) async fn run(shared: Arc<Shared>, mut servers: watch::Receiver<Servers>, probe: Arc<dyn Probe>) {
    loop {
        tokio::select! {
            () = next_list(&shared, &mut servers) => {}
            never = rounds(&shared, probe.as_ref()) => match never {},
        }
    }
}

async fn next_list(shared: &Shared, servers: &mut watch::Receiver<Servers>) {
    while servers.changed().await.is_ok() {
        if shared.choice.lock().list(&servers.borrow_and_update()) {
            return;
        }
    }
    std::future::pending().await
}

async fn rounds(shared: &Shared, probe: &dyn Probe) -> Infallible {
    loop {
        let began = Instant::now();
        round(shared, probe).await;
        tokio::select! {
            () = sleep_until(began + INTERVAL) => {}
            () = shared.doubt.notified() => sleep_until(began + SHORTEST_PAUSE).await,
        }
    }
}

async fn round(shared: &Shared, probe: &dyn Probe) {
    let check = |server: String| async move {
        let verdict = timeout(PROBE_TIMEOUT, probe.check(&server)).await;
        (server, verdict.unwrap_or_else(|_| Err(format!("no answer in {PROBE_TIMEOUT:?}"))))
    };
    let watched = shared.choice.lock().watched(&shared.busy());
    let mut others: Names = &shared.choice.lock().known() - &watched;
    let mut pending: FuturesUnordered<_> = watched.into_iter().map(check).collect();
    let mut verdicts = Verdicts::new();
    let mut suspicion = std::pin::pin!(sleep(SUSPICION));
    let mut judgement = None;
    while !pending.is_empty() {
        let suspect = tokio::select! {
            Some((server, verdict)) = pending.next() => {
                judgement.get_or_insert_with(|| Instant::now() + GATHER);
                let failed = verdict.is_err();
                verdicts.insert(server, verdict);
                failed
            }
            () = &mut suspicion, if !others.is_empty() => true,
            () = sleep_until(judgement.unwrap_or_else(Instant::now)), if judgement.is_some() => {
                judgement = None;
                apply(shared, &verdicts);
                false
            }
        };
        if suspect {
            pending.extend(std::mem::take(&mut others).into_iter().map(check));
        }
    }
    apply(shared, &verdicts);
}

fn apply(shared: &Shared, verdicts: &Verdicts) {
    let Shared { name, board, .. } = shared;
    let mut choice = shared.choice.lock();
    let before = choice.current().cloned();
    for server in choice.judge(verdicts, &shared.busy()) {
        shared.close(&server);
    }
    if let Some((before, now)) = before.as_ref().zip(choice.current()).filter(|(before, now)| before != now) {
        match verdicts.get(before) {
            Some(Err(error)) => tracing::info!("{name}: moved to {now}, because {before} failed: {error}"),
            _ => tracing::info!("{name}: moved from {before} to {now}"),
        }
    }
    if let Some(errors) = choice.outage(verdicts) {
        board.warn(name, format!("{name}: no server answers ({errors})"));
        shared.outage.send_if_modified(|is_out| !std::mem::replace(is_out, true));
    } else if verdicts.values().any(Result::is_ok) {
        board.clear(name);
        shared.outage.send_if_modified(std::mem::take);
    }
}
