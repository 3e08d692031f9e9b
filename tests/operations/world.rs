//! The two clusters that these tests share. A test has one to itself, and leaves it healthy.

use std::ops::Deref;

use parking_lot::{Mutex, MutexGuard};

use crate::harness::{Lasting, Sandbox};

pub struct Turn {
    cluster: &'static Sandbox,
    _alone: MutexGuard<'static, ()>,
}

impl Deref for Turn {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        self.cluster
    }
}

/// server-1 to server-3 on managed etcd with encrypted Secrets, and agent-1.
pub fn trio() -> Turn {
    static CLUSTER: Lasting = Lasting::new();
    static TURN: Mutex<()> = Mutex::new(());
    let options = ["--servers=3", "--agents=1", "--server-arg=--secrets-encryption"];
    Turn { _alone: TURN.lock(), cluster: CLUSTER.get("operations-trio", &options) }
}

/// server-1 on SQLite, and agent-1.
pub fn pair() -> Turn {
    static CLUSTER: Lasting = Lasting::new();
    static TURN: Mutex<()> = Mutex::new(());
    Turn { _alone: TURN.lock(), cluster: CLUSTER.get("operations-pair", &["--agents=1"]) }
}
