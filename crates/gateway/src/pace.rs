//! Gives up on a request's body that only trickles.
//!
//! The limit is a rate and not a time, since a token counts only once kube-apiserver has answered, which for an
//! honest upload may be long.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::time::{Sleep, sleep};

use crate::{Body, BoxError};

/// `gives_up` is asked whenever the body is late, and makes it fail by saying yes.
pub fn paced(body: Body, patience: Duration, gives_up: impl Fn() -> bool + Send + Unpin + 'static) -> Body {
    Body::new(Paced { body, due: Box::pin(sleep(patience)), gives_up })
}

struct Paced<F> {
    body: Body,
    due: Pin<Box<Sleep>>,
    gives_up: F,
}

impl<F: Fn() -> bool + Unpin> http_body::Body for Paced<F> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { body, due, gives_up } = self.get_mut();
        let polled = Pin::new(body).poll_frame(cx);
        if let Poll::Ready(Some(Ok(frame))) = &polled {
            let later = due.deadline() + Duration::from_millis(frame.data_ref().map_or(0, Bytes::len) as u64);
            due.as_mut().reset(later);
        }
        if polled.is_pending() && due.as_mut().poll(cx).is_ready() && gives_up() {
            return Poll::Ready(Some(Err("the request's body came too slowly".into())));
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
