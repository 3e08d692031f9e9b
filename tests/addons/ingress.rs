//! Ingress objects, and what the nodes make of them.

mod conformance;
mod kit;
mod protocols;

use std::net::{Ipv4Addr, TcpListener};

use serde_json::{Value, json};

use self::kit::*;
use crate::harness::{IdlePod, PATIENCE, Sandbox, assert_mentions, eventually, holds};
use crate::world::{disturb, world};

const IS_DEFAULT: &str = "ingressclass.kubernetes.io/is-default-class";

fn annotated(mut ingress: Value, annotations: Value) -> Value {
    ingress["metadata"]["annotations"] = annotations;
    ingress
}

fn with_tls(mut ingress: Value, secret: &str) -> Value {
    ingress["spec"]["tls"] = json!([{"hosts": [ingress["spec"]["rules"][0]["host"]], "secretName": secret}]);
    ingress
}

#[test]
fn the_class_is_the_default_and_serves_traefik_until_a_class_of_that_name_comes() {
    let cluster = disturb();
    let door = Door::of(&cluster, "agent-1");
    let await_default = |wanted: &str| {
        let class = || cluster.get(&["ingressclass", "coracle"]);
        eventually("the default", PATIENCE, || {
            holds(&class()["metadata"]["annotations"][IS_DEFAULT].to_string(), wanted)
        });
    };
    let mut by_field = site("by-field", "field.k3s.test", "for-k3s");
    by_field["spec"]["ingressClassName"] = "traefik".into();
    let by_annotation =
        annotated(site("by-old", "old.k3s.test", "for-k3s"), json!({"kubernetes.io/ingress.class": "traefik"}));
    let plain = site("plain", "plain.k3s.test", "for-k3s");
    apply(&cluster, &[service(pods(&cluster), "for-k3s"), by_field, by_annotation, plain]);
    ["field", "old", "plain"].iter().for_each(|name| door.awaits(&format!("{name}.k3s.test/"), "for-k3s"));
    assert_eq!(cluster.get(&["ingress", "-n", SPACE, "plain"])["spec"]["ingressClassName"], "coracle");

    let other = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "IngressClass",
        "metadata": {"name": "traefik", "annotations": {IS_DEFAULT: "true"}},
        "spec": {"controller": "traefik.io/ingress-controller"},
    });
    apply(&cluster, &[other]);
    await_default("false");
    ["field", "old"].iter().for_each(|name| door.awaits(&format!("{name}.k3s.test/"), "404"));
    assert_eq!(door.outcome("plain.k3s.test/").unwrap(), "for-k3s");

    cluster.kubectl(&["delete", "ingressclass", "traefik", "coracle", "--wait=false"]);
    eventually("the class to be made again", PATIENCE, || cluster.try_kubectl(&["get", "ingressclass", "coracle"]));
    await_default("true");
    door.awaits("old.k3s.test/", "for-k3s");
}

#[test]
fn a_certificate_is_reloaded_and_outlives_a_bad_or_missing_secret_and_nodes_get_no_other() {
    let cluster = world();
    let (door, url) = (Door::of(&cluster, "agent-1"), "renewed.test/");
    let [(first, old), (second, new), (mut mismatched, _)] = [(); 3].map(|()| tls_secret("renewed", "renewed.test"));
    let (unnamed, unnamed_certificate) = tls_secret("unnamed", "renewed.test");
    apply(
        &cluster,
        &[service(pods(&cluster), "renewed"), unnamed, with_tls(site("renewed", "renewed.test", "renewed"), "renewed")],
    );
    await_event(&cluster, "renewed", "BadSecret", "ingress/renewed does not exist");
    for (mut secret, certificate) in [(first, &old), (second, &new)] {
        secret["stringData"]["password"] = "not-for-nodes".into();
        apply(&cluster, &[secret]);
        eventually("the certificate", PATIENCE, || holds(&door.get_safely(url, certificate)?.body, "renewed "));
    }
    let agent = "/var/lib/coracle/agent";
    let orders = cluster.host("agent-1").sh(&format!(
        "curl -fsS --cacert {agent}/server-ca.crt --cert {agent}/client-kubelet.crt --key {agent}/client-kubelet.key \
         https://{}:6443/v1-coracle/node/ingress",
        cluster.host("server-1").address()
    ));
    assert!(orders.contains(&json!(new).to_string()));
    let withheld = [&json!(unnamed_certificate).to_string(), "not-for-nodes", "password"];
    assert!(withheld.iter().all(|text| !orders.contains(text)));

    mismatched["stringData"]["tls.crt"] = old.into();
    apply(&cluster, &[mismatched]);
    await_event(&cluster, "renewed", "BadSecret", "cannot be used");
    cluster.kubectl(&["delete", "secret", "-n", SPACE, "renewed"]);
    await_event(&cluster, "renewed", "BadSecret", "does not exist; its last good certificate");
    // Once this is served, the node has had the news of the Secret too.
    apply(&cluster, &[site("later", "later.renewed.test", "renewed")]);
    door.awaits("later.renewed.test/", "renewed");
    assert_eq!(door.get_safely(url, &new).unwrap().status, 200);
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "renewed"]);
}

