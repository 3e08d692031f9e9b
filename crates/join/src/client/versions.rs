//! Asks a server which Kubernetes minors its cluster is on.

use coracle_components::UNRECORDED;
use coracle_components::skew::Survey;
use coracle_config::ServerUrl;
use coracle_supervise::Board;
use serde::Deserialize;

use super::contact::Contact;
use super::race::race;
use super::{Enrolment, JoinError};
use crate::ClusterConfig;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Version {
    git_version: coracle_components::Minor,
}

/// `None` if the server is not Coracle's, and does not tell this caller.
pub(super) async fn ask(contact: &Contact, config: Option<&ClusterConfig>) -> Result<Option<Survey>, JoinError> {
    match config.filter(|config| config.is_from_coracle()).map(|config| config.kubernetes_minor) {
        Some(Some(_)) => contact.get_json("/v1-k3s/versions", "list of versions").await.map(Some),
        Some(None) => Ok(Some(Survey::level(UNRECORDED))),
        None => {
            Ok(contact.get_json::<Version>("/version", "version").await.ok().map(|it| Survey::level(it.git_version)))
        }
    }
}

impl Enrolment {
    /// Waits and fails as [`join`](Self::join) does, but changes nothing on either side.
    pub async fn versions(&self, board: &Board, servers: &[ServerUrl]) -> Result<Option<Survey>, JoinError> {
        let (wait, is_first) = (board.wait("a server to admit this node"), self.remembered().is_none());
        let hopeless = |error: &JoinError| is_first && matches!(error, JoinError::OtherCluster { .. });
        let attempt = |server| async move {
            let (contact, membership) = self.qualify(server).await?;
            ask(&contact, membership.config.as_ref()).await
        };
        let attempts = race(&wait, servers, attempt, hopeless);
        let Some(limit) = self.timeout.filter(|_| is_first) else { return attempts.await };
        let outcome = tokio::time::timeout(limit, attempts).await;
        outcome.unwrap_or_else(|_| Err(JoinError::TimedOut { seconds: limit.as_secs(), causes: wait.cause() }))
    }
}
