//! Shares out connections and requests, so that one caller cannot take them all.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::rc::Rc;

use crate::limits::{CONNECTIONS, REQUESTS};

#[derive(Default)]
struct Use {
    connections: Cell<usize>,
    requests: Cell<usize>,
}

#[derive(Default)]
pub struct Seats {
    all: Use,
    callers: RefCell<HashMap<IpAddr, Rc<Use>>>,
}

/// The right to one connection.
pub struct Seat {
    pub caller: IpAddr,
    seats: Rc<Seats>,
    own: Rc<Use>,
}

impl Seats {
    pub fn take(self: &Rc<Self>, caller: IpAddr) -> Option<Seat> {
        let mut callers = self.callers.borrow_mut();
        let own = callers.get(&network(caller)).cloned().unwrap_or_default();
        admit(&self.all.connections, &own.connections, CONNECTIONS).then(|| {
            callers.insert(network(caller), own.clone());
            Seat { caller, seats: self.clone(), own }
        })
    }

    pub fn are_empty(&self) -> bool {
        self.all.connections.get() == 0
    }
}

impl Seat {
    pub fn begin_request(&self) -> bool {
        admit(&self.seats.all.requests, &self.own.requests, REQUESTS)
    }

    pub fn end_request(&self) {
        release(&self.seats.all.requests, &self.own.requests);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        release(&self.seats.all.connections, &self.own.connections);
        if self.own.connections.get() == 0 {
            self.seats.callers.borrow_mut().remove(&network(self.caller));
        }
    }
}

/// One IPv6 host commonly has a whole /64.
fn network(caller: IpAddr) -> IpAddr {
    match caller {
        IpAddr::V4(_) => caller,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}

fn admit(all: &Cell<usize>, own: &Cell<usize>, limit: usize) -> bool {
    let has_room = all.get() < limit / 4 * 3 || (all.get() < limit && own.get() < limit / 16);
    if has_room {
        all.set(all.get() + 1);
        own.set(own.get() + 1);
    }
    has_room
}

fn release(all: &Cell<usize>, own: &Cell<usize>) {
    all.set(all.get() - 1);
    own.set(own.get() - 1);
}
