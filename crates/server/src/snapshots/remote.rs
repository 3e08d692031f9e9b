//! `/db/snapshot`, in k3s's wire format: the snapshot commands for a caller that has the server token.

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::{Bucket, Directory, Entry};
use coracle_config::{ServerSettings, Snapshots};
use coracle_control_plane::Datastore;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use tokio::task::spawn_blocking;

use super::{Source, bucket, label_in};

/// The fields of a request's `s3`, and the flags that they stand for.
pub const S3_FIELDS: [(&str, &str); 15] = [
    ("accessKey", "etcd-s3-access-key"),
    ("bucket", "etcd-s3-bucket"),
    ("bucketLookup", "etcd-s3-bucket-lookup-type"),
    ("configSecret", "etcd-s3-config-secret"),
    ("endpoint", "etcd-s3-endpoint"),
    ("endpointCA", "etcd-s3-endpoint-ca"),
    ("folder", "etcd-s3-folder"),
    ("insecure", "etcd-s3-insecure"),
    ("proxy", "etcd-s3-proxy"),
    ("region", "etcd-s3-region"),
    ("retention", "etcd-s3-retention"),
    ("secretKey", "etcd-s3-secret-key"),
    ("sessionToken", "etcd-s3-session-token"),
    ("skipSSLVerify", "etcd-s3-skip-ssl-verify"),
    ("timeout", "etcd-s3-timeout"),
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Operation {
    Save,
    List,
    Prune,
    Delete,
}

/// What is left out is as the server has it.
#[derive(Serialize, Deserialize)]
pub struct Request {
    pub operation: Operation,
    #[serde(default)]
    pub name: Vec<String>,
    pub dir: Option<String>,
    pub compress: Option<bool>,
    pub retention: Option<u32>,
    /// With `"disabled": true`, which k3s lacks, the server's S3 is left aside.
    pub s3: Option<Map<String, Value>>,
}

/// Snapshots' names.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Changes {
    pub created: Vec<String>,
    pub deleted: Vec<String>,
}

/// As k3s's `ETCDSnapshotFileList`.
pub fn file_list(entries: &[Entry]) -> Value {
    let item = |Entry { file_name, location, size, header }: &Entry| {
        let (place, location) = match location.starts_with("s3://") {
            true => ("s3", location.clone()),
            false => ("local", format!("file://{location}")),
        };
        json!({
            "apiVersion": "k3s.cattle.io/v1",
            "kind": "ETCDSnapshotFile",
            "metadata": {"name": format!("{place}-{file_name}")},
            "spec": {"snapshotName": file_name, "nodeName": header.node, "location": location},
            "status": {"size": size.to_string(), "creationTime": format!("{:.0}", header.time), "readyToUse": true},
        })
    };
    json!({"apiVersion": "v1", "kind": "List", "items": entries.iter().map(item).collect::<Vec<_>>()})
}

impl Request {
    fn laid_over(&self, own: &Snapshots) -> Result<Snapshots> {
        let mut settings = own.clone();
        let name = self.name.first().filter(|_| self.operation != Operation::Delete);
        settings.set_name(name.map_or("on-demand", String::as_str))?;
        if let Some(dir) = self.dir.as_deref().filter(|dir| !dir.is_empty()) {
            ensure!(dir.starts_with('/'), "the directory is on the server, so give its full path");
            settings.dir = dir.into();
        }
        settings.compress_harder = self.compress.unwrap_or(own.compress_harder);
        settings.retention = self.retention.unwrap_or(own.retention);
        if own.s3.retention == own.retention {
            // S3 has no retention of its own.
            settings.s3.retention = settings.retention;
        }
        let (s3, Some(fields)) = (&mut settings.s3, &self.s3) else { return Ok(settings) };
        s3.enabled = fields.get("disabled") != Some(&Value::Bool(true));
        // The server's credentials are for its own endpoint, and a session token is for one key.
        let leads_elsewhere = fields.get("endpoint").is_some_and(|given| *given != own.s3.endpoint);
        let leads_elsewhere = leads_elsewhere || fields.contains_key("proxy");
        if leads_elsewhere {
            s3.config_secret = None;
        }
        if leads_elsewhere || fields.contains_key("accessKey") {
            (s3.access_key, s3.secret_key, s3.session_token) = (None, None, None);
        }
        for (field, flag) in S3_FIELDS {
            let Some(value) = fields.get(field).filter(|value| !value.is_null()) else { continue };
            match (field, value.as_str().map_or_else(|| value.to_string(), str::to_owned)) {
                ("configSecret", name) if !fields.contains_key("bucket") => {
                    (s3.config_secret, s3.bucket) = (Some(name), None)
                }
                ("configSecret", _) => {}
                // Go writes a time that is not set so.
                ("timeout", text) if text == "0s" => {}
                (_, text) => s3.set(flag, &text).with_context(|| format!("--{flag}"))?,
            }
        }
        Ok(settings)
    }
}

