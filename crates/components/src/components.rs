//! The answer to a request: where each program is.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use crate::{Error, Minor, Program, error::At};

#[derive(Clone, Debug)]
pub struct Components {
    pub(crate) paths: BTreeMap<Program, PathBuf>,
    pub(crate) minor: Minor,
}

impl Components {
    /// Of the Kubernetes programs.
    pub fn minor(&self) -> Minor {
        self.minor
    }

    /// The program's absolute path.
    ///
    /// One that was not requested gives a path that does not exist, and that says why.
    pub fn path(&self, program: Program) -> PathBuf {
        let missing = || Path::new("/nonexistent/not-requested").join(program.name());
        self.paths.get(&program).cloned().unwrap_or_else(missing)
    }

    pub fn cni_dir(&self) -> PathBuf {
        self.path(Program::Cni)
    }

    /// Directories to put first on a child's `PATH`, in this order.
    pub fn bin_dirs(&self) -> Vec<PathBuf> {
        let mut programs: Vec<_> = self.paths.iter().filter(|(p, _)| **p != Program::Cni).collect();
        // nft may be the host's, in a directory whose runc or shim must not hide ours.
        programs.sort_by_key(|(program, _)| **program == Program::Nft);
        let mut dirs: Vec<PathBuf> = Vec::new();
        for dir in programs.into_iter().filter_map(|(_, path)| path.parent()) {
            if !dirs.iter().any(|known| known == dir) {
                dirs.push(dir.to_owned());
            }
        }
        dirs
    }

    /// Makes `dir` a valid `--components-dir` of symbolic links, replacing those of an earlier export.
    pub fn export(&self, dir: &Path) -> Result<(), Error> {
        for (&program, path) in &self.paths {
            let links = dir.join(if program == Program::Cni { "cni" } else { "bin" });
            fs::create_dir_all(&links).at("create", &links)?;
            for name in program.files() {
                let file = if program == Program::Cni { path.join(name) } else { path.clone() };
                link(&fs::canonicalize(&file).at("find", &file)?, &links.join(name))?;
            }
        }
        Ok(())
    }
}

fn link(target: &Path, link: &Path) -> Result<(), Error> {
    if fs::canonicalize(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    if link.is_symlink() {
        fs::remove_file(link).at("replace", link)?;
    }
    symlink(target, link).at("create", link)
}
