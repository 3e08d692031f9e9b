//! A sandbox's cgroups, nested below the caller's own so that the caller's limits still hold.
//!
//! In each hierarchy the sandbox has one group, with a child for its router and one for each host. In v2 a group
//! that hands controllers down may hold no process, so a host's processes live in a leaf below its root, and the
//! caller's move to a leaf beside the sandbox until the last sandbox there is gone.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::mounts::{self, Mount};
use crate::process::poll_until;

const PREFIX: &str = "coracle-sandbox-";
const CALLER_LEAF: &str = "coracle-caller";
const HOST_LEAF: &str = "init";
const NEEDED_CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const DRAIN_LIMIT: Duration = Duration::from_secs(120);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hierarchy {
    /// As in /proc/self/cgroup: empty for v2.
    pub controllers: String,
    pub mount: PathBuf,
    /// The sandbox's own group.
    pub group: PathBuf,
}

/// Says where the groups of the sandbox `label` go, and makes nothing.
pub fn plan(label: &str) -> Result<Vec<Hierarchy>> {
    let membership = fs::read_to_string("/proc/self/cgroup").context("cannot read /proc/self/cgroup")?;
    let hierarchies = place(&membership, &mounts::read()?, label);
    ensure!(!hierarchies.is_empty(), "no cgroup file system is mounted at /sys/fs/cgroup; mount one there");
    if let [only] = hierarchies.as_slice()
        && only.is_v2()
    {
        let offered = read_words(&only.parent().join("cgroup.controllers"));
        if let Some(missing) = NEEDED_CONTROLLERS.iter().find(|needed| !offered.iter().any(|name| name == *needed)) {
            bail!(
                "this process's cgroup lacks the {missing} controller; put `systemd-run --scope -p Delegate=yes` \
                 before the command"
            );
        }
    }
    Ok(hierarchies)
}

fn place(membership: &str, mounts: &[Mount], label: &str) -> Vec<Hierarchy> {
    let place_line = |line: &str| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let holds = |mount: &&Mount| match controllers {
            "" => mount.kind == "cgroup2",
            _ => mount.kind == "cgroup" && controllers.split(',').all(|c| mount.options.split(',').any(|o| o == c)),
        };
        mounts.iter().rev().filter(|mount| mount.point.starts_with("/sys/fs/cgroup")).filter(holds).find_map(|mount| {
            let mut own = mount.point.join(Path::new(path).strip_prefix(&mount.root).ok()?);
            if own.ends_with(CALLER_LEAF) {
                own.pop();
            }
            let group = own.join(format!("{PREFIX}{label}"));
            Some(Hierarchy { controllers: controllers.to_owned(), mount: mount.point.clone(), group })
        })
    };
    membership.lines().filter_map(place_line).collect()
}

impl Hierarchy {
    pub fn is_v2(&self) -> bool {
        self.controllers.is_empty()
    }

    fn parent(&self) -> &Path {
        self.group.parent().unwrap_or(&self.mount)
    }

    fn make(&self, group: &Path) -> Result<()> {
        fs::create_dir_all(group).with_context(|| {
            format!("cannot make the cgroup {}; in a container, run it as privileged", group.display())
        })?;
        if self.controllers.split(',').any(|name| name == "cpuset") {
            // A new v1 cpuset takes no process until it has CPUs and memory nodes.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                write(&group.join(file), &fs::read_to_string(self.parent().join(file))?)?;
            }
        }
        Ok(())
    }
}

/// Makes the sandbox's own groups. The caller holds the lock of all sandboxes.
pub fn create(hierarchies: &[Hierarchy]) -> Result<()> {
    for hierarchy in hierarchies {
        hierarchy.make(&hierarchy.group)?;
        // Beside v1 hierarchies nothing uses v2's controllers.
        if hierarchy.is_v2() && hierarchies.len() == 1 {
            delegate(hierarchy.parent(), CALLER_LEAF)?;
            delegate(&hierarchy.group, HOST_LEAF)?;
        }
    }
    Ok(())
}

/// Makes the groups of a host or of the router, and opens the files by which its first process joins them.
pub fn create_child(hierarchies: &[Hierarchy], child: &str) -> Result<Vec<File>> {
    let create = |hierarchy: &Hierarchy| {
        let group = hierarchy.group.join(child);
        hierarchy.make(&group)?;
        open_procs(&group)
    };
    hierarchies.iter().map(create).collect()
}

/// Opens the files by which a further process joins a running host.
pub fn open_host(hierarchies: &[Hierarchy], host: &str) -> Result<Vec<File>> {
    let open = |hierarchy: &Hierarchy| {
        let group = hierarchy.group.join(host);
        open_procs(&if hierarchy.is_v2() { group.join(HOST_LEAF) } else { group })
    };
    hierarchies.iter().map(open).collect()
}

/// Inside a host: leaves the root of its v2 tree, so that the root can hand its controllers down.
pub fn vacate_host_root(root: &Path) -> Result<()> {
    move_processes(root, &root.join(HOST_LEAF))?;
    delegate(root, HOST_LEAF)
}

/// Hands every controller of `group` to its children, moving its processes to `leaf` if they are in the way.
fn delegate(group: &Path, leaf: &str) -> Result<()> {
    let control = group.join("cgroup.subtree_control");
    // Only the machine's true root, which has no type, may keep its processes.
    let must_be_empty = group.join("cgroup.type").exists();
    for controller in read_words(&group.join("cgroup.controllers")) {
        let enabled = poll_until(Duration::from_secs(5), || {
            if must_be_empty && !processes(group).is_empty() {
                move_processes(group, &group.join(leaf))?;
            }
            match fs::write(&control, format!("+{controller}")) {
                Err(error) if error.kind() == ErrorKind::ResourceBusy => Ok(false),
                outcome => outcome.map(|()| true).with_context(|| format!("cannot write {}", control.display())),
            }
        })?;
        ensure!(enabled, "{} holds processes that cannot be moved; start from a cgroup of your own", group.display());
    }
    Ok(())
}

