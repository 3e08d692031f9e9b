//! Servers reach an agent that takes no inbound connection.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::harness::{
    BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, busybox_program, eventually, holds,
};

const TLS: &str = "/var/lib/coracle/server/tls";
const MIB: u64 = 1 << 20;

#[test]
fn an_agent_with_every_port_closed_is_reached_through_its_own_tunnel_alone() {
    let cluster = Sandbox::up("tunnel", &["--agents", "1"]);
    let agent = cluster.host("agent-1");
    agent.close_every_port();
    cluster.load(busybox_image());
    cluster.deploy_web("web", "nodeName: agent-1");

    logs_exec_and_port_forward_work(&cluster);
    a_stalled_copy_costs_little_and_stops_no_other_stream(&cluster);
    the_agent_refuses_a_port_that_is_not_its_kubelets(&cluster, &agent);
    another_node_takes_neither_its_tunnel_nor_its_address(&cluster, &agent);

    agent.stop();
    eventually("the reason", PATIENCE, || {
        holds(&cluster.try_exec("web", "true").err().unwrap_or_default(), "node agent-1 has no tunnel")
    });
    let bound = format!("--kubelet-arg=address={}", agent.address());
    agent.start_with(&["--", "--kubelet-arg=port=20250", &bound]);
    cluster.kubectl(&[
        "wait",
        "node/agent-1",
        "--for=jsonpath={.status.daemonEndpoints.kubeletEndpoint.Port}=20250",
        "--timeout=180s",
    ]);
    assert_mentions(&agent.sh("ss -Hltn"), &[&format!("{}:20250", agent.address())]);
    logs_exec_and_port_forward_work(&cluster);
}

#[test]
fn webhooks_and_aggregated_apis_work_on_a_server_without_an_agent() {
    let options = ["--agents", "1", "--server-arg=--disable-agent", "--server-arg=--egress-selector-mode=pod"];
    let cluster = Sandbox::up("egress", &options);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    agent.close_every_port();
    cluster.load(busybox_image());
    deploy_extensions(&cluster);
    let _undeclared = agent.spawn(&[busybox_program(), "httpd", "-f", "-p", "8099", "-h", "/etc"]);
    agent.await_page("http://127.0.0.1:8099/hostname");
    let undeclared = ["get", "--raw", "/api/v1/nodes/agent-1:8099/proxy/hostname"];

    extensions_answer(&cluster);
    eventually("the refusal", PATIENCE, || {
        cluster.try_kubectl(&undeclared).unwrap_err();
        holds(&agent.logs(), &format!("tcp/{}:8099: egress mode pod does not allow it", agent.address()))
    });

    agent.stop();
    server.stop();
    server.start_with(&["--", "--egress-selector-mode=cluster"]);
    agent.start();
    extensions_answer(&cluster);
    assert_eq!(cluster.kubectl(&undeclared).trim(), "agent-1");
    eventually("the node's metrics", PATIENCE, || cluster.try_kubectl(&["top", "node", "agent-1"]));
}

/// Builds a static program from `tests/peers`, where hosts and their pods can see it.
fn peer(cluster: &Sandbox, name: &str) -> String {
    let program = format!("{}/{name}", cluster.scratch().display());
    let mut build = Command::new("go");
    build.current_dir(format!("{}/../../tests/peers/{name}", env!("CARGO_MANIFEST_DIR"))).env("CGO_ENABLED", "0");
    let built = build.args(["build", "-buildvcs=false", "-o", &program]).status();
    assert!(built.expect("Go, which scripts/setup installs").success());
    program
}

fn logs_exec_and_port_forward_work(cluster: &Sandbox) {
    let pod = cluster.pod_of("web");
    eventually("the log", PATIENCE, || holds(&cluster.try_kubectl(&["logs", &pod])?, "serving web"));
    for websockets in ["true", "false"] {
        let mut exec = cluster.kubectl_command(&["exec", &pod, "--", "sh", "-c", "hostname; exit 3"]).expect("kubectl");
        let output = exec.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets).output().expect("kubectl");
        assert_eq!((output.stdout.trim_ascii(), output.status.code()), (pod.as_bytes(), Some(3)), "{output:?}");
    }
    let forward = cluster.spawn_kubectl(&["port-forward", "--address=127.0.0.1", &pod, ":8080"]);
    forward.await_output("-> 8080");
    let mut stream = TcpStream::connect(forward.output().split_whitespace().nth(2).expect("an address")).expect("TCP");
    let mut reply = String::new();
    stream.write_all(b"GET / HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut reply)).expect("a page");
    assert_mentions(&reply, &[&pod]);
}

