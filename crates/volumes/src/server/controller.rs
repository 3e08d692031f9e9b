//! Carries out the plan, on the leading server.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::time::Duration;

use coracle_addon::Trouble;
use coracle_supervise::Backoff;
use coracle_watch::{Node, View, describe};
use kube::Api;
use kube::runtime::watcher;
use tokio::time::{Instant, sleep, sleep_until};

use super::Shared;
use super::objects::{Claim, ClaimObject, Class, ClassObject};
use super::plan::{Plan, Seen};
use super::write::is_outdated;
use crate::job::Job;

/// How long a node may take before an Event says that it is waited for.
const PATIENCE: Duration = Duration::from_secs(10);
/// A burst of changes costs one plan.
const PACE: Duration = Duration::from_millis(20);

pub async fn run(shared: Shared, mut nodes: View<Node>) -> Result<(), Infallible> {
    let Shared { part, settings, mut volumes, mut configs } = shared;
    let (supervisor, client, all) = (&part.supervisor, &part.client, watcher::Config::default);
    let mut classes = View::start(supervisor, Api::all(client.clone()), all(), |ClassObject(it)| Class::of(it));
    let mut claims = View::start(supervisor, Api::all(client.clone()), all(), |ClaimObject(it)| Claim::waiting(it));
    let (troubles, mut backoff) = (part.troubles(), Backoff::new(Duration::from_millis(200), Duration::from_secs(30)));
    let mut deadlines = BTreeMap::<Job, Instant>::new();
    loop {
        let config = configs.current(|configs| settings.config(configs)).await;
        tokio::join!(classes.current(|_| ()), claims.current(|_| ()), volumes.current(|_| ()), nodes.current(|_| ()));
        let now = Instant::now();
        let overdue = deadlines.iter().filter(|(_, deadline)| **deadline <= now).map(|(job, _)| job.clone()).collect();
        let (settings, config, overdue) = (&settings, &config, &overdue);
        let plan = classes.read(|classes| {
            claims.read(|claims| {
                volumes.read(|volumes| {
                    nodes.read(|nodes| Plan::of(&Seen { settings, config, classes, claims, volumes, nodes, overdue }))
                })?
            })?
        });
        let Plan { writes, troubles: mut standing, jobs } = plan.flatten().unwrap_or_default();
        let is_idle = writes.is_empty() && standing.is_empty() && jobs.is_empty();
        let deadline = |job: &Job| deadlines.get(job).copied().unwrap_or(now + PATIENCE);
        deadlines = jobs.into_iter().map(|job| (deadline(&job), job)).map(|(deadline, job)| (job, deadline)).collect();

        let mut has_failed = false;
        for (subject, write) in writes {
            let Err(error) = write.send(client).await else { continue };
            has_failed = true;
            if !is_outdated(&error) {
                let message = format!("cannot {} {}: {}", write.method, write.path, describe(error));
                standing.push(Trouble { subject, reason: "WriteFailed", message });
            }
        }
        troubles.set("all", standing);
        if !has_failed {
            backoff.reset();
        }

        let retry = has_failed.then(|| Instant::now() + backoff.next_delay());
        let alarm = deadlines.values().copied().filter(|deadline| *deadline > now).chain(retry).min();
        tokio::select! {
            () = configs.changed() => {}
            () = classes.changed() => {}
            () = claims.changed() => {}
            () = volumes.changed() => {}
            () = nodes.changed(), if !is_idle => {}
            () = sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
        }
        sleep(PACE).await;
    }
}
