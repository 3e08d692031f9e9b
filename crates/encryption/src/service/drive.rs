//! Takes the plan's steps. Every server does, so none has to notice that another has died.

use std::time::Duration;

use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::clock;
use futures::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::{Encryption, api, datastore};
use crate::keys::Keys;
use crate::plan::{State, Step, hash};
use crate::status::{describe, describe_lag};

const TOPIC: &str = "secrets-encrypt";
const POLL: Duration = Duration::from_secs(1);
const RETRY: Duration = Duration::from_secs(10);
/// kube-apiserver gives a request a minute. After that no write under an old key is still on its way, and no list
/// that began before the last Secret was rewritten is still being read.
const GRACE: Duration = Duration::from_secs(65);
/// A step that takes longer shows in `coracle status`.
const USUAL: Duration = Duration::from_secs(180);
const WRITERS: usize = 4;

/// What this server has found out about one step.
struct Attempt {
    done: u64,
    began: Instant,
    /// Since when the datastore has shown no Secret to rewrite.
    clean: Option<Instant>,
}

/// What the step waits for, and for how long there is no use in looking.
struct Hold(String, Duration);

impl From<String> for Hold {
    fn from(cause: String) -> Self {
        Self(format!("a failure to pass: {cause}"), POLL * 3)
    }
}

impl Encryption {
    pub(super) async fn drive(&self) {
        let (mut changes, board) = (self.setup.vault.follow(), self.setup.supervisor.board());
        let mut attempt = None;
        loop {
            let data = changes.borrow_and_update().clone();
            let mut pause = None;
            if let Some(state) = State::read(&data).ok().filter(|state| !state.plan.todo.is_empty()) {
                let done = state.plan.done;
                attempt.take_if(|attempt: &mut Attempt| attempt.done != done);
                let attempt = attempt.get_or_insert_with(|| Attempt { done, began: Instant::now(), clean: None });
                let Hold(what, wait) =
                    self.step(&data, &state, attempt).await.err().unwrap_or(Hold(String::new(), POLL));
                if what.is_empty() || attempt.began.elapsed() < USUAL {
                    board.clear(TOPIC);
                } else {
                    board.warn(TOPIC, format!("a change of the keys for Secrets waits for {what}"));
                }
                *self.waiting.lock() = what;
                pause = Some(if attempt.began.elapsed() < USUAL { wait } else { wait.max(RETRY / 2) });
            } else {
                self.waiting.lock().clear();
                board.clear(TOPIC);
            }
            tokio::select! {
                changed = changes.changed() => if changed.is_err() { return },
                () = sleep(pause.unwrap_or_default()), if pause.is_some() => {}
            }
        }
    }

    async fn step(&self, data: &Bootstrap, state: &State, attempt: &mut Attempt) -> Result<(), Hold> {
        let step = state.plan.todo[0];
        if let Some((hash, keys)) = hash(data).zip(state.keys.as_ref()) {
            let lagging = self.roster().await?.lagging(&hash);
            if !lagging.is_empty() {
                return Err(Hold(describe_lag(&lagging), POLL));
            }
            if step.rewrites() {
                self.rewrite(keys).await.inspect_err(|_| attempt.clean = None)?;
            }
            if step == Step::Retire && keys.all.len() > 1 {
                // The look that counts is one that begins after the grace.
                let left = GRACE.saturating_sub(attempt.clean.get_or_insert_with(Instant::now).elapsed());
                if !left.is_zero() {
                    return Err(Hold("a minute to pass, in which requests under the old key end".into(), left));
                }
                self.rewrite(keys).await.inspect_err(|_| attempt.clean = None)?;
            }
        }
        let take = |data: &mut Bootstrap| {
            State::edit(data, |stored| {
                if stored.keys == state.keys {
                    stored.take_step(state.plan.done, clock::now());
                }
                Ok(())
            })
        };
        self.setup.vault.update(&take).await?;
        tracing::info!("Secrets' encryption has taken a step: {}", describe(step));
        Ok(())
    }

    /// Succeeds only if the datastore showed nothing to rewrite.
    async fn rewrite(&self, keys: &Keys) -> Result<(), Hold> {
        let look = || datastore::stale_secrets(&self.setup.datastore, &self.setup.prefix, keys);
        let stale = look().await?;
        if stale.is_empty() {
            return Ok(());
        }
        let under_way = format!("Secrets to be rewritten, {} at the last count", stale.len());
        if self.waiting.lock().is_empty() || stale.len() > WRITERS {
            self.waiting.lock().clone_from(&under_way);
        }
        let rewrite =
            |secret: String| async move { api::rewrite(&self.client, &secret).await.err().map(|why| (secret, why)) };
        let outcomes = stream::iter(stale).map(rewrite).buffer_unordered(WRITERS);
        let failures: Vec<(String, String)> = outcomes.filter_map(std::future::ready).collect().await;
        let left = look().await?;
        let Some(first) = left.first() else { return Err(Hold(under_way, Duration::ZERO)) };
        let why = failures.iter().find(|(secret, _)| secret == first).map_or("it stays as it was", |(_, why)| why);
        let why: String = why.chars().take(300).collect();
        let advice = "let it be written, or delete it";
        Err(Hold(format!("the Secret {first} ({} in all) to be rewritten; {advice}: {why}", left.len()), RETRY))
    }
}
