//! The cgroup that is delegated to the server. One that passes controllers on can hold no process, so it is split.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Access, access};
use rustix::process::Pid;

const ROOT: &str = "/sys/fs/cgroup";
const OUTSIDE: &str = "coracle-outside";
/// The root of the node's cgroup namespace.
const NODE: &str = "coracle-node";

#[derive(Clone, Debug)]
pub(crate) struct Cgroup {
    pub dir: PathBuf,
    pub controllers: Vec<String>,
    pub is_writable: bool,
}

impl Cgroup {
    /// This process's. `None` with cgroup v1.
    pub fn own() -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let dir = Path::new(ROOT).join(memberships.lines().find_map(|line| line.strip_prefix("0::/"))?);
        let listed = fs::read_to_string(dir.join("cgroup.controllers")).ok()?;
        let may_write = |name: &&str| access(dir.join(name), Access::WRITE_OK).is_ok();
        Some(Self {
            controllers: listed.split_whitespace().map(str::to_owned).collect(),
            is_writable: [".", "cgroup.procs", "cgroup.subtree_control"].iter().all(may_write),
            dir,
        })
    }

    pub fn split(self) -> Result<Split> {
        // A run that was killed has left its own.
        remove(&self.dir.join(NODE));
        let split = Split(self);
        let dir = &split.0.dir;
        let make = || {
            [OUTSIDE, NODE].iter().try_for_each(|name| fs::create_dir_all(dir.join(name)))?;
            move_all(dir, &dir.join(OUTSIDE));
            split.switch_controllers('+')
        };
        make().with_context(|| {
            format!("cannot divide the cgroup {}; give the server a unit of its own, with Delegate=yes", dir.display())
        })?;
        Ok(split)
    }
}

/// Undone when it is dropped, for whoever shares the cgroup and goes on.
pub(crate) struct Split(Cgroup);

impl Split {
    pub fn admit(&self, init: Pid) -> Result<()> {
        let members = self.0.dir.join(NODE).join("cgroup.procs");
        fs::write(&members, init.as_raw_nonzero().to_string())
            .with_context(|| format!("cannot write {}; give the server a unit with Delegate=yes", members.display()))
    }

    fn switch_controllers(&self, sign: char) -> std::io::Result<()> {
        let all: Vec<_> = self.0.controllers.iter().map(|name| format!("{sign}{name}")).collect();
        fs::write(self.0.dir.join("cgroup.subtree_control"), all.join(" "))
    }
}

impl Drop for Split {
    fn drop(&mut self) {
        let dir = &self.0.dir;
        remove(&dir.join(NODE));
        let _ = self.switch_controllers('-');
        move_all(&dir.join(OUTSIDE), dir);
        remove(&dir.join(OUTSIDE));
    }
}

/// A process may have ended. One that stays makes the next step fail.
fn move_all(from: &Path, to: &Path) {
    for pid in fs::read_to_string(from.join("cgroup.procs")).unwrap_or_default().lines() {
        let _ = fs::write(to.join("cgroup.procs"), pid);
    }
}

/// Those that hold no process.
fn remove(dir: &Path) {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).for_each(|child| remove(&child.path()));
    let _ = fs::remove_dir(dir);
}