fn a_stalled_copy_costs_little_and_stops_no_other_stream(cluster: &Sandbox) {
    let memory = || ["server-1", "agent-1"].map(|name| heap_bytes(&cluster.host(name)));
    let before = memory();
    let script = "truncate -s 1G /tmp/large; exec dd if=/tmp/large bs=64k";
    let mut copy = cluster.kubectl_command(&["exec", "deployment/web", "--", "sh", "-c", script]).expect("kubectl");
    let mut copy = copy.stdout(Stdio::piped()).spawn().expect("kubectl");

    let mut positions = Vec::new();
    eventually("the copy to stall", PATIENCE, || {
        positions.push(cluster.try_exec("web", "awk '/^pos/ {print $2}' /proc/$(pidof dd)/fdinfo/0")?);
        match &positions[..] {
            [.., a, b, c] if a == b && b == c && c.trim() != "0" => Ok(()),
            moving => Err(format!("{moving:?}")),
        }
    });
    logs_exec_and_port_forward_work(cluster);
    let during = memory();

    // More than all buffers on the way hold, so the copy has gone on.
    let output = copy.stdout.take().expect("a pipe");
    let read = std::io::copy(&mut output.take(64 * MIB), &mut std::io::sink());
    copy.kill().and_then(|()| copy.wait()).expect("kubectl's end");
    assert_eq!(read.expect("the copy"), 64 * MIB);
    assert!(before.iter().zip(during).all(|(before, during)| during < before + 32 * MIB), "{before:?} to {during:?}");
}

fn heap_bytes(host: &Host) -> u64 {
    let pid = host.coracle_pid().expect("a running coracle");
    let kibibytes = host.sh(&format!("awk '/^RssAnon/ {{print $2}}' /proc/{pid}/status"));
    kibibytes.trim().parse::<u64>().expect("a size") << 10
}

/// The server asks for whichever port the Node names, until the kubelet sets that right.
fn the_agent_refuses_a_port_that_is_not_its_kubelets(cluster: &Sandbox, agent: &Host) {
    let _private = agent.spawn(&[busybox_program(), "httpd", "-f", "-p", "127.0.0.1:8099", "-h", "/etc"]);
    agent.await_page("http://127.0.0.1:8099/hostname");
    let name_port = |port: u16| {
        let patch = json!({"status": {"daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}}).to_string();
        cluster.kubectl(&["patch", "node/agent-1", "--subresource=status", "-p", &patch]);
    };
    eventually("the refusal", PATIENCE, || {
        name_port(8099);
        let page = cluster.try_kubectl(&["get", "--raw", "/api/v1/nodes/http:agent-1:8099/proxy/hostname"]);
        assert!(page.is_err(), "{page:?}");
        holds(&agent.logs(), "tcp/127.0.0.1:8099: egress mode agent does not allow it")
    });
    name_port(10250);
    eventually("exec", PATIENCE, || cluster.try_exec("web", "true"));
}

fn another_node_takes_neither_its_tunnel_nor_its_address(cluster: &Sandbox, agent: &Host) {
    let server = cluster.host("server-1");
    let ask = |identity: &str| {
        format!(
            "exec curl -isN --http1.1 --cacert {TLS}/server-ca.crt --cert {identity}.crt --key {identity}.key \
             -H 'Connection: Upgrade' -H 'Upgrade: websocket' -H 'Sec-WebSocket-Version: 13' \
             -H 'Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==' -H 'k3s-Node-Name: agent-1' \
             -H 'X-Remote-User: system:node:agent-1' https://127.0.0.1:6443/v1-k3s/connect"
        )
    };
    assert_mentions(&server.sh(&ask(&format!("{TLS}/client-admin"))), &["HTTP/1.1 403"]);
    let _posing = server.spawn(&["sh", "-c", &ask("/var/lib/coracle/agent/client-kubelet")]);
    server.await_word("Node server-1 opened its tunnel");
    cluster.exec("web", "true");

    let other = server.spawn(&[&peer(cluster, "remotedialer"), "agents", TLS, "127.0.0.1:6443", "1"]);
    other.await_output("connected");
    let metadata = json!({"name": "node-0", "annotations": {"k3s.io/hostname": "node-0"}});
    let status = json!({"addresses": [{"type": "InternalIP", "address": agent.address()}]});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}).to_string());
    eventually("the refusal", PATIENCE, || {
        holds(&cluster.try_exec("web", "true").err().unwrap_or_default(), "nodes agent-1, node-0 all claim")
    });
    cluster.kubectl(&["delete", "node/node-0"]);
    eventually("exec", PATIENCE, || cluster.try_exec("web", "true"));
}

