//! Certificates and the clock.

use std::time::{Duration, Instant};

use crate::harness::{PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, holds};

#[test]
fn a_cluster_outlives_two_lifetimes_of_its_certificates() {
    let cluster = Sandbox::idling("renewal", &["--server-arg=--certificate-lifetime=2m"]);
    let (host, began) = (cluster.host("server-1"), Instant::now());
    cluster.load(busybox_image());
    cluster.deploy_web("before", "");
    let (containers, first_kubeconfig) = (cluster.containers(), cluster.scratch().join("first"));
    std::fs::copy(cluster.kubeconfig(), &first_kubeconfig).unwrap();

    // Time itself is under test here. Reading the log keeps kube-apiserver's connection to the kubelet in use.
    while began.elapsed() < Duration::from_secs(245) {
        // A renewal closes that connection, and may catch a request on it.
        eventually("the log", Duration::from_secs(20), || cluster.try_kubectl(&["logs", "deployment/before"]));
        std::thread::sleep(Duration::from_secs(5));
    }
    assert!(cluster.try_kubectl(&["--kubeconfig", first_kubeconfig.to_str().unwrap(), "get", "nodes"]).is_err());
    assert_eq!(cluster.containers(), containers);
    cluster.deploy_web("after", "");
    host.await_page(&format!("http://{}", cluster.service_host("after")));
    eventually("exec", Duration::from_secs(20), || host.try_sh("coracle kubectl exec deployment/after -- true"));
    assert_mentions(&cluster.kubectl(&["get", "node/server-1"]), &[" Ready "]);
    assert!(!cluster.kubectl(&["get", "events", "-A"]).contains("NodeNotReady"));

    host.sh("cd /var/lib/coracle; for leaf in $(find server/tls agent/*.crt -name '*.crt'); do openssl x509 -checkend 10 -in $leaf; done");
    let refused = host
        .sh("cd /var/lib/coracle/logs; grep -E 'Unauthorized|provide credentials' kubelet.log kube-[cps]*.log || true");
    assert_eq!(refused, "", "no client was ever turned away");
    assert!(
        host.status()["processes"].as_array().unwrap().iter().all(|child| child["restarts"] == 0),
        "{}",
        host.status()
    );
}

#[test]
fn no_authority_is_made_until_the_clock_is_set() {
    let sandbox = Sandbox::bare("clock", &["--server-arg=--disable-agent"]);
    let host = sandbox.host("server-1");
    host.write("/run/clock", "@1999-12-31 00:00:00\n");
    let options = crate::harness::fake_clock("/run/clock");
    host.start_with(&[&["--no-wait"], &options.iter().map(String::as_str).collect::<Vec<_>>()[..]].concat());
    eventually("the reason", PATIENCE, || holds(&host.status()["waiting"].to_string(), "it reads 1999-12-31"));
    assert_mentions(&host.logs(), &["Waiting for the clock to be set", "NTP"]);
    assert_eq!(host.sh("ls /var/lib/coracle/server/tls"), "");
    host.sh("echo +0 >/run/clock.new; mv /run/clock.new /run/clock");
    host.await_ready();
    host.sh("openssl x509 -checkend 300000000 -in /var/lib/coracle/server/tls/server-ca.crt");
}
