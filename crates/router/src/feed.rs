//! What the supervisor tells the router, and what it hears back. Both are always of one build.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::table::{Backend, Certificate, Path, Route};

/// The names of the listeners.
pub const HTTP: &str = "http";
pub const HTTPS: &str = "https";

/// Changes are kept aside until `Commit`. `None` is for something that is gone.
#[derive(Debug, Serialize, Deserialize)]
pub enum Feed {
    /// What follows is all there is.
    Begin {
        resolvers: Vec<SocketAddr>,
    },
    Host(String, Option<Vec<Path>>),
    Default(Option<Route>),
    Backend(String, Option<Backend>),
    Certificate(String, Option<Certificate>),
    /// `host` gets what `like` was given since the last `Commit`.
    SameCertificate {
        host: String,
        like: String,
    },
    Commit,
}

/// Since the last that was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// By the first digit of their status, from 1.
    pub answers: [u64; 5],
    pub retries: u64,
    pub refused_connections: u64,
}
