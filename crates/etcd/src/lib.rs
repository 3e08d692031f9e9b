//! Managed etcd: this server's member, how it enters and leaves the cluster, and the way in for a server without one.

mod address;
mod admission;
mod api_addresses;
mod arguments;
mod cluster;
mod epoch;
#[doc(hidden)]
pub mod fuzz;
mod home;
mod log_entries;
mod log_tail;
mod member;
mod nodes;
mod remote;
mod seed;
mod space;
mod survivor;
mod upkeep;

pub use api_addresses::{KEY as API_ADDRESSES_KEY, api_addresses, follow_api_addresses, keep_api_addresses};
pub use arguments::{Config, RESERVED_ARGUMENTS, access, local_access};
pub use cluster::{Member, members};
pub use epoch::{EPOCH_KEY, epoch_key, working_without};
pub use home::Home;
pub use log_entries::{Logged, entries_after};
pub use member::LocalMember;
pub use remote::{start_balancer, start_balancer_via};
pub use seed::Workshop;
pub use survivor::Survivor;
