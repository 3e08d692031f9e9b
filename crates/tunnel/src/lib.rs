//! How a server reaches its nodes.
//!
//! kube-apiserver asks [`Egress`] for a connection. [`NodeDialer`] picks the node, whose [`TunnelClient`]
//! has opened a WebSocket to the [`TunnelServer`]. [`session`] carries the streams and knows nothing of nodes.

mod agent;
mod egress;
mod frame;
#[doc(hidden)]
pub mod fuzz;
mod nodes;
mod server;
pub mod session;
mod splice;
#[cfg(test)]
mod tests;

pub use agent::{TunnelClient, Tunnels};
pub use egress::{Dial, Direct, Egress, Stream};
pub use nodes::NodeDialer;
pub use server::TunnelServer;
pub use splice::splice;

const CONNECT_PATH: &str = "/v1-k3s/connect";
/// Where a node's container runtime serves `exec`, `attach` and `port-forward`.
const STREAM_PORT: u16 = 10010;
