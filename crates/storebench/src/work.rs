//! The loads, each of which checks its answers.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures::future::join_all;

use crate::client::Client;
use crate::objects::{NAMESPACES, PODS, Pods, VALUE_BYTES, Write, end_of, namespace};
use crate::peers::{Peer, Running};
use crate::watchers::Watchers;
use crate::wire::Range;

const PAGE: usize = 500;
const LONGEST_LOAD: Duration = Duration::from_secs(600);

#[derive(Default)]
pub struct Done {
    /// Operations a second.
    pub rate: f64,
    pub operations: usize,
    pub waits: Vec<Duration>,
    pub failed: usize,
    pub missed_events: usize,
}

pub struct Written {
    revision: i64,
    answered: Instant,
}

/// Each of `writers` writes, one request at a time, as long as `more` says so.
pub async fn write_while(
    store: &Running,
    pods: &Pods,
    write: Write,
    writers: usize,
    more: impl Fn() -> bool,
) -> (Done, Vec<Written>) {
    let began = Instant::now();
    let results = RefCell::new((Done::default(), Vec::new()));
    let writer = async |client: &Client| {
        while more()
            && let Some(pod) = pods.pick(write)
        {
            let sent = Instant::now();
            let outcome = pods.write(client, pod).await;
            let answered = Instant::now();
            let failed = outcome.is_err();
            {
                let (done, written) = &mut *results.borrow_mut();
                done.waits.push(answered - sent);
                match outcome {
                    Ok(revision) => written.push(Written { revision, answered }),
                    Err(error) if done.failed == 0 => eprintln!("  a write failed: {error:#}"),
                    Err(_) => {}
                }
                done.failed += usize::from(failed);
            }
            if failed {
                // A dead connection fails without ever yielding.
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    };
    join_all(store.clients.iter().cycle().take(writers).map(writer)).await;
    let (mut done, written) = results.into_inner();
    done.operations = written.len();
    done.rate = written.len() as f64 / began.elapsed().as_secs_f64();
    (done, written)
}

/// Makes exactly `count` successful writes, untimed.
pub async fn load(store: &Running, pods: &Pods, write: Write, count: usize, writers: usize) -> Result<()> {
    let (began, left) = (Instant::now(), Cell::new(count));
    while left.get() > 0 {
        let wanted = left.get();
        let more = || began.elapsed() < LONGEST_LOAD && left.replace(left.get().saturating_sub(1)) > 0;
        let (done, _) = write_while(store, pods, write, writers, more).await;
        ensure!(done.operations > 0, "loading stopped with {wanted} of {count} writes to go");
        ensure!(done.failed == 0 || store.peer != Peer::Coracle, "{} writes failed while loading", done.failed);
        left.set(wanted - done.operations);
    }
    Ok(())
}

/// Writes for `duration` while each server has one watcher of all pods, as its kube-apiserver would.
pub async fn writes(store: &Running, pods: &Pods, write: Write, writers: usize, duration: Duration) -> Result<Done> {
    let servers = store.servers.len();
    let watchers = Watchers::open(&store.clients[..servers], &vec![PODS.to_owned(); servers]).await?;
    let end = Instant::now() + duration;
    let (mut done, written) = write_while(store, pods, write, writers, || Instant::now() < end).await;
    // While the last writes straggle in, the store is no longer under full load.
    done.rate = written.iter().filter(|write| write.answered <= end).count() as f64 / duration.as_secs_f64();
    watchers.reach(written.len() * servers).await;
    for watcher in 0..servers {
        done.missed_events +=
            written.iter().filter(|write| watchers.arrival(watcher, write.revision).is_none()).count();
    }
    Ok(done)
}

/// Watchers that each have the namespace of one pod, or that all watch every pod.
pub struct Audience {
    watchers: Watchers,
    size: usize,
    together: bool,
}

impl Audience {
    pub async fn gather(store: &Running, size: usize, together: bool) -> Result<Self> {
        let prefixes: Vec<_> = (0..size).map(|n| if together { PODS.to_owned() } else { namespace(n) }).collect();
        Ok(Self { watchers: Watchers::open(&store.clients, &prefixes).await?, size, together })
    }

    /// One update at a time. A wait runs from sending it to one watcher's event.
    pub async fn hear_updates(&self, store: &Running, pods: &Pods, duration: Duration) -> Result<Done> {
        let (began, mut done) = (Instant::now(), Done::default());
        while began.elapsed() < duration
            && let Some(pod) = pods.pick(Write::Update)
        {
            let own = pod.number % NAMESPACES;
            let hearers = if self.together { 0..self.size } else { own..self.size.min(own + 1) };
            let sent = Instant::now();
            let Ok(revision) = pods.write(&store.clients[0], pod).await else {
                done.failed += 1;
                continue;
            };
            done.operations += 1;
            self.watchers.reach(done.waits.len() + hearers.len()).await;
            for watcher in hearers {
                match self.watchers.arrival(watcher, revision) {
                    Some(arrival) => done.waits.push(arrival - sent),
                    None => done.missed_events += 1,
                }
            }
        }
        done.rate = done.operations as f64 / began.elapsed().as_secs_f64();
        Ok(done)
    }
}

/// Lists all of `keys` page by page, again and again for `duration`. An operation is a page.
///
/// If a list would take over three times `duration`, evenly spaced pages stand for it: the early ones alone would
/// not, since each page counts the keys that remain.
pub async fn list(client: &Client, keys: &[Bytes], duration: Duration) -> Result<Done> {
    let pages = keys.len().div_ceil(PAGE);
    let revision = client.revision().await?;
    let page = async |number: usize| {
        let (before, remaining) = keys.split_at(number * PAGE);
        let key = before.last().map_or(PODS.into(), |last| [last, &b"\0"[..]].concat().into());
        let revision = if number == 0 { 0 } else { revision };
        let request = Range { key, range_end: end_of(PODS), limit: PAGE as i64, revision, count_only: false };
        let sent = Instant::now();
        let answer = client.range(&request).await?;
        let wait = sent.elapsed();
        let right = answer.kvs.iter().map(|kv| &kv.key).eq(remaining.iter().take(PAGE))
            && answer.kvs.iter().all(|kv| kv.value.len() == VALUE_BYTES)
            && answer.more == (remaining.len() > PAGE)
            && answer.count == remaining.len() as i64;
        ensure!(right, "page {number} is wrong: {} keys, count {}", answer.kvs.len(), answer.count);
        Ok(wait)
    };
    let probe = page(pages / 2).await?.min(page(pages / 2).await?);
    let stride = ((probe * pages as u32).div_duration_f64(3 * duration).ceil() as usize).clamp(1, pages);
    if stride > 1 {
        eprintln!("  slow, so reading one page in {stride}");
    }
    let (began, mut waits) = (Instant::now(), Vec::new());
    while began.elapsed() < duration {
        for number in (stride / 2..pages).step_by(stride) {
            waits.push(page(number).await?);
        }
    }
    let rate = waits.len() as f64 / began.elapsed().as_secs_f64();
    Ok(Done { rate, operations: waits.len() + 2, waits, ..Done::default() })
}

/// Counts the pods at least once, and until `duration` is over.
pub async fn count(client: &Client, expected: usize, duration: Duration) -> Result<Done> {
    let request = Range { key: PODS.into(), range_end: end_of(PODS), count_only: true, ..Range::default() };
    let (began, mut waits) = (Instant::now(), Vec::new());
    while waits.is_empty() || began.elapsed() < duration {
        let sent = Instant::now();
        let count = client.range(&request).await?.count;
        waits.push(sent.elapsed());
        ensure!(count == expected as i64, "counted {count} keys of {expected}");
    }
    let rate = waits.len() as f64 / began.elapsed().as_secs_f64();
    Ok(Done { rate, operations: waits.len(), waits, ..Done::default() })
}
