//! `registries.yaml`, and what makes containerd obey it.
//!
//! [`Registries::load`] gives each registry its endpoints in order. [`Registries::apply`] writes them as containerd's
//! `hosts.toml` files, and returns the [`Redirector`] that stands in for the `rewrite` which containerd lacks.

mod address;
mod file;
#[doc(hidden)]
pub mod fuzz;
mod hosts;
mod plan;
mod redirector;
mod rewrite;
#[cfg(test)]
mod tests;

pub use file::{Credentials, Tls};
pub use plan::{Endpoint, Registries, Registry};
pub use redirector::Redirector;
pub use rewrite::Rewrite;

/// Stands for every registry that has no entry.
pub const WILDCARD: &str = "*";