/// Each is a name, a port and whether it runs on the host's network.
const EXTENSIONS: [(&str, u16, bool); 2] = [("in-pod", 8443, false), ("on-host", 9443, true)];

/// A webhook of each kind, which refuses the ConfigMap of its own name, and an aggregated API.
fn deploy_extensions(cluster: &Sandbox) {
    let issued = rcgen::generate_simple_self_signed(EXTENSIONS.map(|(name, ..)| format!("{name}.default.svc")));
    let issued = issued.expect("a certificate");
    std::fs::write(cluster.scratch().join("tls.crt"), issued.cert.pem()).expect("a file");
    std::fs::write(cluster.scratch().join("tls.key"), issued.signing_key.serialize_pem()).expect("a file");
    let trust = BASE64_STANDARD.encode(issued.cert.pem());
    peer(cluster, "extension");

    let object = |version: &str, kind: &str, name: &str, field: &str, content: Value| {
        let metadata = json!({"name": name, "labels": {"app": name}});
        json!({"apiVersion": version, "kind": kind, "metadata": metadata, field: content})
    };
    let mut items = Vec::new();
    for (name, port, host_network) in EXTENSIONS {
        let container = json!({
            "name": "extension", "image": BUSYBOX,
            "command": ["/peer/extension", port.to_string(), "/peer/tls.crt", "/peer/tls.key"],
            "ports": [{"containerPort": port}], "volumeMounts": [{"name": "peer", "mountPath": "/peer"}],
        });
        let pod = json!({
            "hostNetwork": host_network, "containers": [container],
            "volumes": [{"name": "peer", "hostPath": {"path": cluster.scratch()}}],
        });
        let service = json!({"selector": {"app": name}, "ports": [{"port": 443, "targetPort": port}]});
        let webhooks = json!([{
            "name": "refuse.peer.test", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "clientConfig": {"service": {"namespace": "default", "name": name, "path": "/refuse"}, "caBundle": trust},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"]}],
            "matchConditions": [{"name": "own", "expression": format!("request.name == '{name}'")}],
        }]);
        items.push(object("v1", "Pod", name, "spec", pod));
        items.push(object("v1", "Service", name, "spec", service));
        items.push(object(
            "admissionregistration.k8s.io/v1",
            "ValidatingWebhookConfiguration",
            name,
            "webhooks",
            webhooks,
        ));
    }
    let api = json!({
        "group": "peer.test", "version": "v1", "groupPriorityMinimum": 100, "versionPriority": 100,
        "service": {"namespace": "default", "name": "in-pod"}, "caBundle": trust,
    });
    items.push(object("apiregistration.k8s.io/v1", "APIService", "v1.peer.test", "spec", api));
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}).to_string());
}

fn extensions_answer(cluster: &Sandbox) {
    for (name, port, _) in EXTENSIONS {
        eventually(name, PATIENCE, || {
            let refusal = cluster.try_kubectl(&["create", "configmap", name, "--dry-run=server"]).err();
            holds(&refusal.unwrap_or_default(), &format!("the webhook on port {port} refuses {name}"))
        });
    }
    eventually("the aggregated API", PATIENCE, || {
        holds(&cluster.try_kubectl(&["get", "--raw", "/apis/peer.test/v1/greetings/you"])?, "hello system:admin")
    });
}
