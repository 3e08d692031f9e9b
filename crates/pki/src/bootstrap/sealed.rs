//! The datastore's form: `SALT:BASE64(nonce ‖ ciphertext ‖ tag)`, AES-256-GCM under a PBKDF2 key.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use aws_lc_rs::pbkdf2;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use crate::Error;

pub const KEY_PREFIX: &str = "/bootstrap/";
const ROUNDS: NonZeroU32 = NonZeroU32::new(4096).unwrap();

pub fn storage_key(password: &str) -> String {
    format!("{KEY_PREFIX}{}", &crate::sha256_hex(password.as_bytes())[..12])
}

/// The salt is used as the hex text that it is written in.
fn derive(password: &str, salt: &str) -> [u8; 32] {
    let mut key = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA1, ROUNDS, salt.as_bytes(), password.as_bytes(), &mut key);
    key
}

fn cipher(password: &str, salt: &str) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, &derive(password, salt)).ok().map(LessSafeKey::new)
}

pub(super) fn seal(password: &str, mut text: Vec<u8>) -> Result<Vec<u8>, Error> {
    let (salt, nonce) = (crate::random_hex::<8>(), crate::random_bytes::<NONCE_LEN>());
    cipher(password, &salt)
        .and_then(|key| key.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text).ok())
        .ok_or_else(|| Error::malformed("cannot encrypt the bootstrap data"))?;
    Ok(format!("{salt}:{}", STANDARD.encode([&nonce[..], &text].concat())).into_bytes())
}

pub(super) fn open(password: &str, value: &[u8]) -> Result<Vec<u8>, Error> {
    let open = || {
        let (salt, encoded) = str::from_utf8(value).ok()?.split_once(':')?;
        let mut bytes = STANDARD.decode(encoded).ok()?;
        let (nonce, text) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        Some(
            cipher(password, salt)?
                .open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), text)
                .ok()?
                .to_vec(),
        )
    };
    open().ok_or_else(|| {
        Error::malformed(
            "the bootstrap data in the datastore is damaged; go back to a snapshot with `coracle snapshot restore`",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_those_that_k3s_derives() {
        assert_eq!(storage_key("secret"), "/bootstrap/2bb80d537b1d");
        assert!(hex::encode(derive("secret", "0011223344556677")).starts_with("f85c1956e98aa779"));
    }

    #[test]
    fn a_value_sealed_by_another_implementation_opens() {
        let value = b"0011223344556677:MDEyMzQ1Njc4OWFi0IgaHICbsuyRKyzgAamTpVVPTHg7JRsiNNROIMbayVhp/KI=";
        assert_eq!(open("secret", value).unwrap(), br#"{"IPSECKey":"YWJj"}"#);
        assert!(open("secret", &value[..30]).is_err());
    }
}
