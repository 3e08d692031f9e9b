//! A few HTTP/1.1 connections for small requests that end soon, which Go's server answers faster that way.
//!
//! Many callers use one such connection in turn, so nothing of theirs may say where a request ends: its body is read
//! whole first, and the length that is sent is our own count.

use std::time::Duration;

use bytes::{Bytes, BytesMut};
use http::header::{CONTENT_LENGTH, EXPECT};
use http::{Method, Response, Version, request};
use http_body::Body as _;
use http_body_util::BodyExt;

use super::pool::Pool;
use super::{Failure, Replay, Upstream, connecting, may_repeat, no_answer, unswitched};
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
        let (pool, replay) = (self.pool.load_full(), Replay::new(body));
        if let Some(length) = length
            && let Some(outcome) = self.try_brief(&pool, &head, &replay, length).await
        {
            return outcome;
        }
        self.send_replayed(&pool, head, replay).await
    }

    /// `None` if the request can still be sent the usual way.
    async fn try_brief(
        &self,
        pool: &Pool,
        head: &request::Parts,
        replay: &Replay,
        length: usize,
    ) -> Option<Result<Response<Body>, Failure>> {
        let turn = pool.brief_turns.clone().try_acquire_owned().ok()?;
        let content = tokio::time::timeout(BODY_TIME, whole(replay.rewind()?, length)).await.ok()??;
        let mut request = self.request(head, Version::HTTP_11, body::full(content)).ok()?;
        [CONTENT_LENGTH, EXPECT].into_iter().for_each(|name| _ = request.headers_mut().remove(name));
        let mut sender = match pool.brief_spares.take() {
            Some(sender) => sender,
            None => match Box::pin(connecting(pool.fresh(&*self.dialer))).await {
                Ok(sender) => sender,
                Err(failure) => return Some(Err(failure)),
            },
        };
        match sender.send_request(request).await {
            Ok(response) => {
                pool.brief_spares.keep(sender, self.options.idle);
                Some(unswitched(response, turn))
            }
            Err(error) if !pool.cut.is_cancelled() && may_repeat(&head.method, &error) => None,
            Err(error) => Some(Err(no_answer(pool, error))),
        }
    }
}

fn declared_length(head: &request::Parts, body: &Body) -> Option<usize> {
    match head.headers.get(CONTENT_LENGTH) {
        Some(length) => length.to_str().ok()?.parse().ok(),
        None => body.is_end_stream().then_some(0),
    }
}

/// A stream that its caller has reset can seem to have ended well, so the length must agree.
async fn whole(mut body: Body, length: usize) -> Option<Bytes> {
    let mut content = BytesMut::with_capacity(length);
    while let Some(frame) = body.frame().await {
        let chunk = frame.ok()?.into_data().ok().filter(|chunk| content.len() + chunk.len() <= length)?;
        content.extend_from_slice(&chunk);
    }
    (content.len() == length).then(|| content.freeze())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_body_is_whole_only_at_its_declared_length() {
        for (length, expected) in [(2, None), (3, Some("abc".into())), (4, None)] {
            assert_eq!(whole(body::full("abc"), length).await, expected);
        }
    }
}
