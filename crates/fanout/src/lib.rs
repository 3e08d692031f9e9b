//! One read across many clusters: get, list, watch and discovery, answered as if by a single kube-apiserver.
//!
//! It knows nothing of identity; a [`Source`] already acts as the caller. What a source answers is not trusted: it is
//! bounded in size and time, and cannot speak for another cluster.

mod answer;
mod catalog;
mod discovery;
mod follow;
#[doc(hidden)]
pub mod fuzz;
mod get;
mod limits;
mod list;
mod member;
mod object;
mod page;
mod position;
mod progress;
mod request;
mod scan;
mod selector;
mod table;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeSet;
use std::sync::Arc;

use coracle_gateway::Body;
use futures::FutureExt;
use futures::future::BoxFuture;
use http::request::Parts;
use http::{Response, StatusCode};

use crate::answer::{Failure, Troubles};
use crate::limits::MOST_CLUSTERS;
use crate::request::Verb;
pub use crate::selector::{Selector, parse_name};

/// Names the cluster that an object came from.
pub const CLUSTER_ANNOTATION: &str = "hub.coracle.io/cluster";

/// One cluster.
pub trait Source: Send + Sync + 'static {
    fn name(&self) -> &str;

    /// Sends a GET as the caller. A failure comes as a `Status` response.
    fn send(&self, head: Parts) -> BoxFuture<'_, Response<Body>>;
}

/// `head.uri` is what follows `/clusters/*`.
pub async fn serve(head: Parts, sources: Vec<Arc<dyn Source>>) -> Response<Body> {
    let mut troubles = Troubles::default();
    let mut response =
        dispatch(head, sources, &mut troubles).boxed().await.unwrap_or_else(|failure| failure.response());
    troubles.warn(response.headers_mut());
    response
}

async fn dispatch(
    head: Parts,
    sources: Vec<Arc<dyn Source>>,
    troubles: &mut Troubles,
) -> Result<Response<Body>, Failure> {
    let read = request::parse(&head)?;
    if sources.is_empty() {
        let message =
            "the hub has no cluster that matches and that you may use; ask its administrator for the verb `use` on one";
        // kubectl does not print the message of a failed discovery, but it prints warnings.
        troubles.note(message);
        return Err(Failure::new(StatusCode::NOT_FOUND, message));
    }
    if sources.len() > MOST_CLUSTERS {
        let message =
            format!("one request reads at most {MOST_CLUSTERS} clusters; choose fewer with /clusters/*;SELECTOR");
        return Err(Failure::new(StatusCode::BAD_REQUEST, message));
    }
    let (mut members, mut keys) = (member::members(head, &read, sources), BTreeSet::new());
    members.retain(|member| {
        let is_distinct = keys.insert(member.key);
        if !is_distinct {
            troubles.lose(
                member.name(),
                Failure::new(StatusCode::CONFLICT, "its name has the same hash as another's; rename it"),
            );
        }
        is_distinct
    });
    match read.verb {
        Verb::Discover(document) => discovery::serve(&members, document, read.form, &read.path, troubles).await,
        Verb::OpenApi => discovery::open_api(&members, troubles).await,
        Verb::Get => get::serve(&members, troubles).await,
        Verb::List(list) => list::serve(members, read.form, list, troubles).await,
        Verb::Watch(watch) => watch::serve(members, read.form, watch, troubles).await,
    }
}
