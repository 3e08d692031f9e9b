//! Servers that are not the default one, and hosts that are not ordinary.

use serde_json::json;

use crate::harness::{PATIENCE, Sandbox, assert_mentions, busybox_image, busybox_program, eventually, holds};

#[test]
fn all_mistakes_are_reported_together_and_nothing_is_written() {
    let sandbox = Sandbox::bare("mistakes", &[]);
    let host = sandbox.host("server-1");
    let _squatter = host.spawn(&[busybox_program(), "httpd", "-f", "-p", "6443", "-h", "/etc"]);
    host.await_page("http://127.0.0.1:6443/hostname");
    host.write("/etc/coracle/config.yaml", "node-nmae: x\ncluster-dns: 10.50.0.10\n");
    let refusal = host.try_sh(
        "coracle server --cluster-cidr 10.43.0.0/17 --docker --node-ip 192.0.2.200 --token K10cut \
           --write-kubeconfig /etc/hostname/x --write-kubeconfig-group nobody-at-all --kube-apiserver-arg tls-sni-cert-key=a,b --kube-apiserver-arg secure-port=1",
    );
    let refusal = refusal.unwrap_err();
    let said = refusal.split_once("):\n").unwrap().1;
    assert_mentions(
        said,
        &["node-name", "overlap", "10.50.0.10", "--docker", "192.0.2.200", "K10", "nobody-at-all", "tls-sni-cert-key"],
    );
    assert_mentions(said, &["--write-kubeconfig another place", "secure-port", "port 6443", "busybox (process"]);
    assert_eq!(host.sh("ls -d /var/lib/coracle /etc/rancher /run/coracle /etc/coracle/k* 2>/dev/null || true"), "");
}

#[test]
fn settings_take_effect_on_a_machine_with_only_loopback() {
    let sandbox = Sandbox::bare("custom", &[]);
    let host = sandbox.host("server-1");
    host.sh("ip link delete eth0; mkdir -p /var/lib/coracle/agent/images");
    host.run(&["cp", busybox_image().to_str().unwrap(), "/var/lib/coracle/agent/images"]);
    host.write(
        "/etc/coracle/config.yaml",
        "
https-listen-port: 7443
supervisor-port: 9345
cluster-cidr: 172.20.0.0/16
service-cidr: 172.21.0.0/24
cluster-domain: shop.test
service-node-port-range: 20000-20010
node-name: Till
with-node-id: true
node-label: room=attic
node-taint: till=true:PreferNoSchedule
tls-san: api.shop.test
agent-token: only-for-agents
secrets-encryption: true
write-kubeconfig: /var/lib/out/admin.yaml
write-kubeconfig-mode: 0640
write-kubeconfig-group: daemon
log: /var/log/own.log
kubelet-arg: max-pods=42
kube-apiserver-arg: api-audiences+=shop
kube-controller-manager-arg: node-cidr-mask-size=26
kube-scheduler-arg: secure-port=10359
",
    );
    host.start();
    let kubectl = |words: &str| host.sh(&format!("unset KUBECONFIG; coracle kubectl {words}"));
    let node: serde_json::Value = serde_json::from_str(&kubectl("get nodes -o jsonpath={.items[0]}")).unwrap();
    assert_eq!(node["metadata"]["name"], format!("till-{}", host.read("/etc/rancher/node/id").trim()));
    let facts = [
        &node["metadata"]["labels"]["room"],
        &node["spec"]["taints"][0]["key"],
        &node["spec"]["podCIDR"],
        &node["status"]["capacity"]["pods"],
    ];
    assert_eq!(json!(facts), json!(["attic", "till", "172.20.0.0/26", "42"]));
    assert_mentions(&host.read("/var/log/own.log"), &["no network address", "The cluster is ready"]);
    assert_eq!(
        host.sh("stat -Lc '%a %G' /etc/coracle/kubeconfig.yaml; readlink /etc/coracle/kubeconfig.yaml"),
        "640 daemon\n/var/lib/out/admin.yaml\n"
    );
    assert_mentions(&host.command_line("kube-apiserver").join(" "), &["svc.shop.test,k3s", "--api-audiences=shop"]);

    let curl = "curl -s --cacert /var/lib/coracle/server/tls/server-ca.crt -o /dev/null -w '%{http_code} '";
    let codes = host.sh(&format!(
        "{curl} -u node:only-for-agents --resolve api.shop.test:9345:127.0.0.1 https://api.shop.test:9345/v1-k3s/config
         {curl} https://127.0.0.1:7443/ping; {curl} https://127.0.0.1:10359/healthz; {curl} https://172.21.0.1/version"
    ));
    assert_eq!(codes, "200 401 200 401 ");

    kubectl("run web --image test.local/busybox:1 -- httpd -f -p 8080 -h /etc");
    kubectl("expose pod web --port 8080 --type NodePort");
    let (address, port) = kubectl("get service web -o 'jsonpath={.spec.clusterIP} {.spec.ports[0].nodePort}'")
        .split_once(' ')
        .map(|(a, p)| (a.to_owned(), p.parse().unwrap()))
        .unwrap();
    assert!((20000..=20010).contains(&port));
    assert_eq!(host.await_page(&format!("http://{address}:8080/hostname")), "web\n");
    assert_mentions(&kubectl("exec web -- cat /etc/resolv.conf"), &["svc.shop.test", "nameserver 172.21.0.10"]);

    kubectl("create secret generic card --from-literal=number=very-private-number");
    kubectl("create configmap plain --from-literal=text=quite-public-text");
    let stored = |text: &str| host.try_sh(&format!("grep -qr {text} /var/lib/coracle/server/db")).is_ok();
    assert_eq!(["quite-public-text", "very-private-number", "only-for-agents"].map(stored), [true, false, false]);

    // Without the flag, what was encrypted still reads.
    host.stop();
    host.start_with(&["--", "--secrets-encryption=false"]);
    assert_eq!(kubectl("get secret card -o jsonpath={.data.number} | base64 -d"), "very-private-number");
}

