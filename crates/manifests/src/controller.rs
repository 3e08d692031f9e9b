//! Gives each file a pass when it is due, several at once, so that a slow or a bad one holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use coracle_addon::{Trouble, Troubles};
use coracle_supervise::Backoff;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio::time::{Instant, sleep_until};

use crate::addon;
use crate::pass::{Pass, Progress, Shared, Stop};
use crate::tree::{Entry, Treatment, Tree, addon_name};

/// How long a file must be unchanged before it is read. After that, any write also changes its stamp.
const SETTLE: Duration = Duration::from_millis(100);
/// The same before anything is deleted: a script may still append, or an object be on its way to another file.
pub(crate) const QUIET: Duration = Duration::from_secs(5);
/// A failure that ends sooner, as when one file waits for another's namespace, is not reported.
const GRACE: Duration = Duration::from_secs(3);
const RETRY: Backoff = Backoff::new(Duration::from_millis(200), Duration::from_secs(30));
/// Retries get half, so that there is always room for a change.
const PASSES_AT_ONCE: usize = 8;

struct File {
    entry: Entry,
    changed: Instant,
    due: Option<Instant>,
    backoff: Backoff,
    /// Of this content.
    failing_since: Option<Instant>,
    failure: Option<(&'static str, String)>,
    /// Another file of the same Addon.
    namesake: Option<PathBuf>,
    addon_uid: String,
    progress: Progress,
    /// Its next pass applies every object again.
    starts_over: bool,
    /// Its last pass found it open for writing.
    is_open: bool,
    /// Since its last pass began.
    was_scanned: bool,
}

impl File {
    fn new(entry: Entry, now: Instant) -> Self {
        Self {
            entry,
            changed: now,
            due: Some(now + SETTLE),
            backoff: RETRY,
            failing_since: None,
            failure: None,
            namesake: None,
            addon_uid: String::new(),
            progress: Progress::default(),
            starts_over: false,
            is_open: false,
            was_scanned: false,
        }
    }

    /// Closing a file leads to a scan, but leaves its stamp the same.
    fn note_scan(&mut self, now: Instant) {
        self.was_scanned = true;
        if self.is_open {
            (self.due, self.backoff) = (self.due.map(|due| due.min(now + SETTLE)), RETRY);
        }
    }

    fn note_outcome(&mut self, outcome: Result<(), Stop>, now: Instant) {
        self.is_open = matches!(outcome, Err(Stop::Unfinished));
        let failing_since = self.failing_since.take().unwrap_or(now);
        match outcome {
            Ok(()) => self.failure = None,
            Err(Stop::TooFresh) => (self.failure, self.due) = (None, Some(self.changed + QUIET)),
            Err(Stop::Bad(reason, message)) => self.failure = Some((reason, message)),
            Err(Stop::Retry(reason, message)) => self.retry((reason, message), failing_since, now),
            Err(Stop::Unfinished) => {
                let message = "a program has it open for writing; it is applied when that closes it";
                self.retry(("ReadManifestFailed", message.to_owned()), failing_since, now);
                // It may have been closed during the pass.
                if self.was_scanned {
                    self.note_scan(now);
                }
            }
        }
    }

    fn retry(&mut self, failure: (&'static str, String), since: Instant, now: Instant) {
        (self.failing_since, self.due) = (Some(since), Some(now + self.backoff.next_delay()));
        if now >= since + GRACE || self.failure.is_some() {
            self.failure = Some(failure);
        }
    }
}

pub(crate) struct Controller {
    shared: Arc<Shared>,
    troubles: Troubles,
    files: BTreeMap<PathBuf, File>,
    running: BTreeSet<PathBuf>,
    passes: JoinSet<(Pass, Result<(), Stop>)>,
}

impl Controller {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        let troubles = shared.part.troubles();
        Self { shared, troubles, files: BTreeMap::new(), running: BTreeSet::new(), passes: JoinSet::new() }
    }

    /// Fails only if a pass panics.
    pub(crate) async fn run(mut self, mut trees: watch::Receiver<Arc<Tree>>) -> Result<(), JoinError> {
        trees.mark_changed();
        loop {
            let next = self.start_passes();
            tokio::select! {
                Ok(()) = trees.changed() => {
                    let tree = trees.borrow_and_update().clone();
                    self.see(&tree);
                }
                Some(ended) = self.passes.join_next() => {
                    let (pass, outcome) = ended?;
                    self.end(pass, outcome);
                }
                () = sleep_until(next.unwrap_or_else(Instant::now)), if next.is_some() => {}
                else => return Ok(()),
            }
            let failing = self.files.values().filter(|file| file.failure.is_some()).count();
            self.shared.metrics.failing.set(failing as i64);
        }
    }

