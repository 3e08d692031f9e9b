//! Bootstrap data: the authorities, keys and passwords that all servers of a cluster share.

mod authorities;
mod changes;
mod journal;
mod rollout;
mod sealed;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub use authorities::Terms;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_host::fs;
pub use rollout::Rollout;
pub use sealed::{KEY_PREFIX, storage_key};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use crate::server::{Ca, Files};
use crate::{Authority, Error, Key, Passwd, clock, encryption};

const SERVICE_KEY: &str = "ServiceKey";
const PASSWD: &str = "PasswdFile";
const IPSEC: &str = "IPSECKey";
const NOTE_SECRET: &str = "CoracleNoteSecret";
const FORMER_HASHES: &str = "CoracleFormerCAHashes";
const ENCRYPTION: &str = "EncryptionConfig";
const ENCRYPTION_STATE: &str = "EncryptionHash";

#[derive(Clone, PartialEq, Eq)]
struct Entry {
    modified: OffsetDateTime,
    content: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum WireEntry {
    #[serde(rename_all = "PascalCase")]
    Dated { timestamp: String, content: Option<String> },
    /// As k3s wrote it in 2020.
    Bare(String),
}

/// Entries by k3s's names. Those that we do not know are carried along.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Bootstrap(BTreeMap<String, Entry>);

fn paths(files: &Files) -> Vec<(String, PathBuf)> {
    let authorities = Ca::ALL.into_iter().flat_map(|ca| {
        let pair = files.authority(ca);
        [(ca.bootstrap_name().to_owned(), pair.certificate), (key_name(ca), pair.key)]
    });
    let others = [
        (SERVICE_KEY, files.service_keys()),
        (NOTE_SECRET, files.note_secret()),
        (FORMER_HASHES, files.former_ca_hashes()),
        (PASSWD, files.passwd()),
        (IPSEC, files.ipsec_key()),
        (ENCRYPTION, files.encryption_config()),
        (ENCRYPTION_STATE, files.encryption_state()),
    ];
    authorities.chain(others.map(|(name, path)| (name.to_owned(), path))).collect()
}

fn key_name(ca: Ca) -> String {
    format!("{}Key", ca.bootstrap_name())
}

impl Bootstrap {
    /// Whatever is on disk, which may be nothing.
    pub fn read(files: &Files) -> Result<Self, Error> {
        let mut entries = BTreeMap::new();
        for (name, path) in paths(files) {
            if let Some(content) = fs::read_optional(&path)?.filter(|content| !content.is_empty()) {
                entries.insert(name, Entry { modified: path.metadata()?.modified()?.into(), content });
            }
        }
        Self(entries).with_journal(files)
    }

    /// Writes the files that differ, each with its entry's time, so that only a later edit counts as newer.
    pub fn write(&self, files: &Files) -> Result<(), Error> {
        self.open_journal(files)?;
        // Keys come first: a certificate without its key would be a dead end after a crash.
        for (name, path) in paths(files).into_iter().rev() {
            let Some(entry) = self.0.get(&name) else { continue };
            if fs::write_if_changed(&path, &entry.content, 0o600)? {
                std::fs::File::open(&path)?.set_modified(entry.modified.into())?;
            }
        }
        Self::close_journal(files)
    }

    /// Takes over the cluster's copy. A file that someone changed since then is an error, not overwritten.
    pub fn adopt(&mut self, stored: &Self, files: &Files) -> Result<(), Error> {
        let is_newer = |name: &String| match (self.0.get(name), stored.0.get(name)) {
            (Some(own), Some(stored)) => own.content != stored.content && own.modified > stored.modified,
            _ => false,
        };
        // The password file follows the flags, so it is never a conflict.
        let newer = paths(files).into_iter().filter(|(name, _)| name != PASSWD && is_newer(name));
        let newer = newer.filter(|(name, _)| !self.is_unedited_encryption(name));
        let newer: Vec<String> = newer.map(|(_, path)| path.display().to_string()).collect();
        if !newer.is_empty() {
            return Err(Error::malformed(format!(
                "these files differ from the cluster's copies in the datastore and are newer, so using them \
                 could cut off every node: {}. Move them away, and the cluster's copies are put back",
                newer.join(", ")
            )));
        }
        self.0.extend(stored.0.clone());
        Ok(())
    }

    /// Whether this has a key that `other` lacks, or has differently. Passwords do not count.
    pub fn contradicts(&self, other: &Self) -> bool {
        self.0.iter().any(|(name, own)| name != PASSWD && other.get(name) != Some(&own.content))
    }

    /// Whether [`complete`](Self::complete) would have to make an authority.
    pub fn lacks_an_authority(&self) -> bool {
        Ca::ALL.iter().any(|ca| !self.0.contains_key(ca.bootstrap_name()))
    }

