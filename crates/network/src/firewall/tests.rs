use coracle_netlab::{Net, Transport};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::ranges;
use crate::rig::{Rig, until};

const DOCKER: &str = "-P FORWARD DROP; -N DOCKER-USER; -A DOCKER-USER -j RETURN; -A FORWARD -j DOCKER-USER; \
    -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; \
    -A FORWARD -i docker0 ! -o docker0 -j ACCEPT; -A FORWARD -m mark --mark 0x40000/0xff0000 -j ACCEPT";
const FINAL_REJECT: &str = "-A INPUT -m state --state RELATED,ESTABLISHED -j ACCEPT; -A INPUT -i lo -j ACCEPT; \
    -A INPUT -p ipv6-icmp -j ACCEPT; -A INPUT -p tcp -m multiport --dports 22,8000:9000 -j ACCEPT; \
    -A INPUT -m comment --comment '\" -j ACCEPT' -j REJECT; -A FORWARD -j LOG; -A FORWARD -j REJECT";
const STRICT: &str = "set open { type inet_service; elements = { 22, 443 }; }
    chain entry { type filter hook input priority 0; policy drop; ct state vmap { established : accept, invalid : drop }
        iif lo accept; icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; th dport @open accept; }
    chain through { type filter hook forward priority 10; iifname \"virbr*\" accept; goto refuse; }
    chain refuse { limit rate 1/second log; reject; }";

fn needs() -> FirewallNeeds {
    FirewallNeeds {
        node_name: "node".into(),
        node_ips: vec!["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()],
        cluster_ranges: ranges(Rig::RANGES),
        udp_ports: vec![8472],
        dns_port: Some(10053),
        api_port: None,
    }
}

async fn warnings(rig: &Rig) -> String {
    inspect(&rig.table, &filtering_tables(), &needs(), &["192.0.2.2".parse().unwrap()], &[]).await.join("\n")
}

fn commands(warnings: &str) -> String {
    warnings.lines().filter_map(|line| line.strip_prefix("  ")).collect::<Vec<_>>().join("\n")
}

fn with_each(programs: &[&str], all_args: &str) -> String {
    programs.iter().flat_map(|program| all_args.split(';').map(move |args| format!("{program} -w {args}\n"))).collect()
}

fn table(body: &str) -> String {
    format!("nft -f - <<'END'\ntable inet mine {{\n{body}\n}}\nEND")
}

fn flows(rig: &Rig) -> [(&Net, Transport, &'static str); 7] {
    let Rig { pod, peer, .. } = rig;
    [
        (pod, Transport::Tcp, "192.0.2.2:80"),
        (pod, Transport::Tcp, "[2001:db8::2]:80"),
        (pod, Transport::Udp, "192.0.2.1:10053"),
        (pod, Transport::Tcp, "192.0.2.1:10053"),
        (pod, Transport::Tcp, "[2001:db8::1]:10053"),
        (peer, Transport::Tcp, "10.42.0.2:80"),
        (peer, Transport::Tcp, "[fd00:42::2]:80"),
    ]
}

async fn assert_all_flows(rig: &Rig) {
    for (from, transport, to) in flows(rig) {
        until(|| from.ask(transport, to.parse().unwrap(), Duration::from_secs(1)).is_ok()).await;
    }
}

/// Returns the warnings that there were.
async fn assert_advice_works(firewall: &str) -> String {
    let rig = Rig::new();
    rig.node.sh(firewall);
    let rules = || rig.node.sh("nft -s list ruleset 2>&1");
    let (before, advice) = (rules(), warnings(&rig).await);
    assert_eq!(rules(), before);
    let (from, transport, to) = flows(&rig)[0];
    from.ask(transport, to.parse().unwrap(), Duration::from_millis(100)).unwrap_err();
    rig.node.sh(&commands(&advice));
    assert_eq!(warnings(&rig).await, "", "after {advice}");
    assert_all_flows(&rig).await;
    advice
}

#[tokio::test]
async fn dockers_policy_is_named_and_the_commands_open_it() {
    let advice = assert_advice_works(&with_each(&["iptables-nft", "ip6tables-nft"], DOCKER)).await;
    assert!(advice.contains("(chain FORWARD)") && advice.contains(" -I FORWARD -s 10.42.0.0/16 -j ACCEPT"), "{advice}");
    assert_eq!(commands(&advice).lines().count(), 4, "{advice}");
}

#[tokio::test]
async fn a_final_reject_in_legacy_iptables_is_named_and_the_commands_open_it() {
    let advice = assert_advice_works(&with_each(&["iptables-legacy", "ip6tables-legacy"], FINAL_REJECT)).await;
    assert!(advice.contains(" -I INPUT -s 192.0.2.2/32 -p udp --dport 8472 -j ACCEPT"), "{advice}");
}

#[tokio::test]
async fn a_table_of_the_users_is_named_and_the_commands_open_it() {
    let advice = assert_advice_works(&table(STRICT)).await;
    assert!(advice.contains("table inet mine") && advice.contains("pods' DNS queries (chain entry)"), "{advice}");
}

#[tokio::test]
async fn firewalls_that_let_pods_through_raise_no_alarm() {
    let forward = |rules| table(&format!("chain c {{ type filter hook forward priority 0; policy drop; {rules}; }}"));
    let input = |sets, rules| {
        let usual = "ct state established accept; meta l4proto ipv6-icmp accept";
        table(&format!("{sets}\nchain c {{ type filter hook input priority 0; policy drop; {usual}; {rules}; }}"))
    };
    for firewall in [
        forward("iifname cni0 accept; oifname \"cni*\" accept"),
        forward("ip saddr 10.0.0.0/8 accept; ip daddr 10.42.0.0/24 accept; meta nfproto ipv6 accept"),
        forward("iifname != docker0 accept"),
        forward("fib daddr type unicast accept"),
        input("set s { type inet_service; flags interval; elements = { 8000-11000 }; }", "th dport @s accept"),
        input("map m { type ifname : verdict; elements = { cni0 : accept, eth0 : accept }; }", "iifname vmap @m"),
        input("", "iifname . meta l4proto { cni0 . tcp, cni0 . udp, eth0 . udp } accept"),
        table("chain c { type filter hook forward priority 0; tcp dport 25 drop; ip saddr 10.42.9.0/24 drop; }"),
        table("flags dormant; chain c { type filter hook forward priority 0; policy drop; }"),
        with_each(
            &["iptables-nft"],
            &format!("{DOCKER}; -I DOCKER-USER -i cni+ -j ACCEPT; -I DOCKER-USER -o cni0 -j ACCEPT"),
        ),
        with_each(&["iptables-legacy"], "-P INPUT DROP; -A INPUT -m iprange --src-range 10.0.0.0-200.0.0.0 -j ACCEPT"),
    ] {
        let rig = Rig::new();
        rig.node.sh(&firewall);
        assert_eq!(warnings(&rig).await, "", "{firewall}");
        assert_all_flows(&rig).await;
    }
}

#[tokio::test]
async fn the_board_follows_the_firewall_and_the_nodes() {
    let rig = Rig::new();
    let ((feed, nodes), board) = (View::manual(), rig.supervisor.board());
    let watching = watch(rig.table.clone(), needs(), nodes, board.clone(), Duration::from_millis(100));
    rig.supervisor.background(Tier::Client, watching);
    let shown = || board.report().warnings.join("\n");
    tokio::task::yield_now().await;

    rig.node.sh(&table("chain c { type filter hook input priority 0; policy drop; }"));
    until(|| shown().contains("DNS")).await;
    assert!(!shown().contains("8472"));
    let node = |address: &str| Node { flannel: [("public-ip".into(), address.into())].into(), ..Node::default() };
    feed.replace([("node".to_owned(), node("192.0.2.1")), ("peer".to_owned(), node("192.0.2.2"))].into());
    until(|| shown().contains("192.0.2.2/32 udp dport 8472")).await;
    rig.node.sh(&commands(&shown()));
    until(|| shown().is_empty()).await;

    rig.node.sh("iptables-legacy -w -P FORWARD DROP");
    until(|| shown().contains("chain FORWARD")).await;
    rig.node.sh(&commands(&shown()));
    until(|| shown().is_empty()).await;
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_saved_rules_are_judged_without_a_panic_and_pass_after_an_accept(lines in prop::collection::vec(
        prop::collection::vec(prop::sample::select(vec![
            "-j A", "-g FORWARD", "-j DROP", "-j RETURN", "-j", "!", "\"", "\\", "-s", "10.0.0.0/8", "::/0", "--dport",
            "9:1", "-p tcp", "--mark", "0x", "--comment", "é",
        ]), 0..5),
        0..8,
    )) {
        let chains = ["FORWARD", "A"].into_iter().cycle();
        let rules: String = chains.zip(lines).map(|(chain, words)| format!("-A {chain} {}\n", words.join(" "))).collect();
        for probe in needs().probes(&Topology::default(), &[], &[]) {
            let judge = |first: &str| saved::parse(&format!(":FORWARD DROP\n:A -\n{first}{rules}")).blockers(&probe).len();
            prop_assert_eq!(judge("-A FORWARD -j ACCEPT\n"), 0);
            prop_assert_eq!(judge("-A FORWARD -j RETURN\n"), usize::from(probe.hook == model::Hook::Forward));
        }
    }
}

#[tokio::test]
async fn a_closed_port_of_the_ingress_is_named_with_a_command_that_opens_it() {
    let rig = Rig::new();
    rig.node.sh(&table(STRICT));
    rig.node.sh(&commands(&warnings(&rig).await));
    let with_ingress = async || inspect(&rig.table, &filtering_tables(), &needs(), &[], &[80, 443]).await.join("\n");
    let advice = with_ingress().await;
    assert!(advice.contains("requests to Ingresses") && advice.contains("dport 80 "), "{advice}");
    assert!(!advice.contains("443") && !advice.contains("narrowed"), "{advice}");
    rig.node.sh(&commands(&advice));
    assert_eq!(with_ingress().await, "");
}