fn move_processes(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).with_context(|| format!("cannot make the cgroup {}", to.display()))?;
    for pid in processes(from) {
        // It may have ended meanwhile. One that stays behind fails the caller's next step.
        let _ = fs::write(to.join("cgroup.procs"), pid.as_raw_nonzero().to_string());
    }
    Ok(())
}

/// Kills every process of a host or of the router, and removes its groups.
pub fn remove_child(hierarchies: &[Hierarchy], child: &str) -> Result<()> {
    drain(&hierarchies.iter().map(|hierarchy| hierarchy.group.join(child)).collect::<Vec<_>>())
}

/// Kills every process of the sandbox, and removes its groups.
pub fn remove(hierarchies: &[Hierarchy]) -> Result<()> {
    drain(&hierarchies.iter().map(|hierarchy| hierarchy.group.clone()).collect::<Vec<_>>())
}

/// Puts the caller's processes back once no sandbox needs their place. The caller holds the lock of all sandboxes.
pub fn restore_caller(hierarchies: &[Hierarchy]) -> Result<()> {
    for parent in hierarchies.iter().filter(|hierarchy| hierarchy.is_v2()).map(Hierarchy::parent) {
        let leaf = parent.join(CALLER_LEAF);
        if children(parent) != [leaf.clone()] {
            continue;
        }
        let control = parent.join("cgroup.subtree_control");
        for controller in read_words(&control) {
            write(&control, &format!("-{controller}"))?;
        }
        let removed = poll_until(Duration::from_secs(5), || {
            move_processes(&leaf, parent)?;
            Ok(fs::remove_dir(&leaf).is_ok())
        })?;
        ensure!(removed, "the cgroup {} is still in use", leaf.display());
    }
    Ok(())
}

fn drain(roots: &[PathBuf]) -> Result<()> {
    poll_until(DRAIN_LIMIT, || {
        for group in roots.iter().flat_map(|root| deepest_first(root)) {
            kill_members(&group);
            // A frozen v1 process does not die. The file exists in one hierarchy only.
            let freezer = group.join("freezer.state");
            if freezer.exists() {
                let _ = fs::write(freezer, "THAWED");
            }
            // Busy until its processes have ended; the next round tries again.
            let _ = fs::remove_dir(&group);
        }
        Ok(!roots.iter().any(|root| root.exists()))
    })?;
    match roots.iter().find(|root| root.exists()) {
        Some(root) => bail!("processes in {} do not end, though killed; try again when they have", root.display()),
        None => Ok(()),
    }
}

fn kill_members(group: &Path) {
    let open = |pid| Some((pid, pidfd_open(pid, PidfdFlags::empty()).ok()?));
    let opened: Vec<_> = processes(group).into_iter().take(256).filter_map(open).collect();
    if opened.is_empty() {
        return;
    }
    // A number that is still listed after it was opened has not passed to a stranger.
    let members = processes(group);
    for (_, handle) in opened.iter().filter(|(pid, _)| members.contains(pid)) {
        let _ = pidfd_send_signal(handle, Signal::KILL);
    }
}

/// The machine's numbers for every process of a host.
pub fn host_processes(hierarchies: &[Hierarchy], host: &str) -> Vec<Pid> {
    let groups = hierarchies.iter().take(1).flat_map(|hierarchy| deepest_first(&hierarchy.group.join(host)));
    groups.flat_map(|group| processes(&group)).collect()
}

fn deepest_first(root: &Path) -> Vec<PathBuf> {
    children(root).iter().flat_map(|child| deepest_first(child)).chain([root.to_owned()]).collect()
}

fn children(group: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

fn processes(group: &Path) -> Vec<Pid> {
    read_words(&group.join("cgroup.procs")).iter().filter_map(|word| Pid::from_raw(word.parse().ok()?)).collect()
}

fn read_words(path: &Path) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().split_whitespace().map(str::to_owned).collect()
}

fn open_procs(group: &Path) -> Result<File> {
    let opened = File::options().write(true).open(group.join("cgroup.procs"));
    opened.with_context(|| format!("cannot join the cgroup {}", group.display()))
}

fn write(path: &Path, value: &str) -> Result<()> {
    fs::write(path, value).with_context(|| format!("cannot write {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn groups(membership: &str, table: &str) -> Vec<String> {
        let placed = place(membership, &mounts::parse(table.as_bytes()), "a");
        placed.iter().map(|hierarchy| hierarchy.group.display().to_string()).collect()
    }

    #[test]
    fn v1_groups_go_below_the_callers_even_where_only_a_subtree_is_mounted() {
        let table = "1 1 0:1 /job /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n\
                     2 1 0:2 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n";
        assert_eq!(
            groups("3:cpuset:/\n2:cpu,cpuacct:/job/step\n1:rdma:/\n0::/\n", table),
            ["/sys/fs/cgroup/cpuset/coracle-sandbox-a", "/sys/fs/cgroup/cpu,cpuacct/step/coracle-sandbox-a"]
        );
    }

    #[test]
    fn a_caller_that_an_earlier_sandbox_moved_aside_is_not_nested_deeper() {
        let table = "1 1 0:1 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw,nsdelegate\n";
        assert_eq!(groups("0::/ci.scope/coracle-caller\n", table), ["/sys/fs/cgroup/ci.scope/coracle-sandbox-a"]);
    }
}
