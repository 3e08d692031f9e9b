//! The process that serves Ingress routes, with real pods behind it.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::harness::{BUSYBOX, Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually};
use crate::world::{disturb, world};

/// A Deployment on agent-1, which has no pause before it stops, behind an Ingress for `NAME.test`.
struct Site<'a> {
    cluster: &'a Sandbox,
    name: &'static str,
}

impl<'a> Site<'a> {
    fn deploy(cluster: &'a Sandbox, name: &'static str, replicas: u8) -> Self {
        cluster.load(busybox_image());
        cluster.apply(&format!(
            "
{{apiVersion: v1, kind: Namespace, metadata: {{name: {name}}}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{name: web, namespace: {name}}}
spec:
  replicas: {replicas}
  strategy: {{rollingUpdate: {{maxSurge: 100%, maxUnavailable: 0}}}}
  selector: {{matchLabels: {{app: web}}}}
  template:
    metadata: {{labels: {{app: web}}}}
    spec:
      nodeName: agent-1
      terminationGracePeriodSeconds: 2
      containers:
      - name: web
        image: {BUSYBOX}
        command: [sh, -c, 'hostname >/tmp/index.html; exec httpd -f -p 8080 -h /tmp']
        readinessProbe: {{tcpSocket: {{port: 8080}}, periodSeconds: 1, timeoutSeconds: 30}}
---
apiVersion: v1
kind: Service
metadata: {{name: web, namespace: {name}}}
spec: {{selector: {{app: web}}, ports: [{{port: 80, targetPort: 8080}}]}}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{name: web, namespace: {name}}}
spec:
  ingressClassName: coracle
  rules:
  - host: {name}.test
    http: {{paths: [{{path: /, pathType: Prefix, backend: {{service: {{name: web, port: {{number: 80}}}}}}}}]}}
"
        ));
        let site = Self { cluster, name };
        site.kubectl(&["rollout", "status", "deployment/web", "--timeout=180s"]);
        site
    }

    fn kubectl(&self, arguments: &[&str]) -> String {
        self.cluster.kubectl(&[&["-n", self.name], arguments].concat())
    }

    /// The name of the pod that answered.
    fn ask(&self, node: Ipv4Addr) -> Result<String, String> {
        let mut answer = String::new();
        let asked = TcpStream::connect((node, 80)).and_then(|mut tcp| {
            tcp.set_read_timeout(Some(PATIENCE))?;
            tcp.write_all(format!("GET / HTTP/1.0\r\nHost: {}.test\r\n\r\n", self.name).as_bytes())?;
            tcp.read_to_string(&mut answer)
        });
        match answer.split_once("\r\n\r\nweb-") {
            Some((_, pod)) if asked.is_ok() => Ok(pod.trim().to_owned()),
            _ => Err(format!("{asked:?}: {answer}")),
        }
    }

    /// Asks `node` from server-1 without a break while `happening` runs, and fails at the first request that does.
    /// Returns the pods that answered.
    fn under_load(&self, node: &Host<'_>, happening: impl FnOnce()) -> BTreeSet<String> {
        struct Done<'a>(&'a AtomicBool);
        impl Drop for Done<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let (net, node, done) = (self.cluster.host("server-1").net(), node.address(), AtomicBool::new(false));
        net.enter(|| eventually("the route", PATIENCE, || self.ask(node)));
        let load = || {
            net.join();
            let mut pods = BTreeSet::new();
            while !done.load(Relaxed) {
                pods.insert(self.ask(node).unwrap());
                std::thread::sleep(Duration::from_millis(10));
            }
            pods
        };
        std::thread::scope(|scope| {
            let (callers, done) = ([scope.spawn(load), scope.spawn(load)], Done(&done));
            happening();
            drop(done);
            callers.into_iter().flat_map(|caller| caller.join().unwrap()).collect()
        })
    }
}

impl Drop for Site<'_> {
    fn drop(&mut self) {
        let _ = self.cluster.try_kubectl(&["-n", self.name, "delete", "ingress/web", "deployment/web", "--wait=false"]);
    }
}

#[test]
fn a_rolling_update_under_load_drops_no_request() {
    let cluster = world();
    let site = Site::deploy(&cluster, "rolling", 2);
    let old = site.kubectl(&["get", "pods", "-o", "name"]);
    let pods = site.under_load(&cluster.host("agent-2"), || {
        site.kubectl(&["rollout", "restart", "deployment/web"]);
        site.kubectl(&[vec!["wait", "--for=delete", "--timeout=180s"], old.lines().collect()].concat());
    });
    assert_eq!(pods.len(), 4, "{pods:?}");
}

#[test]
fn the_router_has_no_privilege_and_serves_while_coracle_is_stopped() {
    let cluster = disturb();
    let (site, node) = (Site::deploy(&cluster, "outliving", 1), cluster.host("agent-2"));
    site.under_load(&node, || {
        let pid = node.process("ingress")["pid"].as_u64().unwrap();
        let rights = ["Uid:\t65534\t65534\t65534", "Gid:\t65533\t65533\t65533", "CapPrm:\t0000000000000000"];
        assert_mentions(&node.read(&format!("/proc/{pid}/status")), &[&rights[..], &["NoNewPrivs:\t1"]].concat());
        node.stop();
        let address = node.address();
        cluster.host("server-1").net().enter(|| site.ask(address)).unwrap();
        node.start();
        // The same process hears of a change, so it was adopted.
        let rule = r#"{"host": "outliving2.test", "http": {"paths": [{"path": "/", "pathType": "Prefix",
                       "backend": {"service": {"name": "web", "port": {"number": 80}}}}]}}"#;
        let patch = format!(r#"[{{"op": "add", "path": "/spec/rules/-", "value": {rule}}}]"#);
        site.kubectl(&["patch", "ingress/web", "--type=json", "-p", &patch]);
        let ask = format!("curl -fsS --noproxy '*' -H 'Host: outliving2.test' http://{address}/");
        eventually("the new rule", PATIENCE, || node.try_sh(&ask));
        assert_eq!(node.process("ingress")["pid"], pid);
    });
}
