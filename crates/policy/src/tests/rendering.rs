//! The pure part.

use std::collections::BTreeSet;

use coracle_netlab::Net;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::api;
use super::dice::{Dice, NAMESPACES};
use super::new_pods::guard_db;
use crate::decide::decide;
use crate::plan::Plan;
use crate::pod::Pod;
use crate::spans::without;
use crate::spec::Spec;
use crate::{Policy, namespace_labels};

fn plan(objects: &[Value]) -> Plan {
    fn view<K: serde::de::DeserializeOwned, T>(all: &[Value], kind: &str, slim: fn(K) -> T) -> coracle_watch::Items<T> {
        let item = |object: &Value| {
            let parts = ["namespace", "name"].into_iter().filter_map(|field| object["metadata"][field].as_str());
            (parts.collect::<Vec<_>>().join("/"), slim(serde_json::from_value(object.clone()).unwrap()))
        };
        all.iter().filter(|object| object["kind"] == kind).map(item).collect()
    }
    let settings = Policy {
        node_name: "here".into(),
        node_ips: Vec::new(),
        cluster_ranges: Vec::new(),
        dns: Some(Vec::new()),
        router_group: Some(super::lab::ROUTER_GROUP),
        state_dir: "".into(),
        socket: "".into(),
    };
    let (specs, pods) = (view(objects, "NetworkPolicy", Spec::slim), view(objects, "Pod", Pod::slim));
    let namespaces = view(objects, "Namespace", namespace_labels);
    decide(&settings, &mut [], &specs, &pods, &namespaces, &BTreeSet::new(), &Default::default()).0
}

fn running(key: &str, node: &str, app: &str, address: &str) -> Value {
    let mut pod = api::pod(key, node, json!({"app": app}));
    pod["status"] = json!({"phase": "Running", "podIP": address});
    pod
}

/// What one more pod changes on a node with a guarded database.
fn change(others: &[Value], pod: Value) -> String {
    let before = [&[guard_db(), running("shop/db", "here", "db", "10.42.0.2")], others].concat();
    plan(&[&before[..], &[pod]].concat()).update_from(&plan(&before)).to_string()
}

#[test]
fn a_remote_peer_is_one_element_of_a_set_that_policies_share() {
    let mut second = guard_db();
    second["metadata"]["name"] = "second".into();
    second["spec"]["podSelector"]["matchLabels"]["app"] = "cache".into();
    second["spec"]["ingress"][0]["ports"] = json!([{"port": 6379}]);
    let others = [second, running("shop/cache", "here", "cache", "10.42.0.3")];
    let update = change(&others, running("shop/web", "there", "web", "10.42.1.2"));
    assert!(update.starts_with("add element") && update.lines().count() == 1, "{update}");
    assert_eq!(change(&others, running("shop/db-2", "there", "db", "10.42.1.3")), "");
}

/// A failed update is mended by a replacement, so packets alone would not show one.
#[test]
fn updates_leave_the_kernel_as_a_replacement_would() {
    let (updated, replaced, script) = (Net::new(), Net::new(), tempfile::NamedTempFile::new().unwrap());
    let words_after = |net: &Net, commands: String| {
        std::fs::write(&script, format!("add table inet coracle\n{commands}")).unwrap();
        let listing = net.sh(&format!("nft -f {}; nft list table inet coracle", script.path().display()));
        let mut words: Vec<_> = listing.replace(',', " ").split_whitespace().map(str::to_owned).collect();
        words.sort();
        words
    };
    let (mut dice, mut before) = (Dice(fastrand::Rng::with_seed(1)), Plan::default());
    for _ in 0..30 {
        let mut objects: Vec<_> = (0..3).map(|name| dice.policy(name)).collect();
        for last in 0..6 {
            let (key, node) = (format!("{}/{last}", NAMESPACES[last % 2]), if last < 3 { "here" } else { "there" });
            let mut pod = running(&key, node, "", &format!("10.42.1.{last}"));
            dice.relabel(&mut pod);
            objects.push(pod);
        }
        let after = plan(&objects);
        assert_eq!(
            words_after(&updated, after.update_from(&before).to_string()),
            words_after(&replaced, format!("delete table inet coracle\nadd table inet coracle\n{}", after.ruleset()))
        );
        before = after;
    }
}

#[test]
fn finished_pods_and_those_on_the_hosts_network_are_neither_selected_nor_peers() {
    for app in ["db", "web"] {
        let with = |[part, field]: [&str; 2], value: Value| {
            let mut pod = running("shop/new", "here", app, "10.42.0.9");
            pod[part][field] = value;
            change(&[], pod)
        };
        assert_ne!(with(["status", "phase"], "Pending".into()), "");
        assert_eq!(with(["status", "phase"], "Succeeded".into()), "");
        assert_eq!(with(["status", "phase"], "Failed".into()), "");
        assert_eq!(with(["spec", "hostNetwork"], true.into()), "");
    }
}

