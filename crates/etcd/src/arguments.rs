//! etcd's command line.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use coracle_config::{Args, ETCD_CLIENT_PORT, ETCD_HTTP_PORT, ETCD_METRICS_PORT, ETCD_PEER_PORT, ExtraArgs};
use coracle_etcd_api::client::Access;
use coracle_pki::server::{Ca, Files, Leaf};
use coracle_supervise::{Process, Tier};

use crate::Home;

/// Membership is managed through these, so `--etcd-arg` cannot have them.
pub const RESERVED_ARGUMENTS: [&str; 7] =
    ["name", "data-dir", "wal-dir", "initial-cluster", "initial-cluster-state", "force-new-cluster", "config-file"];

/// Followers stand for election after one to two of these, so a lost leader costs 3 to 5 s.
const ELECTION_MILLISECONDS: u32 = 2500;

#[derive(Clone, Debug)]
pub struct Config {
    pub home: Home,
    pub files: Files,
    pub etcd: PathBuf,
    /// Only named in advice.
    pub etcdctl: PathBuf,
    pub node: String,
    /// Where other servers reach this member.
    pub address: IpAddr,
    /// The hosts in `--server`, which may lead to members that have moved.
    pub leads: Vec<String>,
    pub loopback: IpAddr,
    pub expose_metrics: bool,
    pub extra: ExtraArgs,
}

/// How etcd finds its cluster while it has no data.
pub(crate) enum Origin {
    Founding,
    /// `NAME=PEER-URL` of every other member. Data, once there, overrules it.
    Among(Vec<String>),
}

/// This server's own member, or the balancer that stands in for it.
pub fn local_access(files: &Files, loopback: IpAddr) -> Access {
    access(files, vec![url("https", loopback, ETCD_CLIENT_PORT)])
}

pub fn access(files: &Files, members: Vec<String>) -> Access {
    Access {
        members,
        ca: Some(files.authority(Ca::EtcdServer).certificate),
        identity: Some(files.leaf(Leaf::EtcdClient)),
    }
}

fn url(scheme: &str, address: IpAddr, port: u16) -> String {
    format!("{scheme}://{}", SocketAddr::new(address, port))
}

impl Config {
    pub(crate) fn peer_urls(&self) -> Vec<String> {
        let args = self.extra.merge(self.listeners());
        args.get("initial-advertise-peer-urls").unwrap_or_default().split(',').map(str::to_owned).collect()
    }

    pub(crate) fn process(&self, name: &str, origin: Origin) -> Process {
        // Members only ever talk to one another.
        let direct = ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"];
        Process::new("etcd", &self.etcd)
            .args(self.arguments(name, origin).to_command_line())
            .envs(direct.map(|variable| (variable.to_owned(), "".into())))
            .envs(coracle_host::memory::Memory::detect().go_variables())
            .tier(Tier::Storage)
    }

    fn arguments(&self, name: &str, origin: Origin) -> Args {
        let (state, mut members) = match origin {
            Origin::Founding => ("new", Vec::new()),
            Origin::Among(others) => ("existing", others),
        };
        members.extend(self.peer_urls().iter().map(|url| format!("{name}={url}")));
        let mut args = self.listeners();
        // Without it, a cluster founded at the address of a former one has that one's id, and takes its members' word.
        args.set("initial-cluster-token", name);
        args.set("name", name)
            .set("data-dir", self.home.data.display())
            .set("initial-cluster", members.join(","))
            .set("initial-cluster-state", state)
            .set("heartbeat-interval", ELECTION_MILLISECONDS / 10)
            .set("election-timeout", ELECTION_MILLISECONDS)
            .set("snapshot-count", 10_000)
            .set("experimental-initial-corrupt-check", true)
            .set("experimental-watch-progress-notify-interval", "5s");
        for (prefix, ca, leaf) in [("", Ca::EtcdServer, Leaf::EtcdServer), ("peer-", Ca::EtcdPeer, Leaf::EtcdPeer)] {
            let pair = self.files.leaf(leaf);
            args.set(&format!("{prefix}cert-file"), pair.certificate.display())
                .set(&format!("{prefix}key-file"), pair.key.display())
                .set(&format!("{prefix}trusted-ca-file"), self.files.authority(ca).certificate.display())
                .set(&format!("{prefix}client-cert-auth"), true);
        }
        self.extra.merge(args)
    }

    fn listeners(&self) -> Args {
        let both = |scheme: &str, port: u16| {
            let mut urls = vec![url(scheme, self.loopback, port), url(scheme, self.address, port)];
            urls.dedup();
            urls.join(",")
        };
        let metrics = match self.expose_metrics {
            true => both("http", ETCD_METRICS_PORT),
            false => url("http", self.loopback, ETCD_METRICS_PORT),
        };
        let mut args = Args::new();
        args.set("listen-client-urls", both("https", ETCD_CLIENT_PORT))
            .set("advertise-client-urls", url("https", self.address, ETCD_CLIENT_PORT))
            .set("listen-peer-urls", url("https", self.address, ETCD_PEER_PORT))
            .set("initial-advertise-peer-urls", url("https", self.address, ETCD_PEER_PORT))
            .set("listen-metrics-urls", metrics)
            // On a port shared with plain HTTP, large reads starve etcd's watches.
            .set("listen-client-http-urls", url("https", self.loopback, ETCD_HTTP_PORT));
        args
    }
}
