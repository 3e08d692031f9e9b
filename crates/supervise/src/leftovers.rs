//! Children of an earlier supervisor of the same data directory.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::process::Running;

/// Set in every child's environment, to the supervisor's record directory.
pub(crate) const MARK: &str = "CORACLE_SUPERVISED_BY";

/// The kernel kills children along with their supervisor, so there are normally none. One that is
/// slow to die, or that changed its credentials and so lost that tie, is found here.
///
/// The mark alone would not do: shims inherit it and must live on. Nor would a recorded id alone,
/// which may belong to a stranger by now.
#[derive(Debug, Default)]
pub struct Leftovers(Vec<Running>);

impl Leftovers {
    /// Reads only. Meaningful while no supervisor of this directory runs.
    pub fn find(records: &Path) -> Self {
        let recorded = std::fs::read_dir(records).into_iter().flatten().flatten().filter_map(|entry| {
            let record = std::fs::read_to_string(entry.path()).ok()?;
            let process = Running::find(record.split(' ').next()?.parse().ok()?)?;
            (record == describe(process)).then_some(process)
        });
        // A process that is on its way out has no environment any more.
        let ours = |process: &Running| process.variable(MARK).is_none_or(|mark| mark == records.as_os_str().as_bytes());
        Self(recorded.filter(ours).collect())
    }

    pub fn contains(&self, process: Running) -> bool {
        self.0.contains(&process)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Blocks until all are gone.
    pub fn end(self) -> io::Result<()> {
        self.0.into_iter().try_for_each(|process| process.end(Duration::from_secs(5)))
    }
}

/// Notes a child for as long as it runs. Not synced: after a power cut nothing is left to find.
pub(crate) struct Record(PathBuf);

impl Record {
    pub(crate) fn new(records: &Path, name: &str, pid: u32) -> Self {
        let path = records.join(format!("{name}.pid"));
        if let Some(process) = Running::find(pid) {
            let _ = std::fs::create_dir_all(records).and_then(|()| std::fs::write(&path, describe(process)));
        }
        Self(path)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}

fn describe(process: Running) -> String {
    format!("{} {} {}", process.pid, process.started(), coracle_host::boot_id())
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn only_recorded_children_are_ended() {
        let dir = tempfile::tempdir().unwrap();
        let start = || Command::new("sleep").arg("60").env(MARK, dir.path()).spawn().unwrap();
        let (mut child, mut shim) = (start(), start());
        let _record = Record::new(dir.path(), "child", child.id());
        std::fs::write(dir.path().join("reused.pid"), format!("{} 1 other-boot", shim.id())).unwrap();
        Leftovers::find(dir.path()).end().unwrap();
        assert!(!child.wait().unwrap().success());
        assert!(shim.try_wait().unwrap().is_none());
        shim.kill().unwrap();
        shim.wait().unwrap();
    }
}
