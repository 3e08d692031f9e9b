//! Writes a bundle. The same input gives the same bytes.

use std::{
    fs::{File, Permissions},
    io::{self, Read, Seek, Write},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{Context, SHA256, digest};
use tempfile::NamedTempFile;

use super::{
    Blob, Bundle, Executable, Index,
    file::{FORMAT, HEADER_LENGTH, Header, MARK, pour},
};
use crate::{Error, error::At};

/// Nothing appears at the path before [`Self::finish`].
pub struct BundleWriter {
    draft: NamedTempFile,
    path: PathBuf,
    level: i32,
    header_offset: u64,
    pub executable_sha256: String,
}

impl BundleWriter {
    /// Begins with `executable`, without any bundle that it has. `level` is zstd's.
    pub fn create(path: &Path, mut executable: &File, level: i32) -> Result<Self, Error> {
        let unreadable = |cause| Error::Bundle(format!("cannot read the executable to bundle: {cause}"));
        let length = Executable::read(executable).map_err(unreadable)?.length;
        let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let mut options = tempfile::Builder::new();
        options.prefix(".coracle-bundle-").permissions(Permissions::from_mode(0o777));
        let mut draft = options.tempfile_in(dir).at("write in", dir)?;
        executable.rewind().map_err(unreadable)?;
        let mut copy = Tally::new(draft.as_file());
        pour(&mut executable.take(length), &mut copy, path, unreadable)?;
        let executable_sha256 = hex::encode(copy.hash.finish());
        draft.write_all(&[0; HEADER_LENGTH]).at("write", path)?;
        Ok(Self { draft, path: path.to_owned(), level, header_offset: length, executable_sha256 })
    }

    /// Compresses what `fill` writes.
    pub fn add<T>(&mut self, fill: impl FnOnce(&mut dyn Write) -> Result<T, Error>) -> Result<(Blob, T), Error> {
        let offset = self.draft.stream_position().at("write", &self.path)?;
        let mut stored = Tally::new(self.draft.as_file());
        let encoder = zstd::Encoder::new(&mut stored, self.level).at("write", &self.path)?;
        let mut plain = Plain { to: encoder, size: 0, fault: None };
        let filled = fill(&mut plain);
        if let Some(cause) = plain.fault {
            return Err(cause).at("write", &self.path);
        }
        let (value, size) = (filled?, plain.size);
        plain.to.finish().at("write", &self.path)?;
        Ok((Blob { offset, length: stored.length, sha256: hex::encode(stored.hash.finish()), size }, value))
    }

    /// Compresses all that `from` gives. `name` is for messages.
    pub fn add_from(&mut self, mut from: impl Read, name: &Path) -> Result<Blob, Error> {
        let unreadable = |cause| Error::File { action: "read", path: name.to_owned(), cause };
        Ok(self.add(|mut to| pour(&mut from, &mut to, name, unreadable))?.0)
    }

    /// Takes a blob over from another bundle as it is.
    pub fn take_over(&mut self, from: &Bundle, what: &str, blob: &Blob) -> Result<Blob, Error> {
        let offset = self.draft.stream_position().at("write", &self.path)?;
        from.copy(what, blob, &mut self.draft.as_file(), &self.path)?;
        Ok(Blob { offset, ..blob.clone() })
    }

    pub fn finish(mut self, index: &Index) -> Result<(), Error> {
        let path = self.path.clone();
        let index_offset = self.draft.stream_position().at("write", &path)?;
        if !index.is_sound(index_offset) {
            return Err(Error::Bundle("a program or library has a name that a bundle cannot hold".into()));
        }
        self.seal(index, index_offset).at("write", &path)
    }

    fn seal(mut self, index: &Index, index_offset: u64) -> io::Result<()> {
        let text = serde_json::to_vec(index)?;
        let header = Header {
            format: FORMAT,
            index_length: text.len().try_into().map_err(io::Error::other)?,
            index_offset,
            index_sha256: digest(&SHA256, &text).as_ref().to_vec(),
        };
        self.draft.write_all(&[&text[..], &MARK].concat())?;
        self.draft.as_file().write_all_at(&header.bytes(), self.header_offset)?;
        self.draft.as_file().sync_all()?;
        self.draft.persist(&self.path)?;
        Ok(())
    }
}

struct Tally<'a> {
    to: &'a File,
    length: u64,
    hash: Context,
}

impl<'a> Tally<'a> {
    fn new(to: &'a File) -> Self {
        Self { to, length: 0, hash: Context::new(&SHA256) }
    }
}

impl Write for Tally<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.to.write(bytes)?;
        self.hash.update(&bytes[..length]);
        self.length += length as u64;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Keeps a failure to write, which the code that fills it might blame on its source.
struct Plain<W> {
    to: W,
    size: u64,
    fault: Option<io::Error>,
}

impl<W: Write> Write for Plain<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.to.write_all(bytes).map_err(|cause| self.fault.insert(cause).kind())?;
        self.size += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
