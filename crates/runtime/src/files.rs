//! File operations with this crate's errors.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use crate::error::{Error, io_error};

const MAX_SETTINGS_BYTES: u64 = 1 << 20;
const MAX_DIRECTORY_DEPTH: usize = 8;

pub fn create_dir(dir: &Path) -> Result<(), Error> {
    fs::create_dir_all(dir).map_err(io_error("create", dir))
}

pub fn write(path: &Path, content: &[u8]) -> Result<(), Error> {
    coracle_host::fs::write_if_changed(path, content, 0o600)?;
    Ok(())
}

pub fn path_text(path: impl AsRef<Path>) -> Result<String, Error> {
    let path = path.as_ref();
    path.to_str().map(str::to_owned).ok_or_else(|| Error::PathNotText(path.to_owned()))
}

/// A settings file that the user wrote.
#[derive(Clone, Debug)]
pub struct UserFile {
    pub path: PathBuf,
    pub text: String,
}

impl UserFile {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        let read = File::open(path).and_then(|file| file.take(MAX_SETTINGS_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(io_error("read", path))?;
        let refuse = |reason: &str| Error::BadFile { path: path.to_owned(), reason: reason.to_owned() };
        if bytes.len() as u64 > MAX_SETTINGS_BYTES {
            return Err(refuse("is larger than 1 MiB, the limit for a settings file"));
        }
        let text = str::from_utf8(&bytes).map_err(|_| refuse("is not UTF-8; save it as UTF-8"))?;
        Ok(Self { path: path.to_owned(), text: text.trim_start_matches('\u{feff}').to_owned() })
    }

    /// Every file below `dir` with this extension, in the order of their paths.
    pub fn read_all(dir: &Path, extension: &str) -> Result<Vec<Self>, Error> {
        let paths = walk(dir, MAX_DIRECTORY_DEPTH)?;
        paths
            .iter()
            .filter(|path| path.extension().is_some_and(|it| it == extension))
            .map(|it| Self::read(it))
            .collect()
    }

    pub fn refuse(&self, reason: impl ToString) -> Error {
        Error::BadFile { path: self.path.clone(), reason: reason.to_string() }
    }
}

/// Sorted, without hidden files, which are editors' and copying tools' own. An absent directory is empty.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>, Error> {
    let entries = match fs::read_dir(dir) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.and_then(Iterator::collect::<Result<Vec<_>, _>>).map_err(io_error("list", dir))?,
    };
    let visible = entries.iter().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(fs::DirEntry::path).collect();
    paths.sort();
    Ok(paths)
}

fn walk(dir: &Path, depth_left: usize) -> Result<Vec<PathBuf>, Error> {
    let Some(depth_left) = depth_left.checked_sub(1) else {
        let reason = format!("is nested deeper than {MAX_DIRECTORY_DEPTH} directories; is there a loop of links?");
        return Err(Error::BadFile { path: dir.to_owned(), reason });
    };
    let mut files = Vec::new();
    for path in list(dir)? {
        files.extend(if path.is_dir() { walk(&path, depth_left)? } else { vec![path] });
    }
    Ok(files)
}
