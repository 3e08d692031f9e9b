//! A server that is set up by the files in docs/hardening.md, which hold the settings of k3s's CIS guide.

use serde_json::{Value, json};

use crate::harness::{
    BUSYBOX, Background, CORACLE, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually,
};

const PAGE: &str = include_str!("../../docs/hardening.md");
const SERVER: &str = "/var/lib/rancher/k3s/server";
/// The gateway, kube-apiserver, the kubelet, the controller manager and the scheduler.
const PORTS: [u16; 5] = [6443, 6444, 10250, 10257, 10259];

const APP: &str = "
apiVersion: v1
kind: Pod
metadata: {name: web, labels: {app: web}}
spec:
  terminationGracePeriodSeconds: 0
  securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: site, emptyDir: {}}]
  containers:
  - name: web
    image: IMAGE
    command: [sh, -c, 'echo hello >/site/index.html; exec httpd -f -p 8080 -h /site']
    volumeMounts: [{name: site, mountPath: /site}]
    securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {selector: {app: web}, ports: [{port: 8080}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: web}
spec: {defaultBackend: {service: {name: web, port: {number: 8080}}}}
";

/// Writes the block of the page that starts with a comment which names this file.
fn write_from_page(host: &Host, name: &str) {
    let blocks = PAGE.split("```").filter_map(|block| block.split_once("\n# ")?.1.split_once('\n'));
    let mut named = blocks.filter(|(path, _)| path.starts_with('/') && path.ends_with(name));
    let (path, text) = named.next().unwrap_or_else(|| panic!("the page has no {name}"));
    host.write(path, text);
}

fn k3s(host: &Host, line: &str) -> Result<String, String> {
    host.try_sh(&format!("unset KUBECONFIG; /var/lib/k3s {line}"))
}

fn start(host: &Host) -> Background {
    let server = host.spawn(&["sh", "-c", "echo $$ >/run/server.pid; exec /var/lib/k3s server"]);
    eventually("the server", PATIENCE * 2, || k3s(host, "status").map_err(|said| said + &server.output()));
    server
}

/// The ports at which a client with these options of `openssl s_client` agrees on a cipher.
fn accepting(host: &Host, ports: &[u16], options: &str) -> Vec<u16> {
    let accepts = |port: &u16| {
        let said = host.sh(&format!("openssl s_client -connect 127.0.0.1:{port} {options} 2>&1 </dev/null || true"));
        assert_mentions(&said, &["CONNECTED", "Cipher is "]);
        !said.contains("Cipher is (NONE)")
    };
    ports.iter().copied().filter(accepts).collect()
}

#[test]
fn the_settings_of_the_cis_guide_work_as_written() {
    let sandbox = Sandbox::bare("hardening", &[]);
    let host = sandbox.host("server-1");
    host.run(&["ln", "-s", CORACLE, "/var/lib/k3s"]);
    for name in ["90-kubelet.conf", "config.yaml", "psa.yaml", "audit.yaml", "policies.yaml"] {
        write_from_page(&host, name);
    }
    // A host has stand-ins for these; the machine's own are never written.
    let set = r#"while IFS== read name value; do file=/proc/sys/$(echo $name | tr . /)
        grep -q " $file " /proc/self/mountinfo; echo $value >$file; done"#;
    host.sh(&format!("echo kernel.panic=0 | {set}"));
    assert_mentions(&k3s(&host, "server").unwrap_err(), &["--protect-kernel-defaults: kernel.panic is 0"]);
    host.sh(&format!("{set} </etc/sysctl.d/90-kubelet.conf"));
    let mut server = start(&host);

    admission_and_policies_hold(&host);
    secrets_are_encrypted_and_audited(&host);
    let open = host.sh(&format!(
        "cd {SERVER}; find tls cred token logs ../agent/*.* /etc/rancher/k3s/k3s.yaml /etc/rancher/node/password \
         -type f -perm /077; find logs db -maxdepth 0 -perm /077"
    ));
    assert_eq!(open, "");
    assert!(host.command_line("kube-controller-manager").contains(&"--terminated-pod-gc-threshold=100".into()));
    let kubelet = k3s(&host, "kubectl get --raw /api/v1/nodes/server-1/proxy/configz").unwrap();
    assert_mentions(&kubelet, &[r#""protectKernelDefaults":true"#, r#""streamingConnectionIdleTimeout":"5m0s""#]);
    assert_eq!(accepting(&host, &PORTS, "-tls1_2 -cipher ECDHE+AES128+AESGCM"), PORTS);
    assert_eq!(accepting(&host, &PORTS, "-tls1_2 -cipher ALL:!AESGCM:!CHACHA20"), [0; 0]);

    host.sh("kill $(cat /run/server.pid)");
    server.wait();
    write_from_page(&host, "tls.yaml");
    host.sh(&format!("chmod -R 600 {SERVER}/tls/*.crt"));
    let _server = start(&host);
    eventually("every listener", PATIENCE, || host.try_sh("for port in 10257 10259; do ss -ltn | grep :$port; done"));
    assert_eq!(accepting(&host, &PORTS, "-tls1_3"), PORTS);
    assert_eq!(accepting(&host, &PORTS, "-tls1_2 -cipher ECDHE+AES128+AESGCM"), [6443, 6444]);
    assert_eq!(accepting(&host, &PORTS, "-tls1_2 -cipher ECDHE+AES256+AESGCM"), [0; 0]);
}

fn admission_and_policies_hold(host: &Host) {
    k3s(host, &format!("ctr images import {}", busybox_image().display())).unwrap();
    host.write("/var/lib/app.yaml", APP.replace("IMAGE", BUSYBOX));
    eventually("the policies", PATIENCE, || k3s(host, "kubectl get networkpolicy default-deny"));
    eventually("the default account", PATIENCE, || k3s(host, "kubectl apply -f /var/lib/app.yaml"));
    let refusal = k3s(host, &format!("kubectl run as-root --image {BUSYBOX}")).unwrap_err();
    assert_mentions(&refusal, &["violates PodSecurity \"restricted:latest\""]);
    let metrics =
        "kubectl get --raw /metrics | grep 'controller_admission_duration_seconds_count.name=.EventRateLimit'";
    eventually("an Event to be counted", PATIENCE, || k3s(host, metrics));

    let in_pod = |line: &str| k3s(host, &format!("kubectl exec web -- {line}"));
    eventually("DNS", PATIENCE, || in_pod("nslookup -type=a web.default.svc.cluster.local"));
    assert_eq!(host.await_page(&format!("http://{}/", host.address())), "hello\n");
    eventually("the metrics API", PATIENCE, || k3s(host, "kubectl top node server-1"));
    // The ingress answers there, but no rule lets the pod out to it.
    let blocked = in_pod(&format!("timeout 1 wget -qO- http://{}/", host.address())).unwrap_err();
    assert!(!blocked.contains("not found"), "{blocked}");
}

fn secrets_are_encrypted_and_audited(host: &Host) {
    let url = format!("https://{}:6443", host.address());
    k3s(host, &format!("kubectl --server {url} create secret generic audited --from-literal=a=in-the-clear")).unwrap();
    let stored = host.sh(&format!("cat {SERVER}/db/state.db* | grep -aoE 'k8s:enc:aescbc|in-the-clear' | sort -u"));
    assert_eq!(stored, "k8s:enc:aescbc\n");
    let find = format!("grep '\"name\":\"audited\"' {SERVER}/logs/audit.log | grep -m1 ResponseComplete");
    let event: Value = serde_json::from_str(&eventually("the audit log", PATIENCE, || host.try_sh(&find))).unwrap();
    assert_eq!((&event["user"]["username"], &event["sourceIPs"][0]), (&json!("system:admin"), &json!(host.address())));
}