    /// Makes what is missing, in memory, and checks what is there.
    pub fn complete(
        &mut self,
        files: &Files,
        encrypt: Option<encryption::Provider>,
        now: OffsetDateTime,
    ) -> Result<(), Error> {
        for ca in Ca::ALL {
            let pair = files.authority(ca);
            match (self.get(ca.bootstrap_name()), self.get(&key_name(ca))) {
                (Some(bundle), Some(key)) => {
                    drop(Authority::from_files(bundle.to_vec(), &pair.certificate, key, &pair.key)?)
                }
                (Some(_), None) => {
                    return Err(Error::malformed("it is missing, though its certificate exists").in_file(&pair.key));
                }
                (None, key) => {
                    let key = key.map_or_else(Key::generate, Key::parse).map_err(|error| error.in_file(&pair.key))?;
                    let authority = Authority::create(ca.prefix(), key, now)?;
                    self.set(ca.bootstrap_name(), authority.bundle().to_vec());
                    self.0
                        .entry(key_name(ca))
                        .or_insert(Entry { modified: now, content: authority.key().pem().into() });
                }
            }
        }
        match self.get(SERVICE_KEY) {
            Some(keys) => drop(Key::parse(keys).map_err(|error| error.in_file(&files.service_keys()))?),
            None => self.set(SERVICE_KEY, Key::generate_rsa()?.pem().into()),
        }
        if self.get(IPSEC).is_none() {
            self.set(IPSEC, format!("{}\n", crate::random_hex::<48>()).into());
        }
        if let (Some(provider), None) = (encrypt, self.get(ENCRYPTION)) {
            let configuration = encryption::new_configuration(provider);
            self.set(ENCRYPTION_STATE, encryption::first_state(&configuration));
            self.set(ENCRYPTION, configuration);
        }
        Ok(())
    }

    pub fn passwd(&self) -> Option<Passwd> {
        Passwd::parse(self.get(PASSWD)?).ok()
    }

    pub fn set_passwd(&mut self, passwd: &Passwd) {
        if self.passwd().as_ref() != Some(passwd) {
            self.set(PASSWD, passwd.to_csv());
        }
    }

    pub fn encrypts_secrets(&self) -> bool {
        self.get(ENCRYPTION).is_some()
    }

    pub fn authority_bundle(&self, ca: Ca) -> Option<&[u8]> {
        self.get(ca.bootstrap_name())
    }

    pub fn to_json(&self) -> Vec<u8> {
        let wire = self.0.iter().map(|(name, entry)| {
            let timestamp =
                entry.modified.format(&Rfc3339).unwrap_or_else(|_| clock::format(OffsetDateTime::UNIX_EPOCH));
            (name, WireEntry::Dated { timestamp, content: Some(STANDARD.encode(&entry.content)) })
        });
        serde_json::to_vec(&wire.collect::<BTreeMap<_, _>>()).unwrap_or_default()
    }

    pub fn from_json(json: &[u8]) -> Result<Self, Error> {
        let damaged = || Error::malformed("the bootstrap data is not in k3s's format");
        let mut entries = BTreeMap::new();
        for (name, entry) in serde_json::from_slice::<BTreeMap<String, WireEntry>>(json).map_err(|_| damaged())? {
            let (modified, content) = match entry {
                WireEntry::Dated { timestamp, content } => {
                    (OffsetDateTime::parse(&timestamp, &Rfc3339).map_err(|_| damaged())?, content.unwrap_or_default())
                }
                WireEntry::Bare(content) => (clock::now(), content),
            };
            if !content.is_empty() {
                entries.insert(name, Entry { modified, content: STANDARD.decode(content).map_err(|_| damaged())? });
            }
        }
        Ok(Self(entries))
    }

    /// The value for the datastore, encrypted with the server's password.
    pub fn seal(&self, password: &str) -> Result<Vec<u8>, Error> {
        sealed::seal(password, self.to_json())
    }

    pub fn open(value: &[u8], password: &str) -> Result<Self, Error> {
        Self::from_json(&sealed::open(password, value)?)
    }

    fn get(&self, name: &str) -> Option<&[u8]> {
        self.0.get(name).map(|entry| entry.content.as_slice())
    }

    fn set(&mut self, name: &str, content: Vec<u8>) {
        self.0.insert(name.to_owned(), Entry { modified: clock::now(), content });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster() -> (tempfile::TempDir, Files, Bootstrap) {
        let dir = tempfile::tempdir().unwrap();
        let (files, mut data) = (Files::new(dir.path()), Bootstrap::default());
        data.complete(&files, Some(encryption::Provider::Aescbc), clock::now()).unwrap();
        data.write(&files).unwrap();
        (dir, files, data)
    }

    #[test]
    fn what_is_written_and_sealed_reads_back_and_needs_nothing_more() {
        let (_dir, files, data) = cluster();
        let mut read = Bootstrap::read(&files).unwrap();
        read.complete(&files, Some(encryption::Provider::Secretbox), clock::now()).unwrap();
        assert!(read == data);
        assert!(Bootstrap::open(&data.seal("word").unwrap(), "word").unwrap() == data);
        assert!(Bootstrap::open(&data.seal("word").unwrap(), "other").is_err());
    }

    #[test]
    fn an_older_file_is_replaced_and_a_newer_one_stops_the_start() {
        let ((_a, older_files, mut older), (_b, newer_files, mut newer)) = (cluster(), cluster());
        let refusal = newer.adopt(&older, &newer_files).unwrap_err().to_string();
        assert!(refusal.contains("server-ca.crt") && refusal.contains("Move them away"), "{refusal}");
        older.adopt(&newer, &older_files).unwrap();
        assert!(older == newer);
    }

    #[test]
    fn an_authority_without_its_key_is_never_replaced() {
        let (_dir, files, _) = cluster();
        std::fs::remove_file(files.authority(Ca::Client).key).unwrap();
        let error = Bootstrap::read(&files).unwrap().complete(&files, None, clock::now()).unwrap_err();
        assert!(error.to_string().contains("client-ca.key"), "{error}");
    }

    #[test]
    fn the_form_of_2020_is_read() {
        let data = Bootstrap::from_json(br#"{"IPSECKey":"YWJj","EncryptionConfig":""}"#).unwrap();
        assert_eq!((data.get(IPSEC), data.get(ENCRYPTION)), (Some(&b"abc"[..]), None));
    }
}
