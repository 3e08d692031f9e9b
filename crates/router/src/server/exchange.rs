//! One request: its checks, its route, its time-outs, and the bodies both ways.

use std::pin::{Pin, pin};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use coracle_gateway::proxy::{Replay, Upgrade, hop};
use coracle_gateway::{Body, BoxError, body};
use http::header::CONNECTION;
use http::{HeaderValue, Method, Request, Response, StatusCode, Version, request};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::activity::Moment;
use super::connection::{Caller, Turn};
use super::forward::{self, Outgoing};
use super::headers;
use super::kept::Lease;
use super::page::{self, Page};
use super::routes::Miss;
use crate::limits;
use crate::table::{Action, Options};

pub enum Content {
    /// The connection is kept again once this is dropped.
    Leased {
        body: Incoming,
        _lease: Lease,
    },
    Other(Body),
}

pub struct Answer {
    content: Content,
    _turn: Option<Turn>,
}

pub async fn answer(caller: Rc<Caller>, request: Request<Incoming>) -> Response<Answer> {
    let (mut turn, mut silence) = (Turn::take(&caller), limits::SILENCE);
    let (version, is_head) = (request.version(), request.method() == Method::HEAD);
    let outcome = if turn.is_some() { route(&caller, request, &mut silence).await } else { Err(page::BUSY) };
    let mut response = outcome.unwrap_or_else(|page| page.response().map(Content::Other));
    let status = response.status();
    let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
    turn.iter_mut().for_each(|turn| turn.answer(silence, is_upgrade));
    caller.state.count(|counts| counts.answers[usize::from(status.as_u16() / 100).min(5) - 1] += 1);
    if version == Version::HTTP_2 {
        // Over HTTP/2, hyper would send the text of our own pages.
        if is_head {
            *response.body_mut() = Content::Other(body::empty());
        }
    } else if !is_upgrade && caller.state.retiring.is_cancelled() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response.map(|content| Answer { content, _turn: turn })
}

async fn route(caller: &Caller, request: Request<Incoming>, silence: &mut Duration) -> Result<Response<Content>, Page> {
    let (mut head, body) = request.into_parts();
    if head.method == Method::CONNECT {
        return Err(page::NO_TUNNEL);
    }
    let site = caller.origin.site(&head).ok_or(page::BAD_HOST)?;
    if caller.greeted.as_ref().is_some_and(|greeted| caller.state.tls.is_misdirected(greeted, &site.name)) {
        return Err(page::MISDIRECTED);
    }
    let route = caller.state.table.borrow().find(&site.name, head.uri.path()).map_err(|miss| match miss {
        Miss::NoRoute => page::NO_ROUTE,
        Miss::AmbiguousPath => page::BAD_PATH,
    })?;
    let Options { redirect_to_https, body_limit, answer_timeout, silence_timeout } = route.options;
    let backend = match &route.action {
        Action::Refuse { status, reason } => return Ok(page::refusal(*status, reason).map(Content::Other)),
        _ if redirect_to_https && !caller.origin.secure => {
            return Ok(page::redirect(&site.name, &head.uri)?.map(Content::Other));
        }
        Action::Forward(backend) => backend,
    };
    let room = body_limit.unwrap_or(u64::MAX);
    if body.size_hint().lower() > room {
        return Err(page::LARGE_BODY);
    }
    if headers::has_looped(&head.headers) {
        return Err(page::LOOP);
    }
    let seconds = |given: Option<u32>| given.map(|seconds| Duration::from_secs(seconds.into()));
    let patience = seconds(answer_timeout).unwrap_or(limits::ANSWER);
    *silence = seconds(silence_timeout).unwrap_or(limits::SILENCE);

    let upgrade = take_upgrade(&mut head).map(|upgrade| (upgrade, caller.closed.clone()));
    headers::rewrite(&mut head, &site);
    let progress = (!body.is_end_stream()).then(|| Arc::new(Progress { moved: Moment::now(), end: OnceLock::new() }));
    let body = progress.clone().map_or_else(body::empty, |progress| Body::new(Upload { body, room, progress }));
    let outgoing = Outgoing { head, body: Replay::new(body), upgrade };
    let mut sending = pin!(forward::forward(&caller.state, backend, &outgoing));
    match progress {
        None => timeout_at(Instant::now() + patience, sending).await.unwrap_or(Err(page::LATE)),
        Some(progress) => loop {
            // The end of the upload may bring the deadline nearer.
            let look_again = progress.deadline(patience, *silence).0.min(Instant::now() + patience);
            if let Ok(outcome) = timeout_at(look_again, &mut sending).await {
                return outcome.map_err(|page| progress.end.get().and_then(|end| end.err()).unwrap_or(page));
            }
            let (deadline, page) = progress.deadline(patience, *silence);
            if deadline <= Instant::now() {
                return Err(page);
            }
        },
    }
}

/// A switch to another kind of HTTP is ignored, since the requests that followed would pass no route.
fn take_upgrade(head: &mut request::Parts) -> Option<Upgrade> {
    let protocols = hop::upgrade(&head.headers)?.to_str().ok()?.to_ascii_lowercase();
    let is_http = |protocol: &str| ["h2", "http", "tls"].iter().any(|name| protocol.trim().starts_with(name));
    if protocols.split(',').any(is_http) { None } else { Upgrade::take(head) }
}

struct Progress {
    moved: Moment,
    end: OnceLock<Result<(), Page>>,
}

impl Progress {
    fn deadline(&self, patience: Duration, silence: Duration) -> (Instant, Page) {
        match self.end.get() {
            None => (self.moved.get() + silence, page::SLOW_BODY),
            Some(end) => (self.moved.get() + patience, end.err().unwrap_or(page::LATE)),
        }
    }
}

struct Upload {
    body: Incoming,
    room: u64,
    progress: Arc<Progress>,
}

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let step = ready!(Pin::new(&mut self.body).poll_frame(cx));
        self.progress.moved.renew();
        let step = step.map(|frame| {
            let mut frame = frame.map_err(|_| page::BAD_BODY)?;
            let length = frame.data_ref().map_or(0, Bytes::len);
            self.room = self.room.checked_sub(length as u64).ok_or(page::LARGE_BODY)?;
            frame.trailers_mut().into_iter().for_each(headers::remove_claims);
            Ok(frame)
        });
        match &step {
            Some(Ok(frame)) if frame.is_data() && !self.body.is_end_stream() => {}
            Some(Err(page)) => _ = self.progress.end.set(Err(*page)),
            _ => _ = self.progress.end.set(Ok(())),
        }
        Poll::Ready(step.map(|frame| frame.map_err(|_| "the caller's body was refused".into())))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }
}

impl http_body::Body for Answer {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match &mut self.content {
            Content::Leased { body, .. } => Pin::new(body).poll_frame(cx).map_err(Into::into),
            Content::Other(body) => Pin::new(body).poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Leased { body, .. } => body.is_end_stream(),
            Content::Other(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Leased { body, .. } => body.size_hint(),
            Content::Other(body) => body.size_hint(),
        }
    }
}
