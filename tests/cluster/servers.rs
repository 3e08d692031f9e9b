//! Several servers: managed and external etcd, split roles, and the token that they share.

use serde_json::Value;

use crate::harness::{Host, Outcome, PATIENCE, Sandbox, assert_mentions, eventually, holds};

const NO_CONTROLLERS: &str = "--disable-scheduler --disable-controller-manager";
const SERVER: &str = "/var/lib/coracle/server";

fn launch(host: &Host, arguments: &str) {
    host.start_with(&["--no-wait", "--"].into_iter().chain(arguments.split_whitespace()).collect::<Vec<_>>());
}

/// The output of a server that must end by itself.
fn refusal(host: &Host, arguments: &str) -> String {
    let output = host.try_sh(&format!("timeout 170 coracle server --disable-agent {arguments}")).unwrap_err();
    assert!(output.contains("exit status: 1)"), "{output}");
    output
}

fn etcdctl(host: &Host, arguments: &str) -> Outcome {
    let identity = "--cacert server-ca.crt --cert client.crt --key client.key";
    host.try_sh(&format!("cd {SERVER}/tls/etcd; etcdctl --endpoints https://127.0.0.1:2379 {identity} {arguments}"))
}

fn members(host: &Host) -> Result<Vec<Value>, String> {
    let info: Value = serde_json::from_str(&host.try_sh("curl -fsk https://127.0.0.1:6443/db/info")?).unwrap();
    Ok(info["members"].as_array().unwrap().clone())
}

#[track_caller]
fn await_voters(host: &Host, nodes: &[&str]) {
    eventually("etcd's members", PATIENCE, || {
        let members = members(host)?;
        let votes = |node: &&str| {
            members
                .iter()
                .any(|member| member["name"].as_str().unwrap().starts_with(node) && member["isLearner"] == false)
        };
        (members.len() == nodes.len() && nodes.iter().all(votes)).then_some(()).ok_or(format!("{members:?}"))
    });
}

/// Waits until the cluster has tied the host's present member to its Node.
#[track_caller]
fn await_node(first: &Host, host: &Host) {
    let member = host.read(&format!("{SERVER}/db/etcd/name"));
    eventually("the member's record", PATIENCE, || holds(&etcdctl(first, "get --prefix coracle/")?, &member));
    let annotation = r"{.metadata.annotations.etcd\.k3s\.cattle\.io/node-name}";
    assert_eq!(first.sh(&format!("kubectl get node {} -o 'jsonpath={annotation}'", host.name())), member);
}

fn make_leader(asked: &Host, host: &Host) {
    let members = members(asked).unwrap();
    let member = members.iter().find(|member| member["name"].as_str().unwrap().starts_with(host.name())).unwrap();
    let urls: Vec<&str> = members.iter().map(|member| member["clientURLs"][0].as_str().unwrap()).collect();
    let command = format!("--endpoints {} move-leader {:x}", urls.join(","), member["ID"].as_u64().unwrap());
    eventually("the leader to move", PATIENCE, || etcdctl(asked, &command));
}

fn status_of(host: &Host, credentials: &str, request: &str) -> String {
    host.sh(&format!("curl -sk -o /dev/null -w '%{{http_code}}' -u '{credentials}' {request}"))
}

#[test]
fn etcd_members_join_leave_with_their_node_and_return() {
    let cluster = Sandbox::bare("members", &["--servers=3"]);
    let [first, second, third] = &["server-1", "server-2", "server-3"].map(|name| cluster.host(name));
    let own = "--token=word --agent-token=agents --etcd-expose-metrics --etcd-arg=quota-backend-bytes=3000000000";
    launch(first, &format!("--disable-agent {NO_CONTROLLERS} {own}"));
    first.await_ready();
    assert_mentions(&first.status()["warnings"].to_string(), &["webhooks", "--egress-selector-mode=cluster"]);
    let metrics = second.await_page(&format!("http://{}:2381/metrics", first.address()));
    assert_mentions(&metrics, &["etcd_server_quota_backend_bytes 3e+09"]);
    strangers_and_dissenters_are_refused(first, second);

    // Both queue behind a learner that never starts, and then behind one another.
    etcdctl(first, &format!("member add dead --learner --peer-urls https://{}:2390", second.address())).unwrap();
    launch(second, &format!("--disable-apiserver --disable-agent {NO_CONTROLLERS}"));
    launch(third, &format!("--disable-apiserver {NO_CONTROLLERS}"));
    await_voters(first, &["server-1", "server-2", "server-3"]);
    second.await_ready();
    await_node(first, third);

    a_wiped_server_is_told_what_to_run(first, third, "kubectl delete node server-3");
    await_node(first, third);
    a_wiped_server_is_told_what_to_run(first, second, "member remove");
    a_second_machine_cannot_join_under_a_nodes_name(second, third);
    a_deletion_that_nobody_saw_still_counts(first, second, third);

    make_leader(first, third);
    first.sh("kubectl delete node server-3");
    third.await_word("Restart it to join again");
    assert_eq!(third.process("etcd")["state"], "stopped");
    await_voters(first, &["server-1", "server-2"]);

    // A join that was cut short after its first step.
    third.stop();
    let add = format!("member add cut --learner --peer-urls https://{}:2380", third.address());
    eventually("a learner", PATIENCE, || etcdctl(first, &add));
    third.start_with(&["--no-wait"]);
    await_voters(first, &["server-1", "server-2", "server-3"]);
}

