//! Who else on a node has 80 or 443 with no socket there, so that binding would not show it.

use std::collections::BTreeMap;
use std::net::IpAddr;

use coracle_router::{PortState, Ports, Status};
use coracle_watch::{Changed, INGRESS_PORTS, Items, Protocol, Service, ServiceSpec};

/// From a TCP port to the `NAMESPACE/NAME` of a pod that has it as a host port.
pub type HostPorts = BTreeMap<u16, String>;

#[derive(Default)]
pub struct Rivals {
    /// LoadBalancer Services whose status lists this node, with those of our ports that they have.
    balancers: BTreeMap<String, Vec<u16>>,
    pub pods: HostPorts,
}

/// What a node says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Word {
    pub ports: Vec<u16>,
    pub obstacle: Option<String>,
}

impl Rivals {
    pub fn follow(&mut self, services: &Items<Service>, changed: &Changed<'_>, own: &[IpAddr]) {
        let keys = match changed {
            Changed::Keys(keys) => keys.clone(),
            Changed::All => {
                self.balancers.clear();
                services.keys().map(String::as_str).collect()
            }
        };
        for key in keys {
            let taken = services.get(key).map(|service| taken_by(&service.spec, own)).filter(|ports| !ports.is_empty());
            self.balancers.remove(key);
            self.balancers.extend(taken.map(|ports| (key.to_owned(), ports)));
        }
    }

    fn holder(&self, port: u16) -> Option<String> {
        let balancer = self.balancers.iter().find(|(_, ports)| ports.contains(&port));
        let balancer = balancer.map(|(key, _)| format!("the LoadBalancer Service {key}"));
        balancer.or_else(|| self.pods.get(&port).map(|pod| format!("a hostPort of the pod {pod}")))
    }

    pub fn free(&self) -> Ports {
        let [http, https] = INGRESS_PORTS.map(|port| self.holder(port).is_none());
        Ports { http, https }
    }

    /// `None` while the router has yet to tell.
    pub fn word(&self, status: &Status) -> Option<Word> {
        let (mut ports, mut obstacles) = (Vec::new(), Vec::new());
        for (port, state) in INGRESS_PORTS.into_iter().zip([&status.http, &status.https]) {
            match (self.holder(port), state) {
                (Some(holder), _) => obstacles.push(format!("port {port} is held by {holder}")),
                (None, PortState::Serving) => ports.push(port),
                (None, PortState::Failed(why)) => obstacles.push(why.clone()),
                (None, PortState::Pending | PortState::Off) => return None,
            }
        }
        obstacles.dedup();
        // As much as readers of the annotation keep.
        let obstacle = (!obstacles.is_empty()).then(|| obstacles.join("; ").chars().take(400).collect());
        Some(Word { ports, obstacle })
    }
}

fn taken_by(spec: &ServiceSpec, own: &[IpAddr]) -> Vec<u16> {
    let has = |port: &u16| match &spec.balanced {
        Some(balanced) => own.iter().any(|address| balanced.lists(*address, (Protocol::Tcp, *port))),
        None => {
            spec.load_balancer_ips.iter().any(|address| own.contains(address))
                && spec.ports.iter().any(|listed| (listed.protocol, listed.port) == (Protocol::Tcp, *port))
        }
    };
    INGRESS_PORTS.into_iter().filter(has).collect()
}
