//! Settles the cluster's shared keys between the disk and the datastore.
//!
//! New keys are made in memory and reach the disk only after the datastore has accepted them, so of
//! two first servers that race, the loser has nothing to undo.

mod rotation;
mod shelf;

use std::path::PathBuf;
use std::time::Duration;

use coracle_host::fs;
use coracle_pki::bootstrap::{Bootstrap, storage_key};
use coracle_pki::server::{Ca, Files};
use coracle_pki::{Chain, Passwd, Token, clock, encryption};
use coracle_supervise::{Backoff, Supervisor};
pub use rotation::{Keyring, NOTE as ROTATION_NOTE};
use tokio::time::Instant;

use crate::Datastore;
use shelf::Shelf;

/// k3s stores an empty value while it makes the keys. After this long its maker is taken to be dead.
const LOCK_PATIENCE: Duration = Duration::from_secs(25);

#[derive(Debug, thiserror::Error)]
pub enum BootstrapError {
    #[error(transparent)]
    Pki(#[from] coracle_pki::Error),

    #[error(
        "the datastore holds a cluster that was made with another token, or its token was rotated; give that \
         cluster's token with --token (servers that have run it keep it in {})",
        token_file.display()
    )]
    OtherToken { token_file: PathBuf },

    #[error(
        "the cluster's token was rotated, and --token is not the new one; give the token in {} with --token \
         (or in its file or variable), or start without it",
        token_file.display()
    )]
    Rotated { token_file: PathBuf },

    #[error(
        "this server has run a cluster before, but its datastore is empty, and starting would delete every pod; check \
         that the datastore's disk is mounted and --datastore-endpoint is as before, or fill it with `coracle snapshot \
         restore`. To start an empty cluster with the same keys, delete {}",
        token_file.display()
    )]
    Vanished { token_file: PathBuf },

    #[error(
        "--secrets-encryption is true here, but this cluster was made without it, and its other servers could not \
         read what this one wrote; leave it out, and run `coracle secrets-encrypt enable`"
    )]
    Unencrypted,
}

#[derive(Clone)]
pub struct Bootstrapper {
    pub files: Files,
    /// From `--token`.
    pub server_password: Option<String>,
    /// From `--agent-token`.
    pub agent_password: Option<String>,
    pub encrypt: Option<encryption::Provider>,
    /// `--server` says that another server makes the cluster.
    pub joins: bool,
    pub supervisor: Supervisor,
}

impl Bootstrapper {
    /// Managed etcd needs its authorities before it can be asked for them. They come from the disk, from a peer,
    /// or on a first server from nowhere.
    pub async fn prepare(&self, from_peer: Option<&Bootstrap>) -> Result<(), BootstrapError> {
        let mut data = Bootstrap::read(&self.files)?;
        if let Some(theirs) = from_peer {
            data.adopt(theirs, &self.files)?;
        }
        Ok(self.complete(data, None).await?.write(&self.files)?)
    }

