//! Removes what other bundles unpacked, once no process needs it.

use std::{
    collections::BTreeSet,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use super::{Bundle, Packed, unpack::FOLDER};
use crate::{
    Error, Program, Progress,
    cache::{Cache, Writer},
    machine::Machine,
};

/// A user may run several bundles in turn, and nothing says when one is done with.
const KEPT_IN_A_USERS_CACHE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

pub(super) async fn data_dir(current: Option<&Bundle>, data_dir: &Path, progress: &dyn Progress) -> Result<(), Error> {
    let cache = Cache::new(data_dir.join(FOLDER), Machine::from_env().arch);
    let stale = others(current, &cache.home());
    if !stale.is_empty() {
        let _writer = Writer::lock(&[cache], progress).await?;
        remove_unused(stale);
    }
    Ok(())
}

/// The caller holds the lock.
pub(super) fn user_cache(current: &Bundle, home: &Path) {
    let unused_for = |entry: &PathBuf| entry.metadata().ok()?.modified().ok()?.elapsed().ok();
    let mut stale = others(Some(current), home);
    stale.retain(|entry| unused_for(entry).is_some_and(|time| time > KEPT_IN_A_USERS_CACHE));
    if !stale.is_empty() {
        remove_unused(stale);
    }
}

fn others(current: Option<&Bundle>, home: &Path) -> Vec<PathBuf> {
    let own: Vec<_> = current.iter().flat_map(|bundle| &bundle.index.programs).map(Packed::entry_name).collect();
    let entries = fs::read_dir(home).into_iter().flatten().flatten().map(|entry| entry.path());
    entries.filter(|entry| !own.iter().any(|name| entry.ends_with(name))).collect()
}

fn remove_unused(stale: Vec<PathBuf>) {
    let used = in_use();
    for entry in stale.iter().filter(|entry| entry.file_name().is_some_and(|name| !used.contains(name))) {
        match fs::remove_dir_all(entry) {
            Ok(()) => tracing::info!("removed {}, which another bundle unpacked", entry.display()),
            Err(error) => tracing::warn!("cannot remove {}: {error}", entry.display()),
        }
    }
}

/// The entries whose programs run, and each runc that a running shim would find on its `PATH`. A shim lives as long as
/// its pod, and needs runc for every exec, probe and restart.
fn in_use() -> BTreeSet<OsString> {
    let entry_of = |bin: &Path| Some(bin.parent()?.file_name()?.to_owned());
    let runc = format!("{}-", Program::Runc);
    let mut used = BTreeSet::new();
    for process in fs::read_dir("/proc").into_iter().flatten().flatten().map(|entry| entry.path()) {
        let Ok(program) = fs::read_link(process.join("exe")) else { continue };
        used.extend(program.parent().and_then(entry_of));
        if program.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"containerd-shim")) {
            let environment = fs::read(process.join("environ")).unwrap_or_default();
            let environment = String::from_utf8_lossy(&environment);
            let path = environment.split('\0').find_map(|pair| pair.strip_prefix("PATH=")).unwrap_or_default();
            let entries = path.split(':').filter_map(|bin| entry_of(Path::new(bin)));
            used.extend(entries.filter(|name| name.as_encoded_bytes().starts_with(runc.as_bytes())));
        }
    }
    used
}
