//! Turns the encryption of Secrets on and off, and replaces its keys, while every server goes on serving.
//!
//! A command only adds steps to a plan, which is stored with the keys. Any server takes the next step once every
//! kube-apiserver has loaded the result of the one before. Each step is a single write, so none is ever half done.

mod keys;
#[cfg(test)]
mod model;
mod plan;
mod request;
mod roster;
mod service;
mod status;
mod witness;

pub use keys::Cipher;
pub use request::{Request, Verb};
pub use service::{ApiServer, Encryption, Setup, Vault};
pub use status::Status;
