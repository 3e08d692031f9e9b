//! Whose snapshots a command is about: the server on this machine, or a datastore by itself.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::{Bucket, Directory};
use coracle_config::{HostFacts, Layout, Remembered, Resolved, Secret, ServerSettings, SnapshotFlags};
use coracle_pki::server::{Files, Leaf};
use coracle_server::snapshots::{self, Source};

use crate::commands::access::Access;
use crate::node::locate::DataDir;

#[derive(clap::Args)]
pub struct Options {
    /// A datastore without a server: sqlite://, postgres:// or mysql://, or to save from, unix://PATH or https://HOST:PORT
    #[arg(long, value_name = "URL")]
    pub endpoint: Option<String>,
    /// With `etcd-snapshot`, a server to ask, which takes its --etcd-token
    #[arg(long, short = 's', alias = "server", value_name = "URL")]
    pub etcd_server: Option<String>,
    #[command(flatten)]
    pub flags: SnapshotFlags,
}

pub struct Subject {
    pub flags: SnapshotFlags,
    pub settings: ServerSettings,
    /// `None` for a datastore by itself.
    pub server: Option<Remembered>,
    pub socket: Option<PathBuf>,
}

impl Subject {
    pub fn find(Options { endpoint, etcd_server, mut flags }: Options) -> Result<Self> {
        crate::logging::init(flags.given("debug") == Some("true"));
        ensure!(
            etcd_server.is_none(),
            "--etcd-server is for `coracle etcd-snapshot`; use that, or run this on the server"
        );
        let is_alone = endpoint.is_some() && flags.given("data-dir").is_none();
        let socket = endpoint.as_deref().and_then(|url| url.strip_prefix("unix://")).map(PathBuf::from);
        if let Some(url) = endpoint.filter(|_| socket.is_none()) {
            ensure!(flags.given("datastore-endpoint").is_none(), "give --endpoint or --datastore-endpoint, not both");
            flags.set("datastore-endpoint", &as_store_serve_reads_it(&url)?);
        }
        let server = if is_alone {
            // The settings and the snapshots of a server on this machine are none of its business.
            if flags.given("config").is_none() {
                flags.set("config", "/dev/null");
            }
            None
        } else {
            let first = flags.resolve(&Remembered::default())?;
            let layout = match is_set(&first, "data-dir") {
                true => ServerSettings::best_effort(&first, &host()).0.layout,
                false => DataDir::default().layout()?,
            };
            flags.set("data-dir", layout.root().to_str().context("the data directory's name is not UTF-8")?);
            Some(snapshots::recall(&layout)?)
        };
        let resolved = flags.resolve(&server.clone().unwrap_or_default())?;
        let mut settings = ServerSettings::for_snapshots(&resolved, &host())?;
        if is_alone {
            (settings.datastore.cluster_init, settings.join.servers) = (false, Vec::new());
            if !is_set(&resolved, "etcd-snapshot-dir") {
                settings.snapshots.dir = std::env::current_dir()?;
            }
        } else if flags.given("datastore-endpoint").is_none() {
            coracle_server::follow_etcd_data(&mut settings);
        }
        Ok(Self { flags, settings, server, socket })
    }

    /// Not the schedule's, whose retention would delete these.
    pub fn name(&self) -> &str {
        match self.flags.given("etcd-snapshot-name").filter(|name| !name.trim().is_empty()) {
            Some(_) => &self.settings.snapshots.name,
            None => "on-demand",
        }
    }

    pub fn node(&self) -> String {
        self.settings.node.name.to_string()
    }

    /// `None` for a datastore by itself.
    pub fn layout(&self) -> Option<&Layout> {
        self.server.as_ref().map(|_| &self.settings.layout)
    }

    pub fn directory(&self) -> Directory {
        Directory::new(&self.settings.snapshots.dir)
    }

    pub fn source(&self) -> Result<Source> {
        if let Some(socket) = &self.socket {
            return Ok(Source::socket(socket.clone()));
        }
        let is_the_servers = self.server.is_some()
            && (self.flags.given("datastore-endpoint").is_none() || self.is_the_servers_datastore());
        Source::of(&self.settings, is_the_servers)
    }

    /// As the server would have them if it started as it last did.
    fn servers_settings(&self) -> Option<ServerSettings> {
        let mut server = self.server.clone()?;
        server.flags.insert("data-dir".into(), self.flags.given("data-dir")?.into());
        server.flags.extend(self.flags.given("config").map(|file| ("config".into(), file.into())));
        Some(ServerSettings::best_effort(&server.resolve().ok()?, &host()).0)
    }

    pub fn is_the_servers_datastore(&self) -> bool {
        self.servers_settings().is_some_and(|own| own.datastore.endpoint == self.settings.datastore.endpoint)
    }

    /// The token in the server's settings, and the one in its data directory.
    pub fn servers_tokens(&self) -> (Option<Secret>, Option<Secret>) {
        let on_disk = self.layout().and_then(|layout| coracle_config::read_text(&layout.server_token()).ok());
        (self.servers_settings().and_then(|own| own.join.token), on_disk.map(|text| Secret::new(text.trim())))
    }

    /// `None` if S3 is off.
    pub async fn bucket(&self) -> Result<Option<Bucket>> {
        let s3 = &self.settings.snapshots.s3;
        if !s3.enabled {
            return Ok(None);
        }
        let client = match snapshots::config_secret(s3) {
            None => None,
            Some(name) if coracle_host::lock::holder(&crate::node::locate::lock(&self.settings.layout))?.is_none() => {
                bail!(
                    "the S3 settings are in the Secret {name}, and no server is running to read it; give --s3-bucket \
                     and the other --s3-* flags here, or --s3=false"
                )
            }
            Some(_) => {
                let admin = Files::new(&self.settings.layout.server()).kubeconfig(Leaf::Admin);
                Some(Access::find("--data-dir", Some(&admin), &DataDir::default()).await?.client()?)
            }
        };
        Ok(Some(snapshots::bucket(s3, client).await?))
    }
}

fn host() -> HostFacts {
    HostFacts { hostname: coracle_host::hostname(), ipv6_only: false }
}

fn is_set(resolved: &Resolved, name: &str) -> bool {
    resolved.get(name).is_some_and(|setting| setting.is_set())
}

/// A server takes a relative file from its own directory; `store serve` takes it from the current one.
fn as_store_serve_reads_it(url: &str) -> Result<String> {
    if !url.to_ascii_lowercase().starts_with("sqlite://") {
        return Ok(url.into());
    }
    let plain = url.parse::<coracle_store::Endpoint>()?.to_string();
    Ok(format!("sqlite://{}", std::path::absolute(plain.trim_start_matches("sqlite://"))?.display()))
}