    fn see(&mut self, tree: &Tree) {
        let (now, mut before) = (Instant::now(), std::mem::take(&mut self.files));
        let mut by_name = BTreeMap::<String, Vec<&PathBuf>>::new();
        for (path, _) in tree.files.iter().filter(|(_, entry)| entry.treatment == Treatment::Apply) {
            by_name.entry(addon_name(path)).or_default().push(path);
        }
        for (path, &entry) in tree.files.iter().filter(|(_, entry)| entry.treatment != Treatment::Skip) {
            let mut file = before.remove(path).unwrap_or_else(|| File::new(entry, now));
            file.note_scan(now);
            if file.entry != entry {
                (file.entry, file.changed, file.due) = (entry, now, Some(now + SETTLE));
                (file.backoff, file.failing_since) = (RETRY, None);
            }
            // The first has no trouble of its own: one report names both.
            let first = by_name.get(&addon_name(path)).and_then(|paths| paths.first().copied());
            file.namesake = first.filter(|first| *first != path && entry.treatment == Treatment::Apply).cloned();
            self.files.insert(path.clone(), file);
            self.report(path);
        }
        before.keys().for_each(|gone| self.report(gone));
    }

    /// Returns when the next one is due. One that waits for room is started when another ends.
    fn start_passes(&mut self) -> Option<Instant> {
        let now = Instant::now();
        for (path, file) in &mut self.files {
            let room = if file.failing_since.is_some() { PASSES_AT_ONCE / 2 } else { PASSES_AT_ONCE };
            if file.due.is_none_or(|due| due > now) || self.running.len() >= room || self.running.contains(path) {
                continue;
            }
            (file.due, file.was_scanned) = (None, false);
            self.running.insert(path.clone());
            let progress = std::mem::take(&mut file.progress);
            let mut pass = Pass {
                shared: self.shared.clone(),
                path: path.clone(),
                entry: file.entry,
                is_quiet: now >= file.changed + QUIET,
                progress: if std::mem::take(&mut file.starts_over) { Progress::default() } else { progress },
                has_applied: false,
                heirs: BTreeSet::new(),
            };
            self.passes.spawn(async move {
                let outcome = pass.run().await;
                (pass, outcome)
            });
        }
        self.files.values().filter_map(|file| file.due).filter(|due| *due > now).min()
    }

    fn end(&mut self, pass: Pass, outcome: Result<(), Stop>) {
        let now = Instant::now();
        self.running.remove(&pass.path);
        for (path, other) in self.files.iter_mut().filter(|(path, _)| **path != pass.path) {
            let is_heir = pass.heirs.contains(path);
            other.starts_over |= is_heir;
            // It may have been waiting for a namespace or a CRD. A heir that fails is due anyway.
            let is_failing = other.failing_since.is_some();
            if (is_heir && !is_failing && other.due.is_none()) || (pass.has_applied && is_failing) {
                (other.due, other.backoff) = (Some(now + SETTLE), RETRY);
            }
        }
        let Some(file) = self.files.get_mut(&pass.path) else { return };
        file.addon_uid.clone_from(&pass.progress.addon_uid);
        file.progress = pass.progress;
        if file.entry != pass.entry {
            return; // It is due again.
        }
        file.note_outcome(outcome, now);
        self.report(&pass.path);
    }

    fn report(&self, path: &Path) {
        let mut troubles = Vec::new();
        if let Some(file) = self.files.get(path) {
            let (name, source) = (addon_name(path), self.shared.settings.directory.join(path));
            // Not before there is an Addon to show it on.
            let clash = file.namesake.as_ref().filter(|_| !file.addon_uid.is_empty()).map(|other| {
                let message = format!("{} has the same name up to the first dot; rename one of them", other.display());
                ("DuplicateManifest", message)
            });
            troubles.extend(file.failure.clone().into_iter().chain(clash).map(|(reason, message)| Trouble {
                subject: addon::subject(name.clone(), file.addon_uid.clone()),
                reason,
                message: format!("{}: {message}", source.display()),
            }));
        }
        self.troubles.set(&path.to_string_lossy(), troubles);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_that_was_open_for_long_is_due_as_soon_as_it_may_have_been_closed() {
        let stamp = (&tempfile::tempfile().unwrap().metadata().unwrap()).into();
        let now = Instant::now();
        let failing = |stop: fn() -> Stop| {
            let mut file = File::new(Entry { stamp, treatment: Treatment::Apply }, now);
            (0..20).for_each(|_| file.note_outcome(Err(stop()), now));
            assert!(file.due > Some(now + QUIET));
            file
        };
        let mut closed = failing(|| Stop::Unfinished);
        closed.note_scan(now);
        assert_eq!(closed.due, Some(now + SETTLE));

        let mut closed_in_a_pass = failing(|| Stop::Unfinished);
        closed_in_a_pass.due = None;
        closed_in_a_pass.note_scan(now);
        closed_in_a_pass.note_outcome(Err(Stop::Unfinished), now);
        assert!(closed_in_a_pass.due.is_some_and(|due| due <= now + SETTLE));

        let mut refused = failing(|| Stop::Retry("ApplyManifestFailed", String::new()));
        refused.note_scan(now);
        assert!(refused.due > Some(now + QUIET));
    }
}
