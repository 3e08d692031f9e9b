//! When snapshots are taken, and where they are kept.

use std::path::PathBuf;
use std::time::Duration;

use super::reader::Reader;
use crate::value::{choices, parse_bool, parse_duration, parse_number};
use crate::{DatastoreEndpoint, HostFacts, Invalid, Layout, Problems, Remembered, Resolved, Secret, ServerSettings};

/// With a node's name and a time it must fit in a file's name.
const LONGEST_NAME: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshots {
    pub scheduled: bool,
    /// Cron, not yet checked.
    pub schedule: String,
    pub name: String,
    /// Zero keeps all.
    pub retention: u32,
    pub dir: PathBuf,
    pub compress_harder: bool,
    pub clock_interval: Duration,
    pub s3: S3,
    pub remembered: Remembered,
}

impl Snapshots {
    /// As `--etcd-snapshot-name` would.
    pub fn set_name(&mut self, text: &str) -> Result<(), Invalid> {
        name(text).map(|name| self.name = name)
    }
}

choices! {
    #[derive(Default)]
    pub enum BucketLookup {
        #[default]
        Auto = "auto",
        Dns = "dns",
        Path = "path",
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct S3 {
    pub enabled: bool,
    /// `HOST[:PORT]`, or a URL.
    pub endpoint: String,
    /// A file's path, PEM, or PEM in base64.
    pub ca: Option<String>,
    pub skip_verify: bool,
    pub insecure: bool,
    pub access_key: Option<Secret>,
    pub secret_key: Option<Secret>,
    pub session_token: Option<Secret>,
    pub bucket: Option<String>,
    pub lookup: BucketLookup,
    pub region: String,
    pub folder: String,
    pub retention: u32,
    pub proxy: Option<Secret>,
    pub timeout: Duration,
    pub config_secret: Option<String>,
}

impl S3 {
    /// Takes one value by its flag's name, which is also its key in `--etcd-s3-config-secret`.
    pub fn set(&mut self, name: &str, text: &str) -> Result<(), Invalid> {
        match name.strip_prefix("etcd-s3-").unwrap_or_default() {
            "endpoint" => self.endpoint = text.into(),
            "endpoint-ca" => self.ca = Some(text.into()),
            "skip-ssl-verify" => self.skip_verify = parse_bool(text)?,
            "insecure" => self.insecure = parse_bool(text)?,
            "access-key" => self.access_key = Some(Secret::new(text)),
            "secret-key" => self.secret_key = Some(Secret::new(text)),
            "session-token" => self.session_token = Some(Secret::new(text)),
            "bucket" => self.bucket = Some(text.into()),
            "bucket-lookup-type" => self.lookup = text.parse()?,
            "region" => self.region = text.into(),
            "folder" => self.folder = text.trim_matches('/').into(),
            "retention" => self.retention = parse_number(text)?,
            "proxy" => self.proxy = Some(Secret::new(text)),
            "timeout" => self.timeout = a_second_or_more(text)?,
            _ => return Err(Invalid::new(name, "is not a setting of S3; name keys as the --etcd-s3-* flags")),
        }
        Ok(())
    }
}

pub(super) fn read(reader: &mut Reader, layout: &Layout) -> Snapshots {
    let retention = reader.one("etcd-snapshot-retention", parse_number).unwrap_or_default();
    Snapshots {
        scheduled: !reader.on("etcd-disable-snapshots"),
        schedule: reader.text("etcd-snapshot-schedule-cron").unwrap_or_default().into(),
        name: reader.one("etcd-snapshot-name", name).unwrap_or_default(),
        retention,
        dir: reader.path("etcd-snapshot-dir").unwrap_or_else(|| layout.server_db().join("snapshots")),
        compress_harder: reader.on("etcd-snapshot-compress"),
        clock_interval: reader.one("etcd-snapshot-reconcile-interval", a_second_or_more).unwrap_or(Duration::MAX),
        s3: s3(reader),
        remembered: Remembered::of(reader.resolved),
    }
}

fn s3(reader: &mut Reader) -> S3 {
    let mut s3 = S3 {
        enabled: reader.on("etcd-s3"),
        endpoint: String::new(),
        ca: None,
        skip_verify: false,
        insecure: false,
        access_key: None,
        secret_key: None,
        session_token: None,
        bucket: None,
        lookup: BucketLookup::Auto,
        region: String::new(),
        folder: String::new(),
        retention: 0,
        proxy: None,
        timeout: Duration::ZERO,
        config_secret: reader.text("etcd-s3-config-secret").map(str::to_owned),
    };
    for setting in reader.resolved.settings() {
        let name = setting.name();
        let Some(text) = setting.text().filter(|_| name.starts_with("etcd-s3-")) else { continue };
        if let Some(error) = s3.set(name, text).err().filter(|_| name != "etcd-s3-config-secret") {
            reader.complain(name, error);
        }
    }
    s3
}

fn name(text: &str) -> Result<String, Invalid> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if !is_plain || text.starts_with(['.', '-']) || text.len() > LONGEST_NAME {
        let fix = format!("cannot start a file's name; use up to {LONGEST_NAME} letters, digits, '-', '_' and '.'");
        return Err(Invalid::new(text, fix));
    }
    Ok(text.into())
}

fn a_second_or_more(text: &str) -> Result<Duration, Invalid> {
    let duration = parse_duration(text)?;
    if duration < Duration::from_secs(1) {
        return Err(Invalid::new(text, "is too short; give 1s or more"));
    }
    Ok(duration)
}

impl ServerSettings {
    /// Objects only to what concerns snapshots: a mistake elsewhere must not stand in the way of a restore.
    pub fn for_snapshots(resolved: &Resolved, host: &HostFacts) -> Result<Self, Problems> {
        let settings = Self::best_effort(resolved, host).0;
        let mut reader = Reader { resolved, problems: resolved.problems().clone() };
        read(&mut reader, &settings.layout);
        reader.path("data-dir");
        reader.parsed::<DatastoreEndpoint>("datastore-endpoint");
        for name in ["datastore-cafile", "datastore-certfile", "datastore-keyfile"] {
            reader.existing_file(name);
        }
        reader.problems.into_result(settings)
    }
}

/// The token alone, and what is wrong with its file.
pub fn token(resolved: &Resolved) -> Result<Option<Secret>, Problems> {
    let mut reader = Reader { resolved, problems: Problems::new() };
    let token = reader.token("token", "token-file");
    reader.problems.into_result(token)
}
