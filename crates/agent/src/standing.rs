//! Has the node join again when the cluster has new authorities, or one of its certificates is revoked.

use std::sync::Arc;
use std::time::Duration;

use coracle_join::{News, await_news};
use coracle_supervise::{Backoff, Tier};

use crate::Joined;

/// A join that helps ends in a restart. One that cannot must not be tried in a loop.
const AFTER_A_JOIN: Duration = Duration::from_secs(5);
const UNTIL_AN_UPGRADE: Duration = Duration::from_secs(3600);

impl Joined<'_> {
    pub(crate) fn follow_standing(&self, supervisor: kube::Client) {
        let (files, rejoin) = (self.files.clone(), Arc::clone(&self.rejoin));
        self.supervisor.background(Tier::Client, async move {
            let mut backoff = Backoff::REMOTE;
            loop {
                match await_news(&supervisor, &files).await {
                    Ok(News::Rejoin) => {
                        rejoin.notify_one();
                        tokio::time::sleep(AFTER_A_JOIN).await;
                    }
                    Ok(News::Nothing) => backoff.reset(),
                    Ok(News::Unsupported) => tokio::time::sleep(UNTIL_AN_UPGRADE).await,
                    // Whatever else needs the servers says that they are away.
                    Err(error) => tracing::debug!("Cannot ask how this node's certificates stand: {error}"),
                }
                backoff.sleep().await;
            }
        });
    }
}
