//! Removes the kubelet's cgroups.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use coracle_host::fs::context;
use coracle_host::process::Running;

use crate::systemd;

const ROOT: &str = "/sys/fs/cgroup";
const SLICE: &str = "kubepods.slice";

pub fn remove() -> Result<()> {
    // With v1 each directory here is a hierarchy.
    let is_v2 = Path::new(ROOT).join("cgroup.controllers").exists();
    let hierarchies = if is_v2 { vec![ROOT.into()] } else { children(Path::new(ROOT)) };
    let tops: Vec<_> = hierarchies.iter().flat_map(|it| ["kubepods", SLICE].map(|name| it.join(name))).collect();
    // A container whose shim has died is found by nothing else.
    for group in tops.iter().flat_map(|top| deepest_first(top)) {
        let members = fs::read_to_string(group.join("cgroup.procs")).unwrap_or_default();
        members.lines().filter_map(|pid| Running::find(pid.parse().ok()?)).try_for_each(|it| it.end(Duration::ZERO))?;
    }
    if systemd::is_running() {
        // This fails where systemd has no such slice; any other failure shows below.
        let _ = systemd::systemctl(&["stop", SLICE]);
    }
    for group in tops.iter().flat_map(|top| deepest_first(top)) {
        match fs::remove_dir(&group) {
            Err(error) if group.exists() => return Err(context("remove the cgroup", &group, error).into()),
            _ => {}
        }
    }
    Ok(())
}

fn children(group: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(group).into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
}

fn deepest_first(top: &Path) -> Vec<PathBuf> {
    let (mut groups, mut next) = (vec![top.to_owned()], 0);
    while let Some(group) = groups.get(next) {
        let below = children(group);
        groups.extend(below);
        next += 1;
    }
    groups.reverse();
    groups
}
