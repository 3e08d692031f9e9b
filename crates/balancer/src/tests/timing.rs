//! The monitor's promises about time, on a simulated clock.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::{servers, until};
use crate::balancer::Shared;
use crate::{Probe, Servers, monitor};

#[derive(Default)]
struct Scripted {
    delays: Mutex<BTreeMap<String, Duration>>,
    asked: Mutex<Vec<String>>,
}

impl Scripted {
    fn silence(&self, server: &str) {
        self.delays.lock().insert(server.to_owned(), Duration::from_secs(3600));
    }
}

impl Probe for Scripted {
    fn check(&self, server: &str) -> BoxFuture<'_, Result<(), String>> {
        self.asked.lock().push(server.to_owned());
        let delay = self.delays.lock().get(server).copied().unwrap_or_default();
        Box::pin(async move {
            sleep(delay).await;
            Ok(())
        })
    }
}

fn start(servers: Servers) -> (Arc<Shared>, Arc<Scripted>) {
    let (shared, probe) = (Arc::new(Shared::new("test", Default::default(), &servers)), Arc::new(Scripted::default()));
    tokio::spawn(monitor::run(shared.clone(), watch::channel(servers).1, probe.clone()));
    (shared, probe)
}

fn current(shared: &Shared) -> String {
    shared.choice.lock().current().unwrap().clone()
}

#[tokio::test(start_paused = true)]
async fn while_all_is_well_only_the_current_server_is_probed_every_three_seconds() {
    let (shared, probe) = start(servers(&["a", "b", "c"], &["d"]));
    sleep(Duration::from_secs(59)).await;
    assert_eq!(*probe.asked.lock(), vec![current(&shared); 20]);
}

#[tokio::test(start_paused = true)]
async fn a_silent_server_is_left_within_eight_seconds_whenever_it_falls_silent() {
    for tenths in 0..40 {
        for (survivor, silent_from_the_start) in [("b", &[][..]), ("x", &[]), ("x", &["a", "b", "c"])] {
            let (shared, probe) = start(servers(&["a", "b", "c"], &["x", "y"]));
            silent_from_the_start.iter().for_each(|server| probe.silence(server));
            sleep(Duration::from_millis(10_000 + tenths * 100)).await;
            let first = current(&shared);
            let connection = shared.attach(&first);
            ["a", "b", "c", "x", "y"].iter().filter(|server| **server != survivor).for_each(|dead| probe.silence(dead));
            let began = Instant::now();
            until(|| current(&shared) == survivor).await;
            assert!(began.elapsed() < Duration::from_secs(8), "{:?}", began.elapsed());
            assert_eq!(connection.is_cancelled(), first != survivor);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_that_still_answers_is_kept() {
    let (shared, probe) = start(servers(&["a", "b"], &[]));
    let first = current(&shared);
    probe.delays.lock().insert(first.clone(), Duration::from_secs(3));
    sleep(Duration::from_secs(60)).await;
    assert_eq!(current(&shared), first);
}

#[tokio::test(start_paused = true)]
async fn with_no_healthy_server_connections_stay_and_a_warning_stands() {
    let (shared, probe) = start(servers(&["a"], &["b"]));
    let connection = shared.attach("a");
    probe.silence("a");
    probe.silence("b");
    sleep(Duration::from_secs(60)).await;
    assert_eq!(
        shared.board.report().warnings,
        ["test: no server answers (a: no answer in 3.5s; b: no answer in 3.5s)"]
    );
    probe.delays.lock().remove("a");
    until(|| shared.board.report().warnings.is_empty()).await;
    assert!(!connection.is_cancelled());
}
