//! Caps the connections that have shown no credential, and the requests that run on them.
//!
//! Refusing newcomers at the cap would let a flood keep an administrator out, so an old one is evicted instead.

use std::collections::{BTreeMap, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::Limits;

/// A source with more than one in so many of the seats is a crowd.
const CROWD: usize = 16;

pub struct Strangers {
    most_connections: usize,
    most_requests: usize,
    seats: Mutex<Seats>,
}

#[derive(Default)]
struct Seats {
    arrivals: u64,
    by_arrival: BTreeMap<u64, Arc<Activity>>,
    by_source: HashMap<IpAddr, usize>,
}

struct Activity {
    source: IpAddr,
    running: AtomicUsize,
    /// Set whenever a request ends.
    stirred: AtomicBool,
    evicted: CancellationToken,
}

/// One connection's place among the strangers, until it proves itself or closes.
pub struct Seat {
    strangers: Arc<Strangers>,
    arrival: u64,
    activity: Arc<Activity>,
    proven: AtomicBool,
}

/// A running request.
pub struct Busy(Arc<Activity>);

impl Strangers {
    pub fn new(limits: &Limits) -> Arc<Self> {
        let (most_connections, most_requests) = (limits.unproven_connections, limits.unproven_requests);
        Arc::new(Self { most_connections, most_requests, seats: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>, address: IpAddr) -> Seat {
        let (running, stirred, evicted) = Default::default();
        let activity = Arc::new(Activity { source: source(address), running, stirred, evicted });
        let mut seats = self.seats.lock();
        if seats.by_arrival.len() >= self.most_connections {
            seats.evict_one();
        }
        seats.arrivals += 1;
        let arrival = seats.arrivals;
        seats.by_arrival.insert(arrival, activity.clone());
        *seats.by_source.entry(activity.source).or_default() += 1;
        Seat { strangers: self.clone(), arrival, activity, proven: AtomicBool::new(false) }
    }

    pub fn evict_one(&self) {
        self.seats.lock().evict_one();
    }
}

/// One machine commonly has a whole /64.
fn source(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) => Ipv6Addr::from_bits(v6.to_bits() & (u128::MAX << 64)).into(),
        v4 => v4,
    }
}

impl Seats {
    /// The largest crowd pays, or a quick flood would turn all seats over within a distant caller's handshake.
    ///
    /// The oldest idle one goes, but never one of the newer half: among a flood of endless requests,
    /// the only idle connections would be those of honest callers, still in their handshake.
    fn evict_one(&mut self) {
        let all = self.by_arrival.len();
        let crowd = self.by_source.iter().max_by_key(|(_, seats)| **seats).filter(|(_, seats)| **seats * CROWD > all);
        let mut liable = self.by_arrival.iter().filter(|(_, it)| crowd.is_none_or(|(source, _)| it.source == *source));
        let mut older = liable.clone().take(crowd.map_or(all, |(_, seats)| *seats).div_ceil(2));
        let idle = older.find(|(_, activity)| activity.running.load(Relaxed) == 0);
        if let Some((&arrival, _)) = idle.or_else(|| liable.next()) {
            self.evict(arrival);
        }
    }

    /// Of equally busy ones the oldest goes.
    fn limit_requests(&mut self, most: usize) {
        let loads = self.by_arrival.iter().rev().map(|(&arrival, it)| (arrival, it.running.load(Relaxed)));
        if loads.clone().map(|(_, running)| running).sum::<usize>() > most
            && let Some((busiest, _)) = loads.max_by_key(|(_, running)| *running)
        {
            self.evict(busiest);
        }
    }

    fn evict(&mut self, arrival: u64) {
        if let Some(activity) = self.remove(arrival) {
            activity.evicted.cancel();
        }
    }

    fn remove(&mut self, arrival: u64) -> Option<Arc<Activity>> {
        let activity = self.by_arrival.remove(&arrival)?;
        if let Some(seats @ 2..) = self.by_source.remove(&activity.source) {
            self.by_source.insert(activity.source, seats - 1);
        }
        Some(activity)
    }
}

impl Seat {
    pub fn prove(&self) {
        if !self.is_proven() && !self.proven.swap(true, Relaxed) {
            self.leave();
        }
    }

    pub fn is_proven(&self) -> bool {
        self.proven.load(Relaxed)
    }

    pub fn leave(&self) {
        self.strangers.seats.lock().remove(self.arrival);
    }

    /// Says whether it did.
    pub fn evict_unless_proven(&self) -> bool {
        let is_stranger = !self.is_proven();
        if is_stranger {
            self.strangers.seats.lock().evict(self.arrival);
        }
        is_stranger
    }

    pub fn busy(&self) -> Busy {
        self.activity.running.fetch_add(1, Relaxed);
        self.strangers.seats.lock().limit_requests(self.strangers.most_requests);
        Busy(self.activity.clone())
    }

    /// Whether no request has run since this was last asked.
    pub fn stayed_idle(&self) -> bool {
        let running = self.activity.running.load(Relaxed);
        !self.activity.stirred.swap(false, Relaxed) && running == 0
    }

    pub fn evicted(&self) -> &CancellationToken {
        &self.activity.evicted
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.leave();
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.stirred.store(true, Relaxed);
        self.0.running.fetch_sub(1, Relaxed);
    }
}
