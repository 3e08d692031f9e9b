//! Snapshots in S3, or in anything that speaks its protocol.

mod client;

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use client::{Client, Request, VALIDITY};
use coracle_config::S3;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use reqwest::StatusCode;
use rusty_s3::S3Action;
use rusty_s3::actions::{CreateMultipartUpload, ListObjectsV2};

use crate::catalog::{self, ENDING};
use crate::directory::check_room;
use crate::format::{self, MAX_BYTES, OPENING_BYTES};
use crate::{Entry, Error, blocking};

/// One part is in memory at a time, and has the whole time limit to itself.
const PART_BYTES: u64 = 8 << 20;
/// S3's limit.
const MAX_PARTS: u64 = 10_000;
/// Of a thousand objects each.
const MAX_PAGES: usize = 1000;

pub struct Bucket {
    client: Client,
    /// Empty, or ends in a slash.
    folder: String,
    retention: u32,
}

fn not_s3(error: impl std::fmt::Display) -> Error {
    Error::S3(format!("the endpoint does not answer as S3 does ({error}); check --etcd-s3-endpoint"))
}

impl Bucket {
    /// The mistakes in the settings that show without a file or the network.
    pub fn check(settings: &S3) -> Result<(), Error> {
        client::address(settings).map(drop)
    }

    /// Sends nothing yet.
    pub fn new(settings: &S3) -> Result<Self, Error> {
        let folder = if settings.folder.is_empty() { String::new() } else { format!("{}/", settings.folder) };
        Ok(Self { client: Client::new(settings)?, folder, retention: settings.retention })
    }

    pub fn location(&self, file_name: &str) -> String {
        format!("s3://{}/{}", self.client.bucket.name(), self.key(file_name))
    }

    fn key(&self, file_name: &str) -> String {
        format!("{}{file_name}", self.folder)
    }

    /// Copies a snapshot from the disk, unless it is there already. The object appears whole or not at all.
    pub async fn upload(&self, entry: &Entry) -> Result<(), Error> {
        // Credentials may allow nothing but writing.
        let there = self.entries(&entry.file_name).await.unwrap_or_default();
        if there.iter().any(|found| found.size == entry.size && found.header == entry.header) {
            return Ok(());
        }
        let (Client { bucket, credentials, .. }, key) = (&self.client, self.key(&entry.file_name));
        let path = Path::new(&entry.location);
        let file = Arc::new(File::open(path).map_err(|error| coracle_host::fs::context("read", path, error))?);
        let (credentials, doing) = (Some(credentials), format!("store {key}"));
        if entry.size <= PART_BYTES {
            let url = bucket.put_object(credentials, &key).sign(VALIDITY);
            return self.client.send(&doing, url, Request::Put(read(&file, 0, entry.size).await?)).await.map(drop);
        }
        let url = bucket.create_multipart_upload(credentials, &key).sign(VALIDITY);
        let begun = self.client.send(&doing, url, Request::Post(Bytes::new())).await?;
        let begun = CreateMultipartUpload::parse_response(&String::from_utf8_lossy(&begun.body)).map_err(not_s3)?;
        let (id, part_bytes) = (begun.upload_id(), PART_BYTES.max(entry.size.div_ceil(MAX_PARTS)));
        let outcome = async {
            let mut etags = Vec::new();
            for part in 0..entry.size.div_ceil(part_bytes) {
                let body = read(&file, part * part_bytes, entry.size.min((part + 1) * part_bytes)).await?;
                let url = bucket.upload_part(credentials, &key, part as u16 + 1, id).sign(VALIDITY);
                etags.push(self.client.send(&doing, url, Request::Put(body)).await?.etag);
            }
            let (url, body) = {
                let end = bucket.complete_multipart_upload(credentials, &key, id, etags.iter().map(String::as_str));
                (end.sign(VALIDITY), end.body())
            };
            self.client.send(&doing, url, Request::Post(body.into())).await.map(drop)
        }
        .await;
        if outcome.is_err() {
            // Parts that are left are paid for.
            let url = bucket.abort_multipart_upload(credentials, &key, id).sign(VALIDITY);
            let _ = self.client.send(&doing, url, Request::Delete).await;
        }
        outcome
    }

    /// Into a file without a name, in `dir`.
    pub async fn download(&self, file_name: &str, dir: &Path) -> Result<File, Error> {
        let found = self.objects(file_name).await?.into_iter().find(|(name, _)| name == file_name);
        let missing =
            || format!("{} does not exist; `coracle snapshot list` shows what does", self.location(file_name));
        let (_, size) = found.ok_or_else(|| Error::S3(missing()))?;
        if size > MAX_BYTES {
            return Err(Error::TooLarge("256 GiB"));
        }
        check_room(dir, size)?;
        let mut file = tempfile::tempfile_in(dir).map_err(|error| coracle_host::fs::context("write in", dir, error))?;
        for from in (0..size).step_by(PART_BYTES as usize) {
            let part = self.part(file_name, from, size.min(from + PART_BYTES)).await?;
            file = blocking(move || Ok(file.write_all(&part).map(|()| file)?)).await?;
        }
        Ok(file)
    }

