//! What a sandbox keeps on disk.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Name;
use crate::cgroups::Hierarchy;
use crate::layout::{Member, Subnet};

pub const VERSION: u32 = 1;
pub const RECORD: &str = "sandbox.json";
const DIRECTORY_VARIABLE: &str = "CORACLE_SANDBOX_DIR";
const DEFAULT_DIRECTORY: &str = "/var/lib/coracle-sandbox";

/// Everything that `down` must know. Written before anything that it names is made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub name: Name,
    /// Random. Marks this sandbox's processes, cgroups, link and rules.
    pub id: String,
    pub subnet: Subnet,
    pub internet: bool,
    pub members: Vec<Member>,
    pub cgroups: Vec<Hierarchy>,
}

impl Record {
    pub fn read(directory: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let path = directory.join(RECORD);
        let Some(Versioned { version }) = read(&path)? else { return Ok(None) };
        ensure!(version == VERSION, "{} has format {version}; use the coracle that made it", path.display());
        read(&path)
    }
}

/// The directory that holds every sandbox.
pub fn base_directory() -> Result<PathBuf> {
    ensure!(rustix::process::geteuid().is_root(), "sandboxes need root; run this command again with sudo");
    let given = std::env::var_os(DIRECTORY_VARIABLE).filter(|value| !value.is_empty());
    Ok(std::path::absolute(given.unwrap_or_else(|| DEFAULT_DIRECTORY.into()))?)
}

/// The kernel cannot put an overlay's upper layer on another overlay, and hosts and containers both need one.
pub fn refuse_overlay(base: &Path) -> Result<()> {
    const OVERLAYFS: rustix::fs::FsWord = 0x794c_7630;
    let nearest = base.ancestors().find_map(|path| rustix::fs::statfs(path).ok());
    if nearest.is_some_and(|filesystem| filesystem.f_type == OVERLAYFS) {
        bail!(
            "{} is on overlayfs, which cannot hold containers; set {DIRECTORY_VARIABLE} to a directory on a disk or \
             a volume",
            base.display()
        );
    }
    Ok(())
}

/// Holds `directory` until the result is dropped. A child shares the lock until it runs its program.
pub fn lock(directory: &Path) -> Result<File> {
    let locked = File::open(directory).and_then(|file| file.lock().map(|()| file));
    locked.with_context(|| format!("cannot lock {}", directory.display()))
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    match fs::read(path) {
        Ok(bytes) => serde_json::from_slice(&bytes).with_context(|| format!("{} is damaged", path.display())),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let attempt = || -> Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().context("no directory")?)?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

/// Removes a file, a link or a whole directory, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    match if is_directory { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot remove {}", path.display()))
        }
        _ => Ok(()),
    }
}

pub fn random_hex(bytes: usize) -> Result<String> {
    let mut random = vec![0; bytes];
    aws_lc_rs::rand::fill(&mut random).ok().context("the system gave no random bytes")?;
    Ok(hex::encode(random))
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = r#"{"version": 1, "name": "demo", "id": "0011223344", "subnet": 257, "internet": false,
        "members": [{"name": "server-1", "role": "server", "number": 1}],
        "cgroups": [{"controllers": "", "mount": "/sys/fs/cgroup", "group": "/sys/fs/cgroup/coracle-sandbox-demo"}]}"#;

    #[test]
    fn the_first_format_opens_and_a_later_one_is_refused() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join(RECORD), FORMAT_1).unwrap();
        assert_eq!(Record::read(directory.path()).unwrap().unwrap().subnet.range().to_string(), "198.19.1.0/24");
        fs::write(directory.path().join(RECORD), r#"{"version": 2}"#).unwrap();
        assert!(Record::read(directory.path()).unwrap_err().to_string().contains("format 2"));
    }
}