fn strangers_and_dissenters_are_refused(first: &Host, second: &Host) {
    let url = format!("https://{}:6443", first.address());
    for route in ["/v1-k3s/server-bootstrap", "/db/info", "/v1-k3s/token -X PUT"] {
        assert_eq!(status_of(second, "node:agents", &format!("{url}{route}")), "403", "{route}");
        assert_eq!(status_of(second, "server:agents", &format!("{url}{route}")), "401", "{route}");
    }
    let join = |arguments: &str| refusal(second, &format!("--server {url} {arguments}"));
    assert_mentions(&join("--token agents"), &["rejects the token", "server/token"]);
    assert_mentions(
        &join("--token word --cluster-domain other.local --secrets-encryption"),
        &["--cluster-domain is other.local here and cluster.local there", "--secrets-encryption is true here"],
    );
    second.sh(&format!("test ! -e {SERVER}/tls/server-ca.key"));
    eventually("the API's address", PATIENCE, || holds(&etcdctl(first, "get k3s/apiaddresses")?, ":6443"));
    assert_mentions(&join("--token word --advertise-port 7443"), &["--advertise-port is 7443 here and 6443 there"]);
    await_voters(first, &["server-1"]);
}

fn a_wiped_server_is_told_what_to_run(first: &Host, wiped: &Host, expected: &str) {
    wiped.kill();
    wiped.start_with(&["--no-wait"]);
    wiped.stop();
    wiped.sh(&format!("rm -r {SERVER}"));
    wiped.start_with(&["--no-wait"]);
    wiped.await_word(expected);
    let warnings = wiped.status()["warnings"].to_string();
    let command = warnings.split('`').nth(1).unwrap();
    // etcd takes no change of members for 5 s after one has connected.
    eventually(command, PATIENCE, || if command.starts_with("kubectl") { first } else { wiped }.try_sh(command));
    eventually("the new member", PATIENCE, || members(wiped));
    await_voters(first, &["server-1", "server-2", "server-3"]);
}

fn a_second_machine_cannot_join_under_a_nodes_name(host: &Host, owner: &Host) {
    let token = owner.read(&format!("{SERVER}/token"));
    let flags =
        format!("--server https://{}:6443 --token {} --node-name {}", owner.address(), token.trim(), owner.name());
    host.stop();
    let mut twin = host.spawn(&["sh", "-c", &format!("exec coracle server --data-dir /var/lib/twin {flags}")]);
    twin.await_output("the cluster knows another machine as server-3");
    twin.signal(rustix::process::Signal::TERM);
    twin.wait();
    host.start_with(&["--no-wait"]);
    await_voters(host, &["server-1", "server-2", "server-3"]);
}

fn a_deletion_that_nobody_saw_still_counts(first: &Host, second: &Host, third: &Host) {
    make_leader(first, first);
    first.stop();
    assert_mentions(&first.read("/var/lib/coracle/logs/etcd.log"), &["leadership transfer finished"]);
    etcdctl(second, "del /registry/minions/server-3").unwrap();
    [third, second].iter().for_each(|host| host.stop());

    // Neither needs a flag or a peer to be a member again.
    second.start_with(&["--no-wait"]);
    let mut by_hand = first.spawn(&["sh", "-c", &format!("exec coracle server --disable-agent {NO_CONTROLLERS}")]);
    await_voters(second, &["server-1", "server-2"]);
    first.await_ready();
    first.sh(&format!("test ! -e {SERVER}/db/state.db"));
    by_hand.signal(rustix::process::Signal::TERM);
    by_hand.wait();
    first.start();

    third.start_with(&["--no-wait"]);
    third.await_word("was removed from etcd, and joins again");
    await_voters(first, &["server-1", "server-2", "server-3"]);
    third.sh(&format!("test -d {SERVER}/db/etcd-old-*/member/wal"));
    await_node(first, third);
}

