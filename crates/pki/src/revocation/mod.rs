//! The client certificates that the gateway refuses.

mod twin;

use serde::{Deserialize, Serialize};
pub use twin::twins;

use crate::{Certificate, Error, clock, sha256_hex};

const FORMAT: u32 = 1;
/// The list shares one value of the datastore with the cluster's keys.
pub const MOST_ENTRIES: usize = 1000;
const LONGEST_TEXT: usize = 128;

/// What the gateway tells the holder. A node knows by it that it needs a new key.
pub const REFUSAL: &str = "this client certificate has been revoked";

/// With a key, it covers every certificate for that key: renewals keep theirs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    /// SHA-256 of the public key.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub key: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub serial: String,
    /// SHA-256 of the certificate.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fingerprint: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub subject: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub expires: String,
    pub revoked_at: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
}

/// Lower-case digits, from the forms that openssl, browsers and audit logs print.
fn hex_digits(text: &str) -> Option<String> {
    let text = text.trim().rsplit('=').next()?.to_ascii_lowercase().replace([':', ' '], "");
    let digits = text.strip_prefix("0x").unwrap_or(&text);
    (!digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| digits.to_owned())
}

fn without_leading_zeros(digits: &str) -> String {
    Some(digits.trim_start_matches('0')).filter(|rest| !rest.is_empty()).unwrap_or("0").to_owned()
}

fn same(left: &str, right: &str) -> bool {
    !left.is_empty() && left == right
}

impl Entry {
    pub fn of(certificate: &Certificate) -> Self {
        let mut subject = certificate.common_name.clone();
        while subject.len() > LONGEST_TEXT {
            subject.pop();
        }
        Self { subject, expires: clock::format(certificate.not_after), ..Self::marks(&certificate.der) }
    }

    pub fn of_serial(text: &str) -> Result<Self, Error> {
        let serial = hex_digits(text).filter(|digits| digits.len() <= 64).ok_or_else(|| {
            Error::malformed("a serial number is at most 64 hex digits, as `openssl x509 -noout -serial` prints it")
        })?;
        Ok(Self { serial: without_leading_zeros(&serial), ..Self::default() })
    }

    pub fn of_fingerprint(text: &str) -> Result<Self, Error> {
        let fingerprint = hex_digits(text).filter(|digits| digits.len() == 64).ok_or_else(|| {
            Error::malformed("a fingerprint is 64 hex digits, as `openssl x509 -noout -fingerprint -sha256` prints it")
        })?;
        Ok(Self { fingerprint, ..Self::default() })
    }

    fn marks(der: &[u8]) -> Self {
        let mut marks = Self { fingerprint: sha256_hex(der), ..Self::default() };
        if let Ok((_, parsed)) = x509_parser::parse_x509_certificate(der) {
            marks.key = sha256_hex(&parsed.public_key().subject_public_key.data);
            marks.serial = without_leading_zeros(&hex::encode(parsed.raw_serial()));
        }
        marks
    }

    /// Serial numbers of different issuers may be equal, so they count only where a key is not known.
    pub fn is_about(&self, other: &Self) -> bool {
        let lacks_a_key = self.key.is_empty() || other.key.is_empty();
        same(&self.key, &other.key)
            || same(&self.fingerprint, &other.fingerprint)
            || (lacks_a_key && same(&self.serial, &other.serial))
    }

