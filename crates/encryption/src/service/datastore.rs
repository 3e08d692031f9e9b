//! What is read from the datastore itself, past every cache. Requests take the shapes that Kubernetes uses, since
//! the endpoint may be kine.

use std::collections::BTreeMap;

use coracle_etcd_api::client::describe;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::{RangeRequest, RangeResponse, TxnRequest};
use tonic::transport::Channel;

use crate::keys::Keys;
use crate::roster::Report;

const REPORTS: &str = "/coracle/encryption-reports";
const PAGE: i64 = 32;
/// Above a page of the largest Secrets.
const LARGEST_REPLY: usize = 64 << 20;

fn under(directory: &str) -> RangeRequest {
    RangeRequest {
        key: format!("{directory}/").into(),
        range_end: format!("{directory}0").into(),
        ..Default::default()
    }
}

fn name_in(directory: &str, key: &[u8]) -> String {
    String::from_utf8_lossy(key.get(directory.len() + 1..).unwrap_or_default()).into_owned()
}

async fn range(channel: &Channel, request: RangeRequest) -> Result<RangeResponse, String> {
    let mut client = KvClient::new(channel.clone()).max_decoding_message_size(LARGEST_REPLY);
    Ok(client.range(request).await.map_err(describe)?.into_inner())
}

/// With their revisions. One that cannot be read vouches for nothing.
pub(super) async fn reports(channel: &Channel) -> Result<BTreeMap<String, (Report, i64)>, String> {
    let entries = range(channel, under(REPORTS)).await?.kvs.into_iter();
    let parse = |value: &[u8]| serde_json::from_slice(value).unwrap_or_default();
    Ok(entries.map(|entry| (name_in(REPORTS, &entry.key), (parse(&entry.value), entry.mod_revision))).collect())
}

/// Writes only if it differs.
pub(super) async fn send_report(channel: &Channel, name: &str, report: &Report) -> Result<(), String> {
    loop {
        let (stored, revision) = reports(channel).await?.remove(name).unwrap_or_default();
        if stored == *report || swap_report(channel, name, revision, report).await? {
            return Ok(());
        }
    }
}

/// False if the stored one is no longer at `revision`.
pub(super) async fn swap_report(channel: &Channel, name: &str, revision: i64, report: &Report) -> Result<bool, String> {
    let (key, value) = (format!("{REPORTS}/{name}"), serde_json::to_vec(report).map_err(|error| error.to_string())?);
    let request = TxnRequest::put_if_unchanged(key.as_bytes(), revision, value);
    Ok(KvClient::new(channel.clone()).txn(request).await.map_err(describe)?.into_inner().succeeded)
}

/// `NAMESPACE/NAME` of the Secrets that are not stored as `keys` would write them, all at one revision.
pub(super) async fn stale_secrets(channel: &Channel, prefix: &str, keys: &Keys) -> Result<Vec<String>, String> {
    let parts = prefix.split('/').chain(["secrets"]).filter(|part| !part.is_empty());
    let directory = parts.fold(String::new(), |path, part| path + "/" + part);
    let (mut request, mut stale) = (RangeRequest { limit: PAGE, ..under(&directory) }, Vec::new());
    loop {
        let page = range(channel, request.clone()).await?;
        let found = page.kvs.iter().filter(|entry| !keys.wrote(&entry.value));
        stale.extend(found.map(|entry| name_in(&directory, &entry.key)));
        let Some(last) = page.kvs.last().filter(|_| page.more) else { return Ok(stale) };
        request.key = [&last.key[..], b"\0"].concat().into();
        if request.revision == 0 {
            request.revision = page.header.unwrap_or_default().revision;
        }
    }
}
