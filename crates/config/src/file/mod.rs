//! Finds and reads the settings files.

pub mod yaml;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

pub(crate) use yaml::{Content, Entry, Node, parse};

const LARGEST_FILE: u64 = 1 << 20;
const MOST_DROP_INS: usize = 256;

/// UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is over the limit of 1 MiB; check that it is the right file"));
    }
    decode_text(&bytes)
}

/// As [`read_text`], for a file that has its own limit.
pub fn decode_text(bytes: &[u8]) -> io::Result<String> {
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    match text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        Some(at) => {
            let line = text[..at].matches('\n').count() + 1;
            Err(io::Error::other(format!("line {line} is not UTF-8 text; save the file as UTF-8")))
        }
        None => Ok(text.into_owned()),
    }
}

pub(crate) fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
}

/// The `.yaml` and `.yml` files of `directory`, in the order of their names.
pub(crate) fn drop_ins(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if is_missing(&error) => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut paths = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_ascii_lowercase();
        // macOS and Emacs leave these beside the real file, with its extension.
        let litter = name.starts_with("._") || name.starts_with(".#");
        if (name.ends_with(".yaml") || name.ends_with(".yml")) && !litter && !entry.path().is_dir() {
            paths.push(entry.path());
        }
        if paths.len() > MOST_DROP_INS {
            return Err(io::Error::other(format!("it has over {MOST_DROP_INS} files; merge some")));
        }
    }
    paths.sort();
    Ok(paths)
}

/// As a value in a settings file, which reads back as this very text.
pub fn quote(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        _ if c == ' ' || c.is_ascii_graphic() || c.is_alphanumeric() => c.to_string(),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
