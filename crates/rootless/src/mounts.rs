//! The node's view of the files: the machine's, with what a node writes as root made its own.

use std::ffi::CStr;
use std::fs;
use std::io;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_config::{Layout, Rootless};
use rustix::fs::CWD;
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

/// Each becomes writable, in memory, and shows all of the machine's entries but these.
const OPENED: [(&str, &[&str]); 4] = [
    ("/etc", &["resolv.conf"]),
    ("/etc/rancher", &["node"]),
    // With systemd's in sight, the kubelet and runc would ask it for cgroups.
    ("/run", &["containerd", "coracle", "flannel", "k3s", "netns", "runc", "systemd", "xtables.lock"]),
    ("/var/lib", &["cni", "kubelet"]),
];
/// What lasts, with its name in the data directory's `rootless`.
const KEPT: [(&str, &str); 3] = [("/etc/rancher/node", "node"), ("/var/lib/kubelet", "kubelet"), ("/var/log", "log")];
/// In an opened directory, the machine's own.
const ORIGINAL: &str = ".machine";
const RESOLV_CONF: &str = "/etc/resolv.conf";
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

/// The node's own directory that hides this place on the machine, if one does.
pub(crate) fn covering(path: &Path) -> Option<PathBuf> {
    let hidden = OPENED.iter().flat_map(|(dir, names)| names.iter().map(move |name| Path::new(dir).join(name)));
    hidden.chain(KEPT.map(|(dir, _)| dir.into())).find(|dir| path.starts_with(dir))
}

pub(crate) fn set_up(layout: &Layout, network: &Rootless) -> Result<()> {
    // These show the namespaces of whoever mounts them.
    for (kind, dir) in [("proc", "/proc"), ("sysfs", "/sys"), ("cgroup2", "/sys/fs/cgroup")] {
        mount::mount(kind, dir, kind, PLAIN | MountFlags::NOEXEC, None::<&CStr>).with_context(|| {
            format!("cannot mount the node's {dir}; run the server where no part of that is covered or read-only")
        })?;
    }
    let resolv_conf =
        resolv_conf(&fs::read_to_string(RESOLV_CONF).unwrap_or_default(), crate::slirp::resolver(network));
    for (dir, hidden) in OPENED {
        open_up(Path::new(dir), hidden).with_context(|| format!("cannot give the node a {dir} of its own"))?;
    }
    for (dir, name) in KEPT {
        let source = layout.rootless().join(name);
        let bind = || -> io::Result<()> {
            [&source, Path::new(dir)].iter().try_for_each(fs::create_dir_all)?;
            Ok(mount::mount_bind_recursive(&source, dir)?)
        };
        bind().with_context(|| format!("cannot mount {} as the node's {dir}", source.display()))?;
    }
    fs::write(RESOLV_CONF, resolv_conf).context("cannot write the node's resolv.conf")?;
    new_boot_id().context("cannot give the node a boot id")?;
    // As under systemd, for volumes with mount propagation. Nothing reaches the machine from a user namespace.
    mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)
        .context("cannot share the node's mounts")
}

fn open_up(dir: &Path, hidden: &[&str]) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let (tree, original) = (mount::open_tree(CWD, dir, flags)?, dir.join(ORIGINAL));
    mount::mount("tmpfs", dir, "tmpfs", PLAIN, c"mode=755")?;
    fs::create_dir(&original)?;
    mount::move_mount(&tree, "", CWD, &original, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
    // Root may keep a directory to itself.
    for entry in fs::read_dir(&original).into_iter().flatten().flatten() {
        let name = entry.file_name();
        if name == ORIGINAL || hidden.iter().any(|hidden| name == *hidden) {
            continue;
        }
        let (source, place) = (entry.path(), dir.join(&name));
        if let Ok(target) = source.read_link() {
            symlink(target, &place)?;
        } else if source.is_dir() {
            // Behind a link, the relative links in it would lead elsewhere. It may have gone meanwhile.
            fs::create_dir(&place)?;
            mount::mount_bind_recursive(&source, &place)
                .or_else(|error| source.exists().then_some(error).map_or(Ok(()), Err))?;
        } else {
            // A mount would stay with the old file when the machine replaces it.
            symlink(Path::new(ORIGINAL).join(&name), &place)?;
        }
    }
    Ok(())
}

/// Each start is a boot of the node. By this id its last run's Ready is told from this one's.
fn new_boot_id() -> io::Result<()> {
    const FILE: &str = "/run/coracle/boot-id";
    coracle_host::fs::write_atomic(Path::new(FILE), fs::read("/proc/sys/kernel/random/uuid")?, 0o444)?;
    Ok(mount::mount_bind(FILE, "/proc/sys/kernel/random/boot_id")?)
}

/// slirp4netns passes queries on to the machine's resolver, even one on loopback.
fn resolv_conf(machines: &str, resolver: Ipv4Addr) -> String {
    let is_kept = |line: &&str| matches!(line.split_whitespace().next(), Some("search" | "domain" | "options"));
    machines.lines().filter(is_kept).fold(format!("nameserver {resolver}\n"), |text, line| text + line + "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_node_keeps_the_machines_search_list_but_not_its_servers() {
        let machines = "# stub\nnameserver 127.0.0.53\noptions edns0\nsearch\tlan";
        assert_eq!(resolv_conf(machines, [10, 41, 0, 3].into()), "nameserver 10.41.0.3\noptions edns0\nsearch\tlan\n");
    }

    #[test]
    fn only_places_that_the_node_replaces_are_covered() {
        let covered = ["/var/log/a", "/run/k3s/a", "/var/lib/kubelet/a", "/var/lib/coracle/a", "/run/user/1/a"];
        assert_eq!(covered.map(|path| covering(Path::new(path)).is_some()), [true, true, true, false, false]);
    }
}
