//! Reads a datastore at one revision, page by page, into a file.

use std::collections::BTreeSet;

use bytes::Bytes;
use coracle_etcd_api::client::describe;
use coracle_etcd_api::kv_client::KvClient;
use coracle_etcd_api::lease_client::LeaseClient;
use coracle_etcd_api::{LeaseLeasesRequest, LeaseTimeToLiveRequest, RangeRequest, RangeResponse};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use prost::Message;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::directory::check_room;
use crate::format::{RECORD_BYTES, Writer};
use crate::{Directory, Entry, Error, Header, Lease, blocking};

const ATTEMPTS: u32 = 5;
/// etcd's API limits a page only by count, so the count follows the sizes seen.
const PAGE_BYTES: usize = 1 << 20;
/// As kube-apiserver asks for. Every page costs the datastore a count of all the keys after it.
const PAGE_KEYS: usize = 500;
/// What the compressor may not have written yet.
const HELD_BACK: u64 = 256 << 10;
/// A lease that has ended since the revision still holds keys in it. They go as soon as they are restored.
pub(crate) const SHORTEST_TTL: i64 = 2;

/// What a snapshot says of itself.
#[derive(Clone, Debug)]
pub struct Label {
    pub name: String,
    pub node: String,
    pub kubernetes: String,
}

/// Returns once the snapshot is on the disk and has been read back.
pub async fn save(channel: &Channel, directory: &Directory, label: &Label, harder: bool) -> Result<Entry, Error> {
    for _ in 0..ATTEMPTS {
        match attempt(channel, directory, label, if harder { 9 } else { 3 }).await? {
            Some(entry) => return Ok(entry),
            None => tracing::info!("The datastore was compacted under a snapshot, which starts over"),
        }
    }
    Err(Error::Overtaken(ATTEMPTS))
}

fn failed(status: Status) -> Error {
    Error::Datastore(describe(status))
}

/// `None` if the revision was compacted meanwhile.
async fn attempt(channel: &Channel, directory: &Directory, label: &Label, level: i32) -> Result<Option<Entry>, Error> {
    let mut pages = Pages::new(channel);
    let time = Timestamp::now();
    let Some(mut page) = pages.next().await? else { return Ok(None) };
    let Label { name, node, kubernetes } = label.clone();
    let header =
        Header { name, node, time, revision: pages.revision, coracle: env!("CARGO_PKG_VERSION").into(), kubernetes };

    let (place, opening) = (directory.clone(), header.clone());
    let (mut writer, draft) = blocking(move || {
        let draft = place.draft()?;
        Ok((Writer::new(draft.as_file().try_clone()?, &opening, level)?, draft))
    })
    .await?;
    let mut held = BTreeSet::new();
    loop {
        held.extend(page.kvs.iter().map(|key| key.lease).filter(|id| *id != 0));
        let (more, place) = (page.more && !page.kvs.is_empty(), directory.clone());
        writer = blocking(move || {
            check_room(place.path(), page.encoded_len() as u64 + HELD_BACK)?;
            page.kvs.iter().try_for_each(|key| writer.key(key))?;
            Ok(writer)
        })
        .await?;
        if !more {
            break;
        }
        let Some(next) = pages.next().await? else { return Ok(None) };
        page = next;
    }
    let (leases, place) = (leases(channel, held).await?, directory.clone());
    blocking(move || {
        writer.finish(&leases)?;
        place.publish(draft, &header).map(Some)
    })
    .await
}

struct Pages {
    kv: KvClient<Channel>,
    /// Zero until the first page has fixed it.
    revision: i64,
    from: Bytes,
    limit: usize,
}

impl Pages {
    fn new(channel: &Channel) -> Self {
        let kv = KvClient::new(channel.clone()).max_decoding_message_size(RECORD_BYTES);
        Self { kv, revision: 0, from: Bytes::from_static(b"\0"), limit: 4 }
    }

    /// `None` if the revision has been compacted.
    async fn next(&mut self) -> Result<Option<RangeResponse>, Error> {
        let page = loop {
            let request = RangeRequest {
                key: self.from.clone(),
                range_end: Bytes::from_static(b"\0"),
                limit: self.limit as i64,
                revision: self.revision,
                ..Default::default()
            };
            match self.kv.range(request).await {
                Ok(page) => break page.into_inner(),
                Err(status) if status.message().contains("has been compacted") => return Ok(None),
                // The page was too large for one side.
                Err(status)
                    if self.limit > 1 && matches!(status.code(), Code::OutOfRange | Code::ResourceExhausted) =>
                {
                    self.limit = 1;
                }
                Err(status) => return Err(failed(status)),
            }
        };
        if self.revision == 0 {
            self.revision = page.header.as_ref().map_or(0, |header| header.revision);
        }
        if let Some(last) = page.kvs.last() {
            self.from = [&last.key[..], b"\0"].concat().into();
        }
        let largest = page.kvs.iter().map(Message::encoded_len).max().unwrap_or(1);
        self.limit = (PAGE_BYTES / largest.max(1)).clamp(1, (self.limit * 2).min(PAGE_KEYS));
        Ok(Some(page))
    }
}

/// Leases have no revisions: these are the ones alive now, and those that the keys hold.
async fn leases(channel: &Channel, held: BTreeSet<i64>) -> Result<Vec<Lease>, Error> {
    let mut client = LeaseClient::new(channel.clone()).max_decoding_message_size(4 * RECORD_BYTES);
    let alive = client.lease_leases(LeaseLeasesRequest {}).await.map_err(failed)?.into_inner().leases;
    let ids: BTreeSet<i64> = alive.into_iter().map(|lease| lease.id).chain(held).collect();
    let ask = move |id| {
        let mut client = client.clone();
        async move {
            let answer = client.lease_time_to_live(LeaseTimeToLiveRequest { id, keys: false }).await.map_err(failed)?;
            Ok(Lease { id, ttl: answer.get_ref().granted_ttl.max(SHORTEST_TTL) })
        }
    };
    stream::iter(ids).map(ask).buffered(16).try_collect().await
}
