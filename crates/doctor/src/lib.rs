//! Finds what is wrong with a node or its machine, and says how to mend it. It changes nothing.
//!
//! The command layer describes a [`Subject`]. [`examine`] runs every check on a thread of its own and tells a [`Sink`]
//! what it finds as it goes, so that a [`Report`] can be made at any moment. [`isolated`] does that in a second
//! process, which is the only way to outlive a system call that a dead disk holds.

mod archive;
mod checks;
mod cluster;
mod examine;
mod finding;
mod isolate;
mod probe;
mod report;
mod subject;

pub use archive::pack;
pub use examine::{Options, Scope, check_host, examine};
pub use finding::{Finding, Id, Level};
pub use isolate::isolated;
pub use report::{Event, Report, Sink, Unchecked};
pub use subject::{Settings, StartUp, State, Subject};
