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
    pub(crate) keyring: Arc<Keyring>,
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

    fn rotate_token(&self, password: String) -> BoxFuture<'_, Result<(), String>> {
        Box::pin(self.keyring.rotate(password))
    }
}
