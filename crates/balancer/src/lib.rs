//! A loopback TCP balancer that sticks to one healthy server and leaves it quickly when it dies.

mod balancer;
mod calls;
mod choice;
mod monitor;
mod probe;
mod relay;
mod remembered;
#[cfg(test)]
mod tests;

pub use balancer::{Balancer, Listener};
pub use calls::{CALL_PORT, Calls, call};
pub use choice::Servers;
pub use probe::{HttpsProbe, Probe, TcpProbe};
pub use remembered::Remembered;
