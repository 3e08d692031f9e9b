//! libcni's cache: a file for each pod, written after its last plugin has added it and removed after the last has
//! deleted it.

use std::ffi::CString;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use coracle_host::fs::context;
use futures::{FutureExt, StreamExt};
use inotify::{EventStream, Inotify, WatchMask};
use ipnet::IpNet;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

pub const DIRECTORY: &str = "/var/lib/cni/results";
/// A record holds the pod's annotations, which Kubernetes limits to 256 KiB.
const LONGEST: u64 = 4 << 20;
const PAUSE_PER_RECORD: Duration = Duration::from_millis(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// One pod's place in the network.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// containerd's name for the pod's sandbox.
    pub sandbox: String,
    /// `NAMESPACE/NAME`.
    pub pod: String,
    pub(super) interface: String,
    /// The configuration as it was when the pod started.
    pub(super) list: Value,
    pub(super) port_mappings: Value,
    pub(super) result: Value,
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// containerd writes `HostPort`, and cri-dockerd `hostPort`. The plugins take any case.
pub(super) fn field<'a>(mapping: &'a Value, name: &str) -> &'a Value {
    let found = mapping.as_object().into_iter().flatten().find(|(key, _)| key.eq_ignore_ascii_case(name));
    found.map_or(&Value::Null, |(_, value)| value)
}

impl Attachment {
    fn parse(bytes: &[u8], network: &str) -> Option<Self> {
        let mut record: Value = serde_json::from_slice(bytes).ok()?;
        if record["kind"] != "cniCacheV1" || record["networkName"] != network {
            return None;
        }
        let argument = |key: &str| items(&record["cniArgs"]).find(|pair| pair[0] == key)?[1].as_str();
        Some(Self {
            sandbox: record["containerId"].as_str()?.to_owned(),
            pod: format!("{}/{}", argument("K8S_POD_NAMESPACE")?, argument("K8S_POD_NAME")?),
            interface: record["ifName"].as_str()?.to_owned(),
            list: serde_json::from_slice(&BASE64_STANDARD.decode(record["config"].as_str()?).ok()?).ok()?,
            port_mappings: record["capabilityArgs"]["portMappings"].clone(),
            result: record["result"].take(),
        })
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = IpNet> {
        items(&self.result["ips"]).filter_map(|ip| ip["address"].as_str()?.parse().ok())
    }

    pub(super) fn namespace(&self) -> Option<&str> {
        items(&self.result["interfaces"]).find_map(|link| link["sandbox"].as_str())
    }

    pub(super) fn host_links(&self) -> impl Iterator<Item = (&str, &Value)> {
        let links = items(&self.result["interfaces"]).filter(|link| link["sandbox"].is_null());
        links.filter_map(|link| Some((link["name"].as_str()?, &link["mac"])))
    }

    pub(super) fn veth(&self) -> Option<&str> {
        self.host_links().map(|(name, _)| name).find(|name| name.starts_with("veth"))
    }

    /// Records outlast a reboot.
    pub(super) fn is_running(&self) -> bool {
        self.namespace().is_some_and(|path| Path::new(path).exists()) && self.veth().is_none_or(link_exists)
    }
}

fn link_exists(name: &str) -> bool {
    // SAFETY: the name ends in a zero and outlives the call.
    CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}

/// The oldest first. A file that is half written or has just gone is passed over: an event follows for it.
pub fn running(directory: &Path, network: &str) -> io::Result<Vec<Attachment>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|error| context("list", directory, error))?,
    };
    let read = |entry: fs::DirEntry| {
        entry.file_name().to_str()?.strip_prefix(network)?;
        let file = entry.metadata().ok().filter(|file| file.is_file() && file.len() <= LONGEST)?;
        let pod = Attachment::parse(&fs::read(entry.path()).ok()?, network).filter(Attachment::is_running)?;
        Some((file.modified().ok(), pod))
    };
    let mut pods: Vec<_> = entries.flatten().filter_map(read).collect();
    pods.sort_by_key(|(written, _)| *written);
    Ok(pods.into_iter().map(|(_, pod)| pod).collect())
}

pub struct RecordWatch {
    directory: PathBuf,
    events: EventStream<Vec<u8>>,
    quiet_until: Instant,
}

impl RecordWatch {
    pub(super) fn new(directory: &Path) -> io::Result<Self> {
        let events = Inotify::init()?.into_event_stream(vec![0; 1024])?;
        let watch = Self { directory: directory.to_owned(), events, quiet_until: Instant::now() };
        watch.aim().map(|()| watch)
    }

    fn aim(&self) -> io::Result<()> {
        let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO | WatchMask::DELETE;
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&self.directory);
        let aimed = made.and_then(|()| self.events.watches().add(&self.directory, mask));
        aimed.map(drop).map_err(|error| context("watch", &self.directory, error))
    }

    /// How long to rest between two looks at every pod. A look costs more with each pod, and would otherwise take
    /// its time from those that are starting.
    pub(super) fn pause(&self) -> Duration {
        let records = fs::read_dir(&self.directory).map_or(0, Iterator::count);
        PAUSE_PER_RECORD.saturating_mul(records.try_into().unwrap_or(u32::MAX)).min(LONGEST_PAUSE)
    }

    /// Returns at once after a quiet time, and else once in a [pause](Self::pause). Cancel-safe.
    pub async fn changed(&mut self) -> io::Result<()> {
        sleep_until(self.quiet_until).await;
        self.events.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        while let Some(Some(Ok(_))) = self.events.next().now_or_never() {}
        self.quiet_until = Instant::now() + self.pause();
        // The directory itself may have been removed.
        self.aim()
    }
}
