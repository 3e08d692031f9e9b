//! Other people's programs, fetched at first use.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::command::{finish, must};

const SCRATCH: &str = env!("CARGO_TARGET_TMPDIR");

/// The root of a Debian package. It is not installed, so that no service starts on the machine.
pub fn unpacked(package: &str) -> PathBuf {
    let root = Path::new(SCRATCH).join(package);
    let turn = std::fs::File::create(format!("{SCRATCH}/{package}.lock")).unwrap();
    turn.lock().unwrap();
    if !root.exists() {
        let work = tempfile::TempDir::new_in(SCRATCH).unwrap();
        let script = "apt-get download $0 || { apt-get update; apt-get download $0; }
            dpkg-deb -x ./*.deb tree; mv tree ../$0";
        must(finish(Command::new("sh").args(["-ec", script, package]).current_dir(work.path()), b""));
    }
    root
}

pub fn registry_program() -> PathBuf {
    unpacked("docker-registry").join("usr/bin/docker-registry")
}

/// The directory of a program that is built from its module, without optimising.
pub fn go_program(package: &str, version: &str) -> PathBuf {
    let name = package.rsplit('/').next().unwrap();
    let dir = Path::new(SCRATCH).join(format!("{name}-{version}"));
    if !dir.join(name).exists() {
        let mut install = Command::new("go");
        install.args(["install", "-ldflags=-s", "-gcflags=all=-N -l -dwarf=false", &format!("{package}@{version}")]);
        assert!(install.env("CGO_ENABLED", "0").env("GOBIN", &dir).status().unwrap().success(), "cannot build {name}");
    }
    dir
}
