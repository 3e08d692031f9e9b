//! What this server does for another, or for a command that holds the server's token.

use std::sync::Arc;

use coracle_control_plane::Keyring;
use coracle_etcd_api::client::Access;
use coracle_join::{EtcdMember, ServerSide};
use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::server::Files;
use futures::future::BoxFuture;

pub(crate) struct ForServers {
    pub(crate) files: Files,
    /// Only managed etcd.
    pub(crate) etcd: Option<Access>,
    pub(crate) encryption: Arc<coracle_encryption::Encryption>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) ledger: crate::upgrade::Ledger,
    pub(crate) snapshots: crate::snapshots::Remote,
}

impl ServerSide for ForServers {
    fn bootstrap(&self) -> Result<Option<Vec<u8>>, String> {
        let read = |_| Bootstrap::read(&self.files).map(|data| data.to_json()).map_err(|error| error.to_string());
        self.etcd.as_ref().map(read).transpose()
    }

    fn etcd_members(&self) -> BoxFuture<'_, Result<Option<Vec<EtcdMember>>, String>> {
        let on_the_wire = |member: coracle_etcd::Member| EtcdMember {
            id: member.id,
            name: member.name,
            peer_urls: member.peer_ur_ls,
            client_urls: member.client_ur_ls,
            is_learner: member.is_learner,
        };
        Box::pin(async move {
            let Some(etcd) = &self.etcd else { return Ok(None) };
            Ok(Some(coracle_etcd::members(etcd).await?.into_iter().map(on_the_wire).collect()))
        })
    }

    fn snapshots(&self, request: hyper::body::Bytes) -> BoxFuture<'_, Result<serde_json::Value, String>> {
        Box::pin(async move { self.snapshots.answer(&request).await.map_err(|error| format!("{error:#}")) })
    }

    fn versions(&self) -> BoxFuture<'_, Result<coracle_components::skew::Survey, String>> {
        Box::pin(self.ledger.survey())
    }

    fn encryption_status(&self) -> BoxFuture<'_, Result<serde_json::Value, String>> {
        Box::pin(async { serde_json::to_value(self.encryption.status().await?).map_err(|error| error.to_string()) })
    }

    fn configure_encryption<'a>(&'a self, json: &'a [u8]) -> BoxFuture<'a, Result<(), String>> {
        Box::pin(async move {
            let request = serde_json::from_slice(json).map_err(|error| format!("the request is malformed: {error}"))?;
            self.encryption.request(&request).await
        })
    }

    fn rotate_token(&self, password: String) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(self.keyring.rotate(password))
    }
}
