//! One module for each subject. A check reads, probes and tells its notes; the verdicts are pure functions.

mod board;
mod certificates;
mod clock;
mod disk;
mod dns;
mod etcd;
mod firewall;
mod kernel;
mod peers;
pub(crate) mod ranges;
mod servers;
mod start;

use crate::examine::Check;

pub(crate) const OF_THE_HOST: [Check; 8] = [
    ("kernel", kernel::check),
    ("cgroups", start::cgroups),
    ("settings", start::settings),
    ("ports", start::ports),
    ("ranges", ranges::check),
    ("disk space", disk::space),
    ("firewall", firewall::check),
    ("dns", dns::check),
];

pub(crate) const OF_THE_NODE: [Check; 8] = [
    ("disk speed", disk::speed),
    ("clock", clock::check),
    ("certificates", certificates::check),
    ("servers", servers::check),
    ("etcd", etcd::check),
    ("overlay", peers::overlay),
    ("nodes", peers::nodes),
    ("status", board::check),
];

const NOT_JOINED: &str = "an agent learns the cluster's settings when it joins";
