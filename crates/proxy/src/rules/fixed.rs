//! The hooks, chains and maps that are there whatever the Services.

use coracle_nftables::Ruleset;

use super::MASQUERADE_MARK;
use super::lane::Lane;
use crate::frontend::Family;
use crate::route::Here;

pub const REJECT: &str = "svc-reject";
const DISPATCH: &str = "svc-dispatch";
const UNANSWERED: &str = "svc-unanswered";
const UNANSWERED_HERE: &str = "svc-unanswered-here";
const EQUAL_BYTES: &str = "svc-equal-bytes";

pub fn cluster_ips(family: Family) -> String {
    format!("svc-cluster-ips{family}")
}

pub fn fixed(here: &Here) -> Ruleset {
    let mut rules = Ruleset::default();
    translate(here, &mut rules);
    refuse(here, &mut rules);
    masquerade(here, &mut rules);
    rules
}

fn lanes(family: Family) -> [Lane; 2] {
    [false, true].map(|is_node_port| Lane { family, is_node_port, is_shortcut: false })
}

fn not_loopback(family: Family) -> &'static str {
    match family {
        Family::V4 => "ip daddr != 127.0.0.0/8",
        Family::V6 => "ip6 daddr != ::1",
    }
}

fn translate(here: &Here, rules: &mut Ruleset) {
    let mut dispatch = Vec::new();
    for &family in &here.families {
        let [addresses, ports] = lanes(family);
        let node_ports = format!("svc-dispatch-ports{family}");
        dispatch.extend(look_up(here, addresses, rules));
        dispatch.push(format!("{} fib daddr type local goto {node_ports}", not_loopback(family)));
        let lines = look_up(here, ports, rules);
        rules.chain(&node_ports, None, lines);
    }
    rules.chain(DISPATCH, None, dispatch);
    for hook in ["prerouting", "output"] {
        // nft 1.0 knows this priority as `dstnat` only in prerouting.
        let declaration = format!("type nat hook {hook} priority -100;");
        rules.chain(format!("svc-nat-{hook}"), Some(&declaration), [format!("jump {DISPATCH}")]);
    }
}

fn look_up(here: &Here, lane: Lane, rules: &mut Ruleset) -> Vec<String> {
    let (key, everyone, inside) = (lane.destination(), lane.verdicts(), lane.shortcut().verdicts());
    rules.map(&everyone, lane.verdict_map());
    rules.map(&inside, lane.verdict_map());
    rules.map(lane.guards(), lane.verdict_map());
    let guard = format!("{key} vmap @{}", lane.guards());
    let pods = here.pod_ranges(lane.family).map(|range| format!("{} saddr {range}", lane.family.ip()));
    let insiders = pods.chain([format!("meta nfproto ipv{} fib saddr type local", lane.family)]);
    let shortcuts = insiders.map(|insider| format!("{insider} {key} vmap @{inside}"));
    [guard].into_iter().chain(shortcuts).chain([format!("{key} vmap @{everyone}")]).collect()
}

/// These see what is still addressed to a Service after translation.
fn refuse(here: &Here, rules: &mut Ruleset) {
    let (mut passing, mut arriving) = (Vec::new(), Vec::new());
    for &family in &here.families {
        let (ip, [addresses, ports]) = (family.ip(), lanes(family));
        let [by_address, by_port] = [addresses, ports].map(|lane| {
            rules.map(lane.refusals(), lane.verdict_map());
            format!("{} vmap @{}", lane.destination(), lane.refusals())
        });
        rules.set(cluster_ips(family), format!("type ipv{family}_addr;"));
        arriving.extend([by_address.clone(), format!("{} {by_port}", not_loopback(family))]);
        passing.extend([by_address, format!("{ip} daddr @{} goto {REJECT}", cluster_ips(family))]);
        // Dropped, so that a caller who is ahead of this node's view tries again.
        passing.extend(here.service_ranges(family).map(|range| format!("{ip} daddr {range} drop")));
    }
    // The kernel limits the rate of ICMP errors, but not that of resets.
    rules.chain(REJECT, None, ["meta l4proto tcp reject with tcp reset", "reject"]);
    rules.chain(UNANSWERED, None, passing);
    rules.chain(UNANSWERED_HERE, None, arriving);
    for (hook, chain) in [("input", UNANSWERED_HERE), ("forward", UNANSWERED), ("output", UNANSWERED)] {
        let declaration = format!("type filter hook {hook} priority 0;");
        rules.chain(format!("svc-filter-{hook}"), Some(&declaration), [format!("ct state new jump {chain}")]);
    }
}

fn masquerade(here: &Here, rules: &mut Ruleset) {
    // VXLAN's outer packet inherits the mark, and would be masqueraded too.
    let (mark, others) = (MASQUERADE_MARK, !MASQUERADE_MARK);
    let marked = format!("meta mark & {mark:#x} != 0 meta mark set meta mark & {others:#x} masquerade fully-random");
    rules.set(EQUAL_BYTES, "typeof @nh,0,8 . @nh,8,8;");
    for byte in 0..=u8::MAX {
        rules.element(EQUAL_BYTES, format!("{byte} . {byte}"));
    }
    let lines = [marked].into_iter().chain(here.families.iter().map(|family| hairpin(*family)));
    rules.chain("svc-nat-postrouting", Some("type nat hook postrouting priority 99;"), lines);
}

/// A pod that was sent to itself would not take a packet from its own address. nftables cannot compare two fields,
/// and a set of every endpoint would double each update, so the addresses are compared byte by byte.
fn hairpin(family: Family) -> String {
    let (source, length) = if family == Family::V4 { (12, 4) } else { (8, 16) };
    let equal = |byte: usize| format!("@nh,{},8 . @nh,{},8 @{EQUAL_BYTES} ", byte * 8, (byte + length) * 8);
    let to_itself: String = (source..source + length).rev().map(equal).collect();
    format!("meta nfproto ipv{family} ct status dnat {to_itself}fib saddr type != local masquerade fully-random")
}