#[test]
fn another_namespace_gets_a_hosts_paths_only_if_they_are_shared_and_never_its_certificate() {
    let cluster = world();
    let (pods, door) = (pods(&cluster), Door::of(&cluster, "agent-2"));
    // The guest's Ingress is the older one, and is edited to name the host.
    let guest = |host: &str| {
        let spec = json!({"rules": [rule(host, &[("Prefix", "/login", "none")])]});
        with_tls(ingress("default/guest", json!({}), spec), "guest")
    };
    let (secret, certificate) = tls_secret("owner", "owned.test");
    let owner = with_tls(site("owner", "owned.test", "owner"), "owner");
    apply(
        &cluster,
        &[
            tls_secret("default/guest", "owned.test").0,
            guest("guest.test"),
            service(pods, "owner"),
            secret,
            owner.clone(),
        ],
    );
    eventually("the owner to be recorded", PATIENCE, || {
        holds(
            &cluster.try_kubectl(&["get", "configmap", "-n=kube-system", "coracle-ingress-hosts", "-o=yaml"])?,
            "owned.test",
        )
    });
    door.awaits("guest.test/login", "503");
    apply(&cluster, &[guest("owned.test"), site("twin", "owned.test", "none")]);
    await_event(&cluster, "guest", "HostTaken", "owned.test belongs to the Ingress ingress/owner");
    await_event(&cluster, "owner", "HostDefended", "default/guest");
    await_event(&cluster, "twin", "PathTaken", "ingress/owner");
    door.awaits("guest.test/login", "404");
    eventually("the owner's backend", PATIENCE, || {
        holds(&door.get_safely("owned.test/login", &certificate)?.body, "owner ")
    });

    apply(&cluster, &[annotated(owner, json!({"ingress.coracle.io/share-hosts-with": "default"}))]);
    door.awaits("owned.test/login", "503");
    assert_eq!(door.get_safely("owned.test/", &certificate).unwrap().status, 200);
    await_event(&cluster, "guest", "CertificateTaken", "ingress/owner");
    cluster.kubectl(&["delete", "ingress", "guest"]);
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "twin"]);
}

#[test]
fn annotations_are_followed_or_told_and_one_for_access_closes_the_ingress() {
    const AUTH: &str = "nginx.ingress.kubernetes.io/auth-type";
    let cluster = world();
    let door = Door::of(&cluster, "server-1");
    let with = |name: &str, annotations| annotated(site(name, &format!("{name}.notes.test"), "noted"), annotations);
    let tuned = json!({
        "ingress.coracle.io/max-body-size": "8", "ingress.coracle.io/idle-timeout": "soon",
        "nginx.ingress.kubernetes.io/rewrite-target": "/", "cert-manager.io/cluster-issuer": "any",
    });
    let moved = with("moved", json!({"ingress.coracle.io/redirect-to-https": "true"}));
    apply(
        &cluster,
        &[service(pods(&cluster), "noted"), with("guarded", json!({AUTH: "basic"})), moved, with("tuned", tuned)],
    );
    door.awaits("tuned.notes.test/", "noted");
    assert_eq!(door.send("POST", "tuned.notes.test/", "more than 8").unwrap().status, 413);
    assert_mentions(&door.send("GET", "moved.notes.test/a", "").unwrap().head, &[" 308", "https://moved.notes.test/a"]);
    assert_eq!(door.outcome("guarded.notes.test/").unwrap(), "503");
    await_event(&cluster, "guarded", "NotServed", AUTH);
    await_event(&cluster, "tuned", "ForeignAnnotation", "rewrite-target");
    await_event(&cluster, "tuned", "BadAnnotation", "idle-timeout");
    assert_mentions(&cluster.host("server-1").status()["warnings"].to_string(), &["ingress: Ingress "]);

    apply(&cluster, &[with("guarded", json!({AUTH: "basic", "ingress.coracle.io/ignore": AUTH}))]);
    door.awaits("guarded.notes.test/", "noted");
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "tuned"]);
}

