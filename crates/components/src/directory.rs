//! Finds programs in a `--components-dir`.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};

use crate::Program;

pub(crate) fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

/// The paths of those programs that `dir` holds, and a description of each file that it lacks.
pub(crate) fn search(dir: &Path, programs: &[Program]) -> (BTreeMap<Program, PathBuf>, Vec<String>) {
    let mut found = BTreeMap::new();
    let mut missing = Vec::new();
    for &program in programs {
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