#[test]
fn split_roles_serve_an_agent_and_follow_a_rotated_token() {
    let cluster = Sandbox::bare("split", &["--servers=2", "--agents=1"]);
    let [storage, api, agent] = &["server-1", "server-2", "agent-1"].map(|name| cluster.host(name));
    let both = "--disable-agent --supervisor-port=9345 --egress-selector-mode=cluster --supervisor-metrics";
    let children = |host: &Host| -> Vec<Value> {
        host.status()["processes"].as_array().unwrap().iter().map(|child| child["name"].clone()).collect()
    };
    storage.start_with(&format!("-- {both} --disable-apiserver --token=old").split(' ').collect::<Vec<_>>());
    storage.await_word("a server with an API");
    assert_eq!(children(storage), ["etcd"]);

    launch(api, &format!("{both} --disable-etcd {NO_CONTROLLERS}"));
    agent.start();
    [api, storage].iter().for_each(|host| host.await_ready());
    assert_eq!(children(storage), ["etcd", "kube-controller-manager", "kube-scheduler"]);
    assert_eq!(children(api), ["kube-apiserver"]);
    assert_eq!(api.status()["warnings"], serde_json::json!([]));
    assert_eq!(storage.sh("kubectl get --raw /api/v1/nodes/agent-1/proxy/healthz"), "ok");
    eventually("the node's metrics", PATIENCE, || storage.try_sh("kubectl top node agent-1"));
    assert_eq!(endpoints(storage), Ok(api.address().to_string()));
    assert_eq!(storage.status()["datastore"]["kind"], "managed-etcd");
    for host in [api, storage] {
        let metrics = host.sh("kubectl --server https://127.0.0.1:9345 get --raw /metrics");
        assert!(metrics.contains("\ncoracle_child_running{") && !metrics.contains("\napiserver_"), "{metrics}");
    }

    let opens = |host: &Host, password: &str| {
        status_of(host, &format!("server:{password}"), "https://127.0.0.1:9345/v1-k3s/server-bootstrap")
    };
    let rotate = |new: &str| storage.sh(&format!("coracle token rotate -s https://127.0.0.1:9345 --new-token {new}"));
    rotate("new");
    assert_eq!([opens(storage, "old"), opens(storage, "new")], ["401", "200"]);
    eventually("the other server to follow", PATIENCE, || holds(&opens(api, "new"), "200"));
    assert_eq!(opens(api, "old"), "401");
    assert_eq!(api.read(&format!("{SERVER}/token")), storage.read(&format!("{SERVER}/token")));

    // This rotation finds one server off, and its old key is put back, as a crash before the last step leaves it.
    api.stop();
    let stored = || etcdctl(storage, "get --prefix /bootstrap/").unwrap();
    let before = stored();
    rotate("newest");
    let after = stored();
    assert_eq!(after.lines().count(), 2, "{after}");
    etcdctl(storage, &format!("put {}", before.replace('\n', " "))).unwrap();
    eventually("the old key to go", PATIENCE, || (stored() == after).then_some(()).ok_or_else(stored));
    let join = format!("{both} --disable-etcd {NO_CONTROLLERS} --server https://127.0.0.1:1");
    assert_mentions(&refusal(api, &format!("{join} --token new")), &["was rotated", &format!("{SERVER}/token")]);
    assert!(api.read(&format!("{SERVER}/token")).ends_with(":newest\n"));
    launch(api, &format!("{join} --token newest"));
    api.await_ready();
    eventually("the tunnel", PATIENCE, || storage.try_sh("kubectl get --raw /api/v1/nodes/agent-1/proxy/healthz"));
}

fn endpoints(host: &Host) -> Outcome {
    host.try_sh("kubectl get endpointslice kubernetes -o 'jsonpath={.endpoints[*].addresses[0]}'")
}

