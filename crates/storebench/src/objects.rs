//! The pods that are written: their keys, values and revisions.

use std::cell::{Cell, RefCell};
use std::sync::LazyLock;

use anyhow::{Result, bail};
use bytes::Bytes;

use crate::client::Client;
use crate::wire::{Compare, MOD_REVISION, Operation, Put, Range, Txn};

pub const VALUE_BYTES: usize = 2048;
pub const NAMESPACES: usize = 1000;
pub const PODS: &str = "/registry/pods/";

/// What all keys in the namespace of pod `number` begin with.
pub fn namespace(number: usize) -> String {
    format!("{PODS}team-{:03}/", number % NAMESPACES * 617 % NAMESPACES)
}

/// Multiplying by an odd number scatters the names and repeats none.
pub fn key(number: usize) -> Bytes {
    let name = (number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    format!("{}web-{:010x}-{:06x}", namespace(number), name >> 24, name & 0xff_ffff).into()
}

/// The end of the range of a prefix that ends in a slash.
pub fn end_of(prefix: &str) -> Bytes {
    format!("{}0", prefix.trim_end_matches('/')).into()
}

fn value() -> Bytes {
    static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
        let mut noise = vec![0; 4 << 20];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        noise.into()
    });
    let start = fastrand::usize(..NOISE.len() - VALUE_BYTES);
    NOISE.slice(start..start + VALUE_BYTES)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Create,
    Update,
}

#[derive(Clone, Copy)]
pub struct Pod {
    pub number: usize,
    /// Zero before it is created.
    pub revision: i64,
}

#[derive(Default)]
pub struct Pods {
    next: Cell<usize>,
    /// Those that exist and that no client is writing, so that no two writes conflict.
    idle: RefCell<Vec<Pod>>,
}

impl Pods {
    pub fn len(&self) -> usize {
        self.idle.borrow().len()
    }

    pub fn sorted_keys(&self) -> Vec<Bytes> {
        let mut keys: Vec<_> = self.idle.borrow().iter().map(|pod| key(pod.number)).collect();
        keys.sort_unstable();
        keys
    }

    /// A new pod, or a random one of the idle.
    pub fn pick(&self, write: Write) -> Option<Pod> {
        let mut idle = self.idle.borrow_mut();
        match write {
            Write::Create => Some(Pod { number: self.next.replace(self.next.get() + 1), revision: 0 }),
            Write::Update => fastrand::choice(0..idle.len()).map(|index| idle.swap_remove(index)),
        }
    }

    /// Writes as kube-apiserver does, and gives the new revision.
    pub async fn write(&self, client: &Client, mut pod: Pod) -> Result<i64> {
        let key = key(pod.number);
        let get = || Operation { range: Some(Range { key: key.clone(), ..Range::default() }), put: None };
        let request = Txn {
            compare: Compare { target: MOD_REVISION, key: key.clone(), mod_revision: pod.revision },
            success: Operation { range: None, put: Some(Put { key: key.clone(), value: value() }) },
            failure: (pod.revision != 0).then(get),
        };
        let outcome = client.txn(&request).await.and_then(|answer| {
            if answer.succeeded {
                pod.revision = answer.header.revision;
                return Ok(pod.revision);
            }
            if let Some(current) = answer.outcome.and_then(|outcome| outcome.range?.kvs.pop()) {
                pod.revision = current.mod_revision;
            }
            bail!("a conflict, though nobody else wrote the key")
        });
        if pod.revision != 0 {
            self.idle.borrow_mut().push(pod);
        }
        outcome
    }
}
