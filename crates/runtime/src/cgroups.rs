//! Makes room for pods' cgroups inside a container with cgroup v2.

use std::fs;
use std::path::Path;

use coracle_host::machine::{CgroupVersion, Machine};

use crate::error::{Error, io_error};
use crate::files;

/// Only a process that forks while the others are moved needs another round.
const MAX_ROUNDS: usize = 100;

/// Any cgroup but the machine's root either holds processes or passes controllers on to its children. A
/// container's root starts with processes, so they move to a child of their own.
pub fn vacate_container_root(machine: &Machine) -> Result<(), Error> {
    let root = Path::new("/sys/fs/cgroup");
    let is_machines_root = !root.join("cgroup.type").exists();
    if machine.cgroup_version == CgroupVersion::V1 || machine.systemd || is_machines_root {
        return Ok(());
    }
    let (members, child) = (root.join("cgroup.procs"), root.join("init"));
    for _ in 0..MAX_ROUNDS {
        let pids = fs::read_to_string(&members).map_err(io_error("read", &members))?;
        if pids.is_empty() {
            break;
        }
        files::create_dir(&child)?;
        for pid in pids.lines() {
            // It may have ended. One that stays makes the next step fail.
            let _ = fs::write(child.join("cgroup.procs"), pid);
        }
    }
    let control = root.join("cgroup.subtree_control");
    let all: Vec<_> = machine.cgroup_controllers.iter().map(|name| format!("+{name}")).collect();
    fs::write(&control, all.join(" ")).map_err(io_error("enable cgroup controllers in", &control))
}
