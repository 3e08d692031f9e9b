//! Serves `server/static` at `/static/`, to anyone, as k3s does. Unlike k3s it lists no directory.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use coracle_gateway::{Body, Routes, body, status};
use futures::future::BoxFuture;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderValue, Method, Request, Response, StatusCode, request};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use percent_encoding::percent_decode_str;
use tokio::task::spawn_blocking;

use crate::file::{self, Stamp};

const PREFIX: &str = "/static/";
const CHUNK: u64 = 32 << 10;

pub struct StaticFiles {
    directory: PathBuf,
}

#[derive(Clone)]
struct Found {
    path: PathBuf,
    stamp: Stamp,
    size: u64,
}

impl StaticFiles {
    pub fn new(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub(crate) async fn answer(&self, method: &Method, target: &str) -> Response<Body> {
        if method != Method::GET && method != Method::HEAD {
            return status(StatusCode::METHOD_NOT_ALLOWED, "this route takes GET and HEAD");
        }
        let (directory, target) = (self.directory.clone(), target.to_owned());
        let Ok(Some(found)) = spawn_blocking(move || find(&directory, &target)).await else {
            return status(StatusCode::NOT_FOUND, "there is no such file in server/static on this server");
        };
        let size = HeaderValue::from(found.size);
        let mut response = Response::new(if method == Method::GET { content(found) } else { body::empty() });
        let headers = response.headers_mut();
        headers.insert(CONTENT_LENGTH, size);
        // No page may run in a browser under the API's name.
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    }
}

/// A link is followed only if it ends inside the directory.
fn find(directory: &Path, target: &str) -> Option<Found> {
    let name: Vec<u8> = percent_decode_str(target.strip_prefix(PREFIX)?).collect();
    if name.split(|byte| *byte == b'/').any(|segment| segment.is_empty() || segment.starts_with(b".")) {
        return None;
    }
    let directory = directory.canonicalize().ok()?;
    let path = directory.join(OsStr::from_bytes(&name)).canonicalize().ok()?;
    let about = path.metadata().ok().filter(|about| about.is_file() && path.starts_with(&directory))?;
    Some(Found { path, stamp: Stamp::from(&about), size: about.len() })
}

/// Opens the file for each chunk, so that strangers who stop reading hold no descriptor.
fn content(found: Found) -> Body {
    let chunks = futures::stream::try_unfold(0, move |offset| {
        let Found { path, stamp, size } = found.clone();
        let read = move || {
            let (file, mut chunk) = (file::open(&path)?, vec![0; CHUNK.min(size - offset) as usize]);
            file.read_exact_at(&mut chunk, offset)?;
            if Stamp::from(&file.metadata()?) != stamp {
                return Err(io::Error::other("the file has changed"));
            }
            Ok(Some((Frame::data(Bytes::from(chunk)), offset + CHUNK)))
        };
        async move { if offset < size { spawn_blocking(read).await? } else { Ok::<_, io::Error>(None) } }
    });
    body::boxed(StreamBody::new(chunks))
}

impl Routes for StaticFiles {
    fn claims(&self, head: &request::Parts) -> bool {
        head.uri.path().starts_with(PREFIX)
    }

    fn handle(&self, request: Request<Incoming>) -> BoxFuture<'_, Response<Body>> {
        let (head, _) = request.into_parts();
        Box::pin(async move { self.answer(&head.method, head.uri.path()).await })
    }
}
