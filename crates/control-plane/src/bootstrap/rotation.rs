//! Changes the server token, on all servers at once.
//!
//! A rotation happens in one write: a note that holds the bootstrap data with the new password, sealed under a
//! secret that every server has on its disk and that no token unlocks by itself. Whoever reads the note finishes
//! the job: the data goes under the new token's key, every other key is deleted, and the files are rewritten. So
//! an interrupted rotation has either not happened or is completed, and a server that was off catches up.
//!
//! Any other change to the data is one write to its entry. Since the note holds a copy, the two must not cross, and
//! kine compares only one key at a time. So each reads both keys, rewrites the other's unchanged, and only then
//! writes its own: of two that overlap, at least one fails and starts over.

use std::sync::Arc;
use std::time::Duration;

use coracle_etcd_api::{KeyValue, RangeResponse};
use coracle_host::fs;
use coracle_pki::bootstrap::{Bootstrap, storage_key};
use coracle_pki::server::{Ca, Files, Issuer};
use coracle_pki::{Lifetime, Passwd, Token, clock};
use tokio::sync::{Mutex, watch};

use super::{BootstrapError, Bootstrapper, Shelf};
use crate::Datastore;

pub const NOTE: &str = "/coracle/token-rotation/v1";
/// In place of a note where there is no rotation to tell of. Nothing opens it.
const BLANK: &[u8] = b"none";
/// Shorter than the patience of the command that asks.
const PATIENCE: Duration = Duration::from_secs(8);

/// `None` on a machine that is not a server of the cluster yet.
fn note_secret(files: &Files) -> Result<Option<String>, coracle_pki::Error> {
    if let Some(kept) = fs::read_optional(&files.note_secret())? {
        return Ok(Some(String::from_utf8_lossy(&kept).into_owned()));
    }
    Ok(fs::read_optional(&files.authority(Ca::EtcdPeer).key)?.map(|key| coracle_pki::sha256_hex(&key)))
}

/// Completes the last rotation, and returns the passwords in force if they come from one.
pub(super) async fn finish(shelf: &Shelf, files: &Files) -> Result<Option<Passwd>, coracle_pki::Error> {
    let Some(secret) = note_secret(files)? else { return Ok(None) };
    loop {
        // In this order, no entry can be from a later rotation than the note.
        let (entries, note) = (shelf.list().await.kvs, shelf.get(NOTE).await);
        let Some(note) = note else { return Ok(None) };
        let Ok(data) = Bootstrap::open(&note.value, &secret) else { return Ok(None) };
        let Some(Passwd { server: password, .. }) = data.passwd() else { return Ok(None) };
        let key = storage_key(&password);
        match entries.iter().find(|entry| entry.key == key) {
            Some(entry) if entries.len() == 1 => return Ok(Bootstrap::open(&entry.value, &password)?.passwd()),
            Some(_) => {
                for old in entries.iter().filter(|entry| entry.key != key) {
                    shelf.delete(old).await;
                }
            }
            // k3s has rotated the token since, and it leaves no note.
            None if entries.iter().any(|entry| entry.create_revision > note.mod_revision) => return Ok(None),
            None => _ = shelf.put(&key, 0, data.seal(&password)?).await,
        }
    }
}

pub(super) fn write_passwords(files: &Files, passwd: &Passwd) -> Result<(), coracle_pki::Error> {
    let former = String::from_utf8_lossy(&fs::read_optional(&files.token())?.unwrap_or_default()).into_owned();
    if former.parse::<Token>().is_ok_and(|token| token.password().is_some_and(|it| it != passwd.server)) {
        // A day may have several rotations.
        let name = format!("until-{}-{}", clock::now().date(), &coracle_pki::sha256_hex(former.as_bytes())[..6]);
        fs::write_if_changed(&files.former_tokens().join(name), former, 0o600)?;
    }
    fs::write_if_changed(&files.passwd(), passwd.to_csv(), 0o600)?;
    Issuer::open(files.clone(), Lifetime::DEFAULT)?.write_tokens(passwd)
}

/// The passwords and shared keys of a running server.
pub struct Keyring {
    files: Files,
    has_agent_token: bool,
    shelf: Shelf,
    passwd: watch::Sender<Passwd>,
    data: watch::Sender<Arc<Bootstrap>>,
    /// Keeps an older reading of the datastore from being applied after a newer one.
    turn: Mutex<()>,
}

struct Stored {
    data: Bootstrap,
    passwd: Passwd,
    entry: KeyValue,
    listing: RangeResponse,
}

impl Keyring {
    /// Follows the datastore from here on.
    pub fn start(settled: &Bootstrapper, datastore: &Datastore, passwd: Passwd) -> Arc<Self> {
        let keyring = Arc::new(Self {
            files: settled.files.clone(),
            has_agent_token: settled.agent_password.is_some(),
            shelf: Shelf::new(datastore, &settled.supervisor),
            passwd: watch::Sender::new(passwd),
            data: watch::Sender::new(Arc::new(Bootstrap::read(&settled.files).unwrap_or_default())),
            turn: Mutex::default(),
        });
        let follower = Arc::clone(&keyring);
        settled.supervisor.task("following the cluster's token", move || Arc::clone(&follower).follow());
        keyring
    }

    pub fn passwd(&self) -> watch::Receiver<Passwd> {
        self.passwd.subscribe()
    }

