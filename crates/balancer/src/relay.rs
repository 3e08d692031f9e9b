//! Accepts clients, finds each a server, and copies bytes between them.

use std::sync::Arc;
use std::time::Duration;

use coracle_supervise::Backoff;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::balancer::Shared;

/// A node's own clients hold a few dozen.
const MOST_CONNECTIONS: usize = 4096;
/// A dial that takes this long gets the next server as a rival.
const HEAD_START: Duration = Duration::from_millis(500);
const DIAL_TIMEOUT: Duration = Duration::from_secs(10);
/// Holds a whole TLS record.
const BUFFER: usize = 17 * 1024;

pub(crate) async fn serve(shared: Arc<Shared>, listener: TcpListener) {
    let topic = format!("{} socket", shared.name);
    let mut relays = JoinSet::new();
    let mut backoff = Backoff::LOCAL;
    loop {
        let accepted = tokio::select! {
            biased;
            Some(_) = relays.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok(_) if relays.len() >= MOST_CONNECTIONS => {
                shared.board.warn(&topic, format!("{} refuses clients: {MOST_CONNECTIONS} are connected", shared.name));
            }
            Ok((client, _)) => {
                shared.board.clear(&topic);
                relays.spawn(relay(shared.clone(), client));
            }
            Err(error) => {
                shared.board.warn(&topic, format!("{} cannot accept a client: {error}", shared.name));
                backoff.sleep().await;
            }
        }
    }
}

async fn relay(shared: Arc<Shared>, mut client: TcpStream) {
    let Ok(Some((server, mut upstream))) = timeout(DIAL_TIMEOUT, dial(&shared)).await else { return };
    let closed = shared.attach(&server);
    let _ = (client.set_nodelay(true), upstream.set_nodelay(true));
    let copy = tokio::io::copy_bidirectional_with_sizes(&mut client, &mut upstream, BUFFER, BUFFER);
    let outcome = closed.run_until_cancelled(copy).await;
    if !matches!(outcome, Some(Ok(_))) {
        // A reset, so that neither end takes a cut stream for a whole one and no unsent bytes linger.
        let _ = (client.set_zero_linger(), upstream.set_zero_linger());
    }
}

async fn dial(shared: &Shared) -> Option<(String, TcpStream)> {
    let mut untried = shared.choice.lock().dial_order().into_iter();
    let mut dials = FuturesUnordered::new();
    loop {
        dials.extend(untried.next().map(|server| async move { (TcpStream::connect(&server).await, server) }));
        tokio::select! {
            dialled = dials.next() => match dialled? {
                (Ok(stream), server) => return Some((server, stream)),
                (Err(error), server) => tracing::debug!("{}: cannot reach {server}: {error}", shared.name),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => {}
        }
        shared.doubt.notify_one();
    }
}
