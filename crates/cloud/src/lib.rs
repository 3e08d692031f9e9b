//! The cloud controller and the load balancer.
//!
//! `nodes` completes Node objects. The load balancer has two halves: each node says which `ports` it has free, and the
//! `balancer` lists in a Service's status the nodes that have all of its ports. The service proxy does the rest.

mod api;
mod balancer;
mod host;
mod nodes;
mod ports;
mod report;

pub use balancer::{clear_load_balancers, start_load_balancer};
pub use nodes::{CloudController, keep_control_plane_role};
pub use ports::PortReporter;
pub use report::Port;
