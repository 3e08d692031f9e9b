//! Machines that join, fail to join, and come back.

use std::time::Duration;

use crate::harness::{
    BUSYBOX, Host, PATIENCE, Sandbox, Upstream, assert_mentions, busybox_image, busybox_program, eventually,
    fake_clock, holds, shared,
};

fn url(server: &Host) -> String {
    format!("https://{}:6443", server.address())
}

fn strs(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

/// Runs an agent until it says `text`, and returns all that it said.
fn complaint(host: &Host, prefix: &[&str], server: &str, token: &str, text: &str) -> String {
    let agent = host.spawn(&[&["env"], prefix, &["coracle", "agent", "--server", server, "--token", token]].concat());
    agent.await_output(text);
    agent.signal(rustix::process::Signal::TERM);
    let output = agent.output();
    assert!(!output.contains(token.rsplit([':', '.']).next().unwrap()), "the secret is in {output}");
    { agent }.wait();
    output
}

#[test]
fn each_reason_for_a_failed_join_has_its_own_message() {
    let (server, outside) = (shared().host("server-1"), Sandbox::bare("refused", &[]));
    let (host, server_url) = (outside.host("server-1"), url(&server));
    let token = server.read("/var/lib/coracle/server/token").trim().to_owned();
    let hash = token.split_once("::").unwrap().0;

    complaint(&host, &[], &server_url, &format!("{hash}::node:mistyped"), "rejects the token's password");
    let expired = server.sh("coracle token create --ttl 1s; sleep 2");
    complaint(&host, &[], &server_url, expired.trim(), "has expired or was deleted");
    let closed = format!("https://{}:1", server.address());
    assert_mentions(
        &complaint(&host, &[], &closed, &token, "cannot reach"),
        &["Connection refused", "its port is open"],
    );
    let clock = fake_clock("/run/clock");
    let variables: Vec<&str> = clock.iter().map(|option| option.trim_start_matches("--env=")).collect();
    for (skew, verdict) in [("-30d", "is not valid yet"), ("+800d", "has expired")] {
        host.write("/run/clock", skew);
        assert_mentions(&complaint(&host, &variables, &server_url, &token, verdict), &["clock", "NTP"]);
    }
    // Without a hash, the CA that the node already has is the only one.
    host.write("/var/lib/other/agent/server-ca.crt", server.read("/var/lib/coracle/server/tls/client-ca.crt"));
    complaint(
        &host,
        &["CORACLE_DATA_DIR=/var/lib/other"],
        &server_url,
        "bare-password",
        "not from a CA that this node trusts",
    );
    let timed_out = host
        .try_sh(&format!("coracle agent --server {closed},{closed}1,ftp://x --token abc --join-timeout 1s"))
        .unwrap_err();
    assert_mentions(
        &timed_out,
        &["entry 3 is skipped", "gave up joining", ":1 (Connection refused", ":11 (Connection refused"],
    );
    assert_eq!(host.sh("ls /var/lib/coracle/agent | grep crt || true"), "");
}

#[test]
fn a_wrong_ca_hash_ends_the_join_before_any_credential_is_sent() {
    let sandbox = Sandbox::bare("impostor", &[]);
    let host = sandbox.host("server-1");
    // It answers with its own CA, and prints whatever it is sent.
    let impostor = host.spawn(&["sh", "-ec", r#"
        cd /run; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=impostor -keyout key -out ca 2>/dev/null
        mkfifo reply; touch heard
        (until grep -q GET heard; do sleep 0.1; done; printf 'HTTP/1.1 200 OK\r\nContent-Length: %s\r\n\r\n' "$(wc -c <ca)"; cat ca; sleep 600) >reply &
        openssl s_server -accept 127.0.0.1:7443 -key key -cert ca <reply | tee heard"#]);
    impostor.await_output("ACCEPT");
    let token = format!("K10{}::node:never-sent", "a".repeat(64));
    let refusal =
        host.try_run(&["coracle", "agent", "--server", "https://127.0.0.1:7443", "--token", &token]).unwrap_err();
    assert_mentions(&refusal, &["does not match the hash in the token"]);
    let heard = impostor.output().to_lowercase();
    assert!(
        heard.matches("get /").count() == 1 && heard.contains("get /cacerts") && !heard.contains("authorization"),
        "{heard}"
    );
}

#[test]
fn a_crowd_of_joins_is_queued_or_turned_away_while_the_api_answers() {
    let host = shared().host("server-1");
    let crowd = host.spawn(&["sh", "-ec", r#"
        cd /var/lib/coracle/server; password=$(cut -d: -f4 token)
        for n in $(seq 200); do
          printf 'next\nurl https://127.0.0.1:6443/v1-k3s/client-kubelet.crt\ncacert tls/server-ca.crt\nuser "node:%s"\n' "$password"
          printf 'header "K3s-Node-Name: crowd-%s"\nheader "K3s-Node-Password: p"\noutput /dev/null\nwrite-out "%%{http_code}\\n"\n' "$n"
        done | tail -n +2 | curl -s --no-progress-meter --parallel --parallel-max 200 --config - || true; echo done"#]);
    // Hashing gives way to all other work on the machine.
    eventually("the crowd", 3 * PATIENCE, || {
        host.sh("kubectl get --raw /readyz --request-timeout 30s; [ $(cat /proc/[0-9]*/task/*/comm 2>/dev/null | grep -c node-password) -le 2 ]");
        holds(&crowd.output(), "done")
    });
    let codes = crowd.output();
    // On a loaded machine a few of so many handshakes pass the gateway's time limit.
    let [served, deferred, dropped] = ["200\n", "503\n", "000\n"].map(|code| codes.matches(code).count());
    assert!(served >= 40 && dropped <= 50 && served + deferred + dropped == 200, "{codes}");
}

/// One agent's whole life, behind a proxy that it must not use.
#[test]
fn an_agent_joins_restarts_alone_expires_and_is_reinstalled() {
    let cluster = Sandbox::bare("agent", &["--agents=1"]);
    let (server, agent) = (cluster.host("server-1"), cluster.host("agent-1"));
    let record = "head -n 1 >>/run/proxied";
    let proxies = [&server, &agent]
        .map(|host| host.spawn(&[busybox_program(), "nc", "-ll", "-p", "3128", "-e", "sh", "-c", record]));
    let proxy = ["--env=HTTPS_PROXY=http://127.0.0.1:3128", "--env=HTTP_PROXY=http://127.0.0.1:3128"];
    server.start_with(&proxy);
    agent.write("/etc/token", format!("  {}\r\n\r\n", server.sh("coracle token create").trim()));
    let arguments = ["--", "--token-file=/etc/token", "--node-label=room=attic", "--node-external-ip=192.0.2.50"];
    agent.start_with(&[&proxy[..], &arguments].concat());
    assert_mentions(&agent.read("/var/lib/coracle/agent/kubelet.kubeconfig"), &["server: https://127.0.0.1:6444"]);
    assert_eq!(
        cluster.field("node/agent-1", r".metadata.labels.room} {.metadata.annotations.k3s\.io/external-ip"),
        "attic 192.0.2.50"
    );
    cluster.load(busybox_image());
    cluster.deploy_web("web", "nodeName: agent-1");
    cluster.exec("web", "true");
    assert_mentions(&cluster.kubectl(&["logs", "deployment/web"]), &["serving web"]);
    let as_controller = "kubectl --kubeconfig /var/lib/coracle/agent/k3scontroller.kubeconfig get secrets -A";
    assert_mentions(&agent.try_sh(as_controller).unwrap_err(), &["Forbidden"]);

    // Only what is outside the cluster goes to the proxy, which also shows that it records.
    cluster.kubectl(&[
        "run",
        "pulled",
        "--image=registry.example.test/x:1",
        r#"--overrides={"spec":{"nodeName":"agent-1"}}"#,
    ]);
    eventually("the pull", PATIENCE, || agent.try_sh("grep registry.example.test /run/proxied"));
    cluster.kubectl(&["delete", "pod/pulled", "--force"]);
    for host in [&server, &agent] {
        assert_eq!(host.sh("touch /run/proxied; grep -v registry.example.test /run/proxied || true"), "");
    }
    drop(proxies);

    starts_its_pods_while_no_server_answers(&cluster, &server, &agent);
    returns_after_its_certificates_expired(&cluster, &server, &agent);
    is_told_what_to_do_after_a_reinstall(&cluster, &agent);
}

fn starts_its_pods_while_no_server_answers(cluster: &Sandbox, server: &Host, agent: &Host) {
    let pod = format!(
        "apiVersion: v1\nkind: Pod\nmetadata: {{name: till}}\nspec: {{containers: [{{name: c, image: '{BUSYBOX}', command: [sleep, '7777']}}]}}"
    );
    agent.write("/var/lib/coracle/agent/pod-manifests/till.yaml", pod);
    agent.kill();
    server.cut();
    agent.start_with(&["--no-wait"]);
    eventually("the static pod", PATIENCE, || agent.try_sh("pgrep -fx 'sleep 7777'"));
    agent.await_word("a server to admit this node");
    server.heal();
    agent.await_ready();
    eventually("exec", PATIENCE, || cluster.try_exec("web", "true"));
    // exec works before the kubelet has reported the containers that it made after the reboot.
    let web = format!("pod/{}", cluster.pod_of("web"));
    for (pod, field) in [(web.as_str(), "restartCount}=1"), (&web, "ready}=true"), ("pod/till-agent-1", "ready}=true")]
    {
        let condition = format!("--for=jsonpath={{.status.containerStatuses[0].{field}");
        eventually(pod, PATIENCE, || cluster.try_kubectl(&["wait", pod, &condition]));
    }
}

fn returns_after_its_certificates_expired(cluster: &Sandbox, server: &Host, agent: &Host) {
    let containers = cluster.containers();
    agent.stop();
    for (leaf, ca) in [
        ("serving-kubelet", "server"),
        ("client-kubelet", "client"),
        ("client-kube-proxy", "client"),
        ("client-k3s-controller", "client"),
    ] {
        let path = format!("/var/lib/coracle/agent/{leaf}.crt");
        let request =
            format!("openssl x509 -in {path} -x509toreq -key {} -copy_extensions copy", path.replace(".crt", ".key"));
        server.write("/run/request", agent.sh(&request));
        agent.write(
            &path,
            server.sh(&format!(
                "cd /var/lib/coracle/server/tls; openssl x509 -req -in /run/request -copy_extensions copy -CA {ca}-ca.crt -CAkey {ca}-ca.key -days 0"
            )),
        );
    }
    let each = "for leaf in /var/lib/coracle/agent/*-kube*.crt /var/lib/coracle/agent/*controller.crt; do";
    eventually("their end", PATIENCE, || {
        agent.try_sh(&format!("{each} if openssl x509 -checkend 0 -in $leaf; then exit 1; fi; done"))
    });
    // It comes up before its server does, so its programs start on the expired ones.
    server.cut();
    agent.start_with(&["--no-wait"]);
    eventually("the kubelet", PATIENCE, || holds(&agent.process("kubelet").to_string(), "running"));
    server.heal();
    agent.await_ready();
    agent.sh(&format!("{each} openssl x509 -checkend 86400 -in $leaf; done"));
    eventually("exec", PATIENCE, || cluster.try_exec("web", "true"));
    assert_eq!(cluster.containers(), containers);
}

fn is_told_what_to_do_after_a_reinstall(cluster: &Sandbox, agent: &Host) {
    let reinstall = || {
        agent.sh("coracle killall; rm -rf /var/lib/coracle/agent/*.* /etc/rancher");
        eventually("the sandbox to notice", PATIENCE, || {
            agent.coracle_pid().map_or(Ok(()), |pid| Err(pid.to_string()))
        });
    };
    let joins_by_itself = || {
        eventually("its certificate", Duration::from_secs(10), || {
            agent.try_sh("ls /var/lib/coracle/agent/client-kubelet.crt")
        })
    };
    reinstall();
    // Its kubelet cannot start, so this join never gets as far as a Node.
    agent.start_with(&["--no-wait", "--", "--token-file=/etc/token", "--kubelet-arg=no-such-flag"]);
    agent.await_word("run `kubectl delete node agent-1`");
    cluster.kubectl(&["delete", "node/agent-1"]);
    joins_by_itself();

    agent.await_word("unknown flag: --no-such-flag");
    reinstall();
    agent.start_with(&["--no-wait", "--", "--token-file=/etc/token"]);
    joins_by_itself();
    agent.await_ready();

    cluster.kubectl(&["delete", "node/agent-1"]);
    agent.await_word("its Node was deleted; restart Coracle");
}

#[test]
fn the_race_finds_the_one_plain_control_plane_that_works() {
    let sandbox = Sandbox::bare("race", &["--agents=1"]);
    let (host, agent) = (sandbox.host("server-1"), sandbox.host("agent-1"));
    let mut upstream = Upstream::start(&host);
    upstream.add_apiserver(6003, "--runtime-config certificates.k8s.io/v1=false");
    let _hanging = host.spawn(&[busybox_program(), "nc", "-ll", "-p", "6001", "-e", "sleep", "600"]);
    // The cluster's CA is not the first in the file.
    let other = agent
        .sh("openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=other -keyout /dev/null");
    agent.write("/etc/cas.pem", other + &std::fs::read_to_string(upstream.ca_file()).unwrap());
    agent.sh("mkdir -p /var/lib/coracle/agent/images");
    agent.run(&["cp", busybox_image().to_str().unwrap(), "/var/lib/coracle/agent/images"]);
    let arguments = |ports: &[u16]| {
        let servers: Vec<String> = ports.iter().map(|port| format!("https://{}:{port}", host.address())).collect();
        vec![
            format!("--server={}", servers.join(",")),
            format!("--token={}", Upstream::BOOTSTRAP_TOKEN),
            "--server-ca-file=/etc/cas.pem".into(),
        ]
    };

    let gave_up = agent
        .try_run(&[&["coracle", "agent", "--join-timeout=8s"], &strs(&arguments(&[6001, 6002, 6003]))[..]].concat());
    let expected = [":6001 has not answered", ":6002 (Connection refused", ":6003 does not serve the certificates API"];
    assert_mentions(&gave_up.unwrap_err(), &expected);

    agent.start_with(&[&["--"], &strs(&arguments(&[6001, 6002, 6003, 6443]))[..]].concat());
    assert!(!agent.logs().contains("no answer in"), "the join waited for the endpoint that hangs");
    assert_mentions(&upstream.sh("kubectl get csr --no-headers"), &["system:bootstrap:plain1", "Approved,Issued"]);
    let running: Vec<_> =
        agent.status()["processes"].as_array().unwrap().iter().map(|child| child["name"].clone()).collect();
    assert_eq!(running, ["containerd", "kubelet"]);
    let spec = r#"{"spec":{"nodeName":"agent-1","hostNetwork":true,"automountServiceAccountToken":false}}"#;
    upstream.sh(&format!("kubectl run here --image {BUSYBOX} --overrides '{spec}' -- sleep 999; kubectl wait pod/here --for=condition=Ready --timeout=180s"));
    assert_eq!(upstream.sh("kubectl exec here -- hostname"), "agent-1\n");
}

#[test]
fn a_stock_kubelet_joins_with_a_bootstrap_token_under_a_free_name() {
    let cluster = Sandbox::bare("stock", &["--agents=1"]);
    let (server, host) = (cluster.host("server-1"), cluster.host("agent-1"));
    server.start();
    let token = server.sh("coracle token create");
    host.write("/etc/server-ca.crt", server.read("/var/lib/coracle/server/tls/server-ca.crt"));
    host.write("/etc/client-ca.crt", server.read("/var/lib/coracle/server/tls/client-ca.crt"));
    host.write(
        "/etc/containerd.toml",
        "version = 2\n[plugins.'io.containerd.grpc.v1.cri']\nsandbox_image = 'test.local/pause:1'\n\
             restrict_oom_score_adj = true\ndisable_hugetlb_controller = true",
    );
    host.write(
        "/etc/kubelet.yaml",
        "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nfailSwapOn: false\nserverTLSBootstrap: true\n\
         authentication: {x509: {clientCAFile: /etc/client-ca.crt}}\nevictionHard: {nodefs.available: 1%}\nimageGCHighThresholdPercent: 100",
    );
    let _containerd = host.spawn(&["containerd", "--config", "/etc/containerd.toml"]);
    let pause = cluster.scratch().join("pause.tar");
    let name = server.sh("coracle ctr images list -q | grep pause");
    server.run(&["coracle", "ctr", "images", "export", pause.to_str().unwrap(), name.trim()]);
    eventually("containerd", PATIENCE, || host.try_sh("ctr version"));
    host.sh(&format!(
        "ctr -n k8s.io images import '{}'; ctr -n k8s.io images import '{}'; ctr -n k8s.io images tag {} test.local/pause:1
         export KUBECONFIG=/etc/bootstrap.conf
         kubectl config set-cluster c --server {} --certificate-authority /etc/server-ca.crt; kubectl config set-credentials u --token {}
         kubectl config set-context c --cluster c --user u; kubectl config use-context c",
        busybox_image().display(),
        pause.display(),
        name.trim(),
        url(&server),
        token.trim().split_once("::").unwrap().1,
    ));
    let kubelet = |name: &str| {
        let files = format!(
            "--config /etc/kubelet.yaml --bootstrap-kubeconfig /etc/bootstrap.conf --kubeconfig /run/{name}.conf --cert-dir /run/{name}"
        );
        host.spawn(&[
            "sh",
            "-c",
            &format!(
                "echo $$ >/run/kubelet.pid; exec kubelet {files} --node-ip {} --hostname-override {name}",
                host.address()
            ),
        ])
    };

    let _thief = kubelet("server-1");
    server.await_word("kubelets ask for names that other machines have: server-1");
    host.sh("kill -9 $(cat /run/kubelet.pid)");
    assert!(!cluster.kubectl(&["get", "csr"]).contains("Approved"));

    let _kubelet = kubelet("stock");
    let serving = [
        "get",
        "csr",
        "--field-selector=spec.signerName=kubernetes.io/kubelet-serving",
        "-o",
        "jsonpath={.items[0].metadata.name}",
    ];
    let request = eventually("its serving request", PATIENCE, || cluster.try_kubectl(&serving));
    let spec = r#"--overrides={"spec":{"nodeName":"stock","hostNetwork":true}}"#;
    cluster.kubectl(&["run", "there", "--image", BUSYBOX, spec, "--", "sh", "-c", "echo hello; exec sleep 999"]);
    cluster.kubectl(&["wait", "pod/there", "--for=condition=Ready", "--timeout=180s"]);
    assert_mentions(&cluster.try_kubectl(&["logs", "there"]).unwrap_err(), &["tls"]);
    cluster.kubectl(&["certificate", "approve", &request]);
    eventually("its log", PATIENCE, || holds(&cluster.try_kubectl(&["logs", "there"])?, "hello"));
    assert_eq!(cluster.kubectl(&["exec", "there", "--", "hostname"]), "agent-1\n");

    // It has no node password, and its name is safe from those who bring one.
    let claim =
        "-u node:$(cut -d: -f4 /var/lib/coracle/server/token) -H 'K3s-Node-Name: stock' -H 'K3s-Node-Password: p'";
    assert_mentions(
        &server.sh(&format!("curl -sk {claim} https://127.0.0.1:6443/v1-k3s/client-kubelet.crt")),
        &["another machine"],
    );
}
