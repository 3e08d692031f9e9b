//! Tries every endpoint at once, and takes the first that qualifies.
//!
//! All attempts are polled by one task, so two that qualify at the same instant still yield one winner,
//! and returning drops the rest.

use std::collections::BTreeMap;
use std::time::Duration;

use coracle_config::ServerUrl;
use coracle_supervise::{Backoff, Wait};
use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::JoinError;

pub(super) const RETRY: Backoff = Backoff::new(Duration::from_millis(50), Duration::from_secs(2));

/// Ends without a winner only when `hopeless` holds for the last error of every endpoint.
pub(super) async fn race<T, Attempt>(
    wait: &Wait,
    servers: &[ServerUrl],
    attempt: impl Fn(ServerUrl) -> Attempt,
    hopeless: impl Fn(&JoinError) -> bool,
) -> Result<T, JoinError>
where
    Attempt: Future<Output = Result<T, JoinError>>,
{
    let attempt = &attempt;
    let run = |server: ServerUrl, delay: Duration, backoff: Backoff| async move {
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        (attempt(server.clone()).await, server, backoff)
    };
    let mut attempts: FuturesUnordered<_> =
        servers.iter().map(|server| run(server.clone(), Duration::ZERO, RETRY)).collect();
    let unheard = |server: &ServerUrl| (server.clone(), (format!("{server} has not answered yet"), false));
    let mut last: BTreeMap<ServerUrl, (String, bool)> = servers.iter().map(unheard).collect();
    loop {
        wait.because(last.values().map(|(cause, _)| cause.as_str()).collect::<Vec<_>>().join(". And "));
        let Some((outcome, server, mut backoff)) = attempts.next().await else {
            return Err(std::io::Error::other("no server is given; name one with --server").into());
        };
        let error = match outcome {
            Ok(winner) => return Ok(winner),
            Err(error) => error,
        };
        let cause = error.to_string();
        let before = last.insert(server.clone(), (cause.clone(), hopeless(&error)));
        if last.values().all(|(_, hopeless)| *hopeless) {
            return Err(error);
        }
        // With several endpoints, one that is merely away is no news.
        if before.is_some_and(|(before, _)| before != cause) && (servers.len() == 1 || !error.is_passing()) {
            tracing::warn!("{cause}");
        }
        attempts.push(run(server, backoff.next_delay(), backoff));
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use coracle_supervise::Board;
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    fn servers(ports: &[u16]) -> Vec<ServerUrl> {
        ports.iter().map(|port| format!("https://192.0.2.1:{port}").parse().unwrap()).collect()
    }

    fn refused(server: ServerUrl) -> JoinError {
        JoinError::Unreachable { server, cause: "refused".into() }
    }

    #[tokio::test(start_paused = true)]
    async fn bad_endpoints_cost_the_good_one_no_time_and_a_tie_has_one_winner() {
        let (began, finished) = (Instant::now(), RefCell::new(0));
        let attempt = async |server: ServerUrl| match server.port() {
            1 => std::future::pending().await,
            2 => Err(refused(server)),
            3 => Err(JoinError::NoCertificatesApi { server }),
            port => {
                sleep(Duration::from_millis(300)).await;
                *finished.borrow_mut() += 1;
                Ok(port)
            }
        };
        let winner =
            race(&Board::default().wait("a server"), &servers(&[1, 2, 3, 4, 5]), attempt, |_| false).await.unwrap();
        assert_eq!((winner > 3, began.elapsed().as_millis(), *finished.borrow()), (true, 300, 1));
    }

    #[tokio::test(start_paused = true)]
    async fn attempts_are_at_most_five_seconds_apart_and_every_last_error_is_kept() {
        let (board, times) = (Board::default(), RefCell::new(Vec::new()));
        let attempt = async |server: ServerUrl| -> Result<(), _> {
            if server.port() == 1 {
                std::future::pending::<()>().await;
            }
            times.borrow_mut().push(Instant::now());
            Err(refused(server))
        };
        let wait = board.wait("a server");
        assert!(timeout(Duration::from_secs(600), race(&wait, &servers(&[1, 2]), attempt, |_| false)).await.is_err());
        assert!(
            times.borrow().len() > 120
                && times.borrow().windows(2).all(|pair| pair[1] - pair[0] <= Duration::from_secs(5))
        );
        let cause = wait.cause();
        assert!(cause.contains(":1 has not answered") && cause.contains(":2 (refused)"), "{cause}");
    }

    #[tokio::test(start_paused = true)]
    async fn it_gives_up_only_when_every_endpoint_is_hopeless() {
        let attempt = async |server: ServerUrl| -> Result<(), _> {
            Err(if server.port() == 1 { refused(server) } else { JoinError::OtherCluster { server } })
        };
        let (wait, hopeless) = (Board::default().wait("a server"), |error: &JoinError| !error.is_passing());
        assert!(race(&wait, &servers(&[2, 3]), attempt, hopeless).await.is_err());
        assert!(timeout(Duration::from_secs(60), race(&wait, &servers(&[1, 2]), attempt, hopeless)).await.is_err());
    }
}
