//! The labels that the container-selinux policy needs, on files in places that it does not know.

use std::path::{Path, PathBuf};

use rustix::fs::{XattrFlags, setxattr};

use crate::containerd::{Containerd, handlers};
use crate::error::{Error, io_error};
use crate::{KUBELET_ROOT, RUN_DIR, files};

/// Call it before containerd starts. Says what keeps containers from being confined.
pub fn prepare(containerd: &Containerd) -> Option<String> {
    if !Path::new("/sys/fs/selinux/enforce").exists() {
        return Some("--selinux does nothing while the kernel has SELinux off; turn it on, or drop the flag".into());
    }
    let labelled = wanted(containerd).iter().try_for_each(|(path, kind)| label(path, kind));
    labelled.err().map(|error| format!("--selinux: {error}; install container-selinux, and restart Coracle"))
}

/// What is made in a directory later takes its label.
fn wanted(containerd: &Containerd) -> Vec<(PathBuf, &'static str)> {
    let beside = ["containerd-shim-runc-v2", "runc"].map(|name| handlers::which(name, &containerd.search_path));
    let programs = beside.into_iter().flatten().map(PathBuf::from).chain([containerd.program.clone()]);
    let directories = [
        (containerd.layout.agent_containerd(), "container_var_lib_t"),
        (KUBELET_ROOT.into(), "container_var_lib_t"),
        (RUN_DIR.into(), "container_var_run_t"),
        (containerd.layout.storage(), "container_file_t"),
    ];
    programs.map(|path| (path, "container_runtime_exec_t")).chain(directories).collect()
}

fn label(path: &Path, kind: &str) -> Result<(), Error> {
    let context = format!("system_u:object_r:{kind}:s0\0");
    if !path.exists() {
        path.parent().map(files::create_dir).transpose()?;
        coracle_host::fs::create_private_dir(path)?;
    }
    // A program may be on a read-only file system, with its label from a package.
    let mut present = [0; 128];
    if rustix::fs::getxattr(path, "security.selinux", &mut present).is_ok() && present.starts_with(context.as_bytes()) {
        return Ok(());
    }
    setxattr(path, "security.selinux", context.as_bytes(), XattrFlags::empty()).map_err(io_error("label", path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_is_made_and_labelled() {
        let dir = tempfile::tempdir().unwrap();
        let (path, mut found) = (dir.path().join("storage"), [0; 128]);
        label(&path, "container_file_t").unwrap();
        let length = rustix::fs::getxattr(&path, "security.selinux", &mut found).unwrap();
        assert_eq!(&found[..length], b"system_u:object_r:container_file_t:s0\0");
    }
}
