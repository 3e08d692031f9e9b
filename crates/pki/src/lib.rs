//! Authorities, certificates, kubeconfigs and tokens, in k3s's layout and formats.

mod authority;
pub mod bootstrap;
mod certificate;
pub mod clock;
pub mod encryption;
mod key;
pub mod kubeconfig;
mod leaf;
pub mod node_password;
mod passwd;
mod rekey;
pub mod revocation;
pub mod server;
mod succession;
pub mod tls;
mod token;

use std::path::{Path, PathBuf};

pub use authority::Authority;
pub use certificate::{Certificate, Chain};
pub use key::{Key, PublicKey, requested_node};
pub use leaf::{Lifetime, Pair, Reason, Subject, Usage};
pub use passwd::Passwd;
pub use token::{BootstrapToken, CaHash, Credential, Token, TokenError};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),

    #[error("{0}")]
    Malformed(String),

    #[error("{} is unusable: {cause}; restore it from a backup", path.display())]
    Damaged { path: PathBuf, cause: String },

    #[error("cannot make a key or certificate: {0}")]
    Signing(#[from] rcgen::Error),
}

impl Error {
    fn malformed(cause: impl Into<String>) -> Self {
        Self::Malformed(cause.into())
    }

    /// Says which file held the bad content.
    fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Malformed(cause) => Self::Damaged { path: path.to_owned(), cause },
            other => other,
        }
    }
}

/// `N` bytes from the system's generator, which aborts the process rather than fail.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    assert!(aws_lc_rs::rand::fill(&mut bytes).is_ok(), "the system's random generator failed");
    bytes
}

pub fn random_hex<const N: usize>() -> String {
    hex::encode(random_bytes::<N>())
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, bytes))
}

/// Compares secrets in time that tells nothing about where, or at what length, they differ.
pub fn same_secret(left: &str, right: &str) -> bool {
    let (left, right) = (sha256_hex(left.as_bytes()), sha256_hex(right.as_bytes()));
    aws_lc_rs::constant_time::verify_slices_are_equal(left.as_bytes(), right.as_bytes()).is_ok()
}

fn encode_pem(tag: &str, der: &[u8]) -> String {
    pem::encode_config(&pem::Pem::new(tag, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
