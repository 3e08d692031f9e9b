//! How a server reaches its nodes.

mod egress;

pub use egress::{Dial, Direct, Egress, Stream};
