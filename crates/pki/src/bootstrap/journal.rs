//! An authority is two files. While they are replaced, a third holds both, so that a crash leaves no half of a pair.

use std::path::PathBuf;

use coracle_host::fs;

use super::{Bootstrap, key_name};
use crate::Error;
use crate::server::{Ca, Files};

fn path(files: &Files) -> PathBuf {
    files.tls().join("authorities.next")
}

impl Bootstrap {
    pub(super) fn open_journal(&self, files: &Files) -> Result<(), Error> {
        for ca in Ca::ALL {
            let (present, wanted) = (fs::read_optional(&files.authority(ca).key)?, self.get(&key_name(ca)));
            if present.zip(wanted).is_some_and(|(present, wanted)| present != wanted) {
                return Ok(fs::write_atomic(&path(files), self.authorities().to_json(), 0o600)?);
            }
        }
        Ok(())
    }

    pub(super) fn close_journal(files: &Files) -> Result<(), Error> {
        Ok(fs::remove(&path(files))?)
    }

    pub(super) fn with_journal(mut self, files: &Files) -> Result<Self, Error> {
        if let Some(json) = fs::read_optional(&path(files))? {
            self.0.extend(Self::from_json(&json)?.0);
        }
        Ok(self)
    }
}
