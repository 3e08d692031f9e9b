//! Ingress objects, as routes for each node.
//!
//! Every server turns the objects into the same orders, which nodes fetch with their kubelets' certificates. A node
//! adds the endpoints from its own view of the Services, feeds the router, and says on its Node which ports it holds.

mod annotations;
mod api;
mod backends;
mod class;
mod hosts;
mod leader;
mod limits;
mod node;
mod objects;
mod orders;
mod plan;
mod ports;
mod secrets;
mod server;
#[cfg(test)]
mod tests;

pub use coracle_router::GROUP as ROUTER_GROUP;
pub use node::OnNode;
pub use ports::HostPorts;
pub use server::{Serving, serve, step_aside};

pub const PART: &str = "ingress";
