//! A few HTTP/1.1 connections for small requests that end soon, which Go's server answers faster that way.
//!
//! Many callers use one such connection in turn, so nothing of theirs may say where a request ends: its body is read
//! whole first, and the length that is sent is our own count.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, EXPECT};
use http::{Method, Response, Version, request};
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use tokio::time::{Instant, timeout_at};

use super::{Failure, Upstream, connecting, may_repeat, no_answer, unswitched};
use crate::body::{self, Body};

/// Once the upstream is busy with more, they gain nothing.
pub(super) const AT_ONCE: usize = 2;
const BODY_BYTES: usize = 32 << 10;
/// A body that is slower is streamed.
const BODY_TIME: Duration = Duration::from_millis(20);

impl Upstream {
    /// As [`Self::send`], for a request whose answer is expected to end soon. One that does not delays no other.
    pub async fn send_brief(&self, head: request::Parts, body: Body) -> Result<Response<Body>, Failure> {
        let is_plain = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE].contains(&head.method);
        let length = declared_length(&head, &body).filter(|length| is_plain && *length <= BODY_BYTES);
        let body = match length {
            None => body,
            Some(length) => match whole(body, length).await {
                Ok(content) => match self.try_brief(&head, content.clone()).await {
                    Some(outcome) => return outcome,
                    None => body::full(content),
                },
                Err(body) => body,
            },
        };
        self.send(head, body).await
    }

    /// `None` if the request can still be sent the usual way.
    async fn try_brief(&self, head: &request::Parts, content: Bytes) -> Option<Result<Response<Body>, Failure>> {
        let pool = self.pool.load_full();
        let turn = pool.brief_turns.clone().try_acquire_owned().ok()?;
        let mut request = self.request(head, Version::HTTP_11, body::full(content)).ok()?;
        [CONTENT_LENGTH, EXPECT].into_iter().for_each(|name| _ = request.headers_mut().remove(name));
        let mut sender = match pool.brief_spares.take() {
            Some(sender) => sender,
            None => Box::pin(connecting(pool.fresh(&*self.dialer))).await.ok()?,
        };
        match sender.send_request(request).await {
            Ok(response) => {
                pool.brief_spares.keep(sender, self.options.idle);
                Some(unswitched(response, turn))
            }
            Err(error) if !pool.cut.is_cancelled() && may_repeat(&head.method, &error) => None,
            Err(error) => Some(Err(no_answer(&pool, error))),
        }
    }
}

fn declared_length(head: &request::Parts, body: &Body) -> Option<usize> {
    match head.headers.get(CONTENT_LENGTH) {
        Some(length) => length.to_str().ok()?.parse().ok(),
        None => body.is_end_stream().then_some(0),
    }
}

/// The content, if it is just `length` bytes and comes in time. Otherwise a body with all that this one had.
async fn whole(mut body: Body, length: usize) -> Result<Bytes, Body> {
    let (mut content, deadline) = (BytesMut::with_capacity(length), Instant::now() + BODY_TIME);
    let odd = loop {
        match timeout_at(deadline, body.frame()).await {
            Ok(None) if content.len() == length => return Ok(content.freeze()),
            // A stream that its caller has reset can seem to have ended well.
            Ok(None) => break Some(Err("the body is shorter than its declared length".into())),
            Ok(Some(Ok(frame))) => match frame.data_ref().filter(|chunk| content.len() + chunk.len() <= length) {
                Some(chunk) => content.extend_from_slice(chunk),
                None => break Some(Ok(frame)),
            },
            Ok(failure) => break failure,
            Err(_) => break None,
        }
    };
    let read = (!content.is_empty()).then(|| Ok(Frame::data(content.freeze())));
    Err(Body::new(StreamBody::new(stream::iter(read.into_iter().chain(odd)).chain(BodyStream::new(body)))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_is_whole_only_at_its_declared_length_and_otherwise_loses_nothing() {
        assert_eq!(whole(body::full("abc"), 3).await.unwrap(), "abc");
        assert_eq!(whole(body::full("abc"), 2).await.unwrap_err().collect().await.unwrap().to_bytes(), "abc");
        assert!(whole(body::full("abc"), 4).await.unwrap_err().collect().await.is_err());

        let frames = [Frame::data(Bytes::from("abc")), Frame::trailers(http::HeaderMap::new())];
        let with_trailers = Body::new(StreamBody::new(stream::iter(frames.map(Ok))));
        let rest = whole(with_trailers, 3).await.unwrap_err().collect().await.unwrap();
        assert!(rest.trailers().is_some() && rest.to_bytes() == "abc");
    }
}