    /// Fires once changed files are on this server's disk, but not for passwords. Entries that have no file appear
    /// with the first reading of the datastore.
    pub fn data(&self) -> watch::Receiver<Arc<Bootstrap>> {
        self.data.subscribe()
    }

    /// The data as the datastore has it now, which is then on disk too. Waits for as long as the datastore is away.
    pub async fn current(&self) -> Result<Bootstrap, BootstrapError> {
        Ok(self.refresh().await?.data)
    }

    /// Changes the data for all servers, and returns once this one has the files. `change` runs again whenever
    /// another write came first, perhaps on its own result, and must leave the passwords alone.
    pub async fn update(&self, change: impl Fn(&mut Bootstrap) -> Result<(), String>) -> Result<(), String> {
        let silence = |_| "the datastore does not answer, so the change may or may not have been made".to_owned();
        tokio::time::timeout(PATIENCE, self.swap(change)).await.map_err(silence)?
    }

    async fn swap(&self, change: impl Fn(&mut Bootstrap) -> Result<(), String>) -> Result<(), String> {
        loop {
            let note = self.shelf.get(NOTE).await;
            let Stored { data: old, passwd, entry, .. } = self.refresh().await.map_err(|error| error.to_string())?;
            let mut data = old.clone();
            change(&mut data)?;
            if data == old {
                return Ok(());
            }
            data.date_after(&old);
            let sealed = data.seal(&passwd.server).map_err(|error| error.to_string())?;
            let revision = note.as_ref().map_or(0, |note| note.mod_revision);
            // A note that k3s has overtaken would come back to life by being rewritten.
            let kept = note.filter(|note| !self.is_overtaken(note, &passwd));
            if self.shelf.put(NOTE, revision, kept.map_or_else(|| BLANK.to_vec(), |note| note.value.to_vec())).await
                && self.shelf.put(&storage_key(&passwd.server), entry.mod_revision, sealed).await
            {
                return self.refresh().await.map(drop).map_err(|error| error.to_string());
            }
        }
    }

    /// One that is sealed with an earlier authority's key is not: a server that was off may still need it.
    fn is_overtaken(&self, note: &KeyValue, current: &Passwd) -> bool {
        let noted = || Bootstrap::open(&note.value, &note_secret(&self.files).ok()??).ok()?.passwd();
        noted().is_some_and(|noted| noted.server != current.server)
    }

    /// Agents that share the server's token get the new one too, as in k3s.
    pub async fn rotate(&self, password: String) -> Result<(), String> {
        let silence = |_| {
            let file = self.files.token();
            format!("the datastore does not answer; once it does, {} shows whether the token changed", file.display())
        };
        let outcome = tokio::time::timeout(PATIENCE, self.write_note(password)).await;
        outcome.map_err(silence)?.map_err(|error| error.to_string())
    }

    async fn write_note(&self, password: String) -> Result<(), BootstrapError> {
        loop {
            let revision = self.shelf.get(NOTE).await.map_or(0, |note| note.mod_revision);
            let Stored { mut data, passwd: old, entry, .. } = self.refresh().await?;
            let secret = note_secret(&self.files)?.ok_or_else(|| self.other_token())?;
            let (shares, old_password) = (old.agent == old.server && !self.has_agent_token, old.server);
            data.set_passwd(&Passwd {
                agent: if shares { password.clone() } else { old.agent },
                server: password.clone(),
            });
            if self.shelf.put(&storage_key(&old_password), entry.mod_revision, entry.value.to_vec()).await
                && self.shelf.put(NOTE, revision, data.seal(&secret)?).await
            {
                return self.refresh().await.map(drop);
            }
        }
    }

    async fn follow(self: Arc<Self>) -> Result<(), BootstrapError> {
        loop {
            let listing = self.refresh().await?.listing;
            self.shelf.changed(&listing).await;
        }
    }

    async fn refresh(&self) -> Result<Stored, BootstrapError> {
        let _turn = self.turn.lock().await;
        let current = self.passwd.borrow().clone();
        let password = finish(&self.shelf, &self.files).await?.unwrap_or_else(|| current.clone()).server;
        let (listing, key) = (self.shelf.list().await, storage_key(&password));
        let entry = listing.kvs.iter().find(|entry| entry.key == key).cloned().ok_or_else(|| self.other_token())?;
        let data = Bootstrap::open(&entry.value, &password)?;
        let passwd = data.passwd().unwrap_or_else(|| current.clone());
        if passwd != current {
            write_passwords(&self.files, &passwd)?;
            self.passwd.send_replace(passwd.clone());
        }
        if passwd.server != current.server {
            tracing::info!(
                "The cluster's token was rotated. If this server is started with --token, give it the one in {}",
                self.files.token().display()
            );
        }
        self.publish(&data, &passwd)?;
        Ok(Stored { data, passwd, entry, listing })
    }

    fn publish(&self, data: &Bootstrap, passwd: &Passwd) -> Result<(), coracle_pki::Error> {
        let known = Arc::clone(&self.data.borrow());
        let differs = data.contradicts(&known);
        if differs {
            data.write(&self.files)?;
            // The token files hold the server CA's hash.
            write_passwords(&self.files, passwd)?;
        }
        self.data.send_if_modified(|known| {
            *known = Arc::new(data.clone());
            differs
        });
        Ok(())
    }

    fn other_token(&self) -> BootstrapError {
        BootstrapError::OtherToken { token_file: self.files.token() }
    }
}
