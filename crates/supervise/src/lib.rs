//! Starts, watches, restarts and stops processes and tasks, and knows what each is waiting for.

mod backoff;
mod board;
mod child;
mod leftovers;
mod log;
mod metrics;
mod process;
mod supervisor;

pub use backoff::Backoff;
pub use board::{Board, ChildReport, ChildState, Fact, Report, Wait, WaitReport};
pub use child::Child;
pub use leftovers::Leftovers;
pub use log::CappedLog;
pub use process::{Process, Tier};
pub use supervisor::Supervisor;
