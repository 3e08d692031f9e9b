//! Reads a bundle, and checks all that it reads.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{Context, SHA256, digest};

use super::{Blob, Executable, Index};
use crate::{Error, error::At};

pub(super) const MARK: [u8; 16] = *b"\0coracle bundle\0";
pub(super) const FORMAT: u32 = 1;
/// The mark, the format, the index's length, its offset and its SHA-256. Numbers are little-endian.
pub(super) const HEADER_LENGTH: usize = 16 + 4 + 4 + 8 + 32;
/// An index with a thousand images is well under 1 MiB.
const MAX_INDEX_BYTES: u32 = 16 << 20;
pub(super) const CHUNK: usize = 1 << 18;

pub struct Bundle {
    pub index: Index,
    file: File,
    name: PathBuf,
    executable_length: u64,
}

impl Bundle {
    /// `None` for an executable with no bundle.
    pub fn open(path: &Path) -> Result<Option<Self>, Error> {
        Self::read(File::open(path).at("read", path)?, path)
    }

    pub(super) fn read(file: File, name: &Path) -> Result<Option<Self>, Error> {
        let length = file.metadata().at("read", name)?.len();
        let read_at = |offset: u64, most: usize| {
            let mut bytes = vec![0; length.saturating_sub(offset).min(most as u64) as usize];
            file.read_exact_at(&mut bytes, offset).map(|()| bytes).at("read", name)
        };
        if read_at(0, 4)? != b"\x7fELF" {
            return Err(Error::Bundle(format!("{} is not an executable, so it is not a bundle", name.display())));
        }
        let executable = Executable::read(&file).map_err(|_| damaged(name, "it ends inside the executable"))?;
        let header = read_at(executable.length, HEADER_LENGTH)?;
        let is_marked = !header.is_empty() && MARK.iter().zip(&header).all(|(wanted, found)| wanted == found);
        if !is_marked {
            let ends_as_bundle = read_at(length.saturating_sub(MARK.len() as u64), MARK.len())? == MARK;
            return if ends_as_bundle { Err(damaged(name, "its header is not there")) } else { Ok(None) };
        }
        let header = Header::parse(&header).ok_or_else(|| damaged(name, "it ends inside the header"))?;
        if header.format != FORMAT {
            return Err(Error::Bundle(format!(
                "{} is a bundle of format {}, and this Coracle reads format {FORMAT}; use the Coracle in that file",
                name.display(),
                header.format
            )));
        }
        let whole = header.index_offset.saturating_add(u64::from(header.index_length) + MARK.len() as u64);
        if length < whole {
            return Err(damaged(name, &format!("it has {length} of its {whole} bytes")));
        }
        let text = read_at(header.index_offset, header.index_length.min(MAX_INDEX_BYTES) as usize)?;
        let index = Some(text)
            .filter(|text| digest(&SHA256, text).as_ref() == header.index_sha256)
            .and_then(|text| serde_json::from_slice::<Index>(&text).ok())
            .filter(|index| index.is_sound(header.index_offset))
            .ok_or_else(|| damaged(name, "its index is not as it was written"))?;
        Ok(Some(Self { index, file, name: name.to_owned(), executable_length: executable.length }))
    }

    pub fn verify(&self) -> Result<(), Error> {
        self.verify_executable()?;
        self.index.blobs().try_for_each(|(what, blob)| self.copy(what, blob, &mut io::sink(), &self.name))
    }

    pub fn verify_executable(&self) -> Result<(), Error> {
        let (length, sha256) = (self.executable_length, self.index.executable_sha256.clone());
        self.copy("the executable", &Blob { offset: 0, length, sha256, size: length }, &mut io::sink(), &self.name)
    }

    pub fn licences(&self) -> Result<String, Error> {
        let mut text = Vec::new();
        self.extract("the licences", &self.index.licences, &mut text, &self.name)?;
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// Writes a blob as it is stored. After an error, what `to` got must not be used. `place` names `to`.
    pub(super) fn copy(&self, what: &str, blob: &Blob, to: &mut impl Write, place: &Path) -> Result<(), Error> {
        let mut stored = self.stored(blob);
        pour(&mut stored, to, place, |cause| Error::File { action: "read", path: self.name.clone(), cause })?;
        self.check(what, blob, stored)
    }

    /// As [`Self::copy`], but decompressed.
    pub(super) fn extract(&self, what: &str, blob: &Blob, to: &mut impl Write, place: &Path) -> Result<(), Error> {
        let unreadable = |cause: io::Error| damaged(&self.name, &format!("{what} cannot be unpacked ({cause})"));
        let mut stored = self.stored(blob);
        let decoder = zstd::Decoder::with_buffer(BufReader::with_capacity(CHUNK, &mut stored)).map_err(unreadable)?;
        // One byte more than it should have, so that the decoder reads to the end and a damaged blob fills no disk.
        pour(&mut decoder.take(blob.size.saturating_add(1)), to, place, unreadable)?;
        self.check(what, blob, stored)
    }

    fn stored(&self, blob: &Blob) -> Stored<'_> {
        Stored { file: &self.file, offset: blob.offset, left: blob.length, hash: Context::new(&SHA256) }
    }

    fn check(&self, what: &str, blob: &Blob, stored: Stored) -> Result<(), Error> {
        let is_whole = hex::encode(stored.hash.finish()) == blob.sha256;
        if is_whole { Ok(()) } else { Err(damaged(&self.name, &format!("the checksum of {what} is wrong"))) }
    }
}

fn damaged(name: &Path, sign: &str) -> Error {
    Error::Bundle(format!("{} is cut short or damaged: {sign}; copy it to this machine again", name.display()))
}

/// Unlike `io::copy`, this tells a bad source from a full disk.
pub(super) fn pour(
    from: &mut impl Read,
    to: &mut impl Write,
    place: &Path,
    unreadable: impl Fn(io::Error) -> Error,
) -> Result<(), Error> {
    let mut buffer = vec![0; CHUNK];
    loop {
        match from.read(&mut buffer) {
            Ok(0) => return Ok(()),
            Ok(length) => to.write_all(&buffer[..length]).at("write", place)?,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(unreadable(cause)),
        }
    }
}

pub(super) struct Header {
    pub format: u32,
    pub index_length: u32,
    pub index_offset: u64,
    pub index_sha256: Vec<u8>,
}

impl Header {
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (format, rest) = bytes.get(MARK.len()..HEADER_LENGTH)?.split_first_chunk()?;
        let (index_length, rest) = rest.split_first_chunk()?;
        let (index_offset, index_sha256) = rest.split_first_chunk()?;
        Some(Self {
            format: u32::from_le_bytes(*format),
            index_length: u32::from_le_bytes(*index_length),
            index_offset: u64::from_le_bytes(*index_offset),
            index_sha256: index_sha256.to_vec(),
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (format, length) = (self.format.to_le_bytes(), self.index_length.to_le_bytes());
        [&MARK[..], &format, &length, &self.index_offset.to_le_bytes(), &self.index_sha256].concat()
    }
}

/// Reads by position, so that threads can share the file.
struct Stored<'a> {
    file: &'a File,
    offset: u64,
    left: u64,
    hash: Context,
}

impl Read for Stored<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let most = self.left.min(buffer.len() as u64) as usize;
        let length = self.file.read_at(&mut buffer[..most], self.offset)?;
        self.hash.update(&buffer[..length]);
        self.offset += length as u64;
        self.left -= length as u64;
        Ok(length)
    }
}
