//! Puts the running file where the service finds it.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use coracle_host::fs::context;

pub const PLACE: &str = "/usr/local/bin/coracle";
pub const STAGED: &str = "/usr/local/bin/.coracle.new";
const RUNNING: &str = "/proc/self/exe";

/// A package's file is used where it is, so that the package's upgrades reach the service.
pub fn place_for(running: &Path) -> PathBuf {
    let is_packages = ["/usr/bin", "/usr/sbin", "/usr/lib", "/usr/libexec"].iter().any(|dir| running.starts_with(dir));
    if is_packages { running.to_owned() } else { PLACE.into() }
}

/// Says whether it had to. Whatever runs the old file goes on with it.
pub fn copy_to_place() -> io::Result<bool> {
    let (place, staged) = (Path::new(PLACE), Path::new(STAGED));
    // A link may lead to a download that is soon deleted.
    if !place.is_symlink() && are_alike(Path::new(RUNNING), place).unwrap_or(false) {
        return Ok(false);
    }
    let copy = || {
        let dir = place.parent().unwrap_or(place);
        fs::DirBuilder::new().recursive(true).mode(0o755).create(dir)?;
        coracle_host::fs::remove(staged)?;
        let mut file = File::create_new(staged)?;
        io::copy(&mut File::open(RUNNING)?, &mut file)?;
        file.set_permissions(Permissions::from_mode(0o755))?;
        file.sync_all()?;
        fs::rename(staged, place)?;
        File::open(dir)?.sync_all()
    };
    copy().map(|()| true).map_err(|error| {
        let _ = fs::remove_file(staged);
        context("write", place, error)
    })
}

fn are_alike(one: &Path, other: &Path) -> io::Result<bool> {
    let (a, b) = (one.metadata()?, other.metadata()?);
    // Root runs it, so it must be root's.
    if a.len() != b.len() || b.uid() != 0 || b.mode() & 0o777 != 0o755 {
        return Ok(false);
    }
    if (a.dev(), a.ino()) == (b.dev(), b.ino()) {
        return Ok(true);
    }
    let open = |path: &Path| File::open(path).map(|file| BufReader::with_capacity(1 << 20, file));
    let (mut a, mut b) = (open(one)?, open(other)?);
    loop {
        let (left, right) = (a.fill_buf()?, b.fill_buf()?);
        let common = left.len().min(right.len());
        if common == 0 || left[..common] != right[..common] {
            return Ok(left.is_empty() && right.is_empty());
        }
        a.consume(common);
        b.consume(common);
    }
}

/// Changes when the file is replaced.
pub fn stamp(program: &Path) -> io::Result<String> {
    let file = program.metadata().map_err(|error| context("read", program, error))?;
    Ok(format!("{} {} {}.{}", file.ino(), file.len(), file.mtime(), file.mtime_nsec()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_packages_file_stays_where_it_is() {
        let place = |running: &str| place_for(Path::new(running));
        assert_eq!(place("/usr/bin/coracle"), Path::new("/usr/bin/coracle"));
        for running in ["/home/me/coracle-amd64", "/usr/local/bin/coracle", "/usr/src/coracle"] {
            assert_eq!(place(running), Path::new(PLACE));
        }
    }
}
