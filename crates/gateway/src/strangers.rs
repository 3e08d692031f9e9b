//! Caps the connections that have shown no credential.
//!
//! Refusing newcomers at the cap would let a flood keep an administrator out, so an old one is evicted instead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub struct Strangers {
    cap: usize,
    seats: Mutex<Seats>,
}

#[derive(Default)]
struct Seats {
    arrivals: u64,
    by_arrival: BTreeMap<u64, Arc<Activity>>,
}

#[derive(Default)]
struct Activity {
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
    pub fn new(cap: usize) -> Arc<Self> {
        Arc::new(Self { cap, seats: Mutex::default() })
    }

    pub fn admit(self: &Arc<Self>) -> Seat {
        let activity = Arc::<Activity>::default();
        let mut seats = self.seats.lock();
        if seats.by_arrival.len() >= self.cap {
            seats.evict_one();
        }
        seats.arrivals += 1;
        let arrival = seats.arrivals;
        seats.by_arrival.insert(arrival, activity.clone());
        Seat { strangers: self.clone(), arrival, activity, proven: AtomicBool::new(false) }
    }

    pub fn evict_one(&self) {
        self.seats.lock().evict_one();
    }
}

impl Seats {
    /// The oldest idle one goes, but never one of the newer half: among a flood of endless requests,
    /// the only idle connections would be those of honest callers, still in their handshake.
    fn evict_one(&mut self) {
        let mut older = self.by_arrival.iter().take(self.by_arrival.len().div_ceil(2));
        let idle = older.find(|(_, activity)| activity.running.load(Relaxed) == 0);
        let chosen = idle.or(self.by_arrival.first_key_value()).map(|(&arrival, _)| arrival);
        if let Some(activity) = chosen.and_then(|arrival| self.by_arrival.remove(&arrival)) {
            activity.evicted.cancel();
        }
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
        self.strangers.seats.lock().by_arrival.remove(&self.arrival);
    }

    pub fn busy(&self) -> Busy {
        self.activity.running.fetch_add(1, Relaxed);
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
