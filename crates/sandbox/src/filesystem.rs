//! What a host sees of the file system. Runs in its process 1, in a new mount namespace.

use std::ffi::CString;
use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::CWD;
use rustix::mount::{
    MountFlags, MountPropagationFlags as Propagation, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount_bind,
    mount_change, move_mount, open_tree, unmount,
};

use crate::cgroups::{self, Hierarchy};
use crate::layout::Member;
use crate::state::{self, Record};
use crate::{internet, mounts};

/// In a host: what process 1 keeps for the length of one boot.
pub const RUNTIME: &str = "/run/sandbox";
/// In a host: the sandbox's programs.
pub const SHARED: &str = "/run/sandbox/shared";

/// These start as the machine's, and changes stay on the host.
const OVERLAID: [&str; 3] = ["/etc", "/opt", "/usr/libexec"];
/// These start empty, and last until `down`.
const REPLACED: [&str; 2] = ["/var/lib", "/var/log"];
/// These are made anew at each boot.
const FRESH: [&str; 3] = ["/run", "/sys", "/proc"];
/// Left by a node that runs on the machine itself.
const MACHINE_SETTINGS: [&str; 5] = ["/etc/coracle", "/etc/rancher", "/etc/cni", "/etc/kubernetes", "/etc/containerd"];
/// No namespace covers these, and nodes write them.
const MACHINE_WIDE: [&str; 15] = [
    "/proc/sys/fs/inotify/max_user_instances",
    "/proc/sys/fs/inotify/max_user_watches",
    "/proc/sys/kernel/keys/root_maxbytes",
    "/proc/sys/kernel/keys/root_maxkeys",
    "/proc/sys/kernel/panic",
    "/proc/sys/kernel/panic_on_oops",
    "/proc/sys/net/netfilter/nf_conntrack_buckets",
    "/proc/sys/net/netfilter/nf_conntrack_expect_max",
    "/proc/sys/net/netfilter/nf_conntrack_max",
    "/proc/sys/net/netfilter/nf_hooks_lwtunnel",
    "/proc/sys/net/nf_conntrack_max",
    "/proc/sys/vm/max_map_count",
    "/proc/sys/vm/overcommit_memory",
    "/proc/sys/vm/panic_on_oom",
    "/sys/module/nf_conntrack/parameters/hashsize",
];

/// Whether each host has its own copy of `path`.
pub fn is_private(path: &Path) -> bool {
    is_hidden(path) || OVERLAID.iter().any(|directory| path.starts_with(directory))
}

/// Whether the machine's `path` is out of a host's sight.
pub fn is_hidden(path: &Path) -> bool {
    REPLACED.iter().chain(&FRESH).any(|directory| path.starts_with(directory))
}

