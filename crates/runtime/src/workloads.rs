//! Ends every pod of this node and lets go of its mounts. No data is deleted.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_change, unmount};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::error::{Error, io_error};
use crate::mounts::{self, Mount, unless_stuck};
use crate::stopping::DEFAULT_GRACE;
use crate::{CONTAINERD_SOCKET, KUBELET_ROOT, RUN_DIR};

const NETNS_DIR: &str = "/run/netns";
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
const UNMOUNT_TIMEOUT: Duration = Duration::from_secs(10);
/// Each round kills all that it sees, so only a process that forks meanwhile needs another.
const MAX_ROUNDS: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Running {
    pid: i32,
    parent: i32,
    /// In ticks since boot; tells a process from a later one with its number.
    started: u64,
}

/// Call it once containerd and the kubelet have stopped, or they start the pods again. Blocks.
pub fn kill_workloads() -> Result<(), Error> {
    let mut killed = kill_shims_and_containers();
    // A container that waits on a dead mount ends only once that gives up.
    let unmounted = unmount_all(killed.is_err());
    if killed.is_err() {
        killed = kill_shims_and_containers();
    }
    killed.and(unmounted)
}

/// Sends each container SIGTERM and waits for the default grace period, or `limit` if that is less. For when there
/// is no containerd to tell more. Blocks.
pub fn terminate_workloads(limit: Duration) -> Result<(), Error> {
    if limit.is_zero() {
        return Ok(());
    }
    let all = processes()?;
    let shims: BTreeSet<_> = all.iter().map(|process| process.pid).filter(|&pid| is_our_shim(pid)).collect();
    // It may be process 1 of its pod, and take the others along.
    let is_pause = |pid: i32| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line == b"/pause\0");
    let mut handles = Vec::new();
    for container in all.iter().filter(|process| shims.contains(&process.parent) && !is_pause(process.pid)) {
        handles.extend(open(container)?.filter(|handle| pidfd_send_signal(handle, Signal::TERM).is_ok()));
    }
    let deadline = Instant::now() + limit.min(DEFAULT_GRACE);
    for handle in handles {
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).unwrap_or(EXIT_TIMEOUT);
        let _ = retry_on_intr(|| poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&left)));
    }
    Ok(())
}

pub(crate) fn has_shims() -> Result<bool, Error> {
    Ok(processes()?.iter().any(|process| is_our_shim(process.pid)))
}

fn kill_shims_and_containers() -> Result<(), Error> {
    let shims: Vec<_> = processes()?.into_iter().filter(|process| is_our_shim(process.pid)).collect();
    // Shims go last: they adopt their containers' orphans, which keeps those findable.
    for _ in 0..MAX_ROUNDS {
        let containers = descendants(&processes()?, &shims);
        if containers.is_empty() {
            break;
        }
        kill(&containers)?;
    }
    kill(&shims)
}

fn processes() -> Result<Vec<Running>, Error> {
    let entries = fs::read_dir("/proc").map_err(io_error("list", "/proc"))?;
    Ok(entries.filter_map(|entry| inspect(entry.ok()?.file_name().to_str()?.parse().ok()?)).collect())
}

fn inspect(pid: i32) -> Option<Running> {
    parse_stat(pid, &String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?))
}

fn parse_stat(pid: i32, stat: &str) -> Option<Running> {
    // The name, in brackets, may hold anything.
    let fields: Vec<_> = stat.rsplit_once(')')?.1.split_whitespace().collect();
    let has_ended = *fields.first()? == "Z" && *fields.get(17)? == "1";
    (!has_ended).then_some(Running {
        pid,
        parent: fields.get(1)?.parse().ok()?,
        started: fields.get(19)?.parse().ok()?,
    })
}

fn descendants(all: &[Running], roots: &[Running]) -> Vec<Running> {
    let mut parents: BTreeSet<_> = roots.iter().filter(|root| all.contains(root)).map(|root| root.pid).collect();
    let mut seen = parents.clone();
    let mut found = Vec::new();
    while !parents.is_empty() {
        let children: Vec<_> = all.iter().filter(|it| parents.contains(&it.parent) && seen.insert(it.pid)).collect();
        parents = children.iter().map(|child| child.pid).collect();
        found.extend(children);
    }
    found
}

/// Sandbox hosts are visible from the machine and name the same socket, but in a /run of their own.
fn is_our_shim(pid: i32) -> bool {
    let identity = |path: &str| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| names_our_socket(&line))
        && identity(&format!("/proc/{pid}/root/run")).is_some_and(|run| Some(run) == identity("/run"))
}

fn names_our_socket(command_line: &[u8]) -> bool {
    let line = String::from_utf8_lossy(command_line);
    let words: Vec<_> = line.split('\0').collect();
    let program = words.first().and_then(|path| path.rsplit('/').next());
    program.is_some_and(|name| name.starts_with("containerd-shim"))
        && words.windows(2).any(|pair| pair == ["-address", CONTAINERD_SOCKET])
}

/// All are signalled before any is awaited: a namespace's process 1 ends only after the others.
fn kill(targets: &[Running]) -> Result<(), Error> {
    for target in targets {
        let Some(handle) = open(target)? else { continue };
        match pidfd_send_signal(handle, Signal::KILL) {
            Ok(()) | Err(Errno::SRCH) => {}
            Err(cause) => return Err(io_error("kill", format!("/proc/{}", target.pid))(cause)),
        }
    }
    for target in targets {
        let Some(handle) = open(target)? else { continue };
        if retry_on_intr(|| poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&EXIT_TIMEOUT))) != Ok(1) {
            return Err(Error::Unkillable(target.pid));
        }
    }
    Ok(())
}

