//! Follows the machine's addresses. Certificates, etcd, the kubelet, DNS and the overlay all carry the node's, so a
//! node that needs another starts again, which no pod notices.

use std::io;
use std::net::IpAddr;
use std::time::Duration;

use coracle_host::net::{Changes, Family, Topology};
use coracle_supervise::Supervisor;
use ipnet::IpNet;
use tokio::time::{Instant, timeout_at};

use crate::{better_addresses, chosen_addresses, fallback_address};

/// A link that comes up gets its addresses and its routes one after another.
const SETTLING: Duration = Duration::from_secs(2);
/// A cable that is put back, or a lease that is renewed late, is no reason to go over to another link.
const ABSENCE: Duration = Duration::from_secs(15);
const TOPIC: &str = "node address";

#[derive(Clone)]
pub struct Follower {
    pub node: coracle_config::Node,
    pub current: Vec<IpAddr>,
    pub service_ranges: Vec<IpNet>,
    /// Addresses of this machine that flags other than `--node-ip` name, each with its flag.
    pub named: Vec<(&'static str, IpAddr)>,
}

/// The link that the node's first address was on.
#[derive(Clone, Debug, PartialEq)]
struct Berth {
    link: String,
    had_default_route: bool,
}

impl Berth {
    fn of(address: IpAddr, topology: &Topology) -> Option<Self> {
        let link = topology.link_with(address).filter(|_| address != fallback_address(Family::of(address)))?;
        Some(Self {
            link: link.name.clone(),
            had_default_route: topology.default_link(Family::of(address)) == Some(link),
        })
    }
}

/// How long to wait before going from one link to the other, if ever. A bridge of virtual machines or a VPN, which
/// is all that is left while a cable is out, does not take the place of the way to the other nodes.
fn patience(from: Option<&Berth>, to: Option<&Berth>, is_asked_for: bool) -> Option<Duration> {
    match from.zip(to) {
        Some((from, to)) if from.link != to.link && !is_asked_for => {
            (to.had_default_route || !from.had_default_route).then_some(ABSENCE)
        }
        _ => Some(SETTLING),
    }
}

impl Follower {
    pub fn start(self, supervisor: &Supervisor) {
        let handle = supervisor.clone();
        supervisor.task("following the machine's addresses", move || self.clone().run(handle.clone()));
    }

    async fn run(self, supervisor: Supervisor) -> io::Result<()> {
        let mut changes = Changes::subscribe()?;
        let (mut berth, mut candidate): (_, Option<(Vec<IpAddr>, Instant)>) = (None, None);
        loop {
            let topology = Topology::read().await?;
            let berth_of = |addresses: &[IpAddr]| Berth::of(*addresses.first()?, &topology);
            berth = berth.or_else(|| berth_of(&self.current));
            let flagged = self.flagged(&topology);
            match flagged.clone().or_else(|| self.lost(&topology)) {
                Some(warning) => supervisor.board().warn(TOPIC, warning),
                None => supervisor.board().clear(TOPIC),
            }
            let chosen = chosen_addresses(&self.node, &self.service_ranges, &topology);
            // A start would be refused for that flag.
            let better =
                better_addresses(&self.current, &chosen, &self.service_ranges, &topology).filter(|_| flagged.is_none());
            let last = candidate.take();
            let Some((patience, better)) = better.and_then(|better| {
                Some((patience(berth.as_ref(), berth_of(&better).as_ref(), !chosen.is_empty())?, better))
            }) else {
                changes.next().await;
                continue;
            };
            let since = last.filter(|(last, _)| *last == better).map_or_else(Instant::now, |(_, since)| since);
            if since.elapsed() >= patience {
                tracing::info!("The node's addresses are now {better:?}; starting again with them");
                match self.lost(&topology) {
                    Some(_) => supervisor.start_over_in_haste(),
                    None => supervisor.start_over(),
                }
                return Ok(());
            }
            candidate = Some((better, since));
            let _ = timeout_at(since + patience, changes.next()).await;
        }
    }

    fn flagged(&self, topology: &Topology) -> Option<String> {
        let mut all = self.node.ips.iter().map(|address| ("--node-ip", *address)).chain(self.named.iter().copied());
        let (flag, lost) = all.find(|(_, address)| topology.link_with(*address).is_none())?;
        Some(format!(
            "no link has the address {lost} of {flag} any more; put it back, or restart Coracle with another {flag}, \
             or without it to follow the machine's address"
        ))
    }

    fn lost(&self, topology: &Topology) -> Option<String> {
        let lost = self.current.iter().find(|address| topology.link_with(**address).is_none())?;
        Some(format!(
            "no link has the node's address {lost} any more; the node will take the next one that its link, or that \
             of the default route, gets"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_link_is_taken_late_and_only_if_it_leads_as_far() {
        let on = |link: &str, had_default_route| Berth { link: link.into(), had_default_route };
        let wired = on("eth0", true);
        assert_eq!(patience(Some(&wired), Some(&on("eth0", false)), false), Some(SETTLING));
        assert_eq!(patience(Some(&wired), Some(&on("wlan0", true)), false), Some(ABSENCE));
        assert_eq!(patience(Some(&wired), Some(&on("virbr0", false)), false), None);
        assert_eq!(patience(Some(&wired), Some(&on("wg0", false)), true), Some(SETTLING));
        assert_eq!(patience(Some(&on("eth0", false)), Some(&on("eth1", false)), false), Some(ABSENCE));
        assert_eq!(patience(None, Some(&on("eth1", false)), false), Some(SETTLING));
    }
}
