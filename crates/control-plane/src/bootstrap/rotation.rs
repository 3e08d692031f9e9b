//! Changes the server token, on all servers at once.
//!
//! A rotation happens in one write: a note that holds the bootstrap data with the new password, sealed under a
//! secret that every server has on its disk and that no token unlocks by itself. Whoever reads the note finishes
//! the job: the data goes under the new token's key, every other key is deleted, and the files are rewritten. So
//! an interrupted rotation has either not happened or is completed, and a server that was off catches up.

use std::sync::Arc;
use std::time::Duration;

use coracle_etcd_api::RangeResponse;
use coracle_host::fs;
use coracle_pki::bootstrap::{Bootstrap, storage_key};
use coracle_pki::server::{Ca, Files, Issuer};
use coracle_pki::{Lifetime, Passwd};
use tokio::sync::{Mutex, watch};

use super::{BootstrapError, Bootstrapper, Shelf};
use crate::Datastore;

pub const NOTE: &str = "/coracle/token-rotation/v1";
/// Shorter than the patience of the command that asks.
const PATIENCE: Duration = Duration::from_secs(8);

/// `None` on a machine that is not a server of the cluster yet.
fn note_secret(files: &Files) -> Result<Option<String>, coracle_pki::Error> {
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
    fs::write_if_changed(&files.passwd(), passwd.to_csv(), 0o600)?;
    Issuer::open(files.clone(), Lifetime::DEFAULT)?.write_tokens(passwd)
}

/// The passwords of a running server.
pub struct Keyring {
    files: Files,
    has_agent_token: bool,
    shelf: Shelf,
    passwd: watch::Sender<Passwd>,
    /// Keeps an older reading of the datastore from being applied after a newer one.
    turn: Mutex<()>,
}

struct Stored {
    data: Bootstrap,
    passwd: Passwd,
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
            turn: Mutex::default(),
        });
        let follower = Arc::clone(&keyring);
        settled.supervisor.task("following the cluster's token", move || Arc::clone(&follower).follow());
        keyring
    }

    pub fn passwd(&self) -> watch::Receiver<Passwd> {
        self.passwd.subscribe()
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
        let secret = note_secret(&self.files)?.ok_or_else(|| self.other_token())?;
        loop {
            let revision = self.shelf.get(NOTE).await.map_or(0, |note| note.mod_revision);
            let Stored { mut data, passwd: old, .. } = self.refresh().await?;
            let shares = old.agent == old.server && !self.has_agent_token;
            data.set_passwd(&Passwd {
                agent: if shares { password.clone() } else { old.agent },
                server: password.clone(),
            });
            if self.shelf.put(NOTE, revision, data.seal(&secret)?).await {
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
        let entry = listing.kvs.iter().find(|entry| entry.key == key).ok_or_else(|| self.other_token())?;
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
        Ok(Stored { data, passwd, listing })
    }

    fn other_token(&self) -> BootstrapError {
        BootstrapError::OtherToken { token_file: self.files.token() }
    }
}
