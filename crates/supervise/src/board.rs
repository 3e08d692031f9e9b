//! What runs, what is awaited and what is wrong: the source of `coracle status`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

/// A wait is logged when it has lasted this long, and then at growing intervals.
const LONG_WAIT: Duration = Duration::from_secs(10);
const LONGEST_SILENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChildState {
    Running,
    Restarting,
    Stopped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ChildReport {
    pub name: String,
    pub state: ChildState,
    pub pid: Option<u32>,
    /// Starts after an exit that nobody asked for.
    pub restarts: u32,
    pub last_exit: Option<String>,
    pub log: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WaitReport {
    #[serde(rename = "for")]
    pub what: String,
    pub cause: Option<String>,
    pub seconds: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub processes: Vec<ChildReport>,
    pub waiting: Vec<WaitReport>,
    pub warnings: Vec<String>,
}

impl Report {
    /// Starts a [`summary`](Self::summary) when more waiting is unlikely to help.
    pub const FAILING: &str = "Failing: ";

    /// One line, for an init system.
    pub fn summary(&self) -> String {
        const HOPELESS: u32 = 8;
        let keeps_exiting = |child: &&ChildReport| child.state == ChildState::Restarting && child.restarts >= HOPELESS;
        let waits: Vec<String> = self.waiting.iter().map(ToString::to_string).collect();
        match self.processes.iter().find(keeps_exiting) {
            Some(child) => {
                format!("{}{} {}", Self::FAILING, child.name, child.last_exit.as_deref().unwrap_or_default())
            }
            None if waits.is_empty() => "Running".to_owned(),
            None => format!("Waiting for {}", waits.join("; ")),
        }
    }
}

/// Figures about one part of the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Fact {
    /// For people.
    pub line: String,
    /// The same for programs: a JSON object.
    pub fields: serde_json::Value,
}

#[derive(Clone)]
struct Source(Arc<dyn Fn() -> Fact + Send + Sync>);

impl std::fmt::Debug for Source {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("Source")
    }
}

#[derive(Debug, Default)]
struct Entries {
    facts: BTreeMap<String, Source>,
    children: BTreeMap<String, ChildReport>,
    waits: BTreeMap<u64, (String, Option<String>, Instant)>,
    warnings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default)]
pub struct Board(Arc<watch::Sender<Entries>>);

impl Board {
    /// Lists `what` as awaited until the guard is dropped. It reads after "waiting for".
    pub fn wait(&self, what: impl Into<String>) -> Wait {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        self.0.send_modify(|entries| drop(entries.waits.insert(id, (what.into(), None, Instant::now()))));
        Wait { board: self.clone(), id, _logger: AbortOnDropHandle::new(tokio::spawn(self.clone().log_long_wait(id))) }
    }

    /// Sets the standing warning about `topic`, and logs it when it is news.
    pub fn warn(&self, topic: &str, message: impl Into<String>) {
        let message = message.into();
        self.0.send_if_modified(|entries| {
            let news = entries.warnings.get(topic) != Some(&message);
            if news {
                tracing::warn!("{message}");
                entries.warnings.insert(topic.to_owned(), message);
            }
            news
        });
    }

    /// As `warn`, for a summary of things that were each logged already.
    pub fn warn_quietly(&self, topic: &str, message: String) {
        self.0.send_modify(|entries| drop(entries.warnings.insert(topic.to_owned(), message)));
    }

    pub fn clear(&self, topic: &str) {
        self.0.send_if_modified(|entries| entries.warnings.remove(topic).is_some());
    }

    /// Has `status` call `read`, which must not block, and show the answer under `topic`.
    pub fn show(&self, topic: &str, read: impl Fn() -> Fact + Send + Sync + 'static) {
        self.0.send_modify(|entries| drop(entries.facts.insert(topic.to_owned(), Source(Arc::new(read)))));
    }

    pub fn hide(&self, topic: &str) {
        self.0.send_if_modified(|entries| entries.facts.remove(topic).is_some());
    }

    /// By topic.
    pub fn facts(&self) -> BTreeMap<String, Fact> {
        // Read without the lock, so that a source may use the board.
        let sources = self.0.borrow().facts.clone();
        sources.into_iter().map(|(topic, Source(read))| (topic, read())).collect()
    }

    pub fn report(&self) -> Report {
        let entries = self.0.borrow();
        Report {
            processes: entries.children.values().cloned().collect(),
            waiting: entries.waits.values().map(wait_report).collect(),
            warnings: entries.warnings.values().cloned().collect(),
        }
    }

    /// Calls `act` with the report, now and after every change. Never returns.
    pub async fn follow(&self, mut act: impl FnMut(Report)) {
        let mut changes = self.0.subscribe();
        loop {
            act(self.report());
            let _ = changes.changed().await;
        }
    }

    pub fn set_child(&self, report: &ChildReport) {
        self.0.send_modify(|entries| drop(entries.children.insert(report.name.clone(), report.clone())));
    }

    pub fn remove_child(&self, name: &str) {
        self.0.send_if_modified(|entries| entries.children.remove(name).is_some());
    }

    async fn log_long_wait(self, id: u64) {
        let mut silence = LONG_WAIT;
        loop {
            tokio::time::sleep(silence).await;
            silence = LONGEST_SILENCE.min(silence * 3);
            let report = self.0.borrow().waits.get(&id).map(wait_report);
            if let Some(report) = report {
                tracing::info!("Still waiting, after {} s, for {report}", report.seconds);
            }
        }
    }
}

fn wait_report((what, cause, since): &(String, Option<String>, Instant)) -> WaitReport {
    WaitReport { what: what.clone(), cause: cause.clone(), seconds: since.elapsed().as_secs() }
}

impl std::fmt::Display for WaitReport {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.cause {
            Some(cause) => write!(out, "{}: {cause}", self.what),
            None => out.write_str(&self.what),
        }
    }
}

/// Whatever delays the node holds one of these, so the list of waits is always true.
#[derive(Debug)]
#[must_use]
pub struct Wait {
    board: Board,
    id: u64,
    _logger: AbortOnDropHandle<()>,
}

impl Wait {
    /// The last that was recorded.
    pub fn cause(&self) -> String {
        self.board.0.borrow().waits.get(&self.id).and_then(|(_, cause, _)| cause.clone()).unwrap_or_default()
    }

    /// Records why it is not there yet. Says whether that differs from the last cause.
    pub fn because(&self, cause: impl Into<String>) -> bool {
        let cause = Some(cause.into());
        self.board.0.send_if_modified(|entries| match entries.waits.get_mut(&self.id) {
            Some((_, recorded, _)) if *recorded != cause => {
                *recorded = cause;
                true
            }
            _ => false,
        })
    }
}

impl Drop for Wait {
    fn drop(&mut self) {
        self.board.0.send_modify(|entries| drop(entries.waits.remove(&self.id)));
    }
}
