//! Gives a leaf a new key. The old pair stays whole until the new one is, since a node may have no other credential.

use std::path::{Path, PathBuf};

use coracle_host::fs;

use crate::{Error, Key, Pair};

fn next(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(".next");
    name.into()
}

impl Pair {
    /// Whoever issues this leaf next does so for a new key.
    pub fn order_new_key(&self) -> Result<(), Error> {
        self.finish_replacement()?;
        Key::load_or_create(&next(&self.key)).map(drop)
    }

    pub fn awaits_new_key(&self) -> bool {
        next(&self.key).exists() || next(&self.certificate).exists()
    }

    /// The key that the certificate should be for.
    pub fn wanted_key(&self) -> Result<Key, Error> {
        self.finish_replacement()?;
        let ordered = next(&self.key);
        Key::load_or_create(if ordered.exists() { &ordered } else { &self.key })
    }

    /// Stores a certificate together with its key.
    pub fn replace(&self, certificate: &str, key: &Key) -> Result<(), Error> {
        let present = fs::read_optional(&self.key)?.and_then(|pem| Key::parse(&pem).ok());
        if present.is_some_and(|present| present.public() == key.public()) {
            return Ok(fs::write_atomic(&self.certificate, certificate, 0o600)?);
        }
        fs::write_if_changed(&next(&self.key), key.pem(), 0o600)?;
        fs::write_atomic(&next(&self.certificate), certificate, 0o600)?;
        self.finish_replacement()
    }

    /// Completes a [`replace`](Self::replace) that was interrupted.
    pub fn finish_replacement(&self) -> Result<(), Error> {
        if !next(&self.certificate).exists() {
            return Ok(());
        }
        for path in [&self.key, &self.certificate] {
            if let Some(content) = fs::read_optional(&next(path))? {
                fs::write_atomic(path, content, 0o600)?;
                fs::remove(&next(path))?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_old_key_stays_until_the_new_one_has_a_certificate() {
        let dir = tempfile::tempdir().unwrap();
        let pair = Pair::new(dir.path(), "leaf");
        let (old, in_place) = (pair.wanted_key().unwrap(), || Key::load_or_create(&pair.key).unwrap().public());
        pair.order_new_key().unwrap();
        let new = pair.wanted_key().unwrap();
        assert_ne!(new.public(), old.public());

        // A renewal that was under way does not cancel the order.
        pair.replace("renewed", &old).unwrap();
        assert!(in_place() == old.public() && pair.awaits_new_key());

        pair.replace("new", &new).unwrap();
        assert!(in_place() == new.public() && !pair.awaits_new_key());
    }

    #[test]
    fn an_interrupted_replacement_is_completed() {
        for key_was_moved in [false, true] {
            let dir = tempfile::tempdir().unwrap();
            let pair = Pair::new(dir.path(), "leaf");
            pair.replace("old", &Key::generate().unwrap()).unwrap();
            pair.order_new_key().unwrap();
            let new = pair.wanted_key().unwrap();
            std::fs::write(next(&pair.certificate), "new").unwrap();
            if key_was_moved {
                std::fs::rename(next(&pair.key), &pair.key).unwrap();
            }
            assert_eq!(pair.wanted_key().unwrap().public(), new.public());
            assert_eq!(std::fs::read_to_string(&pair.certificate).unwrap(), "new");
            assert!(!pair.awaits_new_key());
        }
    }
}
