//! One watch, many cheap readers.
//!
//! A relist is built aside and swapped in whole, so no reader acts on half a list. Readers wake only
//! when a field that the view keeps has changed.

use std::fmt::Debug;
use std::time::Duration;

use coracle_supervise::{Backoff, Board, Supervisor, Tier};
use futures::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::feed::{Changed, Feed, Items, State};

/// Restarts of the API are shorter than this, and are not worth a warning.
const QUIET_OUTAGE: Duration = Duration::from_secs(30);

/// A page is held twice, as text and as whole objects, before it is slimmed.
const PAGE_SIZE: u32 = 100;

pub struct View<T> {
    state: watch::Receiver<State<T>>,
    /// How far this reader's `next_changes` has come.
    seen: Option<u64>,
}

impl<T> Clone for View<T> {
    fn clone(&self) -> Self {
        Self { state: self.state.clone(), seen: None }
    }
}

impl<T: PartialEq + Send + Sync + 'static> View<T> {
    /// Watches until the node stops or every reader is gone, keeping what `slim` makes of each object.
    pub fn start<K>(supervisor: &Supervisor, api: Api<K>, config: watcher::Config, slim: fn(K) -> T) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let (feed, view) = Self::manual();
        supervisor.background(Tier::Client, fill(feed, supervisor.board().clone(), api, config, slim));
        view
    }
}

/// Returns once every reader is gone.
pub(crate) async fn fill<K, T>(feed: Feed<T>, board: Board, api: Api<K>, config: watcher::Config, slim: fn(K) -> T)
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    T: PartialEq,
{
    let topic = format!("watch {} {config:?}", api.resource_url());
    let mut events = watcher::watcher(api, config.page_size(PAGE_SIZE)).boxed();
    let mut writer = Writer { feed, relist: Items::new() };
    let mut backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));
    let mut failing_since: Option<Instant> = None;
    loop {
        // A watch that resumes has nothing to say, so silence after a failure is recovery.
        let event = tokio::select! {
            () = writer.feed.unread() => return board.clear(&topic),
            () = tokio::time::sleep(Duration::from_secs(15)), if failing_since.is_some() => None,
            Some(event) = events.next() => Some(event),
        };
        match event {
            Some(Err(error)) => {
                if failing_since.get_or_insert_with(Instant::now).elapsed() > QUIET_OUTAGE && !is_outage(&error) {
                    board.warn(&topic, format!("cannot watch {}: {}", K::plural(&()), describe(error)));
                }
                backoff.sleep().await;
            }
            // This one comes before the request, and proves nothing.
            Some(Ok(Event::Init)) => writer.relist.clear(),
            working => {
                if failing_since.take().is_some() {
                    board.clear(&topic);
                    backoff.reset();
                }
                if let Some(Ok(event)) = working {
                    writer.take(event, slim);
                }
            }
        }
    }
}

impl<T> View<T> {
    /// A view that its maker fills.
    pub fn manual() -> (Feed<T>, Self) {
        let (feed, state) = Feed::new();
        (feed, Self { state, seen: None })
    }

    /// `None` until the first list has arrived.
    pub fn read<R>(&self, look: impl FnOnce(&Items<T>) -> R) -> Option<R> {
        self.state.borrow().items.as_ref().map(look)
    }

    /// Looks now and after every change, until `look` finds something.
    pub async fn wait_for<R>(&mut self, mut look: impl FnMut(&Items<T>) -> Option<R>) -> R {
        loop {
            let found = self.state.borrow_and_update().items.as_ref().and_then(&mut look);
            match found {
                Some(found) => return found,
                None => self.changed().await,
            }
        }
    }

    /// Waits for the first list if need be.
    pub async fn current<R>(&mut self, mut look: impl FnMut(&Items<T>) -> R) -> R {
        self.wait_for(|items| Some(look(items))).await
    }

    /// Waits until something has changed since this reader's last call, and says what. Cancel-safe.
    pub async fn next_changes<R>(&mut self, look: impl FnOnce(&Items<T>, Changed<'_>) -> R) -> R {
        let seen = self.seen;
        let has_news = |state: &State<T>| state.items.is_some() && seen != Some(state.version);
        while !has_news(&self.state.borrow_and_update()) {
            self.changed().await;
        }
        let state = self.state.borrow_and_update();
        self.seen = Some(state.version);
        look(state.items.as_ref().unwrap_or(&Items::new()), state.changed_since(seen))
    }

    /// Whether `next_changes` would return at once.
    pub fn has_changes(&self) -> bool {
        let state = self.state.borrow();
        state.items.is_some() && self.seen != Some(state.version)
    }

    /// Returns at the next change since this reader last waited; never, once the node is stopping.
    pub async fn changed(&mut self) {
        if self.state.changed().await.is_err() {
            std::future::pending().await
        }
    }
}

/// The API as a whole is away, which whoever waits for it already reports.
fn is_outage(error: &watcher::Error) -> bool {
    use watcher::Error::{InitialListFailed, WatchFailed, WatchStartFailed};
    let (InitialListFailed(cause) | WatchStartFailed(cause) | WatchFailed(cause)) = error else { return false };
    !matches!(cause, kube::Error::Api(status) if status.code != 503)
}

fn describe(error: watcher::Error) -> String {
    match error {
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => crate::describe(error),
        other => other.to_string(),
    }
}

struct Writer<T> {
    feed: Feed<T>,
    relist: Items<T>,
}

impl<T: PartialEq> Writer<T> {
    fn take<K: Resource>(&mut self, event: Event<K>, slim: fn(K) -> T) {
        let key =
            |object: &K| object.namespace().map_or(object.name_any(), |space| format!("{space}/{}", object.name_any()));
        match event {
            Event::Init => self.relist.clear(),
            Event::InitApply(object) => _ = self.relist.insert(key(&object), slim(object)),
            Event::InitDone => self.feed.replace(std::mem::take(&mut self.relist)),
            Event::Apply(object) => self.feed.set(key(&object), slim(object)),
            Event::Delete(object) => self.feed.remove(&key(&object)),
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Namespace;
    use kube::api::ObjectMeta;

    use super::*;

    fn object(name: &str, generation: i64, version: &str) -> Namespace {
        let (name, generation, resource_version) = (Some(name.into()), Some(generation), Some(version.into()));
        Namespace {
            metadata: ObjectMeta { name, generation, resource_version, ..Default::default() },
            ..Default::default()
        }
    }

    #[test]
    fn readers_see_whole_lists_and_wake_only_for_kept_fields() {
        let (feed, mut view) = View::manual();
        let mut writer = Writer { feed, relist: Items::new() };
        let mut step = |event| {
            writer.take(event, |object: Namespace| object.metadata.generation.unwrap());
            let state = view.state.borrow_and_update();
            state
                .has_changed()
                .then(|| state.items.iter().flatten().map(|(k, v)| format!("{k}{v}")).collect::<String>())
        };
        assert_eq!(step(Event::InitApply(object("a", 1, "1"))), None);
        assert_eq!(step(Event::InitDone), Some("a1".into()));
        assert_eq!(step(Event::Apply(object("a", 1, "2"))), None);
        assert_eq!(step(Event::Apply(object("b", 1, "3"))), Some("a1b1".into()));
        assert_eq!(step(Event::InitApply(object("b", 2, "4"))), None);
        assert_eq!(step(Event::InitDone), Some("b2".into()));
        assert_eq!(step(Event::Delete(object("b", 2, "5"))), Some(String::new()));
    }
}