#[test]
fn a_backend_that_cannot_be_used_is_told_and_a_service_that_comes_late_is_found() {
    let cluster = world();
    let (pods, door) = (pods(&cluster), Door::of(&cluster, "agent-1"));
    let external = json!({"spec": {"type": "ExternalName", "externalName": "elsewhere.test"}});
    let mut paths =
        rule("lacking.test", &[("Prefix", "/late", "late"), ("Prefix", "/out", "out"), ("Prefix", "/files", "")]);
    paths["http"]["paths"][2]["backend"] =
        json!({"resource": {"apiGroup": "example.test", "kind": "Bucket", "name": "b"}});
    apply(
        &cluster,
        &[object("v1", "Service", "out", external), ingress("lacking", json!({}), json!({"rules": [paths]}))],
    );
    ["late", "out", "files"].iter().for_each(|path| door.awaits(&format!("lacking.test/{path}"), "503"));
    for text in ["ingress/late does not exist", "--ingress-allow-external-name", "a Bucket cannot"] {
        await_event(&cluster, "lacking", "BadBackend", text);
    }
    apply(&cluster, &[service(pods, "late")]);
    door.awaits("lacking.test/late", "late");
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "lacking"]);
}

#[test]
fn network_policies_know_the_router_as_traefiks_pods() {
    let cluster = world();
    let pods = run_pods(&cluster, "ingress-policy", &["agent-1"]);
    let doors = ["agent-1", "agent-2"].map(|node| Door::of(&cluster, node));
    let traefik = json!([{
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "kube-system"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "traefik"}},
    }]);
    let policy = |ingress: Value, egress: Value| {
        let spec =
            json!({"podSelector": {}, "policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress});
        object("networking.k8s.io/v1", "NetworkPolicy", "ingress-policy/only", json!({"spec": spec}))
    };
    let guarded = service(&pods, "ingress-policy/guarded");
    let port = guarded["spec"]["ports"][0]["targetPort"].as_u64().unwrap().try_into().unwrap();
    apply(&cluster, &[guarded, site("ingress-policy/guarded", "policy.test", "guarded")]);
    doors.iter().for_each(|door| door.awaits("policy.test/", "guarded"));
    let [own_node, other_node] =
        doors.each_ref().map(|door| Door { net: door.net.clone(), address: pods[0].addresses[0] });
    let from_pod = Door { net: pods[0].net.clone(), address: doors[1].address };

    apply(&cluster, &[policy(json!([]), json!([]))]);
    // The router tries for a long time, so these ask only whether an answer comes soon.
    let is_silent = |door: &Door| {
        let url = format!("http://{}/", door.address);
        door.net
            .try_sh(&format!("curl -sS --noproxy '*' -m 1 -H 'Host: policy.test' {url}"))
            .map_or(Ok(()), |body| if body.starts_with("guarded") { Err(body) } else { Ok(()) })
    };
    eventually("the pod to be shut in", PATIENCE, || from_pod.connect(80).map_or(Ok(()), |_| Err("open".into())));
    doors.iter().for_each(|door| is_silent(door).unwrap());
    own_node.connect(port).unwrap();

    apply(&cluster, &[policy(json!([{"from": traefik}]), json!([{"to": traefik, "ports": [{"port": "web"}]}]))]);
    doors.iter().chain([&from_pod]).for_each(|door| door.awaits("policy.test/", "guarded"));
    assert!(other_node.connect(port).is_err());
    cluster.kubectl(&["delete", "networkpolicy", "-n", "ingress-policy", "only"]);
}

#[test]
fn a_node_that_starts_with_no_server_leaves_its_router_serving() {
    let cluster = disturb();
    let (pods, door, agent) = (pods(&cluster), Door::of(&cluster, "agent-1"), cluster.host("agent-1"));
    apply(&cluster, &[service(&pods[..1], "lasting"), site("lasting", "lasting.test", "lasting")]);
    door.awaits("lasting.test/", "lasting");
    let router = agent.process("ingress")["pid"].clone();
    assert!(router.is_number());
    agent.cut();
    agent.stop();
    agent.start_with(&["--no-wait"]);
    let has_kubelet = || holds(&agent.process("kubelet").to_string(), "running");
    eventually("the node to run from what it knew", PATIENCE, has_kubelet);
    let meanwhile = door.outcome("lasting.test/");
    agent.heal();
    assert_eq!(meanwhile.unwrap(), "lasting");
    apply(&cluster, &[site("lasting", "again.lasting.test", "lasting")]);
    door.awaits("again.lasting.test/", "lasting");
    assert_eq!(agent.process("ingress")["pid"], router);
    agent.await_ready();
}

/// On a server with `--ingress-allow-external-name`.
pub fn before_off(cluster: &Sandbox) {
    let (door, server) = (Door::of(cluster, "server-1"), cluster.host("server-1"));
    assert_eq!(cluster.get(&["ingressclass", "coracle"])["metadata"]["annotations"][IS_DEFAULT], "true");
    assert!(server.process("ingress").is_null() && door.connect(80).is_err());
    let squatter = door.net.enter(|| TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).unwrap());
    let external = json!({"spec": {"type": "ExternalName", "externalName": "inner.ingress.svc.cluster.local"}});
    let inner = service(&run_pods(cluster, SPACE, &["server-1"]), "inner");
    let objects = [inner, object("v1", "Service", "outer", external), site("outer", "outer.test", "outer")];
    apply(cluster, &objects);
    await_event(cluster, "outer", "NoNode", "80");
    await_addresses(cluster, "outer", <[_]>::is_empty);
    drop(squatter);
    door.awaits("outer.test/", "inner");
    the_nodes_loopback_is_refused(cluster, &door);
    await_addresses(cluster, "outer", |listed| listed == [door.address]);

    let rival =
        IdlePod { ports: json!([{"containerPort": 443, "hostPort": 443}]), ..IdlePod::on("server-1", "ingress/rival") };
    cluster.run_pods(&[rival]);
    await_event(cluster, "server-1", "IngressNotServed", "port 443 is held by a hostPort of the pod ingress/rival");
    await_addresses(cluster, "outer", <[_]>::is_empty);

    cluster.kubectl(&["delete", "-n", SPACE, "pod/rival", "ingress/outer"]);
    await_no_router(cluster);
    apply(cluster, &objects);
    await_addresses(cluster, "outer", |listed| listed == [door.address]);
}