pub fn set_up(sandbox: &Path, record: &Record, member: &Member) -> Result<()> {
    // Before all else, or the mounts below would appear on the machine too.
    mount_change("/", Propagation::PRIVATE | Propagation::REC).context("cannot make the host's mounts private")?;
    let inherited = mounts::read()?;
    // Relative paths keep the directory's name, which may hold any character, out of overlayfs's options.
    std::env::set_current_dir(sandbox.join(&member.name))?;
    for directory in OVERLAID.iter().filter(|directory| Path::new(directory).is_dir()) {
        overlay(directory)?;
    }
    if !Path::new("installed").exists() {
        install_identity(record, member)?;
        fs::write("installed", "")?;
    }

    // The sandbox's directory is about to be hidden.
    let mut trees = vec![(clone_tree(&sandbox.join("shared"))?, SHARED)];
    for directory in REPLACED {
        trees.push((clone_tree(Path::new(&format!("disk{directory}")))?, directory));
    }
    std::env::set_current_dir("/")?;
    for mount in inherited.iter().rev().filter(|mount| is_hidden(&mount.point)) {
        // Copies would keep the machine's mounts busy. One that went with its parent is gone already.
        let _ = unmount(&mount.point, UnmountFlags::DETACH);
    }

    mount("proc", "/proc", "")?;
    mount("sysfs", "/sys", "")?;
    mount("tmpfs", "/run", "mode=755")?;
    for (tree, target) in trees {
        fs::create_dir_all(target)?;
        move_mount(tree, "", CWD, target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .with_context(|| format!("cannot mount {target}"))?;
    }
    fs::create_dir("/run/lock")?;
    mount_cgroups(&record.cgroups)?;
    hide_machine_wide_settings()?;
    // Volumes reach containers by propagation.
    mount_change("/", Propagation::SHARED | Propagation::REC).context("cannot make the host's mounts shared")
}

fn overlay(directory: &str) -> Result<()> {
    let (upper, work) = (format!("disk{directory}"), format!("work{directory}"));
    fs::create_dir_all(&upper)?;
    fs::create_dir_all(&work)?;
    // With an index the kernel refuses an upper layer that the last boot's mount is still letting go of.
    mount("overlay", directory, &format!("lowerdir={directory},upperdir={upper},workdir={work},index=off"))
}

fn clone_tree(directory: &Path) -> Result<OwnedFd> {
    fs::create_dir_all(directory)?;
    open_tree(CWD, directory, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)
        .with_context(|| format!("cannot bind {}", directory.display()))
}

fn install_identity(record: &Record, member: &Member) -> Result<()> {
    let line = |other: &Member| format!("{} {}\n", record.subnet.address(other.number), other.name);
    let hosts: String = record.members.iter().map(line).collect();
    let mut resolvers = if record.internet { internet::resolvers() } else { Vec::new() };
    if resolvers.is_empty() {
        resolvers.push(record.subnet.router());
    }
    let files = [
        ("/etc/hostname", format!("{}\n", member.name)),
        ("/etc/machine-id", format!("{}\n", state::random_hex(16)?)),
        ("/etc/hosts", format!("127.0.0.1 localhost\n::1 localhost\n{hosts}")),
        ("/etc/resolv.conf", resolvers.iter().map(|address| format!("nameserver {address}\n")).collect()),
    ];
    MACHINE_SETTINGS.iter().try_for_each(|path| state::remove(Path::new(path)))?;
    for (path, content) in files {
        state::remove(Path::new(path))?; // It may be a link to a file of the machine's.
        fs::write(path, content).with_context(|| format!("cannot write the host's {path}"))?;
    }
    Ok(())
}

/// In a cgroup namespace, a new mount shows the host's group as the root.
fn mount_cgroups(hierarchies: &[Hierarchy]) -> Result<()> {
    let root = Path::new("/sys/fs/cgroup");
    if hierarchies.iter().all(|hierarchy| hierarchy.mount != root) {
        mount("tmpfs", root, "mode=755")?;
    }
    for hierarchy in hierarchies {
        fs::create_dir_all(&hierarchy.mount)?;
        if hierarchy.is_v2() {
            mount("cgroup2", &hierarchy.mount, "")?;
            cgroups::vacate_host_root(&hierarchy.mount)?;
            continue;
        }
        let no_controller = if hierarchy.controllers.starts_with("name=") { "none," } else { "" };
        mount("cgroup", &hierarchy.mount, &format!("{no_controller}{}", hierarchy.controllers))?;
        // Controllers that share a hierarchy are also looked up by their own names.
        for alias in hierarchy.controllers.split(',').filter(|name| !name.contains('=')).map(|name| root.join(name)) {
            if !alias.exists() {
                std::os::unix::fs::symlink(&hierarchy.mount, alias)?;
            }
        }
    }
    Ok(())
}

fn hide_machine_wide_settings() -> Result<()> {
    let copies = Path::new(RUNTIME).join("sysctl");
    fs::create_dir_all(&copies)?;
    for setting in MACHINE_WIDE {
        let Ok(value) = fs::read(setting) else { continue }; // This kernel lacks it.
        let copy = copies.join(setting[1..].replace('/', "."));
        fs::write(&copy, value)?;
        mount_bind(&copy, setting).with_context(|| format!("cannot hide {setting}"))?;
    }
    Ok(())
}

fn mount(kind: &str, target: impl AsRef<Path>, options: &str) -> Result<()> {
    let target = target.as_ref();
    rustix::mount::mount(kind, target, kind, MountFlags::empty(), CString::new(options)?.as_c_str())
        .with_context(|| format!("cannot mount {kind} on the host's {}", target.display()))
}
