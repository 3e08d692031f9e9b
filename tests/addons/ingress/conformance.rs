//! The cases of Kubernetes's ingress conformance features: paths, hosts, default backend, class and load balancing.

use std::collections::BTreeSet;

use serde_json::json;

use super::kit::*;
use crate::harness::{PATIENCE, assert_mentions, eventually};
use crate::world::{disturb, world};

#[test]
fn paths_match_as_the_specification_says() {
    let cluster = world();
    let (pods, door) = (pods(&cluster), Door::of(&cluster, "agent-1"));
    let rules = [
        rule("exact.paths.test", &[("Exact", "/foo", "exact")]),
        rule(
            "prefix.paths.test",
            &[("Prefix", "/foo", "prefix"), ("Prefix", "/aaa", "short"), ("Prefix", "/aaa/bbb", "long")],
        ),
        rule("mixed.paths.test", &[("Prefix", "/foo", "prefix"), ("Exact", "/foo", "exact")]),
        rule("slash.paths.test", &[("Prefix", "/aaa/bbb/", "long"), ("Exact", "/foo/", "exact")]),
        rule("own.paths.test", &[("ImplementationSpecific", "/foo", "prefix")]),
    ];
    let services = ["exact", "prefix", "short", "long"].map(|name| service(pods, name));
    apply(&cluster, &[&services[..], &[ingress("paths", json!({}), json!({"rules": rules}))]].concat());
    await_addresses(&cluster, "paths", |listed| listed.contains(&door.address));
    let served = [
        ("exact", "/foo", "exact"),
        ("prefix", "/foo", "prefix"),
        ("prefix", "/foo/", "prefix"),
        ("prefix", "/aaa/bbb", "long"),
        ("prefix", "/aaa/bbb/ccc", "long"),
        ("prefix", "/aaa/ccc", "short"),
        ("mixed", "/foo", "exact"),
        ("mixed", "/foo/bar", "prefix"),
        ("slash", "/aaa/bbb", "long"),
        ("slash", "/aaa/bbb/", "long"),
        ("slash", "/foo/", "exact"),
        ("own", "/foo/bar", "prefix"),
    ];
    served.iter().for_each(|(host, path, name)| door.awaits(&format!("{host}.paths.test{path}"), name));
    for (host, path, name) in served {
        let body = door.send("GET", &format!("{host}.paths.test{path}"), "").unwrap().body;
        assert!(body.starts_with(name) && body.contains(&format!("\nGET {path} HTTP/1.1\n")), "{host}{path}: {body}");
    }
    let unmatched = ["exact/foo/", "exact/FOO", "exact/bar", "prefix/FOO", "prefix/aaaccc", "slash/foo", "own/foobar"];
    for url in unmatched.map(|case| case.replacen('/', ".paths.test/", 1)) {
        assert_eq!(door.outcome(&url).unwrap(), "404", "{url}");
    }
}

#[test]
fn hosts_match_exactly_or_by_one_label_with_tls_and_without() {
    let cluster = world();
    let (pods, door) = (pods(&cluster), Door::of(&cluster, "server-1"));
    let (secret, certificate) = tls_secret("hosts", "foo.bar.test");
    let mut named = rule("foo.bar.test", &[("Prefix", "/", "named")]);
    named["http"]["paths"][0]["backend"]["service"]["port"] = json!({"name": "http"});
    let tls = json!([{"hosts": ["foo.bar.test"], "secretName": "hosts"}]);
    let spec = json!({"tls": tls, "rules": [rule("*.foo.test", &[("Prefix", "/", "wild")]), named]});
    apply(&cluster, &[secret, service(pods, "wild"), service(pods, "named"), ingress("hosts", json!({}), spec)]);
    await_addresses(&cluster, "hosts", |listed| listed.contains(&door.address));
    for (host, name) in [("foo.bar.test", "named"), ("bar.foo.test", "wild")] {
        door.awaits(&format!("{host}/"), name);
        let seen = door.send("GET", &format!("{host}/"), "").unwrap().body.to_ascii_lowercase();
        assert_mentions(&seen, &[&format!("\nhost: {host}\n")]);
    }
    let seen = eventually("TLS", PATIENCE, || door.get_safely("foo.bar.test/", &certificate)).body.to_ascii_lowercase();
    assert_mentions(&seen, &["named ", "\nhost: foo.bar.test\n"]);
    for host in ["subdomain.bar.test", "baz.bar.foo.test", "foo.test"] {
        assert_eq!(door.outcome(&format!("{host}/")).unwrap(), "404", "{host}");
    }
}

