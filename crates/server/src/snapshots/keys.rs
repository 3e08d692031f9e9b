//! The cluster's keys in a snapshot, and making a data directory agree with them.

use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use coracle_components::Minor;
use coracle_config::{Layout, Secret};
use coracle_control_plane::ROTATION_NOTE;
use coracle_etcd_api::KeyValue;
use coracle_host::fs;
use coracle_pki::bootstrap::{Bootstrap, KEY_PREFIX, storage_key};
use coracle_pki::server::{Ca, Files, Issuer};
use coracle_pki::{Lifetime, Passwd};

use crate::storage::password;

/// There are two only during a rotation.
const MOST_ENTRIES: usize = 8;

/// A snapshot's bootstrap entries. One of another distribution has none.
#[derive(Default)]
pub struct Sealed(Vec<KeyValue>, Option<Minor>);

pub struct Unsealed {
    data: Bootstrap,
    passwd: Passwd,
    entry: KeyValue,
    /// `None` if the release that took the snapshot recorded none.
    pub minor: Option<Minor>,
}

impl Sealed {
    pub fn notice(&mut self, key: &KeyValue) {
        self.1 = self.1.or_else(|| crate::upgrade::minor_in(key));
        if key.key.starts_with(KEY_PREFIX.as_bytes()) && !key.value.is_empty() && self.0.len() < MOST_ENTRIES {
            self.0.push(key.clone());
        }
    }

    /// With the `given` token, or without one, with any that this machine has. `None` if there are no keys.
    pub fn open(&self, given: Option<Secret>, own: &[Secret]) -> Result<Option<Unsealed>> {
        if self.0.is_empty() {
            return Ok(None);
        }
        let passwords: Vec<String> = match password("--token", &given)? {
            Some(given) => vec![given],
            None => own.iter().filter_map(|token| password("", &Some(token.clone())).ok()?).collect(),
        };
        let find = |password: &String| self.0.iter().find(|entry| entry.key == storage_key(password));
        let Some((entry, password)) = passwords.iter().find_map(|password| Some((find(password)?, password))) else {
            let fault = match (given, passwords.is_empty()) {
                (Some(_), _) => "the token is not the one of this snapshot",
                (None, false) => "this server's token is not the one of this snapshot",
                (None, true) => "this snapshot needs a token",
            };
            bail!(
                "{fault}; give --token what server/token held when the snapshot was taken. After a rotation that is \
                 in server/former-tokens. Nothing was changed"
            );
        };
        let data = Bootstrap::open(&entry.value, password).context("the token does not open the snapshot's keys")?;
        let agent = data.passwd().map_or_else(|| password.clone(), |passwd| passwd.agent);
        Ok(Some(Unsealed {
            data,
            passwd: Passwd { server: password.clone(), agent },
            entry: entry.clone(),
            minor: self.1,
        }))
    }
}

impl Unsealed {
    pub fn encrypts_secrets(&self) -> bool {
        self.data.encrypts_secrets()
    }

    pub fn has_token(&self, token: &Secret) -> bool {
        password("", &Some(token.clone())).is_ok_and(|given| given.as_ref() == Some(&self.passwd.server))
    }

    /// If the directory is this cluster's, the token that its server starts with stays in force: a restore must not
    /// bring back one that was rotated away. Says whether that is another than the snapshot's.
    pub fn keep_token(&mut self, layout: &Layout, token: &Secret) -> Result<bool> {
        let on_disk = Bootstrap::read(&Files::new(&layout.server())).unwrap_or_default();
        let is_same_cluster = on_disk.authority_bundle(Ca::Server) == self.data.authority_bundle(Ca::Server);
        let server = password("", &Some(token.clone())).ok().flatten();
        let Some(server) = server.filter(|server| is_same_cluster && *server != self.passwd.server) else {
            return Ok(false);
        };
        let own_agent = on_disk.passwd().filter(|passwd| passwd.agent != passwd.server).map(|passwd| passwd.agent);
        self.passwd = Passwd { agent: own_agent.unwrap_or_else(|| server.clone()), server };
        self.data.set_passwd(&self.passwd);
        self.entry.key = storage_key(&self.passwd.server).into();
        self.entry.value = self.data.seal(&self.passwd.server)?.into();
        Ok(true)
    }

    /// The snapshot's keys with only this entry, and no rotation under way that would replace it.
    pub fn among<E, Keys: Iterator<Item = Result<KeyValue, E>>>(
        &self,
        keys: Keys,
    ) -> impl Iterator<Item = Result<KeyValue, E>> + use<E, Keys> {
        let is_replaced = |key: &KeyValue| key.key.starts_with(KEY_PREFIX.as_bytes()) || key.key == ROTATION_NOTE;
        keys.filter(move |key| !key.as_ref().is_ok_and(is_replaced)).chain([Ok(self.entry.clone())])
    }

    /// Writes the keys and the token. Returns where other keys were moved to.
    pub fn install(&self, layout: &Layout) -> Result<Option<PathBuf>> {
        let files = Files::new(&layout.server());
        let differ = Bootstrap::read(&files).map_or(true, |on_disk| on_disk.contradicts(&self.data));
        let aside = if differ { Some(move_aside(layout, &files)?) } else { None };
        for dir in [layout.server(), files.tls(), files.cred()] {
            fs::create_private_dir(&dir)?;
        }
        self.data.write(&files)?;
        Issuer::open(files, Lifetime::DEFAULT)?.write_tokens(&self.passwd)?;
        crate::upgrade::restored(layout, self.minor)?;
        Ok(aside)
    }
}

fn move_aside(layout: &Layout, files: &Files) -> Result<PathBuf> {
    let prefix = format!("before-restore-{}-", coracle_pki::clock::now().unix_timestamp());
    let aside = tempfile::Builder::new().prefix(&prefix).tempdir_in(layout.server())?.keep();
    fs::create_private_dir(&aside)?;
    for path in [files.tls(), files.cred(), files.token()].iter().filter(|path| path.exists()) {
        let moved = std::fs::rename(path, aside.join(path.file_name().unwrap_or_default()));
        moved.map_err(|error| fs::context("move", path, error))?;
    }
    Ok(aside)
}
