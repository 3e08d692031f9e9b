//! A log file with a size limit.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// Appends to a file, and moves it to `NAME.1` when it is full: at most twice the limit on disk.
#[derive(Debug)]
pub struct CappedLog {
    path: PathBuf,
    limit: u64,
    file: File,
    size: u64,
}

impl CappedLog {
    pub const LIMIT: u64 = 5 << 20;

    pub fn open(path: &Path) -> io::Result<Self> {
        Self::with_limit(path, Self::LIMIT)
    }

    fn with_limit(path: &Path, limit: u64) -> io::Result<Self> {
        let open = || {
            path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
            let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
            Ok(Self { path: path.to_owned(), limit, size: file.metadata()?.len(), file })
        };
        open().map_err(|error| coracle_host::fs::context("open the log", path, error))
    }

    fn rotate(&mut self) -> io::Result<()> {
        // A device such as /dev/stdout has no size to cap, and must stay where it is.
        if !self.file.metadata()?.is_file() || self.path.is_symlink() {
            self.size = 0;
            return Ok(());
        }
        let mut older = self.path.clone().into_os_string();
        older.push(".1");
        match std::fs::rename(&self.path, older) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            _ => *self = Self::with_limit(&self.path, self.limit)?,
        }
        Ok(())
    }
}

impl Write for CappedLog {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.size > 0 && self.size + bytes.len() as u64 > self.limit {
            self.rotate()?;
        }
        let written = self.file.write(bytes)?;
        self.size += written as u64;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_log_stays_within_twice_its_limit_and_keeps_the_newest_lines() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("child.log");
        for run in 0..10 {
            let mut log = CappedLog::with_limit(&path, 100).unwrap();
            for line in 0..7 {
                log.write_all(format!("run {run} line {line}\n").as_bytes()).unwrap();
            }
        }
        let sizes: Vec<u64> = dir.path().read_dir().unwrap().map(|f| f.unwrap().metadata().unwrap().len()).collect();
        assert!(sizes.len() == 2 && sizes.iter().all(|size| *size <= 100), "{sizes:?}");
        assert!(std::fs::read_to_string(path).unwrap().ends_with("run 9 line 6\n"));
    }
}