#[test]
fn first_servers_on_an_external_etcd_make_one_cluster() {
    let cluster = Sandbox::bare("racing", &["--servers=3"]);
    let [first, second, database] = &["server-1", "server-2", "server-3"].map(|name| cluster.host(name));
    let url = format!("http://{}:2379", database.address());
    let arguments = format!("--disable-agent {NO_CONTROLLERS} --datastore-endpoint={url}");
    let _etcd = {
        let listen = format!("--listen-client-urls {url} --advertise-client-urls {url}");
        database.spawn(&["sh", "-c", &format!("echo $$ >/run/etcd.pid; exec etcd --data-dir /var/lib/etcd {listen}")])
    };
    let etcdctl = |words: &str| database.try_sh(&format!("etcdctl --endpoints {url} {words}"));
    eventually("etcd", PATIENCE, || etcdctl("endpoint health"));
    // Both wait at a stopped etcd, so both find it empty, and then take their time to make keys.
    let race = |tokens: [&str; 2]| {
        let signal = |name: &str| database.sh(&format!("kill -{name} $(cat /run/etcd.pid)"));
        signal("STOP");
        for (host, token) in [first, second].iter().zip(tokens) {
            launch(host, &format!("{arguments} --token={token}"));
        }
        for host in [first, second] {
            eventually("a request", PATIENCE, || holds(&host.sh("ss -Htn state established"), ":2379"));
        }
        signal("CONT");
    };
    let ca = |host: &Host| host.try_run(&["cat", &format!("{SERVER}/tls/server-ca.crt")]);

    race(["one", "two"]);
    let (winner, loser) = eventually("a loser", PATIENCE, || {
        let lost = |(_, host): &(&Host, &Host)| host.logs().contains("made with another token");
        [(first, second), (second, first)].into_iter().find(lost).ok_or_else(|| first.logs() + &second.logs())
    });
    eventually("the winner's keys", PATIENCE, || ca(winner));
    assert!(ca(loser).is_err());
    assert_eq!(etcdctl("get --prefix --keys-only /bootstrap/").unwrap().split_whitespace().count(), 1);
    for host in [first, second] {
        host.stop();
        host.sh(&format!("rm -r {SERVER}"));
    }
    etcdctl("del --prefix /").unwrap();

    race(["same", "same"]);
    [first, second].iter().for_each(|host| host.await_ready());
    assert_eq!(ca(first).unwrap(), ca(second).unwrap());
    let await_endpoints = |hosts: &[&Host]| {
        let wanted = hosts.iter().map(|host| host.address().to_string()).collect::<Vec<_>>().join(" ");
        eventually("the endpoints", PATIENCE, || {
            endpoints(first).and_then(|seen| (seen == wanted).then_some(()).ok_or(seen))
        });
    };
    await_endpoints(&[first, second]);

    second.stop();
    await_endpoints(&[first]);
    let dissent = |setting: &str| refusal(second, &format!("{arguments} {setting}"));
    assert_mentions(&dissent("--secrets-encryption"), &["--secrets-encryption is true here"]);
    assert_mentions(
        &dissent("--advertise-port 7443 --cluster-domain other.test"),
        &["server-1", "--advertise-port is 7443 here and 6443 there", "--cluster-domain is other.test here"],
    );

    // The first server dies in a rotation, when it has written nothing but the note.
    let stored = |prefix: &str| etcdctl(&format!("get --prefix {prefix}")).unwrap().replace('\n', " ");
    let before = stored("/bootstrap/");
    first.sh("coracle token rotate --new-token next");
    first.kill();
    for words in [
        "del --prefix /bootstrap/".to_owned(),
        format!("put {before}"),
        format!("put {}", stored("/coracle/token-rotation/")),
    ] {
        etcdctl(&words).unwrap();
    }

    // The next server finishes it, and a dead server's Lease is no reason to refuse that one.
    launch(second, &format!("{arguments} --token=next --cluster-domain=other.local"));
    second.await_word("server-1 had other ones");
    second.await_ready();
    assert_ne!(stored("/bootstrap/")[..23], before[..23]);
    assert_eq!(endpoints(second), Ok(second.address().to_string()));
}

#[test]
fn a_cluster_on_sqlite_rotates_its_token_and_refuses_etcd_by_name() {
    // The option only has the sandbox bring etcd.
    let sandbox = Sandbox::bare("sqlite", &["--server-arg=--cluster-init"]);
    let host = sandbox.host("server-1");
    launch(&host, &format!("--disable-agent {NO_CONTROLLERS} --token=old --agent-token=agents"));
    eventually("a rotation", PATIENCE, || host.try_sh("coracle token rotate"));
    let opens = |credentials: &str| status_of(&host, credentials, "https://127.0.0.1:6443/v1-k3s/config");
    assert_eq!([opens("server:old"), opens("node:agents")], ["401", "200"]);
    assert_mentions(&host.sh(&format!("cat {SERVER}/former-tokens/*")), &["::server:old\n"]);
    // It starts over by itself, with the same flags.
    host.sh("coracle certificate rotate");
    host.await_ready();
    host.stop();
    assert_mentions(&refusal(&host, "--token old"), &["was rotated, and --token is not the new one"]);

    assert_mentions(
        &refusal(&host, "--disable-apiserver --etcd-arg data-dir=/x"),
        &["--disable-apiserver needs managed etcd", "--etcd-arg is for managed etcd", "--etcd-arg data-dir"],
    );
    assert_mentions(&refusal(&host, "--cluster-init --token old"), &["--token is not this cluster's"]);
    assert_mentions(&refusal(&host, "--server https://127.0.0.1:1 --token t"), &["--server cannot be used"]);
    host.sh(&format!("rm {SERVER}/db/state.db; mkdir -p {SERVER}/db/etcd/member/snap"));
    assert_mentions(&refusal(&host, ""), &["etcd data that is incomplete"]);
}
