//! A server's authorities and leaves, and where k3s keeps each.

mod files;
mod issuer;

pub use files::{Ca, Files, Leaf};
pub use issuer::{Issuer, Names, Renewal};
