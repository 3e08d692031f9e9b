//! Fetches one file over HTTP and checks it against its published checksum.
//!
//! A partial download is named after the digest that it must end up with. So it is only ever resumed
//! towards the same contents, from any mirror, and a changed file starts afresh.

use std::{
    error::Error as _,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::{Client, Response, StatusCode, Url, header};
use tokio::{fs, io::AsyncWriteExt};

use crate::{Error, Progress, blocking, cache::Writer, checksum, error::At, machine::Machine};

const ATTEMPTS: u32 = 5;
/// The largest real download is under 100 MiB.
const MAX_FILE_BYTES: u64 = 512 << 20;
const MAX_CHECKSUMS_BYTES: usize = 1 << 20;

enum Failure {
    Passing(String),
    Lasting(String),
    Local(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        Self::Passing(describe(error))
    }
}

fn describe(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return "the connection stalled".to_owned();
    }
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    causes.fold(error.to_string(), |text, cause| format!("{text}: {cause}"))
}

/// An address without the password that a mirror's may hold.
pub(crate) fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

pub(crate) struct Downloader<'a> {
    client: Client,
    retry_pause: Duration,
    writer: &'a Writer,
    progress: &'a dyn Progress,
}

impl<'a> Downloader<'a> {
    pub fn new(machine: &Machine, writer: &'a Writer, progress: &'a dyn Progress) -> Result<Self, Error> {
        let client = (machine.http)()
            .user_agent(concat!("coracle/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(machine.stall)
            .read_timeout(machine.stall)
            .build()
            .map_err(|error| Error::Download { url: "releases".to_owned(), cause: describe(error) })?;
        Ok(Self { client, retry_pause: machine.retry_pause, writer, progress })
    }

    /// Returns the verified file, for the caller to move or remove.
    pub async fn fetch(&self, item: &str, url: &Url, checksums: &Url) -> Result<PathBuf, Error> {
        let list = self.retry(checksums, || self.read_checksums(checksums)).await?;
        let file_name = url.path().rsplit('/').next().unwrap_or_default();
        let expected = checksum::published(&list, file_name).ok_or_else(|| Error::Release {
            url: shown(checksums),
            cause: format!("it holds no SHA-256 checksum for {file_name}"),
        })?;
        let part = self.writer.partial(&expected)?;
        let mut has_old_bytes = part.exists();
        loop {
            self.retry(url, || self.complete(item, url, &part)).await?;
            let file = part.clone();
            let actual = blocking(move || checksum::of_file(&file).at("read", &file)).await?;
            if actual == expected {
                return Ok(part);
            }
            fs::remove_file(&part).await.at("remove", &part)?;
            if !std::mem::take(&mut has_old_bytes) {
                return Err(Error::Checksum { url: shown(url), expected, actual });
            }
            self.progress.note(&format!("The resumed download of {item} failed its checksum and was discarded"));
        }
    }

    async fn retry<T, F>(&self, url: &Url, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut failures = 0;
        let cause = loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(Failure::Local(error)) => return Err(error),
                Err(Failure::Lasting(cause)) => break cause,
                Err(Failure::Passing(cause)) if failures + 1 == ATTEMPTS => {
                    break format!("{cause} ({ATTEMPTS} attempts)");
                }
                Err(Failure::Passing(cause)) => {
                    if failures == 0 {
                        self.progress.note(&format!("Trying {} again: {cause}", shown(url)));
                    }
                    tokio::time::sleep(self.retry_pause * (1 << failures)).await;
                    failures += 1;
                }
            }
        };
        Err(Error::Download { url: shown(url), cause })
    }

    async fn read_checksums(&self, url: &Url) -> Result<String, Failure> {
        let mut response = accepted(self.client.get(url.clone()).send().await?)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_CHECKSUMS_BYTES {
                return Err(too_large(MAX_CHECKSUMS_BYTES as u64));
            }
        }
        Ok(String::from_utf8_lossy(&body).into_owned())
    }

    /// Adds to `part` what it lacks.
    async fn complete(&self, item: &str, url: &Url, part: &Path) -> Result<(), Failure> {
        let held = fs::metadata(part).await.map_or(0, |metadata| metadata.len());
        let mut request = self.client.get(url.clone());
        if held > 0 {
            request = request.header(header::RANGE, format!("bytes={held}-"));
        }
        let response = request.send().await?;
        if held > 0 && response.status() == StatusCode::RANGE_NOT_SATISFIABLE {
            return Ok(()); // There is no more. The checksum decides whether what we hold is right.
        }
        let mut response = accepted(response)?;
        let mut done = if response.status() == StatusCode::PARTIAL_CONTENT { held } else { 0 };
        if done > 0 && !starts_at(&response, done) {
            fs::remove_file(part).await.at("remove", part)?;
            return Err(Failure::Passing("the server sent the wrong range, so the part held was discarded".into()));
        }
        let total = response.content_length().map(|rest| rest.saturating_add(done));
        if total.is_some_and(|total| total > MAX_FILE_BYTES) {
            return Err(too_large(MAX_FILE_BYTES));
        }

        let mut file = fs::File::options().create(true).append(true).open(part).await.at("write", part)?;
        file.set_len(done).await.at("write", part)?;
        self.progress.start(item, total);
        while let Some(chunk) = response.chunk().await? {
            done += chunk.len() as u64;
            if done > MAX_FILE_BYTES {
                fs::remove_file(part).await.at("remove", part)?;
                return Err(too_large(MAX_FILE_BYTES));
            }
            file.write_all(&chunk).await.at("write", part)?;
            // Tokio writes in the background; a retry must see the true length.
            file.flush().await.at("write", part)?;
            self.progress.advance(item, done);
        }
        Ok(())
    }
}

fn accepted(response: Response) -> Result<Response, Failure> {
    let status = response.status();
    let cause = format!("the server answered {status}");
    match status.as_u16() {
        200 | 206 => Ok(response),
        408 | 429 | 500.. => Err(Failure::Passing(cause)),
        _ => Err(Failure::Lasting(cause)),
    }
}

fn starts_at(response: &Response, offset: u64) -> bool {
    let range = response.headers().get(header::CONTENT_RANGE);
    range.is_some_and(|range| range.as_bytes().starts_with(format!("bytes {offset}-").as_bytes()))
}

fn too_large(limit: u64) -> Failure {
    Failure::Lasting(format!("it is larger than the limit of {} MiB", limit >> 20))
}
