//! The half on a node.

mod disk;
mod place;
mod record;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Assignment, Link};
use coracle_supervise::{Backoff, Supervisor, Tier};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

pub use self::disk::remove_tree;
use self::place::Place;
use self::record::Record;
use crate::PART;
use crate::job::{Job, Jobs, Progress, Report, Step, is_plain};

const REMOVALS_AT_ONCE: usize = 2;
/// The kubelet may unmount a volume a moment after its pod and its claim have gone.
const UNMOUNT_TIME: Duration = Duration::from_secs(20);

/// `record` is the file in which the node remembers which directories are whose.
pub fn start(supervisor: &Supervisor, link: &Link, record: PathBuf) {
    let (making, removing) = (Semaphore::new(1), Semaphore::new(REMOVALS_AT_ONCE));
    let worker = Worker { link: link.clone(), record, making, removing };
    supervisor.background(Tier::Client, async move { worker.run().await });
}

struct Worker {
    link: Link,
    record: PathBuf,
    /// Apart, so that a large removal keeps no new pod waiting.
    making: Semaphore,
    removing: Semaphore,
}

/// A job is tried until the servers no longer list it.
struct Tries {
    since: Instant,
    next: Instant,
    backoff: Backoff,
}

impl Worker {
    async fn run(&self) {
        let mut assigned = self.link.follow::<Jobs>(PART);
        let (mut tries, mut running) = (BTreeMap::<Job, Tries>::new(), FuturesUnordered::new());
        // By volume, so that undoing a job never overtakes it.
        let mut busy = BTreeSet::new();
        let mut work = Arc::<Jobs>::default();
        loop {
            let (now, mut before) = (Instant::now(), std::mem::take(&mut tries));
            for job in &work.jobs {
                let backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(15));
                let state = before.remove(job).unwrap_or(Tries { since: now, next: now, backoff });
                if state.next <= now && busy.insert(job.volume.clone()) {
                    running.push(self.attempt(job.clone(), work.clone(), state.since));
                }
                tries.insert(job.clone(), state);
            }
            let alarm = tries.iter().filter(|(job, _)| !busy.contains(&job.volume)).map(|(_, state)| state.next).min();
            tokio::select! {
                Some(job) = running.next() => {
                    busy.remove(&job.volume);
                    if let Some(state) = tries.get_mut(&job) {
                        state.next = Instant::now() + state.backoff.next_delay();
                    }
                }
                () = sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
                changed = assigned.changed() => {
                    if changed.is_err() {
                        return;
                    }
                    work = match &*assigned.borrow_and_update() {
                        Assignment::Work(work) => work.clone(),
                        Assignment::Unknown | Assignment::Off => Arc::default(),
                    };
                    self.note_reuse(work.clone()).await;
                }
            }
        }
    }

    async fn note_reuse(&self, work: Arc<Jobs>) {
        if work.reused.is_empty() {
            return;
        }
        let record = self.record.clone();
        if let Err(error) = blocking(move |_| Record::update(&record, |record| record.note_reuse(&work))).await {
            tracing::warn!("Cannot note which claims have which volumes: {error}");
        }
    }

    async fn attempt(&self, job: Job, work: Arc<Jobs>, since: Instant) -> Job {
        let _turn = if job.step == Step::Remove { &self.removing } else { &self.making }.acquire().await;
        match self.carry_out(&job, work).await {
            Ok(true) => _ = self.tell(&job, Progress::Done).await,
            Ok(false) => {}
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && since.elapsed() < UNMOUNT_TIME => {}
            Err(error) => _ = self.tell(&job, Progress::Failed(error.to_string())).await,
        }
        job
    }

    /// Whether the servers allowed it.
    async fn carry_out(&self, job: &Job, work: Arc<Jobs>) -> io::Result<bool> {
        let (own, record) = (job.clone(), self.record.clone());
        let place = blocking(move |_| examine(&own, &work.roots, &record)).await?;
        if !self.tell(job, Progress::Ready).await {
            return Ok(false);
        }
        let Some(place) = place else { return Ok(true) };
        let (step, record) = (job.step, self.record.clone());
        blocking(move |stop| match step {
            Step::Make => {
                Record::update(&record, |record| _ = record.roots.insert(place.root.clone()))?;
                disk::make(&place)
            }
            Step::Discard => disk::discard(&place),
            Step::Remove => disk::remove(&place, stop),
        })
        .await?;
        if step == Step::Remove {
            tracing::info!("Removed the volume {}", job.path.display());
        }
        Ok(true)
    }

    async fn tell(&self, job: &Job, progress: Progress) -> bool {
        let outcome = self.link.report(PART, &Report { job: job.clone(), progress }).await;
        outcome.inspect_err(|cause| tracing::debug!("Volume {}: {cause}", job.volume)).is_ok()
    }
}

/// `work` is told to stop when this is dropped, so that it does not hold up the end of the process.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce(&CancellationToken) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let stop = CancellationToken::new();
    let _guard = stop.clone().drop_guard();
    tokio::task::spawn_blocking(move || work(&stop)).await?
}

/// Where to work, or `None` if there is nothing to do. It changes nothing.
fn examine(job: &Job, configured: &[PathBuf], record: &Path) -> io::Result<Option<Place>> {
    let record = Record::read(record)?;
    let roots = record.roots.iter().chain(configured).cloned().collect();
    let place = match Place::of(job, &roots) {
        Ok(_) if job.step == Step::Remove && record.has_other_claim(job) => Err("another claim has used it"),
        place => place,
    };
    let is_gone = || is_plain(&job.path) && job.path.symlink_metadata().is_err_and(|error| disk::is_absent(&error));
    match (place, job.step) {
        (Ok(_), Step::Remove) if is_in_use(&std::fs::read("/proc/self/mountinfo")?, &job.volume) => {
            Err(io::Error::new(io::ErrorKind::ResourceBusy, "a pod still has it mounted"))
        }
        (Ok(place), _) => Ok(Some(place)),
        (Err(cause), Step::Make) => Err(io::Error::other(cause)),
        (Err(cause), Step::Remove) if !is_gone() => Err(io::Error::other(format!(
            "{cause}; remove it by hand, or set the volume's persistentVolumeReclaimPolicy to Retain"
        ))),
        (Err(_), Step::Discard | Step::Remove) => Ok(None),
    }
}

/// The kubelet mounts a `local` volume under its name, for each pod.
fn is_in_use(mounts: &[u8], volume: &str) -> bool {
    String::from_utf8_lossy(mounts).contains(&format!("/kubernetes.io~local-volume/{volume} "))
}
