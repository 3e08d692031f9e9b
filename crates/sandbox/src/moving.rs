//! Giving hosts other addresses.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use crate::layout::MAX_HOSTS;
use crate::netlink::Namespace;
use crate::{Host, Sandbox, network, state};

const NUMBER: &str = "number.json";

impl Sandbox {
    /// Gives each host the addresses that end in its number, all at once. It lasts across boots.
    pub fn renumber(&self, moves: &[(String, u8)]) -> Result<()> {
        let _lock = self.lock()?;
        let mut numbers: BTreeMap<&str, u8> = self.hosts().map(|host| (host.name(), host.number())).collect();
        for (name, number) in moves {
            ensure!((1..=MAX_HOSTS).contains(&usize::from(*number)), "a host's number is from 1 to {MAX_HOSTS}");
            numbers.insert(self.host(name)?.name(), *number);
        }
        let mut holders = BTreeMap::new();
        for (name, number) in &numbers {
            if let Some(other) = holders.insert(number, name) {
                bail!("{other} and {name} would both have the number {number}; move both in one command");
            }
        }
        for host in self.hosts().filter(|host| host.number() != numbers[host.name()]) {
            let (old, new) = (host.number(), numbers[host.name()]);
            state::write(&host.path(NUMBER), &new)?;
            if let Some(init) = host.init() {
                network::renumber(&Namespace::open(init.network()?)?, self.record.subnet, old, new)?;
            }
        }
        Ok(())
    }
}

impl Host<'_> {
    /// The last byte of its addresses.
    pub(crate) fn number(&self) -> u8 {
        state::read(&self.path(NUMBER)).ok().flatten().unwrap_or(self.member.number)
    }
}
