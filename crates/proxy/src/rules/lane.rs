//! The maps that a frontend's elements go into.

use std::fmt;

use coracle_watch::Protocol;

use crate::frontend::{Family, Frontend, Place};

/// A map has keys of one type and one value for each, so every lane has its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub family: Family,
    pub is_node_port: bool,
    /// For pods and this host, and looked at first.
    pub is_shortcut: bool,
}

impl Lane {
    pub fn of(frontend: Frontend) -> Self {
        Self { family: frontend.family(), is_node_port: matches!(frontend.place, Place::Node(_)), is_shortcut: false }
    }

    pub fn shortcut(self) -> Self {
        Self { is_shortcut: true, ..self }
    }

    /// From a frontend to the chain that chooses its endpoint.
    pub fn verdicts(self) -> String {
        format!("svc-{self}")
    }

    /// From a frontend to the chain that checks its source ranges.
    pub fn guards(self) -> String {
        format!("svc-guards{}{}", if self.is_node_port { "-ports" } else { "" }, self.family)
    }

    /// From a frontend without endpoints to its refusal.
    pub fn refusals(self) -> String {
        format!("svc-refused-{self}")
    }

    /// From a frontend and a number to an endpoint. One for each protocol, since nft 1.0 cannot add a rule to a map
    /// whose values it reads back as `th dport`.
    pub fn endpoints(self, protocol: Protocol) -> String {
        format!("svc-endpoints-{self}-{}", protocol.lower_case())
    }

    pub fn verdict_map(self) -> String {
        let address = if self.is_node_port { String::new() } else { format!("ipv{}_addr . ", self.family) };
        format!("type {address}inet_proto . inet_service : verdict;")
    }

    /// The key of a packet in a verdict map.
    pub fn destination(self) -> String {
        format!("{}meta l4proto . th dport", self.address())
    }

    /// The key of a packet in a map of endpoints.
    pub fn draw(self, protocol: Protocol, among: usize) -> String {
        format!("{}{} dport . numgen random mod {among}", self.address(), protocol.lower_case())
    }

    fn address(self) -> String {
        if self.is_node_port { String::new() } else { format!("{} daddr . ", self.family.ip()) }
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.is_node_port { "ports" } else { "addresses" };
        write!(out, "{place}{}{}", self.family, if self.is_shortcut { "-inside" } else { "" })
    }
}