#[test]
fn of_two_pods_that_claim_an_address_the_newer_has_it() {
    let born = |mut pod: Value, day: u8| {
        pod["metadata"]["creationTimestamp"] = format!("2026-01-0{day}T00:00:00Z").into();
        pod
    };
    let (web, other) = (running("shop/web", "there", "web", "10.42.1.2"), running("shop/x", "there", "x", "10.42.1.2"));
    let old = [born(web, 2)];
    assert!(change(&old, born(other.clone(), 3)).starts_with("delete element"));
    assert_eq!(change(&old, born(other, 1)), "");
}

#[test]
fn a_port_name_may_be_a_sidecars_but_not_a_finished_init_containers() {
    let mut pod = running("shop/db", "here", "db", "10.42.0.2");
    let ports = |number: u16| json!([{"name": "sql", "containerPort": number}]);
    pod["spec"]["initContainers"] =
        json!([{"name": "a", "ports": ports(1111)}, {"name": "b", "restartPolicy": "Always", "ports": ports(2222)}]);
    let policy = api::policy("shop/sql", json!({"ingress": [{"ports": [{"port": "sql"}]}]}));
    let rules = plan(&[pod, policy]).ruleset().to_string();
    assert!(rules.contains("10.42.0.2 . 6 . 2222") && !rules.contains(". 1111"), "{rules}");
}

#[test]
fn what_cannot_be_understood_allows_nothing() {
    let with = |rules: Value| {
        plan(&[running("shop/db", "here", "db", "10.42.0.2"), api::policy("shop/odd", json!({"ingress": rules}))])
    };
    let odd = json!([
        {"from": [{}, {"ipBlock": {"cidr": "all"}}, {"ipBlock": {"cidr": "0.0.0.0/0", "except": ["some"]}}]},
        {"ports": [{"protocol": "QUIC"}, {"port": 70000}, {"port": -1}, {"port": 9, "endPort": 8}]},
    ]);
    assert_eq!(with(odd), with(json!([])));
}

/// The rules of a small cluster with these words wherever an object has free text, less the digests.
fn rules_with([namespace, name, key, value, port]: [&str; 5]) -> BTreeSet<String> {
    let selector = json!({"matchLabels": {key: value}, "matchExpressions": [{"key": key, "operator": "Exists"}]});
    let (peers, ports) = (json!([{"podSelector": selector}, {"namespaceSelector": selector}]), json!([{"port": port}]));
    let spec =
        json!({"podSelector": selector, "ingress": [{"from": peers, "ports": ports}], "egress": [{"to": peers}]});
    let mut pod = api::pod(&format!("{namespace}/{name}"), "here", json!({key: value}));
    pod["spec"]["containers"][0]["ports"] = json!([{"name": port, "containerPort": 80}]);
    pod["status"] = json!({"podIPs": [{"ip": "10.42.0.2"}, {"ip": value}]});
    let objects =
        [api::namespace(namespace, json!({key: value})), api::policy(&format!("{namespace}/{name}"), spec), pod];
    let rules = plan(&objects).ruleset().to_string();
    let is_digest = |word: &&str| word.len() == 32 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let words = |line: &str| line.split([' ', '-', ',']).filter(|word| !is_digest(word)).collect::<Vec<_>>().join(" ");
    rules.lines().map(words).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn no_name_or_label_alters_a_rule(
        words in prop::array::uniform5("(\"|;|\n|#|\\}|\\{|@|\\$|\\\\| accept|flush ruleset|[^/]){1,12}")
    ) {
        let plain = rules_with(["shop", "db", "app", "db", "sql"]);
        prop_assert!(plain.contains("10.42.0.2 . 6 . 80 "), "{plain:?}");
        prop_assert_eq!(rules_with(words.each_ref().map(String::as_str)), plain);
    }

    #[test]
    fn a_block_holds_exactly_what_no_exception_does(
        base in prop::sample::select(vec![0, u128::MAX - 15]),
        spans in prop::collection::vec((0..16u128, 0..16u128), 1..6),
    ) {
        let spans: Vec<_> = spans.iter().map(|&(a, b)| (base + a.min(b), base + a.max(b))).collect();
        let left = without(spans[0], spans[1..].iter().copied());
        for number in base..=base + 15 {
            let holders = |spans: &[(u128, u128)]| spans.iter().filter(|(a, b)| (*a..=*b).contains(&number)).count();
            prop_assert_eq!(holders(&left), usize::from(holders(&spans[..1]) == 1 && holders(&spans[1..]) == 0));
        }
    }
}
