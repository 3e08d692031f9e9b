//! Gives the node's address to pod traffic that leaves the cluster.

use ipnet::IpNet;

pub const TABLE: &str = "inet coracle";
const CHAIN: &str = "pod-egress";

/// Replaces our chain's rules and leaves the rest of the table alone.
pub fn script(cluster_ranges: &[IpNet], ipv6: bool) -> String {
    let mut script = format!(
        "add table {TABLE}\n\
         add chain {TABLE} {CHAIN} {{ type nat hook postrouting priority srcnat; policy accept; }}\n\
         flush chain {TABLE} {CHAIN}\n"
    );
    let ranges = || cluster_ranges.iter().filter(|range| ipv6 || range.addr().is_ipv4()).map(IpNet::trunc);
    for source in ranges() {
        let (family, multicast) = if source.addr().is_ipv4() { ("ip", "224.0.0.0/4") } else { ("ip6", "ff00::/8") };
        let inside = ranges().filter(|range| range.addr().is_ipv4() == source.addr().is_ipv4());
        let outside: String = inside.map(|range| format!("{family} daddr != {range} ")).collect();
        // Random ports, or two pods that pick the same one at once lose a packet.
        script += &format!(
            "add rule {TABLE} {CHAIN} {family} saddr {source} {outside}{family} daddr != {multicast} \
             masquerade fully-random\n"
        );
    }
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(ranges: &str, ipv6: bool) -> Vec<String> {
        let script = script(&crate::ranges(ranges), ipv6);
        let (_, after_flush) = script.split_once("flush chain").unwrap();
        after_flush
            .lines()
            .filter_map(|line| line.strip_prefix("add rule inet coracle pod-egress "))
            .map(Into::into)
            .collect()
    }

    #[test]
    fn traffic_between_pods_keeps_its_source() {
        let expected = "ip saddr 10.42.0.0/16 ip daddr != 10.42.0.0/16 ip daddr != 224.0.0.0/4 masquerade fully-random";
        assert_eq!(rules("10.42.0.0/16", false), [expected]);
    }

    #[test]
    fn ipv6_is_masqueraded_only_on_request() {
        assert_eq!(rules("10.42.0.0/16,fd00:42::/56", false), rules("10.42.0.0/16", false));
        let expected = "ip6 saddr fd00:42::/56 ip6 daddr != fd00:42::/56 ip6 daddr != ff00::/8 masquerade fully-random";
        assert_eq!(rules("10.42.0.0/16,fd00:42::/56", true)[1], expected);
    }
}
