//! The body of `PUT /v1-k3s/encrypt/config`.

use serde::{Deserialize, Serialize};

use crate::Cipher;

/// By k3s's names of the stages that they ask for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verb {
    Prepare,
    Rotate,
    #[serde(rename = "reencrypt_active")]
    Reencrypt,
    RotateKeys,
}

/// k3s's fields, and two of ours.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Request {
    pub stage: Option<Verb>,
    pub enable: Option<bool>,
    pub force: bool,
    pub skip: bool,
    /// For a new key.
    pub provider: Option<Cipher>,
    /// A server that is switched off, and need not be waited for.
    pub excuse: Option<String>,
}
