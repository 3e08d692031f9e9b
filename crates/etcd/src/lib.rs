//! Managed etcd: this server's member, how it enters and leaves the cluster, and the way in for a server without one.

mod admission;
mod api_addresses;
mod arguments;
mod cluster;
mod home;
mod member;
mod nodes;
mod remote;
mod upkeep;

pub use api_addresses::{api_addresses, follow_api_addresses, keep_api_addresses};
pub use arguments::{Config, RESERVED_ARGUMENTS, access, local_access};
pub use cluster::{Member, members};
pub use home::Home;
pub use member::LocalMember;
pub use remote::start_balancer;
