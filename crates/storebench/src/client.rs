//! gRPC straight on HTTP/2, over a unix socket.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header};
use prost::Message;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::wire::{Compact, Range, RangeResponse, Txn, TxnResponse};

pub const PATIENCE: Duration = Duration::from_secs(30);
const PREFIX_BYTES: usize = 5;

#[derive(Clone)]
pub struct Client(SendRequest<Bytes>);

impl Client {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let (sender, connection) = h2::client::Builder::new()
            .initial_window_size(16 << 20)
            .initial_connection_window_size(64 << 20)
            .handshake(UnixStream::connect(socket).await?)
            .await?;
        tokio::task::spawn_local(connection);
        Ok(Self(sender))
    }

    pub async fn txn(&self, request: &Txn) -> Result<TxnResponse> {
        timeout(PATIENCE, self.call("http://store/etcdserverpb.KV/Txn", request)).await?
    }

    pub async fn range(&self, request: &Range) -> Result<RangeResponse> {
        timeout(PATIENCE, self.call("http://store/etcdserverpb.KV/Range", request)).await?
    }

    /// Returns once the old revisions are gone from the database.
    pub async fn compact(&self, revision: i64) -> Result<()> {
        let request = Compact { revision, physical: true };
        timeout(20 * PATIENCE, self.call("http://store/etcdserverpb.KV/Compact", &request)).await?
    }

    /// The current revision, by kube-apiserver's health check.
    pub async fn revision(&self) -> Result<i64> {
        let request = Range { key: Bytes::from_static(b"/registry/health"), limit: 1, ..Range::default() };
        Ok(self.range(&request).await?.header.revision)
    }

    pub async fn open(&self, method: &'static str) -> Result<(ResponseFuture, SendStream<Bytes>)> {
        let request = Request::builder()
            .method(Method::POST)
            .uri(Uri::from_static(method))
            .header(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"))
            .header(header::TE, HeaderValue::from_static("trailers"))
            .body(())?;
        Ok(self.0.clone().ready().await?.send_request(request, false)?)
    }

    async fn call<T: Message + Default>(&self, method: &'static str, request: &impl Message) -> Result<T> {
        let (response, mut sender) = self.open(method).await?;
        sender.send_data(frame(request)?, true)?;
        let mut answers = Answers::to(response).await?;
        let answer = answers.next().await?.context("no answer")?;
        ensure!(answers.next::<()>().await?.is_none(), "two answers");
        Ok(answer)
    }
}

pub fn frame(message: &impl Message) -> Result<Bytes> {
    let length = message.encoded_len();
    let mut framed = Vec::with_capacity(PREFIX_BYTES + length);
    framed.put_u8(0);
    framed.put_u32(length.try_into()?);
    message.encode(&mut framed)?;
    Ok(framed.into())
}

pub struct Answers {
    body: RecvStream,
    unread: Bytes,
}

impl Answers {
    pub async fn to(response: ResponseFuture) -> Result<Self> {
        let response = response.await?;
        check_status(response.headers())?;
        Ok(Self { body: response.into_body(), unread: Bytes::new() })
    }

    pub async fn next<T: Message + Default>(&mut self) -> Result<Option<T>> {
        if !self.fill().await? {
            check_status(&self.body.trailers().await?.context("no status")?)?;
            return Ok(None);
        }
        let length = self.take(PREFIX_BYTES).await?.slice(1..).get_u32();
        Ok(Some(T::decode(self.take(length as usize).await?)?))
    }

    /// Copies only what spans frames.
    async fn take(&mut self, length: usize) -> Result<Bytes> {
        if self.unread.len() >= length {
            return Ok(self.unread.split_to(length));
        }
        let mut whole = BytesMut::with_capacity(length);
        while whole.len() < length {
            ensure!(self.fill().await?, "an answer was cut short");
            whole.extend_from_slice(&self.unread.split_to(self.unread.len().min(length - whole.len())));
        }
        Ok(whole.freeze())
    }

    /// False at the end of the stream.
    async fn fill(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            let Some(data) = self.body.data().await else { return Ok(false) };
            self.unread = data?;
            self.body.flow_control().release_capacity(self.unread.len())?;
        }
        Ok(true)
    }
}

fn check_status(headers: &HeaderMap) -> Result<()> {
    match headers.get("grpc-status") {
        Some(status) if status != "0" => {
            let message = headers.get("grpc-message").and_then(|text| text.to_str().ok());
            bail!("status {status:?}: {}", message.unwrap_or_default())
        }
        _ => Ok(()),
    }
}
