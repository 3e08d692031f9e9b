//! Local volumes: directories on the nodes, for the classes of the provisioner `rancher.io/local-path`.
//!
//! The PersistentVolume is the only record of what is to be done, so any process may die at any step:
//!
//! 1. It is created first, reserved for a claim that cannot exist. Its node makes the directory and says so, and only
//!    then is it given to the real claim. If that has gone meanwhile, the node removes the empty directory.
//! 2. A finalizer keeps a volume with the policy Delete until its node has removed the directory.
//!
//! A node's list of jobs may be stale. So it asks before each one, and the server answers from the datastore.

mod job;
pub mod node;
pub mod server;

/// Its name among the add-ons.
pub const PART: &str = "volumes";
