//! Ends every pod of this node and lets go of its mounts. No data is deleted.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::error::{Error, io_error};
use crate::{CONTAINERD_SOCKET, KUBELET_ROOT, RUN_DIR, mounts};

const NETNS_DIR: &str = "/run/netns";
const EXIT_TIMEOUT: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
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
    let killed = kill_shims_and_containers();
    let unmounted = unmount_all();
    killed.and(unmounted)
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

fn unmount_all() -> Result<(), Error> {
    // The mount table has real paths, and people move the kubelet's root with a link.
    let real = |dir: &str| fs::canonicalize(dir).unwrap_or_else(|_| dir.into());
    let roots = [real(RUN_DIR), real(KUBELET_ROOT).join("pods"), real(KUBELET_ROOT).join("plugins")];
    let mut outcome = Ok(());
    for mount in mounts::table()?.iter().rev().filter(|mount| belongs_to_a_pod(&mount.point, &roots)) {
        match unmount(&mount.point, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
            // Already gone, with its parent or a peer.
            Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
            Err(cause) => outcome = outcome.and(Err(io_error("unmount", &mount.point)(cause))),
        }
        if is_pod_netns(&mount.point) {
            // An empty file that only served as the mount point; `ip netns` complains about it.
            let _ = fs::remove_file(&mount.point);
        }
    }
    outcome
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
