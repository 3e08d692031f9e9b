//! Stops the store short of the disk's end, because deleting and compacting are writes and need room too.

use std::fs;

use super::session::Session;
use crate::backend::Batch;
use crate::error::Error;

const MIB: u64 = 1 << 20;
/// The most that is written between two looks at the disk.
const ALLOWANCE: u64 = 4 * MIB;

#[derive(Default)]
pub struct Room {
    allowance: u64,
    /// Since the last write that added data, one has been refused.
    pub is_tight: bool,
}

fn reserve(file_bytes: u64) -> u64 {
    (file_bytes / 4).clamp(2 * MIB, 32 * MIB)
}

/// `None` if the file system does not say.
fn spare(session: &Session) -> Option<u64> {
    let path = &session.common.path;
    let disk = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0)?;
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    let size = session.size_bytes().ok()?;
    let only_in_log = size.saturating_sub(fs::metadata(path).ok()?.len());
    Some(blocks.saturating_mul(disk.f_frsize).saturating_sub(only_in_log + reserve(size)))
}

impl Room {
    pub fn admit(&mut self, session: &Session, batch: &Batch) -> Result<(), Error> {
        if batch.only_frees() {
            return Ok(());
        }
        // Pages may be half empty, and are written twice: to the log, then to the file.
        let bytes: usize = batch.changes.iter().map(|change| change.key.len() + change.value.len()).sum();
        let needed = 4 * bytes as u64 + (32 << 10);
        if self.is_tight || needed > self.allowance {
            // At the very edge small writes would pass and fail in turn, and the alarm with them.
            let margin = if self.is_tight { MIB } else { 0 };
            self.allowance = spare(session).unwrap_or(u64::MAX).saturating_sub(margin).min(needed.max(ALLOWANCE));
        }
        self.is_tight = needed > self.allowance;
        self.allowance = self.allowance.checked_sub(needed).ok_or(Error::NoSpace)?;
        Ok(())
    }
}