    /// Oldest first. Objects that do not begin as a snapshot does are left out.
    pub async fn list(&self) -> Result<Vec<Entry>, Error> {
        self.entries("").await
    }

    /// Deletes those of one name and node that are beyond the retention.
    pub async fn prune(&self, name: &str, node: &str) -> Result<Vec<Entry>, Error> {
        if self.retention == 0 {
            return Ok(Vec::new());
        }
        let series = catalog::series(self.entries(&catalog::stem(name, node)).await?, name, node, Timestamp::now());
        let surplus = catalog::surplus(&series, self.retention);
        for entry in surplus {
            self.remove(entry).await?;
        }
        Ok(surplus.to_vec())
    }

    /// `None` if there is no snapshot of this name. Nothing else is ever deleted.
    pub async fn delete(&self, file_name: &str) -> Result<Option<Entry>, Error> {
        let found = self.entries(file_name).await?.into_iter().find(|entry| entry.file_name == file_name);
        if let Some(entry) = &found {
            self.remove(entry).await?;
        }
        Ok(found)
    }

    async fn remove(&self, entry: &Entry) -> Result<(), Error> {
        let key = self.key(&entry.file_name);
        let url = self.client.bucket.delete_object(Some(&self.client.credentials), &key).sign(VALIDITY);
        self.client.send(&format!("delete {key}"), url, Request::Delete).await.map(drop)
    }

    async fn entries(&self, prefix: &str) -> Result<Vec<Entry>, Error> {
        let mut objects = self.objects(prefix).await?;
        objects.retain(|(name, size)| name.ends_with(ENDING) && *size > 0);
        let entries = stream::iter(objects).map(|(name, size)| self.entry(name, size)).buffered(8);
        let mut entries: Vec<Entry> = entries.try_collect::<Vec<_>>().await?.into_iter().flatten().collect();
        entries.sort_by_key(|entry| entry.header.time);
        Ok(entries)
    }

    async fn entry(&self, file_name: String, size: u64) -> Result<Option<Entry>, Error> {
        let location = self.location(&file_name);
        let start = match self.part(&file_name, 0, size.min(OPENING_BYTES)).await {
            // Archived, or deleted a moment ago.
            Err(Error::S3(why)) if why.contains("InvalidObjectState") || why.contains("NoSuchKey") => return Ok(None),
            start => start?,
        };
        let header = format::header(&start).inspect_err(|fault| tracing::warn!("Passing over {location}: it {fault}"));
        Ok(header.ok().map(|header| Entry { file_name, location, size, header }))
    }

    async fn part(&self, file_name: &str, from: u64, to: u64) -> Result<Bytes, Error> {
        let key = self.key(file_name);
        let url = self.client.bucket.get_object(Some(&self.client.credentials), &key).sign(VALIDITY);
        let answer = self.client.send(&format!("read {key}"), url, Request::GetPart(from, to)).await?;
        let is_part =
            (from == 0 || answer.status == StatusCode::PARTIAL_CONTENT) && answer.body.len() as u64 == to - from;
        if is_part { Ok(answer.body) } else { Err(not_s3("it sent other bytes than were asked for")) }
    }

    /// The name and size of each object in the folder whose name starts so.
    async fn objects(&self, prefix: &str) -> Result<Vec<(String, u64)>, Error> {
        let (mut objects, mut next) = (Vec::new(), None::<String>);
        for _ in 0..MAX_PAGES {
            let mut list = self.client.bucket.list_objects_v2(Some(&self.client.credentials));
            list.with_prefix(self.key(prefix));
            list.with_delimiter("/");
            if let Some(token) = next {
                list.with_continuation_token(token);
            }
            let answer = self.client.send("list snapshots", list.sign(VALIDITY), Request::Get).await?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&answer.body)).map_err(not_s3)?;
            for object in page.contents {
                let name = object.key.strip_prefix(&self.folder).filter(|name| !name.contains(char::is_control));
                objects.extend(name.map(|name| (name.to_owned(), object.size.unwrap_or_default())));
            }
            next = page.next_continuation_token;
            if next.is_none() {
                return Ok(objects);
            }
        }
        Err(Error::S3(
            "the folder holds over 1,000,000 objects; give snapshots an --etcd-s3-folder of their own".into(),
        ))
    }
}

async fn read(file: &Arc<File>, from: u64, to: u64) -> Result<Bytes, Error> {
    let file = file.clone();
    blocking(move || {
        let mut part = vec![0; (to - from) as usize];
        file.read_exact_at(&mut part, from)?;
        Ok(part.into())
    })
    .await
}