#[test]
fn the_default_backend_gets_whatever_no_rule_matches() {
    let cluster = disturb();
    let door = Door::of(&cluster, "agent-2");
    let all = ingress("default", json!({}), json!({"defaultBackend": to("fallback")}));
    apply(&cluster, &[service(pods(&cluster), "fallback"), all]);
    await_addresses(&cluster, "default", |listed| listed.contains(&door.address));
    door.awaits("my-host/", "fallback");
    let address = door.address.to_string();
    for (method, host, path) in [
        ("GET", "my-host", "/"),
        ("GET", "my-host", "/sub-path"),
        ("POST", "some-host", "/"),
        ("PUT", &address, "/resource"),
        ("DELETE", "some-host", "/resource"),
        ("PATCH", "my-host", "/resource"),
    ] {
        let Reply { head, body, .. } = door.send(method, &format!("{host}{path}"), "").unwrap();
        assert_mentions(&head, &["http/1.1 200", "\ncontent-length: ", "\ncontent-type: ", "\ndate: ", "\nserver: "]);
        assert_mentions(&body, &["fallback ", &format!("\n{method} {path} HTTP/1.1\n"), "gent: tester/1\n"]);
    }
    cluster.kubectl(&["delete", "ingress", "-n", SPACE, "default"]);
    for door in ["server-1", "agent-1", "agent-2"].map(|node| Door::of(&cluster, node)) {
        // With the last Ingress the port goes too.
        eventually("the default backend to go", PATIENCE, || match door.outcome("my-host/") {
            Ok(outcome) if outcome != "404" => Err(outcome),
            _ => Ok(()),
        });
    }
}

#[test]
fn an_ingress_of_another_class_gets_no_route_and_no_address() {
    let cluster = world();
    let door = Door::of(&cluster, "agent-1");
    let of_class = |name: &str, class: &str| {
        let mut ingress = site(name, &format!("{name}.class.test"), "classy");
        ingress["spec"]["ingressClassName"] = class.into();
        ingress
    };
    apply(
        &cluster,
        &[service(pods(&cluster), "classy"), of_class("foreign", "unheard-of"), of_class("leaving", "coracle")],
    );
    door.awaits("leaving.class.test/", "classy");
    await_addresses(&cluster, "leaving", |listed| listed.contains(&door.address));
    assert_eq!(door.outcome("foreign.class.test/").unwrap(), "404");
    assert_eq!(cluster.get(&["ingress", "-n", SPACE, "foreign"])["status"], json!({"loadBalancer": {}}));

    apply(&cluster, &[of_class("staying", "coracle"), of_class("leaving", "unheard-of")]);
    door.awaits("leaving.class.test/", "404");
    await_addresses(&cluster, "leaving", <[_]>::is_empty);
}

#[test]
fn a_hundred_requests_reach_each_of_ten_endpoints() {
    let cluster = world();
    let (pods, door) = (pods(&cluster), Door::of(&cluster, "server-1"));
    let slice = |number: u16| {
        let (pod, port) = (&pods[usize::from(number % 2)], 8000 + number);
        serve(&pod.net, port, &format!("replica-{number}"));
        let slice = json!({
            "metadata": {"labels": {"kubernetes.io/service-name": "many"}}, "addressType": "IPv4",
            "ports": [{"name": "", "port": port}], "endpoints": [{"addresses": [pod.addresses[0]]}],
        });
        object("discovery.k8s.io/v1", "EndpointSlice", &format!("many-{number}"), slice)
    };
    let many = object("v1", "Service", "many", json!({"spec": {"ports": [{"port": 80}]}}));
    apply(&cluster, &(0..10).map(slice).chain([many, site("many", "many.test", "many")]).collect::<Vec<_>>());
    let all: BTreeSet<_> = (0..10).map(|number| format!("replica-{number}")).collect();
    eventually("every endpoint to be used", PATIENCE, || {
        let seen = (0..100).map(|_| door.outcome("many.test/")).collect::<Result<BTreeSet<_>, _>>()?;
        if seen == all { Ok(()) } else { Err(format!("{seen:?}")) }
    });
}
