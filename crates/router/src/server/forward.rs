//! Brings a request to one of its backend's endpoints, trying again where that is safe.

use coracle_gateway::BoxError;
use coracle_gateway::proxy::{Replay, Upgrade};
use http::{Response, request};
use tokio::time::{Instant, timeout_at};
use tokio_util::sync::CancellationToken;

use super::exchange::Content;
use super::page::{self, Page};
use super::state::State;
use crate::limits;

pub struct Outgoing {
    pub head: request::Parts,
    pub body: Replay,
    /// With what ends the upgraded connection.
    pub upgrade: Option<(Upgrade, CancellationToken)>,
}

pub enum Fault {
    /// The endpoint takes no connection.
    Unreachable(BoxError),
    /// It had closed the connection before the request got there.
    Stale(BoxError),
    /// It may have acted on the request.
    Broken(BoxError),
}

pub async fn forward(state: &State, name: &str, outgoing: &Outgoing) -> Result<Response<Content>, Page> {
    let (mut unreachable, mut last) = (Vec::new(), None);
    let (mut tries, mut repeats, mut wait_until, mut verdict) = (0, 0, None, page::NO_ENDPOINT);
    while tries < limits::TRIES {
        // Each try goes by the newest table.
        let backend = state.backends.borrow().get(name).cloned().ok_or(verdict)?;
        if backend.needs_lookup() {
            Box::pin(backend.look_up(state)).await;
        }
        let Some(endpoint) = backend.pick(&unreachable, last) else {
            if tries == 0 {
                return Err(backend.why_empty());
            }
            // A pod may be gone before this node has heard of its successor.
            let until = *wait_until.get_or_insert_with(|| Instant::now() + limits::NEW_ENDPOINT);
            Box::pin(timeout_at(until, state.changed.notified())).await.map_err(|_| verdict)?;
            continue;
        };
        let body = outgoing.body.rewind().ok_or(verdict)?;
        if tries > 0 {
            state.count(|counts| counts.retries += 1);
        }
        let fault = match endpoint.send(outgoing, body, tries == 0).await {
            Ok(response) => return Ok(response),
            Err(fault) => fault,
        };
        (tries, last, verdict) = (tries + 1, Some(endpoint.address), page::BROKEN);
        match fault {
            Fault::Unreachable(error) => {
                state.complain(format_args!("Cannot reach {} of {name}: {error}", endpoint.address));
                endpoint.shun();
                unreachable.push(endpoint.address);
                verdict = page::UNREACHABLE;
            }
            Fault::Stale(error) => tracing::debug!("{} of {name} had closed: {error}", endpoint.address),
            Fault::Broken(_) if outgoing.head.method.is_idempotent() && repeats < limits::REPEATS => repeats += 1,
            Fault::Broken(error) => {
                state.complain(format_args!("No answer from {} of {name}: {error}", endpoint.address));
                break;
            }
        }
    }
    Err(verdict)
}
