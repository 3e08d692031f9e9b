//! What every built-in add-on needs: an identity, one server at a time, a way to tell of trouble, and a way to give
//! work to the nodes.

mod desk;
mod election;
mod events;
mod json;
mod link;
mod part;
mod troubles;

pub use desk::{Desk, NodeRoutes, Work};
pub use events::Subject;
pub use json::send;
pub use link::{Assignment, Link};
pub use part::{Cluster, Part};
pub use troubles::{Trouble, Troubles};

const NODE_ROUTES: &str = "/v1-coracle/node/";
