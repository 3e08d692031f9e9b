//! The key in which servers with an API tell those without one where it is.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use coracle_etcd_api::client::{Access, changed};
use coracle_supervise::Supervisor;
use tokio::sync::watch;

use crate::cluster::Cluster;

pub const KEY: &str = "k3s/apiaddresses";

type Addresses = BTreeSet<SocketAddr>;

/// The stored addresses, and the revision at which they were read.
async fn read(cluster: &Cluster) -> Result<(Addresses, i64), String> {
    let reply = cluster.range(KEY, "").await?;
    let addresses = reply.kvs.first().and_then(|kv| serde_json::from_slice(&kv.value).ok());
    Ok((addresses.unwrap_or_default(), reply.header.unwrap_or_default().revision))
}

pub async fn api_addresses(etcd: &Access) -> Result<Addresses, String> {
    Ok(read(&Cluster::at(etcd)).await?.0)
}

/// Keeps the key equal to `published`, and never empties it.
pub fn keep_api_addresses(supervisor: &Supervisor, etcd: &Access, published: watch::Receiver<Addresses>) {
    let cluster = Cluster::at(etcd);
    supervisor.task("telling etcd where the API is", move || keep(cluster.clone(), published.clone()));
}

async fn keep(cluster: Cluster, mut published: watch::Receiver<Addresses>) -> Result<(), String> {
    loop {
        let Ok(wanted) = published.wait_for(|all| !all.is_empty()).await.map(|all| all.clone()) else { return Ok(()) };
        let (stored, revision) = read(&cluster).await?;
        if stored != wanted {
            cluster.put(KEY.to_owned(), serde_json::to_vec(&wanted).map_err(|error| error.to_string())?).await?;
            // For a moment two servers may see different lists, and must not race to overwrite each other.
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        tokio::select! {
            Ok(()) = published.changed() => {}
            () = changed(cluster.0.clone(), KEY, "", revision) => {}
        }
    }
}

/// Empty until a server with an API has joined.
pub fn follow_api_addresses(supervisor: &Supervisor, etcd: &Access) -> watch::Receiver<Addresses> {
    let (cluster, (sender, addresses)) = (Cluster::at(etcd), watch::channel(Addresses::new()));
    supervisor.task("asking etcd where the API is", move || follow(cluster.clone(), sender.clone()));
    addresses
}

async fn follow(cluster: Cluster, addresses: watch::Sender<Addresses>) -> Result<(), String> {
    loop {
        let (stored, revision) = read(&cluster).await?;
        addresses.send_if_modified(|known| std::mem::replace(known, stored.clone()) != stored);
        changed(cluster.0.clone(), KEY, "", revision).await;
    }
}
