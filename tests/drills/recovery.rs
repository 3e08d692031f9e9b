//! Losing most or all of the servers of managed etcd, and filling it up.

use serde_json::Value;

use crate::harness::{Host, Outcome, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

const SERVER: &str = "/var/lib/coracle/server";

fn launch(host: &Host, arguments: &str) {
    host.start_with(&["--no-wait", "--"].into_iter().chain(arguments.split_whitespace()).collect::<Vec<_>>());
}

fn etcdctl(host: &Host, arguments: &str) -> Outcome {
    let identity = "--cacert server-ca.crt --cert client.crt --key client.key";
    host.try_sh(&format!("cd {SERVER}/tls/etcd; etcdctl --endpoints https://127.0.0.1:2379 {identity} {arguments}"))
}

#[track_caller]
fn await_voters(host: &Host, count: usize) {
    eventually("etcd's members", PATIENCE, || {
        let list = etcdctl(host, "member list")?;
        let are_voters = list.lines().all(|line| line.ends_with("false"));
        if are_voters && list.lines().count() == count { Ok(()) } else { Err(list) }
    });
}

fn warnings(host: &Host) -> String {
    host.status()["warnings"].to_string()
}

#[track_caller]
fn await_output(host: &Host, script: &str, wanted: &str) {
    eventually(script, PATIENCE, || host.try_sh(script).and_then(|got| if got == wanted { Ok(()) } else { Err(got) }));
}

#[test]
fn three_servers_are_destroyed_and_a_blank_host_brings_the_cluster_back() {
    let sandbox = Sandbox::bare("disaster", &["--servers=4", "--agents=2"]);
    let [first, second, third, blank, pointed, named] =
        ["server-1", "server-2", "server-3", "server-4", "agent-1", "agent-2"].map(|name| sandbox.host(name));
    let (flags, scratch) = ("--secrets-encryption --tls-san=api.test", sandbox.scratch().display());
    let hosts_file = named.read("/etc/hosts");
    let point_name_at = |host: &Host| named.write("/etc/hosts", format!("{hosts_file}\n{} api.test\n", host.address()));
    point_name_at(&first);
    for server in [&first, &second, &third] {
        launch(server, flags);
        server.await_ready();
    }
    launch(&pointed, &format!("--server=https://{}:6443", first.address()));
    launch(&named, "--server=https://api.test:6443");
    [&pointed, &named].iter().for_each(|agent| agent.await_ready());
    sandbox.load(busybox_image());
    sandbox.deploy_web("one", "nodeName: agent-1");
    sandbox.deploy_web("two", "nodeName: agent-2");
    let (containers, page) = (sandbox.containers(), format!("http://{}/", sandbox.service_host("two")));
    first.sh("kubectl create secret generic precious --from-literal=word=swordfish");
    first.sh(&format!("coracle etcd-snapshot save; cp {SERVER}/db/snapshots/on-demand-* {scratch}/snapshot"));
    first.sh(&format!("cp {SERVER}/token {scratch}/token; kubectl create service clusterip too-late --tcp=80"));
    [&first, &second, &third].iter().for_each(|server| server.kill());
    pointed.await_page(&page);

    blank.sh(&format!(
        "cd {scratch}; coracle server --cluster-reset --cluster-reset-restore-path snapshot --token-file token"
    ));
    launch(&blank, flags);
    blank.await_ready();
    assert_eq!(blank.sh("kubectl get secret precious -o jsonpath={.data.word} | base64 -d"), "swordfish");
    let endpoints = "kubectl get endpointslice kubernetes -o 'jsonpath={.endpoints[*].addresses[*]}'";
    await_output(&blank, endpoints, &blank.address().to_string());

    pointed.stop();
    launch(&pointed, &format!("--server=https://{}:6443", blank.address()));
    point_name_at(&blank);
    for app in ["one", "two"] {
        eventually("a way to the old pod", PATIENCE, || {
            blank.try_sh(&format!("kubectl exec deployment/{app} -- true"))
        });
    }
    // A new Service shows that the agent which never restarted follows the new cluster.
    blank.sh("kubectl expose deployment one --name fresh --port 80 --target-port 8080");
    let fresh = blank.sh("kubectl get service fresh -o jsonpath={.spec.clusterIP}");
    [&named, &pointed, &blank].iter().for_each(|host| _ = host.await_page(&format!("http://{fresh}/")));
    blank.sh("kubectl delete node server-1 server-2 server-3");
    await_output(&blank, "kubectl get nodes --no-headers | grep -c ' Ready '", "3\n");
    assert_eq!(sandbox.containers(), containers);
    await_voters(&blank, 1);

    // Two that were only off know nothing of the new server, so it is the one to notice.
    [&second, &third].iter().for_each(|server| launch(server, &format!("{flags} --disable-agent --disable-apiserver")));
    eventually("the second cluster to be noticed", PATIENCE, || holds(&warnings(&blank), "still runs at"));
    second.stop();
    launch(&second, &format!("{flags} --disable-agent --disable-apiserver --server=https://{}:6443", blank.address()));
    second.await_word("would form a second cluster");
}

#[test]
fn with_two_of_three_lost_a_reset_recovers_and_the_others_rejoin() {
    let sandbox = Sandbox::bare("reset", &["--servers=3"]);
    let [first, second, third] = ["server-1", "server-2", "server-3"].map(|name| sandbox.host(name));
    let flags = "--disable-agent --disable-scheduler --disable-controller-manager";
    let on_sqlite =
        first.spawn(&["sh", "-c", &format!("echo $$ >/run/first; exec coracle server {flags} --token=word")]);
    first.await_ready();
    first.sh("kubectl create configmap from-sqlite; kill $(cat /run/first)");
    { on_sqlite }.wait();
    let flags = &format!("{flags} --token=word");
    launch(&first, flags);
    first.await_ready();
    launch(&second, flags);
    eventually("a warning", PATIENCE, || holds(&warnings(&first), "two members"));
    launch(&third, flags);
    [&second, &third].iter().for_each(|server| server.await_ready());
    eventually("no warning", PATIENCE, || {
        holds(&warnings(&first), "two members").err().map(drop).ok_or_else(String::new)
    });

    third.sh("kubectl get configmap from-sqlite");
    second.stop();
    let reset = "coracle server --cluster-reset";
    assert_mentions(&second.try_sh(reset).unwrap_err(), &["still works without this server"]);
    second.start();
    // The survivor loses power too, right after a write.
    second.sh("kubectl create configmap last-write");
    [&second, &first, &third].iter().for_each(|server| server.kill());
    launch(&second, flags);
    second.await_word("more than half of its members");
    second.stop();
    assert_mentions(&second.sh(reset), &["only member of etcd", "etcd-old-"]);
    second.start();
    second.sh("kubectl get configmap from-sqlite last-write; kubectl create configmap after-reset");

    // The other two have a majority of the old cluster while they cannot see the new one.
    second.cut();
    [&first, &third].iter().for_each(|server| launch(server, flags));
    await_voters(&first, 3);
    second.heal();
    for server in [&first, &third] {
        server.await_word("would form a second cluster");
        server.stop();
    }
    for server in [&first, &third] {
        let refusal = server.try_sh(&format!("timeout 170 coracle server {flags}")).unwrap_err();
        server.sh(refusal.split('`').nth(1).unwrap());
        server.start();
        server.sh("kubectl get configmap from-sqlite last-write after-reset");
    }
    await_voters(&second, 3);
}

#[test]
fn a_full_etcd_is_compacted_and_defragmented_and_takes_writes_again() {
    let sandbox = Sandbox::bare("space", &["--servers=3"]);
    let servers = ["server-1", "server-2", "server-3"].map(|name| sandbox.host(name));
    let flags =
        |quota: u32| format!("--disable-agent --disable-apiserver --etcd-arg=quota-backend-bytes={}", quota << 20);
    for (count, server) in (1..).zip(&servers) {
        launch(server, &flags(16));
        await_voters(server, count);
    }
    let first = &servers[0];
    first.sh("head -c 700000 /dev/urandom | base64 -w0 >/run/large");
    let await_room = || {
        eventually("a write", PATIENCE, || etcdctl(first, "put small value"));
        let statuses: Value =
            serde_json::from_str(&etcdctl(first, "endpoint status --cluster -w json").unwrap()).unwrap();
        let is_small = |member: &&Value| member["Status"]["dbSize"].as_i64().unwrap() < 8 << 20;
        assert_eq!(statuses.as_array().unwrap().iter().filter(is_small).count(), 3, "{statuses}");
    };
    let refusal = (0..200).find_map(|_| etcdctl(first, "put same </run/large").err());
    assert_mentions(&refusal.unwrap(), &["database space exceeded"]);
    await_room();

    // Live data is not ours to delete.
    (0..7).for_each(|round| _ = etcdctl(first, &format!("put large/{round} </run/large")).unwrap());
    servers.iter().for_each(Host::stop);
    servers.iter().for_each(|server| launch(server, &flags(4)));
    eventually("a refusal", PATIENCE, || {
        holds(&etcdctl(first, "put small value").unwrap_or_else(|all| all), "space exceeded")
    });
    eventually("a warning", PATIENCE, || holds(&warnings(first), "quota of 4 MiB"));
    eventually("a second round", PATIENCE, || {
        let logs: String = servers.iter().map(Host::logs).collect();
        if logs.matches("Defragmented").count() >= 6 { Ok(()) } else { Err(logs) }
    });
    assert_mentions(&etcdctl(first, "alarm list").unwrap(), &["NOSPACE"]);
    etcdctl(first, "del --prefix large/").unwrap();
    await_room();
}
