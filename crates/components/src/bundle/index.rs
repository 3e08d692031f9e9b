//! What a bundle holds, and where.

use std::collections::BTreeSet;

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

use crate::{Minor, Program};

/// Enough of a SHA-256 to tell one machine's files apart.
const ID_LENGTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Index {
    pub coracle: String,
    pub arch: String,
    /// The oldest GNU C library that the executable runs with, unless it is static.
    pub glibc: Option<String>,
    pub executable_sha256: String,
    pub programs: Vec<Packed>,
    pub images: Vec<Image>,
    pub licences: Blob,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Packed {
    pub name: String,
    /// Set for the Kubernetes programs.
    pub minor: Option<Minor>,
    pub version: String,
    pub origin: String,
    /// The oldest GNU C library that it runs with, if it uses the host's.
    pub glibc: Option<String>,
    /// The dynamic loader in `lib` that starts `libexec/NAME`, for a program that brings its own C library.
    pub loader: Option<String>,
    pub files: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub folder: String,
    pub name: String,
    pub blob: Blob,
    /// Zeroed bytes of the file, where the absolute path of its `lib` folder belongs.
    pub library_path: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub offset: u64,
    pub length: u64,
}

/// One archive.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    pub names: Vec<String>,
    pub blob: Blob,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub offset: u64,
    pub length: u64,
    /// Of the bytes as they are stored.
    pub sha256: String,
    /// Once decompressed.
    pub size: u64,
}

impl Index {
    pub fn program(&self, program: Program, minor: Minor) -> Option<&Packed> {
        let minor = program.is_kubernetes().then_some(minor);
        self.programs.iter().find(|packed| packed.name == program.name() && packed.minor == minor)
    }

    pub fn minors(&self) -> Vec<Minor> {
        Vec::from_iter(self.programs.iter().filter_map(|packed| packed.minor).collect::<BTreeSet<_>>())
    }

    pub fn blobs(&self) -> impl Iterator<Item = (&str, &Blob)> {
        let files = self.programs.iter().flat_map(|packed| &packed.files).map(|file| (file.name.as_str(), &file.blob));
        files.chain(self.images.iter().map(|image| ("an image", &image.blob))).chain([("the licences", &self.licences)])
    }

    /// Whether no name leads out of its directory, and no blob out of the first `length` bytes.
    pub(super) fn is_sound(&self, length: u64) -> bool {
        let is_name = |name: &String| {
            !name.is_empty()
                && !name.starts_with('.')
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._+-".contains(&byte))
        };
        let has_names = |packed: &Packed| {
            let files = packed.files.iter().flat_map(|file| [&file.folder, &file.name]);
            files.chain([&packed.name, &packed.version]).chain(&packed.loader).all(is_name)
        };
        let fits = |blob: &Blob| blob.offset.checked_add(blob.length).is_some_and(|end| end <= length);
        self.programs.iter().all(has_names) && self.blobs().all(|(_, blob)| fits(blob))
    }
}

impl Packed {
    /// The same in every bundle that holds the same files, so an upgrade unpacks only what it changes.
    pub(super) fn entry_name(&self) -> String {
        let contents: String = self.files.iter().flat_map(|file| [file.name.as_str(), &file.blob.sha256]).collect();
        format!("{}-{}-{}", self.name, id(&contents), self.version)
    }
}

pub(super) fn id(text: &str) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..ID_LENGTH / 2])
}