/// `None` once the process has ended.
fn open(target: &Running) -> Result<Option<OwnedFd>, Error> {
    let Some(pid) = Pid::from_raw(target.pid) else { return Ok(None) };
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(handle) => Ok(inspect(target.pid).is_some_and(|now| now.started == target.started).then_some(handle)),
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => Ok(None),
        Err(cause) => Err(io_error("open", format!("/proc/{pid}", pid = target.pid))(cause)),
    }
}

/// With `force`, requests to file systems that only pods have mounted are broken off.
fn unmount_all(force: bool) -> Result<(), Error> {
    // The mount table has real paths, and people move the kubelet's root with a link.
    let real = |dir: &str| fs::canonicalize(dir).unwrap_or_else(|_| dir.into());
    let roots = [real(RUN_DIR), real(KUBELET_ROOT).join("pods"), real(KUBELET_ROOT).join("plugins")];
    let in_use = network_namespaces()?;
    // Other tools name their namespaces alike, but only theirs still hold a process.
    let is_ours = |mount: &&Mount| belongs_to_a_pod(&mount.point, &roots) && !in_use.contains(&mount.source.1);
    let (mut outcome, mut before) = (Ok(()), usize::MAX);
    // Each round uncovers what was mounted beneath.
    loop {
        let table = mounts::table()?;
        let (ours, others): (Vec<_>, Vec<_>) = table.iter().partition(is_ours);
        if ours.len() >= std::mem::replace(&mut before, ours.len()) {
            return outcome;
        }
        let points: BTreeSet<_> = ours.iter().map(|mount| mount.point.as_path()).collect();
        // The outermost take the rest along, and no path to them leads through a mount that may be dead.
        for mount in ours.iter().filter(|mount| !mount.point.ancestors().skip(1).any(|dir| points.contains(dir))) {
            let has_inner = points.iter().any(|point| *point != mount.point && point.starts_with(&mount.point));
            let force = force && others.iter().all(|other| other.source.0 != mount.source.0);
            outcome = outcome.and(detach(&mount.point, has_inner, force));
        }
    }
}

fn detach(point: &Path, has_inner: bool, force: bool) -> Result<(), Error> {
    let path = point.to_owned();
    let call = move || {
        if has_inner {
            // In a recursive bind of the machine's tree, unmounting would spread to the machine's own mounts.
            mount_change(&path, MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
        }
        let flags = UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        unmount(&path, if force { flags | UnmountFlags::FORCE } else { flags })
    };
    match unless_stuck(UNMOUNT_TIMEOUT, call) {
        // Already gone, with its parent or a peer; or gone from the tree, and waiting to tell its server.
        Some(Ok(()) | Err(Errno::INVAL | Errno::NOENT)) | None => {}
        Some(Err(cause)) => return Err(io_error("unmount", point)(cause)),
    }
    if is_pod_netns(point) {
        // An empty file that only served as the mount point; `ip netns` complains about it.
        let _ = fs::remove_file(point);
    }
    Ok(())
}

/// As the mount table names them.
fn network_namespaces() -> Result<BTreeSet<PathBuf>, Error> {
    Ok(processes()?.iter().filter_map(|process| fs::read_link(format!("/proc/{}/ns/net", process.pid)).ok()).collect())
}

fn belongs_to_a_pod(point: &Path, roots: &[PathBuf]) -> bool {
    is_pod_netns(point) || roots.iter().any(|root| point != root && point.starts_with(root))
}

fn is_pod_netns(point: &Path) -> bool {
    point.strip_prefix(NETNS_DIR).is_ok_and(|name| name.to_string_lossy().starts_with("cni-"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shims_of_our_socket_are_ours() {
        let line = |program: &str, socket: &str| format!("{program}\0-namespace\0k8s.io\0-address\0{socket}\0");
        assert!(names_our_socket(line("/my data/containerd-shim-runc-v2", CONTAINERD_SOCKET).as_bytes()));
        assert!(!names_our_socket(line("/bin/containerd-shim-runc-v2", "/run/containerd/containerd.sock").as_bytes()));
        assert!(!names_our_socket(line("/bin/ctr", CONTAINERD_SOCKET).as_bytes()));
    }

    #[test]
    fn descendants_reach_any_depth_and_no_stranger() {
        let all = [(5, 30), (10, 1), (11, 1), (20, 10), (21, 11), (30, 20)].map(|(pid, parent)| Running {
            pid,
            parent,
            started: 7,
        });
        let pids = |root| descendants(&all, &[root]).iter().map(|it| it.pid).collect::<Vec<_>>();
        assert_eq!(pids(all[1]), [20, 30, 5]);
        assert!(pids(Running { started: 6, ..all[1] }).is_empty(), "the number now belongs to another process");
    }

    #[test]
    fn a_process_cannot_hide_behind_its_name() {
        let stat = "9 (a) Z 1 (b) S 4 9 9 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 777 0";
        assert_eq!(parse_stat(9, stat), Some(Running { pid: 9, parent: 4, started: 777 }));
    }

    #[test]
    fn killing_returns_once_the_process_has_ended() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        kill(&[inspect(child.id() as i32).unwrap()]).unwrap();
        assert!(!child.try_wait().unwrap().unwrap().success());
        child.wait().unwrap();
    }

    #[test]
    fn only_mounts_of_pods_are_unmounted() {
        let roots = [PathBuf::from("/var/lib/kubelet/pods")];
        let ours = |point: &str| belongs_to_a_pod(Path::new(point), &roots);
        assert!(ours("/var/lib/kubelet/pods/1/volumes/a") && ours("/run/netns/cni-1"));
        assert!(!ours("/var/lib/kubelet/pods") && !ours("/var/lib/kubelet/pods-old/a") && !ours("/run/netns/vpn"));
    }
}
