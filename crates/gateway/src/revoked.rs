//! Keeps revoked certificates out, and throws out those that are in.

use std::sync::Arc;

use coracle_pki::revocation::Revocations;
use rustls::pki_types::CertificateDer;
use tokio::sync::watch;

use crate::proxy::{Io, Severable};

pub type Revoked = watch::Receiver<Arc<Revocations>>;

/// Says whether `leaf` is revoked already. If not, the connection breaks as soon as it is. The cut is in the stream
/// itself, so it also reaches an `exec` or a tunnel that has left HTTP behind.
pub(crate) fn guard(
    io: Box<dyn Io>,
    leaf: Option<&CertificateDer<'static>>,
    list: Option<&Revoked>,
) -> (Box<dyn Io>, bool) {
    let (Some(leaf), Some(mut list)) = (leaf.cloned(), list.cloned()) else { return (io, false) };
    let now = Arc::clone(&list.borrow_and_update());
    if now.covers(&leaf) {
        return (io, true);
    }
    let revoked = async move {
        while list.changed().await.is_ok() {
            let now = Arc::clone(&list.borrow_and_update());
            if now.covers(&leaf) {
                return;
            }
        }
        std::future::pending().await
    };
    // Out of turn, a busy task would be told that nothing has changed, and read one more request.
    (Box::new(Severable::when(io, tokio::task::unconstrained(revoked))), false)
}
