//! A cluster in use, and the proof that all of it has followed its hosts' addresses.

use std::collections::BTreeSet;
use std::time::Instant;

use serde_json::Value;

use crate::harness::{Host, Outcome, PATIENCE, Sandbox, coracle, eventually, holds};

const FRONT: &str = "
apiVersion: v1
kind: Service
metadata: {name: moves}
spec:
  type: LoadBalancer
  selector: {app: moves-server-1}
  ports: [{port: 8088, targetPort: 8080}]
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: moves}
spec:
  defaultBackend: {service: {name: moves, port: {number: 8088}}}
";

/// A web pod on each node, a load balancer and an Ingress.
pub struct InUse<'a> {
    cluster: &'a Sandbox,
    nodes: &'a [&'a str],
    containers: String,
}

impl<'a> InUse<'a> {
    /// The busybox image must be loaded.
    pub fn start(cluster: &'a Sandbox, nodes: &'a [&'a str]) -> Self {
        cluster.apply(FRONT);
        std::thread::scope(|scope| {
            for node in nodes {
                scope.spawn(move || cluster.deploy_web(&format!("moves-{node}"), &format!("nodeName: {node}")));
            }
        });
        let mut world = Self { cluster, nodes, containers: String::new() };
        world.containers = world.containers();
        world
    }

    pub fn end(self) {
        self.cluster.kubectl(&["delete", "ingress/moves", "service/moves"]);
        for node in self.nodes {
            self.cluster.kubectl(&["delete", "deployment,service", &format!("moves-{node}")]);
        }
    }

    /// `moves` are as in `server-1=50`.
    pub fn renumber(&self, moves: &[&str]) {
        coracle(&[&["sandbox", "move", self.cluster.name()], moves].concat());
    }

    pub fn move_running(&self, moves: &[&str]) {
        self.follows(&format!("{moves:?} while running"), || self.renumber(moves));
    }

    pub fn move_stopped(&self, moves: &[&str]) {
        let hosts: Vec<Host> = moves.iter().map(|one| self.cluster.host(one.split_once('=').unwrap().0)).collect();
        std::thread::scope(|scope| hosts.iter().for_each(|host| _ = scope.spawn(|| host.stop())));
        self.renumber(moves);
        self.follows(&format!("{moves:?} while stopped"), || {
            hosts.iter().for_each(|host| host.start_with(&["--no-wait"]))
        });
    }

    /// After `change` everything works at the hosts' present addresses, and no pod has restarted.
    pub fn follows(&self, what: &str, change: impl FnOnce()) {
        let began = Instant::now();
        change();
        let hosts: Vec<(&str, String)> =
            self.nodes.iter().map(|node| (*node, self.cluster.host(node).address().to_string())).collect();
        let servers: Vec<_> = hosts.iter().filter(|(node, _)| node.starts_with("server")).collect();
        let mut times = String::new();
        let mut check = |name: &str, attempt: &dyn Fn() -> Result<(), String>| {
            eventually(&format!("{name} after {what}"), PATIENCE, attempt);
            times += &format!(", {name} {:.0} s", began.elapsed().as_secs_f64());
        };
        check("Nodes", &|| {
            let each = "{range .items[*]}{.metadata.name}={.status.addresses[0].address} {end}";
            self.lists("nodes", each, hosts.iter().map(|(node, address)| format!("{node}={address}")))
        });
        check("endpoints", &|| {
            let addresses = servers.iter().map(|(_, address)| address.clone());
            self.lists("endpointslice/kubernetes", "{.endpoints[*].addresses[*]}", addresses)
        });
        check("etcd", &|| self.etcd_lists(&servers));
        check("traffic", &|| {
            // Each server and each node has a turn, and each pod calls the next, by its address and by its Service.
            let callers = self.nodes.iter().zip(self.nodes.iter().cycle().skip(1));
            callers
                .zip(servers.iter().cycle().skip(1))
                .try_for_each(|((from, to), (server, _))| self.call(server, from, to))
        });
        check("a write", &|| {
            self.kubectl(&["annotate", "--overwrite", "service/moves", &format!("after={what}")]).map(drop)
        });
        check("statuses", &|| {
            ["service/moves", "ingress/moves"].into_iter().try_for_each(|object| {
                self.lists(
                    object,
                    "{.status.loadBalancer.ingress[*].ip}",
                    hosts.iter().map(|(_, address)| address.clone()),
                )
            })?;
            let ports = hosts.iter().flat_map(|(_, address)| [80, 8088].map(|port| format!("http://{address}:{port}")));
            ports
                .into_iter()
                .try_for_each(|url| holds(&self.cluster.host("server-1").try_fetch(&url)?, "moves-server-1"))
        });
        check("metrics", &|| {
            let listed = self.kubectl(&["get", "--raw", "/apis/metrics.k8s.io/v1beta1/nodes"])?;
            self.nodes.iter().try_for_each(|node| holds(&listed, &format!("\"name\":\"{node}\"")))
        });
        check("status", &|| {
            self.nodes.iter().try_for_each(|node| {
                let status = self.cluster.host(node).try_sh("coracle status")?;
                let has_complaint = ["new address", "no link has", "has moved", "no tunnel", "no server answers"];
                if has_complaint.iter().any(|words| status.contains(words)) { Err(status) } else { Ok(()) }
            })
        });
        assert_eq!(self.containers(), self.containers, "no pod restarts");
        println!("{what}{times}");
    }

    fn kubectl(&self, arguments: &[&str]) -> Outcome {
        self.cluster.try_kubectl(&[&["--request-timeout=3s"], arguments].concat())
    }

    fn lists(&self, object: &str, path: &str, wanted: impl Iterator<Item = String>) -> Result<(), String> {
        let listed = self.kubectl(&["get", object, "-o", &format!("jsonpath={path}")])?;
        // With two families, an Ingress lists IPv6 addresses as well.
        same(listed.split_whitespace().filter(|word| !word.contains(':')).map(str::to_owned), wanted)
    }

    fn etcd_lists(&self, servers: &[&(&str, String)]) -> Result<(), String> {
        let script =
            "if test -d /var/lib/coracle/server/db/etcd; then curl -fksS -m 3 https://127.0.0.1:6443/db/info; fi";
        let info = self.cluster.host("server-1").try_sh(script)?;
        if info.is_empty() {
            return Ok(());
        }
        let info: Value = serde_json::from_str(&info).unwrap();
        let line = |member: &Value| {
            let (node, _) = member["name"].as_str().unwrap().rsplit_once('-').unwrap();
            format!("{node} {} {}", member["peerURLs"], member["clientURLs"])
        };
        let wanted = servers.iter().map(|(node, at)| format!(r#"{node} ["https://{at}:2380"] ["https://{at}:2379"]"#));
        same(info["members"].as_array().unwrap().iter().map(line), wanted)
    }

    fn call(&self, server: &str, from: &str, to: &str) -> Result<(), String> {
        let output = self.cluster.host(server).try_sh(&format!(
            "kubectl='timeout 15 kubectl --request-timeout=5s'
             pod=$($kubectl get pods -l app=moves-{to} -o 'jsonpath={{.items[0].status.podIP}}')
             $kubectl exec deployment/moves-{from} -- sh -ec \\
               \"timeout 3 wget -qO- http://$pod:8080; timeout 3 wget -qO- http://moves-{to}.default.svc.cluster.local\"
             $kubectl logs deployment/moves-{from}"
        ))?;
        holds(&output, &format!("serving moves-{from}"))?;
        if output.matches(&format!("moves-{to}-")).count() == 2 { Ok(()) } else { Err(output) }
    }

    fn containers(&self) -> String {
        let all = self.cluster.get(&["pods"])["items"].take();
        let ours = all
            .as_array()
            .unwrap()
            .iter()
            .filter(|pod| pod["metadata"]["name"].as_str().unwrap().starts_with("moves-"));
        let states = ours.map(|pod| &pod["status"]["containerStatuses"][0]);
        let lines: Vec<_> = states.map(|state| format!("{} {}", state["containerID"], state["restartCount"])).collect();
        assert_eq!(lines.len(), self.nodes.len());
        lines.join("\n")
    }
}

fn same(found: impl Iterator<Item = String>, wanted: impl Iterator<Item = String>) -> Result<(), String> {
    let (found, wanted): (BTreeSet<_>, BTreeSet<_>) = (found.collect(), wanted.collect());
    if found == wanted { Ok(()) } else { Err(format!("{found:?} is not {wanted:?}")) }
}
