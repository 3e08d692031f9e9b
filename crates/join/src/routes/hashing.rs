//! Bounds the cost of node passwords, so that a crowd of joins, or wrong passwords in a loop, cannot starve the API.
//!
//! One hash runs at a time, on a thread that yields to all other work. Each name has at most one place
//! in a short queue, and a pair that was judged once is not hashed again.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use coracle_pki::{node_password, sha256_hex};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, oneshot};

use super::Refusal;

/// At a tenth of a second each, the last one is still served before its client gives up.
const LONGEST_QUEUE: usize = 48;
const REMEMBERED: usize = 4096;

#[derive(Debug)]
pub(super) struct Hashing {
    turn: Arc<Semaphore>,
    queued: Mutex<HashSet<String>>,
    verdicts: Mutex<HashMap<String, bool>>,
}

impl Hashing {
    pub(super) fn new() -> Self {
        Self { turn: Arc::new(Semaphore::new(1)), queued: Mutex::default(), verdicts: Mutex::default() }
    }

    pub(super) async fn hash(&self, node: &str, password: &str) -> Result<String, Refusal> {
        let owned = password.to_owned();
        let hash = self.run(node, move || node_password::hash(&owned)).await?;
        self.remember(&hash, password, true);
        Ok(hash)
    }

    pub(super) async fn verify(&self, node: &str, hash: &str, password: &str) -> Result<bool, Refusal> {
        if let Some(verdict) = self.verdicts.lock().get(&digest(hash, password)) {
            return Ok(*verdict);
        }
        let owned = (hash.to_owned(), password.to_owned());
        let verdict = self.run(node, move || node_password::verify(&owned.0, &owned.1)).await?;
        self.remember(hash, password, verdict);
        Ok(verdict)
    }

    fn remember(&self, hash: &str, password: &str, verdict: bool) {
        let mut verdicts = self.verdicts.lock();
        if verdicts.len() >= REMEMBERED {
            verdicts.clear();
        }
        verdicts.insert(digest(hash, password), verdict);
    }

    async fn run<T: Send + 'static>(
        &self,
        node: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Refusal> {
        let busy = || Refusal::unavailable("this server is busy checking node passwords; try again");
        let _place = self.queue(node).ok_or_else(busy)?;
        let turn = Arc::clone(&self.turn).acquire_owned().await.map_err(|_| busy())?;
        let (answer, answered) = oneshot::channel();
        // The thread keeps the turn, so a caller who hangs up does not start a second hash beside it.
        let hash = move || {
            let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 5);
            let _ = answer.send(work());
            drop(turn);
        };
        std::thread::Builder::new().name("node-password".into()).spawn(hash).map_err(|_| busy())?;
        answered.await.map_err(|_| busy())
    }

    fn queue<'a>(&'a self, node: &'a str) -> Option<Place<'a>> {
        let mut queued = self.queued.lock();
        (queued.len() < LONGEST_QUEUE && queued.insert(node.to_owned())).then(|| Place(self, node))
    }
}

fn digest(hash: &str, password: &str) -> String {
    sha256_hex(format!("{hash}\n{password}").as_bytes())
}

struct Place<'a>(&'a Hashing, &'a str);

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.0.queued.lock().remove(self.1);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    use futures::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_crowd_is_served_one_at_a_time_and_the_rest_refused_at_once() {
        static RUNNING: AtomicUsize = AtomicUsize::new(0);
        let alone = || {
            let others = RUNNING.fetch_add(1, SeqCst);
            std::thread::sleep(std::time::Duration::from_millis(1));
            RUNNING.fetch_sub(1, SeqCst);
            others == 0
        };
        let hashing = Hashing::new();
        let gate = hashing.turn.acquire().await.unwrap();
        // One name in a loop takes one place, however often it asks.
        let names: Vec<String> = (0..400).map(|n| format!("node-{}", n.max(200))).collect();
        let open_gate = async {
            tokio::task::yield_now().await;
            drop(gate);
        };
        let (outcomes, ()) = tokio::join!(join_all(names.iter().map(|name| hashing.run(name, alone))), open_gate);
        let served: Vec<bool> = outcomes.into_iter().flatten().collect();
        assert!(served.len() >= LONGEST_QUEUE && served.len() < 200 && served.iter().all(|alone| *alone), "{served:?}");
        assert!(hashing.queued.lock().is_empty());
    }

    #[tokio::test]
    async fn a_pair_that_was_judged_needs_no_second_turn() {
        let hashing = Hashing::new();
        let hash = hashing.hash("box", "right").await.unwrap();
        assert!(!hashing.verify("box", &hash, "wrong").await.unwrap());
        hashing.turn.close();
        assert!(hashing.verify("box", &hash, "right").await.unwrap());
        assert!(!hashing.verify("box", &hash, "wrong").await.unwrap());
        assert!(hashing.verify("box", &hash, "other").await.is_err());
    }
}
