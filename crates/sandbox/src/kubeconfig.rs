//! An admin kubeconfig that works from the machine.

use std::cmp::Reverse;
use std::net::Ipv4Addr;

use anyhow::{Result, bail};

use crate::Sandbox;
use crate::layout::Role;

impl Sandbox {
    /// Read anew each time, since servers renew it, from the server most likely to answer.
    pub fn kubeconfig(&self) -> Result<String> {
        let mut servers: Vec<_> = self.hosts_in(Role::Server).collect();
        servers.sort_by_cached_key(|server| (server.is_cut(), Reverse(server.state())));
        for server in servers {
            if let Ok(kubeconfig) = server.read(server.settings()?.kubeconfig()) {
                return Ok(point_at(&kubeconfig, server.address()));
            }
        }
        bail!("no server of {0} is up with a kubeconfig; run `coracle sandbox start {0} server-1`", self.record.name)
    }
}

/// Replaces the host in each `server:` URL, and keeps its port.
fn point_at(kubeconfig: &str, address: Ipv4Addr) -> String {
    let rewrite = |line: &str| {
        let (key, rest) = line.split_once("https://")?;
        key.trim_matches([' ', '-', '"', '\'']).starts_with("server").then_some(())?;
        let host_end =
            if rest.starts_with('[') { rest.find(']')? + 1 } else { rest.find([':', '/', '"', '\'', '\n'])? };
        Some(format!("{key}https://{address}{}", &rest[host_end..]))
    };
    kubeconfig.split_inclusive('\n').map(|line| rewrite(line).unwrap_or_else(|| line.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_servers_host_changes() {
        let address = Ipv4Addr::new(198, 18, 0, 1);
        for host in ["127.0.0.1", "[::1]", "localhost"] {
            let kubeconfig =
                |host| format!("# see https://example.org\n  server: \"https://{host}:7443\"\nkind: Config\n");
            assert_eq!(point_at(&kubeconfig(host), address), kubeconfig("198.18.0.1"));
        }
    }
}
