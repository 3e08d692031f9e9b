//! The mount table, and the mounts that a node depends on.

use std::ffi::CString;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_host::mountinfo::unescape;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};

use crate::error::{Error, io_error};
use crate::files;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Mount {
    pub point: PathBuf,
    pub shared: bool,
    /// The file system's number, and the path in it that is mounted.
    pub source: (PathBuf, PathBuf),
}

/// Oldest first.
pub(crate) fn table() -> Result<Vec<Mount>, Error> {
    const MOUNTINFO: &str = "/proc/self/mountinfo";
    Ok(parse(&fs::read(MOUNTINFO).map_err(io_error("read", MOUNTINFO))?))
}

fn parse(mountinfo: &[u8]) -> Vec<Mount> {
    let parse_line = |line: &[u8]| {
        let mut fields = line.split(|&byte| byte == b' ').skip(2);
        let source = (unescape(fields.next()?), unescape(fields.next()?));
        let point = unescape(fields.next()?);
        let shared = fields.take_while(|field| *field != b"-").any(|field| field.starts_with(b"shared:"));
        Some(Mount { point, shared, source })
    };
    mountinfo.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn holding<'a>(table: &'a [Mount], path: &Path) -> Option<&'a Mount> {
    table.iter().filter(|mount| path.starts_with(&mount.point)).max_by_key(|mount| mount.point.as_os_str().len())
}

/// Volumes with mount propagation, as storage drivers use them, need a shared mount.
pub(crate) fn ensure_shared(dir: &Path) -> Result<(), Error> {
    let dir = fs::canonicalize(dir).map_err(io_error("resolve", dir))?;
    let table = table()?;
    let current = holding(&table, &dir);
    if current.is_some_and(|mount| mount.shared) {
        return Ok(());
    }
    // Only a mount point has a propagation type. Recursive, so that running pods keep their volumes.
    if current.is_none_or(|mount| mount.point != dir) {
        mount::mount_bind_recursive(&dir, &dir).map_err(io_error("bind-mount", &dir))?;
    }
    mount::mount_change(&dir, MountPropagationFlags::SHARED | MountPropagationFlags::REC)
        .map_err(io_error("share the mount", &dir))
}

/// Undoes [`ensure_shared`] for the kubelet's root, unless something is still mounted in it.
pub fn unbind_kubelet_root() -> Result<(), Error> {
    let Ok(dir) = fs::canonicalize(crate::KUBELET_ROOT) else { return Ok(()) };
    if !is_bound_onto_itself(&table()?, &dir) {
        return Ok(());
    }
    mount::unmount(&dir, UnmountFlags::DETACH).map_err(io_error("unmount", &dir))
}

fn is_bound_onto_itself(table: &[Mount], dir: &Path) -> bool {
    let inside: Vec<_> = table.iter().filter(|mount| mount.point.starts_with(dir)).collect();
    let ([only], Some(outer)) = (&inside[..], dir.parent().and_then(|parent| holding(table, parent))) else {
        return false;
    };
    let beneath = outer.source.1.join(dir.strip_prefix(&outer.point).unwrap_or(dir));
    only.point == dir && only.source == (outer.source.0.clone(), beneath)
}

pub fn mount_points() -> Result<Vec<PathBuf>, Error> {
    Ok(table()?.into_iter().map(|mount| mount.point).collect())
}

/// For a call that may wait for ever on a dead mount. `None` if it takes over `limit`; its thread is then left behind.
pub fn unless_stuck<T: Send + 'static>(limit: Duration, call: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (sender, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(call()).is_ok());
    outcome.recv_timeout(limit).ok()
}

/// Mounts an overlay below `dir` as containerd would, since too much decides whether it works.
pub(crate) fn check_overlay(dir: &Path) -> Result<(), Error> {
    let probe = dir.join("overlay-check");
    let [lower, lowest, upper, work, merged] =
        ["lower", "lowest", "upper", "work", "merged"].map(|name| probe.join(name));
    for part in [&lower, &lowest, &upper, &work, &merged] {
        files::create_dir(part)?;
    }
    // A crash may have left the last check mounted; otherwise this fails, harmlessly.
    let _ = mount::unmount(&merged, UnmountFlags::DETACH);

    let options = format!(
        "lowerdir={}:{},upperdir={},workdir={}",
        lower.display(),
        lowest.display(),
        upper.display(),
        work.display()
    );
    let options = CString::new(options).map_err(io_error("mount", &merged))?;
    let mounted = mount::mount("overlay", &merged, "overlay", MountFlags::empty(), options.as_c_str());
    if mounted.is_ok() {
        mount::unmount(&merged, UnmountFlags::DETACH).map_err(io_error("unmount", &merged))?;
    }
    fs::remove_dir_all(&probe).map_err(io_error("remove", &probe))?;
    mounted.map_err(|cause| Error::NoOverlay { dir: dir.to_owned(), cause: cause.into() })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_deepest_and_latest_mount_holds_a_path() {
        let table = parse(
            b"1 0 8:1 / / rw shared:1 - ext4 /dev/a rw\n\
              2 1 8:2 / /var/lib rw shared:2 - ext4 /dev/b rw\n\
              3 2 8:3 / /var/lib rw master:2 - ext4 shared:9 rw\n\
              4 3 8:4 / /var/lib/kube rw shared:4 - ext4 /dev/d rw\n",
        );
        let expected = Mount { point: "/var/lib".into(), shared: false, source: ("8:3".into(), "/".into()) };
        assert_eq!(holding(&table, Path::new("/var/lib/kubelet")), Some(&expected));
    }

    #[test]
    fn a_directory_bound_onto_itself_is_told_from_a_disk() {
        let is_bound = |mount: &str| {
            let table = format!("1 0 8:1 /@var /var rw - btrfs a rw\n2 1 {mount} /var/kubelet rw - btrfs a rw\n");
            is_bound_onto_itself(&parse(table.as_bytes()), Path::new("/var/kubelet"))
        };
        assert!(is_bound("8:1 /@var/kubelet") && !is_bound("8:1 /@var/other") && !is_bound("8:2 /"));
    }

    proptest! {
        #![proptest_config(crate::testing::proptest_config())]

        #[test]
        fn any_mount_point_survives_the_kernels_escaping(name in r"[ \t\n\\0-7a-zé]{1,20}") {
            let escape = |c: char| if " \t\n\\".contains(c) { format!("\\{:03o}", c as u32) } else { c.to_string() };
            let line = format!("1 0 8:1 / /{} rw - ext4 a rw\n", name.chars().map(escape).collect::<String>());
            prop_assert_eq!(&parse(line.as_bytes())[0].point, &PathBuf::from(format!("/{name}")));
        }
    }
}
