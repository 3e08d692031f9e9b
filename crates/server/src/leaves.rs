//! A machine's certificates by k3s's names of services, whether or not Coracle runs.

use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, ensure};
use coracle_config::Layout;
use coracle_host::fs;
use coracle_join::{NodeFiles, NodeLeaf};
use coracle_pki::server::{Files, Leaf};
use coracle_pki::{Pair, clock};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Service {
    pub name: &'static str,
    of_server: &'static [Leaf],
    of_node: &'static [NodeLeaf],
}

const fn server(name: &'static str, of_server: &'static [Leaf]) -> Service {
    Service { name, of_server, of_node: &[] }
}

const fn node(name: &'static str, of_node: &'static [NodeLeaf]) -> Service {
    Service { name, of_server: &[], of_node }
}

const SERVICES: [Service; 12] = [
    server("admin", &[Leaf::Admin]),
    server("api-server", &[Leaf::ApiServerClient, Leaf::ApiServerServing]),
    server("controller-manager", &[Leaf::ControllerClient, Leaf::ControllerServing]),
    server("scheduler", &[Leaf::SchedulerClient, Leaf::SchedulerServing]),
    server("supervisor", &[Leaf::Supervisor]),
    server("k3s-server", &[Leaf::Gateway]),
    server("cloud-controller", &[Leaf::CloudControllerClient]),
    server("etcd", &[Leaf::EtcdClient, Leaf::EtcdServer, Leaf::EtcdPeer]),
    server("auth-proxy", &[Leaf::AuthProxy]),
    node("k3s-controller", &[NodeLeaf::Controller]),
    node("kubelet", &[NodeLeaf::KubeletClient, NodeLeaf::KubeletServing]),
    node("kube-proxy", &[NodeLeaf::KubeProxy]),
];

impl FromStr for Service {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = SERVICES.into_iter().find(|service| service.name == name);
        found.ok_or_else(|| format!("the services are {}", SERVICES.map(|service| service.name).join(", ")))
    }
}

/// The leaves that this machine has of `services`, or of all if none is named.
pub fn find(layout: &Layout, services: &[Service]) -> Result<Vec<Pair>> {
    let (files, node, root) = (Files::new(&layout.server()), NodeFiles::new(layout), layout.root().display());
    let mut found = Vec::new();
    for service in SERVICES.iter().filter(|service| services.is_empty() || services.contains(service)) {
        let pairs = service.of_server.iter().map(|leaf| files.leaf(*leaf));
        let before = found.len();
        for pair in pairs.chain(service.of_node.iter().map(|leaf| node.leaf(*leaf))) {
            let exists = pair.certificate.try_exists();
            if exists.map_err(|error| anyhow::anyhow!("cannot look into {root}: {error}; use sudo"))? {
                found.push(pair);
            }
        }
        ensure!(
            services.is_empty() || found.len() > before,
            "{root} has no certificate of {}; run this on a machine that has that service",
            service.name
        );
    }
    ensure!(!found.is_empty(), "{root} holds no certificates; start Coracle once, or give --data-dir");
    Ok(found)
}

/// Copies the files aside, to where k3s does, and orders new keys for the next start. Returns the copy's directory.
pub fn order_new_keys(layout: &Layout, leaves: &[Pair]) -> Result<PathBuf> {
    let tls = Files::new(&layout.server()).tls();
    let parent = if tls.exists() { layout.server() } else { layout.agent() };
    let mut time = clock::now().unix_timestamp();
    while parent.join(format!("tls-{time}")).exists() {
        time += 1;
    }
    let backup = parent.join(format!("tls-{time}"));
    fs::create_private_dir(&backup)?;
    if tls.exists() {
        copy(&tls, &backup)?;
    }
    let of_node = leaves.iter().flat_map(|pair| [&pair.certificate, &pair.key]).filter(|file| !file.starts_with(&tls));
    for file in of_node.filter(|file| file.exists()) {
        copy(file, &backup.join(file.file_name().unwrap_or_default()))?;
    }
    leaves.iter().try_for_each(Pair::order_new_key)?;
    Ok(backup)
}

fn copy(from: &Path, to: &Path) -> std::io::Result<()> {
    if !from.is_dir() {
        return fs::write_atomic(to, fs::read(from)?, 0o600);
    }
    fs::create_private_dir(to)?;
    for entry in std::fs::read_dir(from)? {
        let entry = entry?;
        copy(&entry.path(), &to.join(entry.file_name()))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_leaf_belongs_to_a_service() {
        assert!(Leaf::ALL.iter().all(|leaf| SERVICES.iter().any(|service| service.of_server.contains(leaf))));
        assert!(NodeLeaf::ALL.iter().all(|leaf| SERVICES.iter().any(|service| service.of_node.contains(leaf))));
    }
}
