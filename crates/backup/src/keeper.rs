//! Takes the scheduled snapshots, and tells how that goes.

use std::sync::Arc;
use std::time::Duration;

use coracle_config::Snapshots;
use coracle_supervise::{Fact, Supervisor};
use futures::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;

use crate::{Bucket, Directory, Entry, Error, Label, Schedule, blocking, catalog};

/// A snapshot that was missed waits this long, so that it does not slow the start.
const SETTLING: Duration = Duration::from_secs(30);
const FIRST_RETRY: Duration = Duration::from_secs(30);
const LONGEST_RETRY: Duration = Duration::from_hours(1);
const TOPIC: &str = "snapshots";

type FindBucket = Box<dyn Fn() -> BoxFuture<'static, Result<Bucket, Error>> + Send + Sync>;

pub struct Keeper {
    pub settings: Snapshots,
    pub schedule: Schedule,
    pub label: Label,
    pub datastore: Channel,
    /// Asked each time, since its settings may be in a Secret.
    pub bucket: Option<FindBucket>,
    /// Until there is a snapshot, the schedule counts from here. Restarts must not move it.
    pub since: Timestamp,
}

#[derive(Clone, Default)]
struct Progress {
    newest: Arc<Mutex<Option<Entry>>>,
    saved_at: Gauge,
    copied_at: Gauge,
    size: Gauge,
    failures: Counter,
}

impl Progress {
    fn show(supervisor: &Supervisor) -> Self {
        let progress = Self::default();
        let Self { newest, saved_at, copied_at, size, failures } = progress.clone();
        let mut metrics = supervisor.metrics().lock();
        metrics.register("snapshot_last_success_timestamp_seconds", "When the newest was taken", saved_at);
        metrics.register("snapshot_last_s3_timestamp_seconds", "When the newest in S3 was taken", copied_at.clone());
        metrics.register("snapshot_size_bytes", "Size of the newest scheduled snapshot", size);
        metrics.register("snapshot_failures", "Failed tries to take, copy or prune snapshots", failures);
        supervisor.board().show(TOPIC, move || match &*newest.lock() {
            None => Fact { line: "none taken on schedule yet".into(), fields: serde_json::json!({ "last": null }) },
            Some(Entry { header, location, size, .. }) => {
                let (time, in_s3) = (format!("{:.0}", header.time), copied_at.get() == header.time.as_second());
                Fact {
                    line: format!("last at {time}, {location}{}", if in_s3 { ", and in S3" } else { "" }),
                    fields: serde_json::json!({ "last": time, "location": location, "sizeBytes": size, "inS3": in_s3 }),
                }
            }
        });
        progress
    }

    fn saved(&self, entry: &Entry) {
        self.saved_at.set(entry.header.time.as_second());
        self.size.set(entry.size as i64);
        *self.newest.lock() = Some(entry.clone());
    }
}

impl Keeper {
    /// Never returns.
    pub async fn run(self, supervisor: Supervisor) {
        let (progress, now) = (Progress::show(&supervisor), Timestamp::now());
        let (directory, Label { name, node, .. }) = (self.directory(), &self.label);
        let found = blocking(move || directory.list()).await.unwrap_or_default();
        // After a restart the newest may still have to be copied.
        let mut unfinished = catalog::series(found, name, node, now).into_iter().next();
        unfinished.iter().for_each(|entry| progress.saved(entry));
        let mut last = unfinished.as_ref().map_or(self.since, |entry| entry.header.time);
        unfinished.take_if(|_| self.bucket.is_none());
        sleep(self.schedule.wait(now, now).min(SETTLING)).await;

        let (mut retry_at, mut pause) = (Instant::now(), FIRST_RETRY);
        loop {
            let is_due = self.schedule.wait(last, Timestamp::now()).is_zero();
            if Instant::now() >= retry_at && (is_due || unfinished.is_some()) {
                let outcome = async {
                    let saved = if is_due { self.save().await.map(Some) } else { Ok(None) };
                    if let Ok(Some(entry)) = &saved {
                        progress.saved(entry);
                        (last, unfinished) = (entry.header.time, Some(entry.clone()));
                    }
                    // On a full disk the last one must still reach S3.
                    let finished = match &unfinished {
                        Some(entry) => self.finish(entry, &progress).await,
                        None => Ok(()),
                    };
                    unfinished.take_if(|_| finished.is_ok());
                    saved.and(finished)
                };
                match outcome.await {
                    Ok(()) => {
                        supervisor.board().clear(TOPIC);
                        pause = FIRST_RETRY;
                    }
                    Err(failure) => {
                        progress.failures.inc();
                        supervisor.board().warn(TOPIC, failure);
                        let now = Timestamp::now();
                        retry_at = Instant::now() + pause.min(self.schedule.wait(now, now));
                        pause = (pause * 2).min(LONGEST_RETRY);
                    }
                }
            }
            // Timers do not follow the wall clock, so it is read again now and then.
            let wait = match retry_at.checked_duration_since(Instant::now()) {
                Some(left) => left,
                None if unfinished.is_some() => Duration::ZERO,
                None => self.schedule.wait(last, Timestamp::now()),
            };
            sleep(wait.min(self.settings.clock_interval)).await;
        }
    }

    fn directory(&self) -> Directory {
        Directory::new(&self.settings.dir)
    }

    async fn save(&self) -> Result<Entry, String> {
        let saved = crate::save(&self.datastore, &self.directory(), &self.label, self.settings.compress_harder).await;
        let entry = saved.map_err(|error| format!("the scheduled snapshot failed, and is tried again: {error}"))?;
        tracing::info!("Saved a snapshot of revision {} as {}", entry.header.revision, entry.location);
        Ok(entry)
    }

    /// Trouble with S3 does not let the disk fill up, nor trouble with the disk keep a snapshot from S3.
    async fn finish(&self, entry: &Entry, progress: &Progress) -> Result<(), String> {
        let (directory, label, keep) = (self.directory(), self.label.clone(), self.settings.retention);
        let pruned = blocking(move || directory.prune(&label.name, &label.node, keep)).await;
        if let Some(find_bucket) = &self.bucket {
            let not_copied = |error| format!("the last snapshot is not in S3, and is sent again: {error}");
            let bucket = find_bucket().await.map_err(not_copied)?;
            if progress.copied_at.get() != entry.header.time.as_second() {
                bucket.upload(entry).await.map_err(not_copied)?;
                progress.copied_at.set(entry.header.time.as_second());
            }
            let pruned = bucket.prune(&self.label.name, &self.label.node).await;
            pruned.map_err(|error| format!("old snapshots stay in S3: {error}"))?;
        }
        pruned.map(drop).map_err(|error| format!("old snapshots stay: {error}"))
    }
}