    /// Afterwards the disk and the datastore both hold all of the bootstrap data.
    pub async fn settle(&self, datastore: &Datastore) -> Result<Passwd, BootstrapError> {
        let shelf = Shelf::new(datastore, &self.supervisor);
        let other_token = || BootstrapError::OtherToken { token_file: self.files.token() };
        let (began, mut backoff) = (Instant::now(), Backoff::REMOTE);
        loop {
            self.catch_up_with_rotation(&shelf).await?;
            let listing = shelf.list().await;
            let entries = &listing.kvs;
            let mut data = Bootstrap::read(&self.files)?;
            if entries.is_empty() && self.files.token().exists() {
                return Err(BootstrapError::Vanished { token_file: self.files.token() });
            }
            let known =
                self.known_password(&data, |password| entries.iter().any(|entry| entry.key == storage_key(password)));
            let password = known.clone().unwrap_or_else(coracle_pki::random_hex::<16>);
            let key = storage_key(&password);
            let entry = entries.iter().find(|entry| entry.key == key);
            let stored = match entry {
                None if !entries.is_empty() => return Err(other_token()),
                Some(entry) if !entry.value.is_empty() => Some(Bootstrap::open(&entry.value, &password)?),
                Some(_) if began.elapsed() < LOCK_PATIENCE => {
                    let _wait = self.supervisor.board().wait("another server to finish making the cluster's keys");
                    backoff.sleep().await;
                    continue;
                }
                None if self.joins && data.lacks_an_authority() => {
                    let wait = self.supervisor.board().wait("the first server to make the cluster");
                    wait.because("the datastore is empty; leave out --server if this is the first");
                    shelf.changed(&listing).await;
                    continue;
                }
                _ => None,
            };
            if let Some(stored) = &stored {
                if datastore.is_shared() && self.encrypt.is_some() && !stored.encrypts_secrets() {
                    return Err(BootstrapError::Unencrypted);
                }
                data.adopt(stored, &self.files)?;
            }
            let passwd = self.passwd(&data, password, datastore.is_shared());
            if known.is_none() {
                // Before anything is sealed with it: a crash must not lose the only copy.
                fs::write_atomic(&self.files.passwd(), passwd.to_csv(), 0o600).map_err(coracle_pki::Error::from)?;
            }
            data.set_passwd(&passwd);
            let data = self.complete(data, self.encrypt).await?;
            if stored.as_ref() != Some(&data) {
                let revision = entry.map_or(0, |entry| entry.mod_revision);
                if !shelf.put(&key, revision, data.seal(&passwd.server)?).await {
                    continue;
                }
            }
            if stored.is_none() && !shelf.keep_if_first(&key).await {
                return Err(other_token());
            }
            data.write(&self.files)?;
            return Ok(passwd);
        }
    }

    async fn catch_up_with_rotation(&self, shelf: &Shelf) -> Result<(), BootstrapError> {
        let Some(current) = rotation::finish(shelf, &self.files).await? else { return Ok(()) };
        rotation::write_passwords(&self.files, &current)?;
        match &self.server_password {
            Some(given) if *given != current.server => Err(BootstrapError::Rotated { token_file: self.files.token() }),
            _ => Ok(()),
        }
    }

    /// Of the two files that hold it one may be damaged, so one that `opens` the datastore comes first.
    fn known_password(&self, data: &Bootstrap, opens: impl Fn(&str) -> bool) -> Option<String> {
        let from_token_file = || {
            let token: Token = coracle_config::read_text(&self.files.token()).ok()?.parse().ok()?;
            token.password().map(str::to_owned)
        };
        let on_disk = [from_token_file(), data.passwd().map(|passwd| passwd.server)].into_iter().flatten();
        self.server_password.clone().or_else(|| on_disk.min_by_key(|password| !opens(password)))
    }

    /// Among several servers, one that lacks `--agent-token` must not lock out the agents of the others.
    fn passwd(&self, data: &Bootstrap, server: String, shared: bool) -> Passwd {
        let kept = data.passwd().filter(|stored| shared && stored.agent != stored.server).map(|stored| stored.agent);
        Passwd { agent: self.agent_password.clone().or(kept).unwrap_or_else(|| server.clone()), server }
    }

    async fn complete(
        &self,
        mut data: Bootstrap,
        encrypt: Option<encryption::Provider>,
    ) -> Result<Bootstrap, coracle_pki::Error> {
        self.wait_for_a_true_clock(&data).await;
        let files = self.files.clone();
        // An RSA key takes a noticeable time to find.
        let work = tokio::task::spawn_blocking(move || data.complete(&files, encrypt, clock::now()).map(|()| data));
        work.await.map_err(std::io::Error::other)?
    }

    async fn wait_for_a_true_clock(&self, data: &Bootstrap) {
        let server_ca = data.authority_bundle(Ca::Server).and_then(|bundle| Chain::parse(bundle).ok());
        let (earliest, event) = match server_ca {
            Some(chain) if !data.lacks_an_authority() => {
                (chain.first().not_before, "this cluster's certificates begin")
            }
            _ => (clock::build_day(), "this program was built"),
        };
        if clock::now() >= earliest {
            return;
        }
        let cause = format!(
            "it reads {}, but {event} on {}, and certificates would be useless. Set it, or turn on NTP",
            clock::format(clock::now()),
            earliest.date()
        );
        tracing::warn!("Waiting for the clock to be set: {cause}");
        let wait = self.supervisor.board().wait("the clock to be set");
        wait.because(cause);
        while clock::now() < earliest {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }
}
