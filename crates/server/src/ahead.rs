//! This server's own node, for a start at which the database is out of reach.

use std::net::SocketAddr;
use std::time::Duration;

use coracle_config::{AgentSettings, DatastoreEndpoint, Secret, ServerSettings};
use coracle_host::net::Topology;
use coracle_pki::server::Files;

/// A start that has its database is further than this within moments.
const PATIENCE: Duration = Duration::from_secs(5);

/// What [`Server`](crate::Server) would say of its node, from the files of its last run.
pub struct NodeAhead {
    pub agent: AgentSettings,
    pub local_api: SocketAddr,
    pub advertised: SocketAddr,
}

/// To be raced with [`Server::start`](crate::Server::start): `Some` once the node had better not wait for that.
/// `None`, at once, unless the server has a node, keeps its data in a database elsewhere, and has run before.
pub async fn node_ahead(settings: &ServerSettings) -> Option<NodeAhead> {
    if !matches!(settings.datastore.endpoint, DatastoreEndpoint::Postgres(_) | DatastoreEndpoint::Mysql(_)) {
        return None;
    }
    // Only the datastore can allow another minor.
    if crate::upgrade::is_asked_to_move(settings) {
        return None;
    }
    let token = std::fs::read_to_string(Files::new(&settings.layout.server()).agent_token()).ok()?;
    let agent = settings.local_agent(Secret::new(token.trim()))?;
    tokio::time::sleep(PATIENCE).await;
    let (ranges, topology) = (settings.network.services.all(), Topology::read().await.ok()?);
    let given = coracle_network::chosen_addresses(&settings.node, ranges, &topology);
    let address = crate::advertise_address(settings, &coracle_network::node_addresses(&given, ranges, &topology));
    let advertised = SocketAddr::new(address, settings.listen.advertise_port);
    Some(NodeAhead { agent, local_api: crate::api::local_address(settings), advertised })
}
