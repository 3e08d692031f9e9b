//! What a part cannot do for some object: a Warning Event on it, and a line in `status`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use coracle_supervise::Board;
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use crate::events::{Events, Subject};

/// Events expire after an hour.
const REPEAT: Duration = Duration::from_secs(45 * 60);
const LISTED: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Trouble {
    pub subject: Subject,
    /// One word, as Events have it.
    pub reason: &'static str,
    /// The cause and the fix.
    pub message: String,
}

/// By the key that their part gave them.
type Standing = BTreeMap<String, Vec<Trouble>>;

pub struct Troubles {
    part: &'static str,
    topic: String,
    board: Board,
    events: Arc<Events>,
    standing: Arc<Mutex<Standing>>,
    _repeater: AbortOnDropHandle<()>,
}

impl Troubles {
    pub(crate) fn new(part: &'static str, board: Board, events: Arc<Events>) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let standing = Arc::<Mutex<Standing>>::default();
        let (all, recorder) = (standing.clone(), events.clone());
        let repeater = tokio::spawn(async move {
            loop {
                tokio::time::sleep(REPEAT).await;
                all.lock().values().flatten().for_each(|trouble| record(&recorder, trouble));
            }
        });
        let topic = format!("{part} troubles {}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self { part, topic, board, events, standing, _repeater: AbortOnDropHandle::new(repeater) }
    }

    /// Replaces the troubles under `key`: an object's name, or one key for all. Only new ones make Events.
    pub fn set(&self, key: &str, mut troubles: Vec<Trouble>) {
        troubles.sort();
        troubles.dedup();
        let mut standing = self.standing.lock();
        let before = standing.remove(key).unwrap_or_default();
        let is_same = before == troubles;
        for (count, new) in troubles.iter().filter(|new| before.binary_search(new).is_err()).enumerate() {
            record(&self.events, new);
            if count < LISTED {
                tracing::warn!("{}: {}", self.part, line(new));
            }
        }
        if !troubles.is_empty() {
            standing.insert(key.to_owned(), troubles);
        }
        if is_same {
            return;
        }
        match summary(&standing) {
            Some(summary) => self.board.warn_quietly(&self.topic, format!("{}: {summary}", self.part)),
            None => self.board.clear(&self.topic),
        }
    }
}

impl Drop for Troubles {
    fn drop(&mut self) {
        self.board.clear(&self.topic);
    }
}

fn record(events: &Events, trouble: &Trouble) {
    events.record(trouble.subject.clone(), "Warning", trouble.reason, trouble.message.clone());
}

fn line(trouble: &Trouble) -> String {
    let text = format!("{}: {}", trouble.subject, trouble.message);
    text.chars().take(400).map(|letter| if letter.is_control() { ' ' } else { letter }).collect()
}

fn summary(standing: &Standing) -> Option<String> {
    let mut lines: Vec<String> = standing.values().flatten().take(LISTED).map(line).collect();
    let rest = standing.values().map(Vec::len).sum::<usize>() - lines.len();
    lines.extend((rest > 0).then(|| format!("and {rest} more in `kubectl get events -A`")));
    (!lines.is_empty()).then(|| lines.join("; "))
}
