//! `coracle certificate`, as docs/certificates.md has it. Replacing the authorities is a drill.

use serde_json::Value;

use crate::harness::{Host, PATIENCE, assert_mentions, eventually, holds};
use crate::world::{pair, trio};

const ADMIN: &str = "/etc/coracle/kubeconfig.yaml";
const AGENT: &str = "/var/lib/coracle/agent";

/// Makes /run/NAME.crt and /run/NAME.yaml, for a user who may do anything.
fn make_user(server: &Host<'_>, name: &str) {
    server.sh(&format!(
        "cd /run; tls=/var/lib/coracle/server/tls
         openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key -subj /O=system:masters/CN={name} |
           openssl x509 -req -CA $tls/client-ca.crt -CAkey $tls/client-ca.key -days 1 -out {name}.crt
         cp {ADMIN} {name}.yaml
         coracle kubectl --kubeconfig {name}.yaml config set-credentials default --embed-certs \
           --client-certificate {name}.crt --client-key {name}.key"
    ));
}

fn whoami(host: &Host<'_>, kubeconfig: &str, server: &Host<'_>) -> Result<String, String> {
    host.try_sh(&format!(
        "coracle kubectl --kubeconfig {kubeconfig} --server https://{}:6443 auth whoami",
        server.address()
    ))
}

fn await_refusal(host: &Host<'_>, kubeconfig: &str, server: &Host<'_>) {
    eventually("the certificate to be refused", PATIENCE, || match whoami(host, kubeconfig, server) {
        Ok(name) => Err(name),
        Err(complaint) => holds(&complaint, "revoked"),
    });
}

#[test]
fn a_revoked_user_is_thrown_out_of_every_server_until_that_is_undone() {
    let cluster = trio();
    let servers = ["server-1", "server-2", "server-3"].map(|name| cluster.host(name));
    let [first, second, _] = &servers;
    make_user(first, "jane");
    cluster.deploy_web("revocation", "nodeName: agent-1");
    let jane = format!("coracle kubectl --kubeconfig /run/jane.yaml --server https://{}:6443", second.address());
    let mut streams = [
        (format!("exec {jane} get namespaces --watch"), "kube-system"),
        (format!("exec {jane} exec deployment/revocation -- sh -c 'echo inside; sleep 600'"), "inside"),
    ]
    .map(|(script, word)| {
        let stream = first.spawn(&["sh", "-c", &script]);
        stream.await_output(word);
        stream
    });

    first.sh("cd /run; coracle certificate revoke jane.yaml --reason 'laptop stolen'");
    for stream in &mut streams {
        stream.wait();
    }
    for server in &servers {
        await_refusal(first, "/run/jane.yaml", server);
    }
    assert_mentions(&second.sh("coracle certificate revoked"), &["jane", "laptop stolen"]);

    first.sh("cd /run; coracle certificate revoke jane.crt --undo");
    eventually("jane to be let in again", PATIENCE, || whoami(first, "/run/jane.yaml", second));
    for (flag, option) in [("--serial", "-serial"), ("--fingerprint", "-fingerprint -sha256")] {
        let revoke = format!("coracle certificate revoke {flag} \"$(openssl x509 -in /run/jane.crt -noout {option})\"");
        first.sh(&revoke);
        await_refusal(first, "/run/jane.yaml", first);
        first.sh(&format!("{revoke} --undo"));
        whoami(first, "/run/jane.yaml", first).unwrap();
    }
    cluster.kubectl(&["delete", "deployment,service", "revocation"]);
}

#[test]
fn the_owner_and_a_node_get_new_keys_for_revoked_ones() {
    let cluster = pair();
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    server.sh(&format!("cp {ADMIN} /run/leaked.yaml"));
    assert_mentions(&server.sh("coracle certificate revoke /etc/coracle/kubeconfig.yaml"), &["new key"]);
    assert_mentions(&whoami(&server, "/run/leaked.yaml", &server).unwrap_err(), &["revoked"]);
    assert_mentions(&whoami(&server, ADMIN, &server).unwrap(), &["system:admin"]);
    // The sandbox's copy of the kubeconfig is the revoked one.
    cluster.kubeconfig();

    let key = || agent.read(&format!("{AGENT}/client-kubelet.key"));
    let (old, old_tunnels) = (key(), server.logs().matches("Node agent-1 opened its tunnel").count());
    server.write("/run/node.crt", agent.read(&format!("{AGENT}/client-kubelet.crt")));
    server.sh("coracle certificate revoke /run/node.crt");
    eventually("the node to have a new key and a new tunnel", PATIENCE, || {
        let tunnels = server.logs().matches("Node agent-1 opened its tunnel").count();
        (key() != old && tunnels > old_tunnels).then_some(()).ok_or_else(|| agent.logs())
    });
    eventually("the kubelet to answer", PATIENCE, || {
        cluster.try_kubectl(&["get", "--raw", "/api/v1/nodes/agent-1/proxy/healthz"])
    });
    agent.await_ready();
}

#[test]
fn an_agent_rotates_while_it_runs_and_bad_requests_change_nothing() {
    let cluster = pair();
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let listed: Value = serde_json::from_str(&agent.sh("coracle certificate check --output json")).unwrap();
    let rows = listed["Certificates"].as_array().unwrap();
    assert!(rows.iter().any(|row| row["Subject"] == "system:node:agent-1" && row["Status"] == "OK"), "{listed}");
    assert_mentions(
        &server.sh("coracle certificate check --output table"),
        &["RESIDUAL TIME", "system:admin", "etcd-peer"],
    );

    let keys = || ["serving-kubelet", "client-kube-proxy"].map(|stem| agent.read(&format!("{AGENT}/{stem}.key")));
    let before = keys();
    agent.sh("coracle certificate rotate --service kubelet");
    let after = keys();
    assert!(after[0] != before[0] && after[1] == before[1]);
    assert_eq!(agent.sh(&format!("cat {AGENT}/tls-*/serving-kubelet.key")), before[0]);

    let ca = || server.read("/var/lib/coracle/server/tls/server-ca.crt");
    let old = ca();
    server.sh("mkdir -p /run/alien/tls; cd /run/alien/tls
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=alien -keyout server-ca.key -out server-ca.crt");
    for (host, command, word) in [
        (&agent, "rotate --service etcd", "no certificate of etcd"),
        (&agent, "check --service nonsense", "kube-proxy"),
        (&agent, "revoke --serial 1", "--token"),
        (&server, "revoke --serial 1 --token wrong", "token"),
        (&server, "revoke --serial 1 --undo", "not revoked"),
        (&server, "revoke /var/lib/coracle/server/tls/client-ca.crt", "rotate-ca"),
        (&server, "revoke /var/lib/coracle/server/token", "neither"),
        (&server, "rotate-ca --path /run/alien/tls", "holds no CA"),
        (&server, "rotate-ca --path /run/alien", "cut off"),
    ] {
        let complaint = host.try_sh(&format!("coracle certificate {command}")).unwrap_err();
        assert_mentions(complaint.split_once("failed (").unwrap().1, &[word]);
    }
    assert_eq!(ca(), old);
}
