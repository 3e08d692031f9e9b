//! Snapshots of this server's datastore: the schedule, and what the `snapshot` commands need of a server.

mod found;
mod into_etcd;
mod keys;
mod remembered;
mod remote;
mod reset;
mod source;

use anyhow::Result;
use coracle_backup::{Bucket, Error, Keeper, Label, Schedule};
use coracle_config::{Problems, S3, ServerSettings};
use coracle_pki::server::Files;
use coracle_supervise::{Supervisor, Tier};
pub use found::{fetch, split_s3_url};
use futures::FutureExt;
pub(crate) use into_etcd::migrate;
pub use into_etcd::{Planted, ensure_others_are_down, has_etcd_data, has_local_data, leave_etcd, restore_into_etcd};
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
pub use keys::{Sealed, Unsealed};
pub use remembered::recall;
pub(crate) use remote::Remote;
pub use remote::{Changes, Operation, Request, S3_FIELDS, delete, file_list};
pub(crate) use reset::allow_reset;
pub use reset::{reset, reset_programs};
pub use source::{Source, own_endpoint};

/// What to do with the other servers, once this one has become the only member of etcd.
pub const REJOINING: &str = "then, on each other server, move server/db/etcd away and start it with --server naming \
                             this one; for one that is gone for good, run `kubectl delete node NAME`";

/// k3s's key for a ConfigMap that holds the endpoint's CA.
const CA_NAME: &str = "etcd-s3-endpoint-ca-name";

pub fn label(name: &str, node: &str) -> Label {
    Label { name: name.into(), node: node.into(), kubernetes: coracle_components::KUBERNETES_VERSION.into() }
}

/// With the Kubernetes version that the server of this data directory runs.
pub fn label_in(layout: &coracle_config::Layout, name: &str, node: &str) -> Label {
    let minor = crate::upgrade::recorded_minor(layout).ok().flatten().unwrap_or(coracle_components::UNRECORDED);
    Label { kubernetes: minor.describe(), ..label(name, node) }
}

/// The Secret with the settings. As in k3s a bucket in the flags wins, which is how to restore while there is no API.
pub fn config_secret(settings: &S3) -> Option<&str> {
    settings.config_secret.as_deref().filter(|_| settings.bucket.is_none())
}

pub(crate) fn check(settings: &ServerSettings, problems: &mut Problems) {
    reset::check(settings, problems);
    let s3 = &settings.snapshots.s3;
    let bucket = (s3.enabled && config_secret(s3).is_none()).then(|| Bucket::check(s3).err()).flatten();
    for problem in settings.snapshots.schedule.parse::<Schedule>().err().into_iter().chain(bucket) {
        problems.push(problem);
    }
}

/// Once the datastore has proved to be the cluster's.
pub(crate) fn start(settings: &ServerSettings, client: &kube::Client, supervisor: &Supervisor) -> Result<()> {
    let (given, s3, board) = (&settings.snapshots, &settings.snapshots.s3, supervisor.board());
    if let Err(error) = remembered::record(settings) {
        board.warn("snapshot settings", format!("`coracle snapshot` will not know this server's flags: {error}"));
    }
    if !s3.enabled && (s3.bucket.is_some() || s3.config_secret.is_some()) {
        board.warn("s3", "snapshots are not copied to S3, though a bucket is named; add --etcd-s3");
    } else if s3.bucket.is_some() && s3.config_secret.is_some() {
        board.warn("s3", "--etcd-s3-config-secret is not read, since --etcd-s3-bucket is given; leave one out");
    }
    if !given.scheduled {
        return Ok(());
    }
    let (s3, client) = (s3.clone(), client.clone());
    let find_bucket = move || {
        let (s3, client) = (s3.clone(), client.clone());
        async move { bucket(&s3, Some(client)).await }.boxed()
    };
    // It is written when the cluster is made or restored, and not at a restart.
    let made = Files::new(&settings.layout.server()).token().metadata().and_then(|token| token.modified());
    let keeper = Keeper {
        settings: given.clone(),
        schedule: given.schedule.parse()?,
        label: label_in(&settings.layout, &given.name, settings.node.name.as_ref()),
        datastore: crate::storage::datastore(settings).channel(),
        bucket: if given.s3.enabled { Some(Box::new(find_bucket)) } else { None },
        since: made.ok().and_then(|made| made.try_into().ok()).unwrap_or_default(),
    };
    supervisor.background(Tier::Client, keeper.run(supervisor.clone()));
    Ok(())
}

/// `client` is needed when there is a [`config_secret`].
pub async fn bucket(settings: &S3, client: Option<kube::Client>) -> Result<Bucket, Error> {
    let Some((name, client)) = config_secret(settings).zip(client) else { return Bucket::new(settings) };
    let patient = tokio::time::timeout(std::time::Duration::from_secs(30), with_secret(settings.clone(), name, client));
    let settings = patient.await.unwrap_or_else(|_| Err(anyhow::anyhow!("the API does not answer")));
    let unusable = |error| Error::Settings(format!("cannot use the Secret kube-system/{name} for S3: {error}"));
    Bucket::new(&settings.map_err(unusable)?)
}

async fn with_secret(mut settings: S3, name: &str, client: kube::Client) -> Result<S3> {
    let secret = kube::Api::<Secret>::namespaced(client.clone(), "kube-system").get_opt(name).await?;
    let mut authorities = Vec::new();
    for (key, value) in secret.ok_or_else(|| anyhow::anyhow!("it does not exist"))?.data.unwrap_or_default() {
        match (key.as_str(), String::from_utf8_lossy(&value.0).trim()) {
            (_, "") => {}
            (CA_NAME, name) => {
                let map = kube::Api::<ConfigMap>::namespaced(client.clone(), "kube-system").get(name).await?;
                let binary = map.binary_data.unwrap_or_default().into_values();
                authorities.extend(binary.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()));
                authorities.extend(map.data.unwrap_or_default().into_values());
            }
            ("etcd-s3-endpoint-ca", pem) => authorities.push(pem.to_owned()),
            (key, text) => settings.set(key, text).map_err(|error| anyhow::anyhow!("{key}: {error}"))?,
        }
    }
    if !authorities.is_empty() {
        // Never a path: who may write a Secret may not read this machine's files.
        anyhow::ensure!(authorities.iter().any(|pem| pem.contains("-----BEGIN")), "its CA is not PEM");
        settings.ca = Some(authorities.join("\n"));
    }
    Ok(settings)
}
