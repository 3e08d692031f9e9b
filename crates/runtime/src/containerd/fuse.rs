//! `--snapshotter fuse-overlayfs`, which stock containerd reaches as a program of its own.

use std::ffi::OsStr;
use std::path::Path;

use coracle_supervise::{Process, Tier};
use toml::{Table, toml};

use super::handlers::which;
use crate::error::Error;
use crate::files;

const PLUGIN: &str = "containerd-fuse-overlayfs-grpc";
pub const SOCKET: &str = "/run/k3s/containerd/fuse-overlayfs.sock";

pub fn proxy_plugins() -> Table {
    toml! {
        [fuse-overlayfs]
        type = "snapshot"
        address = SOCKET
    }
}

/// `root` is containerd's. The plugin's directory there is the one that k3s has.
pub fn process(root: &Path, search_path: &OsStr) -> Result<Process, Error> {
    let flag = "--snapshotter fuse-overlayfs";
    let find = |program: &'static str| which(program, search_path).ok_or(Error::NotOnPath { flag, program });
    find("fuse-overlayfs").and(find("mount.fuse3"))?;
    Ok(Process::new("fuse-overlayfs", find(PLUGIN)?)
        .args([SOCKET.to_owned(), files::path_text(root.join("io.containerd.snapshotter.v1.fuse-overlayfs"))?])
        .env("PATH", search_path)
        .log(root.join("containerd-fuse-overlayfs.log"))
        .tier(Tier::Storage))
}