    fn check(&self) -> Result<(), Error> {
        let ids = [&self.key, &self.serial, &self.fingerprint];
        let is_hex = |id: &&String| id.len() <= 64 && id.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        if ids.iter().all(|id| id.is_empty()) || !ids.iter().all(is_hex) {
            return Err(Error::malformed("name a key, a serial number or a fingerprint, in lower-case hex"));
        }
        if [&self.subject, &self.expires, &self.reason].iter().any(|text| text.len() > LONGEST_TEXT) {
            return Err(Error::malformed(format!("a reason has at most {LONGEST_TEXT} bytes; shorten it")));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revocations {
    format: u32,
    /// Counts the changes, so that a list from an older snapshot is known as such.
    generation: u64,
    entries: Vec<Entry>,
}

impl Default for Revocations {
    fn default() -> Self {
        Self { format: FORMAT, generation: 0, entries: Vec::new() }
    }
}

impl Revocations {
    pub fn from_json(json: &[u8]) -> Result<Self, Error> {
        serde_json::from_slice::<Self>(json).ok().filter(|list| list.format == FORMAT).ok_or_else(|| {
            Error::malformed(
                "the list of revoked certificates is damaged, or from a newer Coracle; upgrade this server",
            )
        })
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).unwrap_or_default()
    }

    pub fn entries(&self) -> &[Entry] {
        &self.entries
    }

    pub fn covers(&self, certificate: &[u8]) -> bool {
        if self.entries.is_empty() {
            return false;
        }
        let marks = Entry::marks(certificate);
        let twins: Vec<String> = twins(certificate).iter().map(|twin| sha256_hex(twin)).collect();
        self.entries.iter().any(|entry| entry.is_about(&marks) || twins.contains(&entry.fingerprint))
    }

    /// One that is listed already changes nothing, unless this adds its key.
    pub fn add(&mut self, entry: Entry) -> Result<(), Error> {
        entry.check()?;
        let is_implied = |listed: &Entry| listed.is_about(&entry) && (entry.key.is_empty() || !listed.key.is_empty());
        if self.entries.iter().any(is_implied) {
            return Ok(());
        }
        if self.entries.len() >= MOST_ENTRIES {
            return Err(Error::malformed(format!(
                "the list is full at {MOST_ENTRIES} certificates; take expired ones off it with --undo"
            )));
        }
        self.entries.push(entry);
        self.generation += 1;
        Ok(())
    }

    pub fn remove(&mut self, entry: &Entry) -> Result<(), Error> {
        if !self.entries.iter().any(|listed| listed.is_about(entry)) {
            return Err(Error::malformed("that certificate is not revoked; see `coracle certificate revoked`"));
        }
        self.entries.retain(|listed| !listed.is_about(entry));
        self.generation += 1;
        Ok(())
    }

    /// After a restore the datastore's list is older than the one that a server `remembers`, and gains its entries.
    pub fn catch_up(&mut self, remembers: &Self) {
        if remembers.generation > self.generation {
            let lacking: Vec<_> = remembers.entries.iter().filter(|it| !self.entries.contains(it)).cloned().collect();
            self.entries.extend(lacking);
            self.generation = remembers.generation;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rcgen::KeyPair;

    use super::*;
    use crate::{Authority, Chain, Key, Lifetime, Subject};

    fn leaf(authority: &Authority, key: &Key) -> Certificate {
        let pem = authority.sign(&Subject::client("jane", None), &key.public(), Lifetime::DEFAULT, clock::now());
        Chain::parse(pem.unwrap().as_bytes()).unwrap().first().clone()
    }

    fn listing(entry: Entry) -> Revocations {
        let mut list = Revocations::default();
        list.add(entry).unwrap();
        list
    }

    #[test]
    fn a_copy_with_the_other_signature_is_covered_however_it_was_named() {
        for curve in [&rcgen::PKCS_ECDSA_P256_SHA256, &rcgen::PKCS_ECDSA_P384_SHA384, &rcgen::PKCS_ECDSA_P521_SHA512] {
            let key = Key::parse(KeyPair::generate_for(curve).unwrap().serialize_pem().as_bytes()).unwrap();
            let authority = Authority::create("test", key, clock::now()).unwrap();
            for _ in 0..8 {
                let (original, other) = [(); 2].map(|()| leaf(&authority, &Key::generate().unwrap())).into();
                let verifies = |der: &Vec<u8>| {
                    let parsed = x509_parser::parse_x509_certificate(der).unwrap().1;
                    let issuer = x509_parser::parse_x509_certificate(&authority.certificate().der).unwrap().1;
                    let algorithms = rustls::crypto::aws_lc_rs::default_provider().signature_verification_algorithms;
                    let (key, signed) = (&issuer.public_key().subject_public_key.data, parsed.tbs_certificate.as_ref());
                    algorithms
                        .all
                        .iter()
                        .any(|it| it.verify_signature(key, signed, &parsed.signature_value.data).is_ok())
                };
                let copy = twins(&original.der).into_iter().find(verifies).unwrap();
                assert_ne!(copy, original.der.to_vec());
                let full = Entry::of(&original);
                let (serial, fingerprint) = (Entry::of_serial(&full.serial), Entry::of_fingerprint(&full.fingerprint));
                for list in [serial.unwrap(), fingerprint.unwrap(), full].map(listing) {
                    assert!(list.covers(&original.der) && list.covers(&copy) && !list.covers(&other.der));
                }
            }
        }
    }

    #[test]
    fn a_renewal_for_the_same_key_is_covered_until_the_entry_is_removed() {
        let authority = Authority::create("test", Key::generate().unwrap(), clock::now()).unwrap();
        let key = Key::generate().unwrap();
        let (first, renewed) = (Entry::of(&leaf(&authority, &key)), leaf(&authority, &key));
        let mut list = listing(first.clone());
        assert!(list.covers(&renewed.der));
        let before = list.clone();
        list.remove(&Entry::of_serial(&first.serial).unwrap()).unwrap();
        assert!(!list.covers(&renewed.der) && list.remove(&first).is_err());

        list.catch_up(&before);
        assert!(list.entries().is_empty(), "a server that was off must not bring an entry back");
        let mut restored = Revocations::default();
        restored.catch_up(&before);
        assert_eq!(restored, before);
    }

    #[test]
    fn numbers_are_read_as_tools_print_them() {
        for text in ["serial=0A1B", "0a:1b", " 0xA1B\r\n"] {
            assert_eq!(Entry::of_serial(text).unwrap().serial, "a1b");
        }
        assert_eq!(Entry::of_fingerprint(&format!("X509SHA256={}", "AB".repeat(32))).unwrap().fingerprint.len(), 64);
        assert!(Entry::of_serial("").is_err() && Entry::of_serial("jane").is_err());
        assert!(Entry::of_fingerprint(&"ab".repeat(20)).is_err());
    }

    #[test]
    fn a_full_list_refuses_more() {
        let mut list = Revocations::default();
        let added =
            (0..=MOST_ENTRIES).filter(|number| list.add(Entry::of_serial(&number.to_string()).unwrap()).is_ok());
        assert_eq!(added.count(), MOST_ENTRIES);
    }

    #[test]
    fn format_1_opens_and_a_later_one_is_refused() {
        let stored = r#"{"format":1,"generation":3,"entries":[{"serial":"a1b","revokedAt":"2026-01-02T03:04:05Z"}]}"#;
        assert_eq!(Revocations::from_json(stored.as_bytes()).unwrap().entries()[0].serial, "a1b");
        assert!(Revocations::from_json(stored.replace(":1,", ":2,").as_bytes()).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_twin_of_a_twin_is_the_original(s in prop::collection::vec(any::<u8>(), 0..31), first in 1..0x80_u8) {
            let numbers = [&[2, 1, 1, 2, s.len() as u8 + 1, first], &s[..]].concat();
            let length = numbers.len() as u8;
            let der = [&[0x30, length + 9, 0x30, 0, 0x30, 0, 3, length + 3, 0, 0x30, length], &numbers[..]].concat();
            prop_assert_eq!(twins(&der).len(), 3);
            for twin in twins(&der) {
                prop_assert!(twins(&twin).contains(&der));
            }
        }
    }
}