#[test]
fn an_ipv6_only_cluster_runs_pods_and_services() {
    let ranges = ["--server-arg=--cluster-cidr=fd00:42::/56", "--server-arg=--service-cidr=fd00:43::/112"];
    let cluster = Sandbox::up("ipv6", &ranges);
    let host = cluster.host("server-1");
    assert_mentions(&host.sh("ss -Hltn"), &["[::1]:6444", "[::1]:10257"]);
    assert_eq!(
        host.sh("kubectl get endpointslice/kubernetes -o jsonpath={.endpoints[*].addresses[*]}"),
        host.address6().to_string()
    );
    cluster.load(busybox_image());
    host.sh("kubectl run web --image test.local/busybox:1 --port 8080 --expose -- httpd -f -p 8080 -h /etc");
    let address = host.sh("kubectl get service web -o jsonpath={.spec.clusterIP}");
    assert_eq!(host.await_page(&format!("http://[{address}]:8080/hostname")), "web\n");
    host.sh("kubectl exec web -- true");
}

#[test]
fn an_external_etcd_holds_the_cluster_and_its_keys() {
    // Two servers make the sandbox provide etcd; the second host only runs that.
    let sandbox = Sandbox::bare("external", &["--servers=2"]);
    let (host, database) = (sandbox.host("server-1"), sandbox.host("server-2"));
    let (dir, address) = (sandbox.scratch().display(), database.address());
    database.sh(&format!(
        "cd '{dir}'; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
         $new -subj /CN=ca -keyout ca.key -out ca.crt
         $new -subj /CN=etcd -CA ca.crt -CAkey ca.key -keyout etcd.key -out etcd.crt -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:{address}"
    ));
    let url = format!("https://{address}:2379");
    let arguments = [
        "--disable-agent".to_owned(),
        "--disable-scheduler".to_owned(),
        "--disable-controller-manager".to_owned(),
        format!("--datastore-endpoint={url}"),
        format!("--datastore-cafile={dir}/ca.crt"),
        format!("--datastore-certfile={dir}/etcd.crt"),
        format!("--datastore-keyfile={dir}/etcd.key"),
    ];
    host.start_with(&[&["--no-wait", "--"], &arguments.each_ref().map(String::as_str)[..]].concat());
    eventually("the wait's cause", PATIENCE, || {
        holds(&host.status()["waiting"].to_string(), &format!("{url}: Connection refused"))
    });

    let _etcd = database.spawn(&[
        "sh",
        "-c",
        &format!(
            "cd '{dir}'; exec etcd --data-dir /var/lib/etcd --listen-client-urls {url} --advertise-client-urls {url} \
           --client-cert-auth --trusted-ca-file ca.crt --cert-file etcd.crt --key-file etcd.key"
        ),
    ]);
    host.await_ready();
    assert_eq!(host.status()["processes"].as_array().unwrap().len(), 1);
    sandbox.kubectl(&["create", "configmap", "kept"]);
    let kubeconfig = sandbox.kubeconfig();

    let apiserver = host.process("kube-apiserver")["pid"].clone();
    host.sh(&format!("kill -STOP {apiserver}"));
    eventually("status to notice", PATIENCE, || holds(&host.status()["waiting"].to_string(), "it does not answer"));
    host.sh(&format!("kill -CONT {apiserver}"));
    host.await_ready();

    host.stop();
    host.sh("rm -r /var/lib/coracle");
    let stranger = host.try_sh(&format!("coracle server --token other {}", arguments.join(" "))).unwrap_err();
    assert_mentions(&stranger, &["made with another token"]);
    host.start();
    host.run(&["kubectl", "--kubeconfig", kubeconfig.to_str().unwrap(), "get", "configmap/kept"]);
}

#[test]
fn a_child_that_cannot_start_is_explained_and_the_server_stays_up() {
    let sandbox = Sandbox::bare("badarg", &[]);
    let host = sandbox.host("server-1");
    let failure = host.try_start(&["--", "--disable-agent", "--kube-apiserver-arg=no-such-flag=1"]).unwrap_err();
    assert_mentions(&failure, &["Failing: kube-apiserver exited", "unknown flag: --no-such-flag"]);
    assert_eq!(host.sh("curl -sk https://127.0.0.1:6443/ping"), "pong");
    assert_eq!(host.status()["ready"], false);
    host.stop();
}

#[test]
fn completion_and_version_need_no_cluster() {
    assert_mentions(&crate::harness::coracle(&["--version"]), &["coracle 0.", "1.34."]);
    assert_mentions(&crate::harness::coracle(&["completion", "bash"]), &["--cluster-cidr", "killall"]);
}
