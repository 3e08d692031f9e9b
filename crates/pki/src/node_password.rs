//! The stored form of a node's password: `$1:SALT:15:8:1:KEY`, by scrypt.
//!
//! Each call takes 32 MiB and about a tenth of a second: run them off the runtime, few at once.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;

const COST: (u8, u32, u32) = (15, 8, 1);

pub fn hash(password: &str) -> String {
    let salt = crate::random_bytes::<8>();
    let (log_n, r, p) = COST;
    format!("$1:{}:{log_n}:{r}:{p}:{}", hex::encode(salt), derive(password, &salt, COST).unwrap_or_default())
}

/// False also for a hash that is damaged or asks for more work than k3s ever did.
pub fn verify(hash: &str, password: &str) -> bool {
    let check = || {
        let ["$1", salt, log_n, r, p, key] = hash.split(':').collect::<Vec<_>>()[..] else { return None };
        let cost = (log_n.parse().ok()?, r.parse().ok()?, p.parse().ok()?);
        let affordable = cost.0 <= COST.0 && cost.1 <= COST.1 && cost.2 <= COST.2;
        Some(affordable && crate::same_secret(&derive(password, &hex::decode(salt).ok()?, cost)?, key))
    };
    check().unwrap_or(false)
}

fn derive(password: &str, salt: &[u8], (log_n, r, p): (u8, u32, u32)) -> Option<String> {
    let mut key = [0; 64];
    scrypt::scrypt(password.as_bytes(), salt, &scrypt::Params::new(log_n, r, p).ok()?, &mut key).ok()?;
    Some(STANDARD_NO_PAD.encode(key))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_made_by_openssl_verifies() {
        let stored = "$1:0011223344556677:15:8:1:+0L3GWDwcrgU/k2pmS8ccbH9EcMyRaCxUgKXakLgA4lcZfmnFkqj7Tjo4TTEcnnp8LZkk1oL+Z20qr+HjvfPrQ";
        assert!(verify(stored, "secret"));
        assert!(!verify(stored, "Secret"));
    }

    #[test]
    fn our_hash_verifies_and_a_costly_or_damaged_one_does_not() {
        let stored = hash("secret");
        assert!(verify(&stored, "secret"));
        assert!(!verify(&stored.replace(":15:", ":40:"), "secret"));
        assert!(!verify("", ""));
    }
}
