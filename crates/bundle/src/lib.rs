//! Makes the one file that holds Coracle, the upstream programs and images.
//!
//! The format, and how a node unpacks it, are in `coracle_components::bundle`.

mod archive;
mod libraries;
mod licences;
mod make;
mod programs;
mod pull;
mod reference;

pub use licences::own_licences;
pub use make::{Plan, make};
pub use reference::Reference;
