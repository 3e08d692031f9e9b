//! Replaces a cluster's authorities, with the commands of docs/certificates.md.

use crate::harness::{Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

const DATA: &str = "/var/lib/coracle";
const ADMIN: &str = "/etc/coracle/kubeconfig.yaml";

/// A set in the shape that k3s's script gives it: a CA under a new root, which the old CA has signed as well.
const CROSS_SIGN: &str = r"
mkdir -p /run/rotate-ca/tls/etcd; cd /run/rotate-ca/tls; old=/var/lib/coracle/server/tls
printf 'basicConstraints=critical,CA:true\nkeyUsage=critical,digitalSignature,keyCertSign\n' >extensions
request() { openssl req -new -key $1.key -subj /CN=$(echo $1 | tr / -); }
sign() { openssl x509 -req -days 3650 -extfile extensions $*; }
for kind in client server request-header etcd/peer etcd/server; do
  for part in root ca; do openssl ecparam -name prime256v1 -genkey -noout -out $kind-$part.key; done
  request $kind-root | sign -signkey $kind-root.key >root
  request $kind-root | sign -CA $old/$kind-ca.crt -CAkey $old/$kind-ca.key >crossed
  request $kind-ca | sign -CA root -CAkey $kind-root.key | cat - root crossed $old/$kind-ca.crt >$kind-ca.crt
  cat $kind-root.key >>$kind-ca.key
done
openssl genrsa -traditional 2048 | cat - $old/service.key >service.key";

fn whoami(host: &Host<'_>, kubeconfig: &str) -> Result<String, String> {
    host.try_sh(&format!("coracle kubectl --kubeconfig {kubeconfig} auth whoami"))
}

fn await_authorities(of: &Host<'_>, nodes: &[&Host<'_>]) {
    let wanted = of.read(&format!("{DATA}/server/tls/server-ca.crt"));
    for node in nodes {
        eventually(&format!("{} to have the new CA", node.name()), PATIENCE, || {
            (node.read(&format!("{DATA}/agent/server-ca.crt")) == wanted).then_some(()).ok_or("it has another".into())
        });
        node.await_ready();
    }
}

/// Nodes report a moment after they are ready.
fn retire(server: &Host<'_>) {
    eventually("the old CAs to be retired", PATIENCE, || server.try_sh("coracle certificate rotate-ca --retire"));
}

fn await_exec(cluster: &Sandbox) {
    cluster.kubeconfig();
    eventually("exec to work", PATIENCE, || cluster.try_exec("web", "true"));
}

#[test]
fn three_servers_change_authorities_in_turn_and_one_that_was_off_catches_up() {
    let cluster = Sandbox::up("drill-authorities", &["--servers=3", "--agents=1"]);
    let [first, second, third, agent] = ["server-1", "server-2", "server-3", "agent-1"].map(|name| cluster.host(name));
    cluster.load(busybox_image());
    cluster.deploy_web("web", "nodeName: agent-1");
    let containers = cluster.containers();
    first.sh(&format!("cp {ADMIN} /run/old.yaml; coracle kubectl create token default >/run/old.token"));
    let as_pod = || {
        first.try_sh(
            "coracle kubectl --kubeconfig /dev/null --server https://127.0.0.1:6443 --token $(cat /run/old.token) \
             --certificate-authority /var/lib/coracle/server/tls/server-ca.crt auth whoami",
        )
    };
    let leaked = third.read(ADMIN);
    first.write("/run/leaked.yaml", &leaked);

    third.stop();
    first.sh("coracle certificate revoke /run/leaked.yaml");
    first.sh("coracle certificate rotate-ca --generate");
    await_authorities(&first, &[&first, &second, &agent]);
    whoami(&first, "/run/old.yaml").unwrap();
    as_pod().unwrap();
    assert_mentions(&first.try_sh("coracle certificate rotate-ca --retire").unwrap_err(), &["cut off"]);

    third.start_with(&["--no-wait"]);
    await_authorities(&first, &[&third]);
    assert_ne!(third.read(ADMIN), leaked);
    third.write("/run/leaked.yaml", &leaked);
    eventually("the third to refuse", PATIENCE, || holds(&whoami(&third, "/run/leaked.yaml").unwrap_err(), "revoked"));

    retire(&first);
    await_authorities(&first, &[&first, &second, &third, &agent]);
    assert!(whoami(&first, "/run/old.yaml").is_err() && as_pod().is_err());
    await_exec(&cluster);
    assert_eq!(cluster.containers(), containers);
}

#[test]
fn one_server_rotates_its_leaves_takes_a_given_set_and_makes_a_clean_break() {
    let cluster = Sandbox::up("drill-given-ca", &["--agents=1"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let restart_agent_with_full_token = || {
        let token = format!("CORACLE_TOKEN={}", server.read(&format!("{DATA}/server/agent-token")).trim());
        agent.stop();
        agent.start_with(&["--env", &token]);
    };
    restart_agent_with_full_token();
    cluster.load(busybox_image());
    cluster.deploy_web("web", "nodeName: agent-1");
    let containers = cluster.containers();
    server.sh(&format!("cp {ADMIN} /run/old.yaml; cp {DATA}/server/tls/server-ca.crt /run/old-ca.crt"));

    let keys = || server.sh(&format!("cat {DATA}/server/tls/client-admin.key {DATA}/agent/client-kubelet.key"));
    let first_keys = keys();
    server.sh("coracle certificate rotate");
    let second_keys = keys();
    assert!(first_keys.lines().filter(|line| line.len() == 64).all(|line| !second_keys.contains(line)));
    server.stop();
    assert_mentions(&server.sh("coracle certificate rotate --service admin"), &["Start Coracle"]);
    server.start();
    assert_ne!(keys(), second_keys);

    server.sh(CROSS_SIGN);
    server.sh("coracle certificate rotate-ca --path /run/rotate-ca");
    assert_mentions(&server.sh("coracle certificate rotate-ca --path /run/rotate-ca"), &["nothing changes"]);
    await_authorities(&server, &[&server, &agent]);
    whoami(&server, "/run/old.yaml").unwrap();
    server.sh("openssl s_client -connect 127.0.0.1:6443 -CAfile /run/old-ca.crt -verify_return_error </dev/null");
    await_exec(&cluster);

    // The agent still starts with the token of the first CA.
    retire(&server);
    await_authorities(&server, &[&server, &agent]);
    assert!(whoami(&server, "/run/old.yaml").is_err());
    await_exec(&cluster);

    server.sh(&format!("cp {ADMIN} /run/old.yaml"));
    assert_mentions(&server.sh("coracle certificate rotate-ca --generate --force"), &["server/agent-token"]);
    assert!(whoami(&server, "/run/old.yaml").is_err());
    restart_agent_with_full_token();
    await_authorities(&server, &[&server, &agent]);
    await_exec(&cluster);
    assert_eq!(cluster.containers(), containers);
}
