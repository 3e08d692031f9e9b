//! One server is restarted with each part replaced or turned off.

use std::time::Duration;

use coracle_netlab::Transport;

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::traffic::{Traffic, look_up};

const MOMENT: Duration = Duration::from_millis(500);
const USERS_DNS: &str = "
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec: {clusterIP: 10.43.0.10, selector: {k8s-app: kube-dns}, ports: [{port: 53, protocol: UDP}]}
";
const NO_EGRESS: &str = "
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: no-egress}
spec: {podSelector: {matchLabels: {app: none}}, policyTypes: [Egress]}
";

#[test]
fn every_part_steps_aside_for_the_users_own() {
    let cluster = Sandbox::bare("parts", &[]);
    let host = cluster.host("server-1");
    // As on a minimal system, where kube-proxy would lose its Services at a restart.
    host.sh("rm -f /etc/protocols");
    host.start();
    let traffic = Traffic::start(&cluster, "server-1", "server-1");
    assert!(host.process("kube-proxy").is_null());

    traffic.undisturbed_by(|| {
        restart(&host, &["--kube-proxy-arg=v=1"]);
        assert_mentions(&host.command_line("kube-proxy").join(" "), &["--v=1"]);
        eventually("our Service rules to go", PATIENCE, || host.try_sh("! nft list table inet coracle | grep svc-"));
        restart(&host, &["--service-proxy=kube-proxy"]);
        an_old_nft_gets_kube_proxy(&host);
        restart(&host, &[]);
        eventually("kube-proxy's rules to go", PATIENCE, || host.try_sh("! nft list tables | grep kube-proxy"));
    });

    restart(&host, &["--disable-network-policy", "--disable=coredns"]);
    traffic.stranger.ask(Transport::Tcp, traffic.service, PATIENCE).expect("no policy");
    assert_eq!(host.sh("ss -Hlntu 'sport = 10053'"), "");
    let listed = || cluster.kubectl(&["get", "-n", "kube-system", "services,endpointslices", "-o", "name"]);
    eventually("the DNS Service to go", PATIENCE, || {
        Some(listed()).filter(|all| all.contains("kube-dns")).map_or(Ok(()), Err)
    });
    cluster.apply(USERS_DNS);

    restart(&host, &["--disable-kube-proxy", "--flannel-backend=none"]);
    traffic.client.ask(Transport::Tcp, traffic.service, MOMENT).expect_err("no proxy");
    host.await_word("kube-dns is not Coracle's");
    assert_eq!(cluster.get(&["-n", "kube-system", "service/kube-dns"])["spec"]["selector"]["k8s-app"], "kube-dns");
    cluster.kubectl(&["delete", "-n", "kube-system", "service/kube-dns"]);
    cluster.apply(NO_EGRESS);
    eventually("the rule for another policy engine", PATIENCE, || holds(&host.status().to_string(), "port: 10053"));

    restart(&host, &[]);
    eventually("traffic", PATIENCE, || traffic.flows(MOMENT));
    traffic.keeps_out_the_stranger().unwrap();
    assert_eq!(look_up(&host.net(), "server-1", PATIENCE), Ok(host.address().into()));
}

fn an_old_nft_gets_kube_proxy(host: &Host) {
    host.sh("mkdir /run/old; cp -rs $CORACLE_COMPONENTS_DIR/. /run/old; rm -f /run/old/bin/nft");
    let real = host.sh("command -v nft");
    let script = format!("#!/bin/sh\n[ \"$1\" != --version ] && exec {} \"$@\"\necho 'nftables v1.0.2'\n", real.trim());
    host.write("/run/old/bin/nft", script);
    host.sh("chmod +x /run/old/bin/nft");
    restart(host, &["--components-dir=/run/old"]);
    assert_mentions(&host.status().to_string(), &["\"kube-proxy\"", "too old for the built-in"]);
}

fn restart(host: &Host, flags: &[&str]) {
    host.stop();
    host.start_with(&[&["--"], flags].concat());
}
