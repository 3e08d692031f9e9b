//! Keeps the number of running clusters down, since each needs about a core to start in good time.

use std::thread::{self, ThreadId};

use parking_lot::{Condvar, Mutex};

const MAX_CLUSTERS: usize = 2;

/// The test that owns each running cluster.
static OWNERS: Mutex<Vec<ThreadId>> = Mutex::new(Vec::new());
static FREED: Condvar = Condvar::new();

pub struct Slot(ThreadId);

impl Slot {
    /// A test that has a slot gets further ones at once, or it could wait for itself.
    pub fn take() -> Self {
        let owner = thread::current().id();
        let mut owners = OWNERS.lock();
        FREED.wait_while(&mut owners, |owners| owners.len() >= MAX_CLUSTERS && !owners.contains(&owner));
        owners.push(owner);
        Self(owner)
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut owners = OWNERS.lock();
        if let Some(position) = owners.iter().position(|owner| *owner == self.0) {
            owners.swap_remove(position);
        }
        FREED.notify_all();
    }
}
