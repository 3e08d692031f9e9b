//! The links by which Coracle is `k3s`, `kubectl`, `crictl` and `ctr`.

use std::ffi::OsStr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coracle_host::fs::{self, context};

use crate::record::Record;

const DIR: &str = "/usr/local/bin";
const NAMES: [&str; 4] = ["k3s", "kubectl", "crictl", "ctr"];

/// Links to the installed program, or else to this one. `say` gets a line for each name.
pub fn make_links(say: &mut dyn FnMut(&str)) -> Result<()> {
    ensure!(coracle_host::users::is_root(), "only root can write in {DIR}; use sudo");
    let program = Record::read()?.map_or_else(std::env::current_exe, |record| Ok(record.program))?;
    make_in(Path::new(DIR), &program, &std::env::var_os("PATH").unwrap_or_default(), say)
}

fn make_in(dir: &Path, program: &Path, search_path: &OsStr, say: &mut dyn FnMut(&str)) -> Result<()> {
    for name in NAMES {
        let link = dir.join(name);
        let is_program = |file: &PathBuf| file.metadata().is_ok_and(|it| it.permissions().mode() & 0o111 != 0);
        // A link would hide one further down the PATH as surely as replace one here.
        let elsewhere = std::env::split_paths(search_path).map(|dir| dir.join(name)).filter(is_program);
        let here = link.symlink_metadata().is_ok().then(|| link.clone());
        if let Some(theirs) = here.into_iter().chain(elsewhere).find(|file| !is_ours(file, program)) {
            say(&format!("Left out {name}, since there is {}", theirs.display()));
            continue;
        }
        if link.is_symlink() {
            fs::replace_symlink(program, &link)?;
        } else {
            std::fs::create_dir_all(dir)
                .and_then(|()| symlink(program, &link))
                .map_err(|error| context("create", &link, error))?;
        }
        say(&format!("Linked {} to {}", link.display(), program.display()));
    }
    Ok(())
}

/// The links that lead to a Coracle.
pub fn present() -> Result<Vec<PathBuf>> {
    let running = std::env::current_exe()?;
    Ok(NAMES.into_iter().map(|name| Path::new(DIR).join(name)).filter(|link| is_ours(link, &running)).collect())
}

/// Also if it leads there by way of another link, or the program has gone.
fn is_ours(link: &Path, program: &Path) -> bool {
    let is_coracle = |file: &Path| file == program || file.ends_with("coracle");
    std::fs::read_link(link).is_ok_and(|to| is_coracle(&to) || link.canonicalize().is_ok_and(|real| is_coracle(&real)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_program_is_replaced_or_hidden() {
        let root = tempfile::tempdir().unwrap();
        let at = |path: &str| root.path().join(path);
        for file in ["download", "local/k3s", "system/ctr"] {
            fs::write_atomic(&at(file), file, 0o755).unwrap();
        }
        symlink("k3s", at("local/kubectl")).unwrap();
        symlink("/gone/coracle", at("local/crictl")).unwrap();
        for _ in 0..2 {
            make_in(&at("local"), &at("download"), at("system").as_os_str(), &mut |_| {}).unwrap();
        }
        let found = NAMES.map(|name| std::fs::read_to_string(at("local").join(name)).unwrap_or_default());
        assert_eq!(found, ["local/k3s", "local/k3s", "download", ""]);
    }
}
