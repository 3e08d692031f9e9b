//! The built-in service proxy and the real kube-proxy, one after the other on one node, with the same random Services.
//! `CORACLE_SEED` picks other Services.
#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cases;
#[path = "../cluster/harness/mod.rs"]
pub mod harness;
mod probe;
#[path = "../../crates/proxy/src/tests/topology.rs"]
mod topology;

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::time::Duration;

use cases::{Case, ZONE};
use coracle_netlab::Transport;
use harness::{PATIENCE, Sandbox, eventually};
use probe::{Observations, Outcome, health_checks, observe};
use serde_json::{Value, json};
use topology::{HOST, OUTSIDE, POD, Topology, address, gateway};

const NODE: &str = "server-1";
const RANGES: [&str; 2] = ["--cluster-cidr=10.42.0.0/16,fd00:42::/56", "--service-cidr=10.43.0.0/16,fd00:43::/112"];
const CASES: u8 = 60;

#[test]
fn the_proxy_and_kube_proxy_agree_on_who_answers_and_whom_they_see() {
    let seed = std::env::var("CORACLE_SEED").map_or(4, |seed| seed.parse().unwrap());
    let ranges = RANGES.map(|range| format!("--server-arg={range}"));
    let cluster = Sandbox::up("services", &[&ranges[0], &ranges[1], "--server-arg=--disable=servicelb"]);
    let (node, cases) = (cluster.host(NODE), Case::random(seed, CASES));
    let world = Topology::around(&node.net());
    let host = world.net(HOST);
    // Whatever is not translated ends in a namespace of ours.
    let [via4, via6] = [false, true].map(|ipv6| address(OUTSIDE, ipv6));
    host.sh(&format!("ip route add 203.0.113.0/24 via {via4}; ip route add 2001:db8:113::/64 via {via6}"));
    cluster.kubectl(&["label", "node", NODE, &format!("topology.kubernetes.io/zone={ZONE}")]);
    create(&cluster, &cases);
    // Changes come in order, so when the last one works, all do.
    let last = Case::plain(CASES);
    create(&cluster, std::slice::from_ref(&last));
    let await_rules = || {
        for (_, to) in [false, true].into_iter().flat_map(|ipv6| last.frontends(ipv6)) {
            let ask = || world.net(POD).ask(Transport::Tcp, to, Duration::from_secs(1));
            eventually("the last Service", PATIENCE, || ask().map_err(|error| error.to_string()));
        }
    };

    await_rules();
    assert!(!host.sh("nft list tables").contains("kube-proxy"));
    let (ours, our_checks) = (observe(&world, &cases), health_checks(&world, &cases));
    // The comparison must notice a fault: here, that nothing is masqueraded.
    host.sh("nft 'add table inet fault
        add chain inet fault fault { type filter hook postrouting priority 0; }
        add rule inet fault fault meta mark set 0'");
    let faulty = observe(&world, std::slice::from_ref(&last));
    host.sh("nft delete table inet fault");

    node.stop();
    node.start_with(&["--", RANGES[0], RANGES[1], "--disable=servicelb", "--service-proxy=kube-proxy"]);
    eventually("our rules to go", PATIENCE, || {
        if host.sh("nft list chains").contains("svc-dispatch") { Err(String::new()) } else { Ok(()) }
    });
    await_rules();
    let theirs = observe(&world, &cases);
    let found = differences(&ours, &theirs, &cases);
    assert!(found.is_empty(), "{} of {} differ with seed {seed}:\n{}", found.len(), ours.len(), found.join("\n"));
    assert_eq!(our_checks, health_checks(&world, &cases));
    assert_ne!(faulty, observe(&world, std::slice::from_ref(&last)));
    assert!(!our_checks.is_empty());
    assert_every_kind_of_outcome(&theirs);
}

fn create(cluster: &Sandbox, cases: &[Case]) {
    let apply = |items: Vec<Value>, options: &[&str]| {
        let file = cluster.scratch().join("objects.json");
        std::fs::write(&file, json!({ "apiVersion": "v1", "kind": "List", "items": items }).to_string()).unwrap();
        cluster.kubectl(
            &[&["apply", "--server-side", "--validate=false", "-f", file.to_str().unwrap()], options].concat(),
        );
    };
    apply(cases.iter().flat_map(Case::objects).collect(), &[]);
    let statuses: Vec<_> = cases.iter().filter_map(Case::status).collect();
    if !statuses.is_empty() {
        apply(statuses, &["--subresource=status"]);
    }
}

fn differences(ours: &Observations, theirs: &Observations, cases: &[Case]) -> Vec<String> {
    let differing = ours.iter().filter(|(probe, outcome)| theirs[*probe] != **outcome);
    let describe = |(probe, outcome): (&probe::Probe, _)| {
        let case = &cases[usize::from(probe.case)];
        format!("{probe:?}\n  {case:?}\n  ours: {outcome:?}\n  kube-proxy: {:?}", theirs[probe])
    };
    differing.map(describe).collect()
}

/// Agreement would mean little if, say, nothing ever answered.
fn assert_every_kind_of_outcome(observations: &Observations) {
    let mut kinds = BTreeSet::new();
    for (probe, outcome) in observations {
        match outcome {
            Outcome::Failed(ErrorKind::ConnectionRefused) => _ = kinds.insert("refused"),
            Outcome::Failed(ErrorKind::TimedOut) => _ = kinds.insert("dropped"),
            Outcome::Failed(_) => {}
            Outcome::OneOf(answers) if answers.len() > 1 => _ = kinds.insert("sticky"),
            Outcome::OneOf(answers) | Outcome::Answers(answers) => kinds.extend(answers.iter().map(|answer| {
                match (probe.client, answer.source == gateway(&answer.name, probe.ipv6)) {
                    (client, true) if client == answer.name => "hairpin",
                    (_, true) => "masqueraded",
                    (OUTSIDE, false) => "outsider seen",
                    (_, false) => "pod seen",
                }
            })),
        }
    }
    assert_eq!(kinds, ["refused", "dropped", "sticky", "hairpin", "masqueraded", "outsider seen", "pod seen"].into());
}