fn the_nodes_loopback_is_refused(cluster: &Sandbox, door: &Door) {
    serve(&door.net, 8903, "node");
    let external = json!({"spec": {"type": "ExternalName", "externalName": "127.0.0.1"}});
    let mut inward = site("inward", "inward.test", "inward");
    inward["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]["port"]["number"] = 8903.into();
    apply(cluster, &[object("v1", "Service", "inward", external), inward]);
    eventually("a refusal", PATIENCE, || {
        let outcome = door.outcome("inward.test/")?;
        assert_ne!(outcome, "node");
        if ["502", "503"].contains(&&*outcome) { Ok(()) } else { Err(outcome) }
    });
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "inward"]);
}

pub fn after_off(cluster: &Sandbox) {
    await_no_router(cluster);
    await_addresses(cluster, "outer", <[_]>::is_empty);
    assert_eq!(cluster.get(&["ingressclass"])["items"], json!([]));
}

fn await_no_router(cluster: &Sandbox) {
    let (door, server) = (Door::of(cluster, "server-1"), cluster.host("server-1"));
    eventually("the router to end", PATIENCE, || match server.process("ingress") {
        Value::Null if door.connect(80).is_err() => Ok(()),
        process => Err(process.to_string()),
    });
}

pub fn before_loss(cluster: &Sandbox) {
    apply(cluster, &[site("default/early", "early.test", "none")]);
    Door::of(cluster, "server-2").awaits("early.test/", "503");
}

pub fn after_loss(cluster: &Sandbox) {
    let (door, late) = (Door::of(cluster, "server-2"), site("default/late", "late.test", "none"));
    assert_eq!(door.outcome("early.test/").unwrap(), "503");
    eventually("the API", PATIENCE, || cluster.try_apply(&late.to_string()));
    door.awaits("late.test/", "503");
    await_addresses(cluster, "default/late", |listed| listed.contains(&door.address));
}
