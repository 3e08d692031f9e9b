//! Upstream kube-proxy, in nftables mode.

use std::ffi::OsString;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use coracle_config::{Args, ExtraArgs, Logging, NodeName};
use coracle_supervise::{Backoff, Process};
use ipnet::IpNet;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const HEALTHZ_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;
const LAST_SYNC_METRIC: &str = "kubeproxy_sync_proxy_rules_last_timestamp_seconds";
const MAX_METRICS_BYTES: u64 = 8 << 20;
const METRICS_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct KubeProxy {
    pub program: PathBuf,
    /// Its whole `PATH`, where it looks for nft.
    pub search_path: OsString,
    pub kubeconfig: PathBuf,
    pub node_name: NodeName,
    pub cluster_ranges: Vec<IpNet>,
    pub logging: Logging,
    pub extra_args: ExtraArgs,
}

impl KubeProxy {
    /// Best started once the Node exists: until then it looks for it at intervals of a second.
    pub fn process(&self) -> Process {
        Process::new("kube-proxy", &self.program).args(self.args().to_command_line()).env("PATH", &self.search_path)
    }

    /// Returns once the rules for every Service are in place. Only its metrics tell, as its health check passes
    /// from the start; so if the user's arguments hide those, it returns at once.
    pub async fn first_sync(&self) {
        let Some(address) = metrics_address(&self.args()) else { return };
        let mut backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(200));
        loop {
            if let Ok(Ok(metrics)) = tokio::time::timeout(METRICS_TIMEOUT, fetch_metrics(address)).await
                && has_synced(&metrics, &self.cluster_ranges)
            {
                return;
            }
            backoff.sleep().await;
        }
    }

    fn args(&self) -> Args {
        let ranges = |show: fn(&IpNet) -> String| self.cluster_ranges.iter().map(show).collect::<Vec<_>>().join(",");
        let loopback = loopback(self.cluster_ranges.iter().all(|range| range.addr().is_ipv6()));
        let mut args = Args::new();
        args.set("kubeconfig", self.kubeconfig.display())
            .set("hostname-override", &self.node_name)
            .set("proxy-mode", "nftables")
            .set("cluster-cidr", ranges(IpNet::to_string))
            // In this mode the default is the node's primary address alone.
            .set("nodeport-addresses", ranges(|range| if range.addr().is_ipv4() { "0.0.0.0/0" } else { "::/0" }.into()))
            .set("healthz-bind-address", SocketAddr::new(loopback, HEALTHZ_PORT))
            .set("metrics-bind-address", SocketAddr::new(loopback, METRICS_PORT))
            // Zero leaves the kernel's own values, of which the table's size is machine-wide.
            .set("conntrack-max-per-core", 0)
            .set("conntrack-tcp-timeout-established", "0s")
            .set("conntrack-tcp-timeout-close-wait", "0s")
            .set("v", self.logging.verbosity);
        if let Some(vmodule) = &self.logging.vmodule {
            args.set("vmodule", vmodule);
        }
        self.extra_args.merge(args)
    }
}

fn loopback(ipv6: bool) -> IpAddr {
    if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() }
}

fn metrics_address(args: &Args) -> Option<SocketAddr> {
    // A configuration file makes kube-proxy ignore its flags.
    let given = args.get("metrics-bind-address").filter(|_| args.get("config").is_none())?;
    let mut address = given.parse().or_else(|_| given.parse().map(|ip| SocketAddr::new(ip, METRICS_PORT))).ok()?;
    if address.ip().is_unspecified() {
        address.set_ip(loopback(address.is_ipv6()));
    }
    Some(address)
}

async fn fetch_metrics(address: SocketAddr) -> io::Result<String> {
    let mut stream = TcpStream::connect(address).await?;
    // Version 1.0 gets a reply in one piece that ends with the connection.
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut reply = String::new();
    stream.take(MAX_METRICS_BYTES).read_to_string(&mut reply).await?;
    Ok(reply)
}

fn has_synced(metrics: &str, cluster_ranges: &[IpNet]) -> bool {
    cluster_ranges.iter().all(|range| {
        let family = if range.addr().is_ipv4() { "IPv4" } else { "IPv6" };
        let series = format!("{LAST_SYNC_METRIC}{{ip_family=\"{family}\"}} ");
        metrics.lines().filter_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok()).any(|time| time > 0.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ranges;

    fn args(cluster_ranges: &str, extra: &[&str]) -> Args {
        let proxy = KubeProxy {
            program: "/bin/kube-proxy".into(),
            search_path: "/bin".into(),
            kubeconfig: "/k".into(),
            node_name: "node-1".parse().unwrap(),
            cluster_ranges: ranges(cluster_ranges),
            logging: Logging::default(),
            extra_args: ExtraArgs::parse(extra).unwrap(),
        };
        proxy.args()
    }

    #[test]
    fn node_ports_answer_on_every_address_unless_the_user_says_otherwise() {
        assert_eq!(args("10.42.0.0/16,fd00:42::/56", &[]).get("nodeport-addresses"), Some("0.0.0.0/0,::/0"));
        assert_eq!(args("10.42.0.0/16", &["nodeport-addresses=primary"]).get_all("nodeport-addresses"), ["primary"]);
    }

    #[test]
    fn the_wait_follows_the_metrics_wherever_they_move() {
        let address = |ranges, extra: &[&str]| metrics_address(&args(ranges, extra)).map(|found| found.to_string());
        assert_eq!(address("fd00:42::/56", &[]).as_deref(), Some("[::1]:10249"));
        assert_eq!(address("10.42.0.0/16", &["metrics-bind-address=0.0.0.0"]).as_deref(), Some("127.0.0.1:10249"));
        assert_eq!(address("10.42.0.0/16", &["metrics-bind-address="]), None);
        assert_eq!(address("10.42.0.0/16", &["config=/mine.yaml"]), None);
    }

    #[test]
    fn every_family_of_the_cluster_must_have_synced() {
        let metrics =
            format!("{LAST_SYNC_METRIC}{{ip_family=\"IPv4\"}} 1.79e+09\n{LAST_SYNC_METRIC}{{ip_family=\"IPv6\"}} 0\n");
        assert!(has_synced(&metrics, &ranges("10.42.0.0/16")));
        assert!(!has_synced(&metrics, &ranges("10.42.0.0/16,fd00:42::/56")));
        assert!(!has_synced("", &ranges("10.42.0.0/16")));
    }
}