pub(crate) struct Remote {
    settings: Snapshots,
    layout: coracle_config::Layout,
    node: String,
    datastore: Datastore,
    client: kube::Client,
    turn: tokio::sync::Mutex<()>,
}

impl Remote {
    pub(crate) fn new(settings: &ServerSettings, client: kube::Client) -> Self {
        let (node, datastore) = (settings.node.name.to_string(), crate::storage::datastore(settings));
        let layout = settings.layout.clone();
        Self { settings: settings.snapshots.clone(), layout, node, datastore, client, turn: Default::default() }
    }

    pub(crate) async fn answer(&self, request: &[u8]) -> Result<Value> {
        // The parser's words could quote a secret.
        let request: Option<Request> = serde_json::from_slice(request).ok();
        let request = request.context(r#"send {"operation": "save"}, or list, prune or delete"#)?;
        let (settings, _turn) = (request.laid_over(&self.settings)?, self.turn.lock().await);
        let bucket = match settings.s3.enabled {
            true => Some(bucket(&settings.s3, Some(self.client.clone())).await?),
            false => None,
        };
        let (directory, mut changes) = (Directory::new(&settings.dir), Changes::default());
        let deleted = match request.operation {
            Operation::List => {
                let mut entries = spawn_blocking(move || directory.list()).await??;
                if let Some(bucket) = bucket {
                    entries.extend(bucket.list().await?);
                }
                return Ok(file_list(&entries));
            }
            Operation::Save => {
                let source = Source::Served(self.datastore.clone());
                let label = label_in(&self.layout, &settings.name, &self.node);
                let entry = source.save(&directory, &label, settings.compress_harder).await?;
                if let Some(bucket) = &bucket {
                    bucket.upload(&entry).await.context("the snapshot is on the server, but not in S3")?;
                }
                changes.created.push(entry.file_name);
                Vec::new()
            }
            Operation::Prune => {
                let (name, node) = (settings.name.clone(), self.node.clone());
                let mut deleted = spawn_blocking(move || directory.prune(&name, &node, settings.retention)).await??;
                if let Some(bucket) = bucket {
                    deleted.extend(bucket.prune(&settings.name, &self.node).await?);
                }
                deleted
            }
            Operation::Delete => delete(&directory, bucket.as_ref(), &request.name).await?,
        };
        changes.deleted = deleted.into_iter().map(|entry| entry.file_name).collect();
        Ok(json!(changes))
    }
}

/// From the directory and the bucket. Deletes none unless every name is a snapshot's.
pub async fn delete(directory: &Directory, bucket: Option<&Bucket>, names: &[String]) -> Result<Vec<Entry>> {
    let place = directory.clone();
    let mut entries = spawn_blocking(move || place.list()).await??;
    if let Some(bucket) = bucket {
        entries.extend(bucket.list().await?);
    }
    if let Some(name) = names.iter().find(|name| entries.iter().all(|entry| entry.file_name != **name)) {
        bail!(
            "there is no snapshot named {name:?}; give a name from `list`, without its directory. Nothing was deleted"
        );
    }
    let mut deleted = Vec::new();
    for name in names {
        let (place, file_name) = (directory.clone(), name.clone());
        deleted.extend(spawn_blocking(move || place.delete(&file_name)).await??);
        if let Some(bucket) = bucket {
            deleted.extend(bucket.delete(name).await?);
        }
    }
    Ok(deleted)
}
