//! Finds programs in a `--components-dir`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};
use tokio::process::Command;

use crate::{Minor, Program, probe};

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// The paths of those programs that `dir` holds, and a description of each file that it lacks.
pub(crate) fn search(dir: &Path, programs: &[Program], minor: Minor) -> (BTreeMap<Program, PathBuf>, Vec<String>) {
    let mut found = BTreeMap::new();
    let mut missing = Vec::new();
    let apart = Some(dir.join(minor.folder())).filter(|folder| folder.is_dir());
    for &program in programs {
        let dir = apart.as_deref().filter(|_| program.is_kubernetes()).unwrap_or(dir);
        let files = program.files();
        let nested = dir.join(if program == Program::Cni { "cni" } else { "bin" });
        let is_nested = files.iter().any(|name| nested.join(name).exists());
        let home = if is_nested { nested } else { dir.to_owned() };
        let lacking: Vec<_> = files.iter().filter_map(|name| fault(&home, name)).collect();
        if lacking.is_empty() {
            found.insert(program, program.path_in(&home));
        }
        missing.extend(lacking);
    }
    (found, missing)
}

/// The minors of which a `--components-dir` holds `program`, one of Kubernetes's.
///
/// A [folder](Minor::folder) is taken at its word. A copy outside those is asked, unless it is a link into a cache.
pub async fn minors_in(dir: &Path, program: Program) -> BTreeSet<Minor> {
    let names = std::fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.file_name());
    let folders = names.filter_map(|name| name.to_str()?.strip_prefix("kubernetes-")?.parse::<Minor>().ok());
    let mut minors: BTreeSet<_> = folders.filter(|minor| dir.join(minor.folder()).is_dir()).collect();
    let loose = [dir.join("bin"), dir.to_owned()].map(|home| program.path_in(&home));
    if let Some(file) = loose.iter().find(|file| is_executable(file)) {
        minors.extend(minor_of(file, program).await);
    }
    minors
}

async fn minor_of(file: &Path, program: Program) -> Option<Minor> {
    let real = file.canonicalize().ok()?;
    let entry = real.ancestors().nth(2).filter(|entry| entry.join("receipt.json").exists());
    let named = entry.and_then(|entry| entry.file_name()?.to_str()?.rsplit('-').next()?.parse().ok());
    if named.is_some() {
        return named;
    }
    let printed = probe::run(Command::new(file).args(program.version_args()), probe::VERSION_LIMIT).await.ok()?;
    probe::version_in(&printed)?.parse().ok()
}

fn fault(home: &Path, name: &str) -> Option<String> {
    let path = home.join(name);
    if is_executable(&path) {
        None
    } else if path.exists() {
        Some(format!("{name} (there, but not an executable file)"))
    } else {
        Some(name.to_owned())
    }
}
