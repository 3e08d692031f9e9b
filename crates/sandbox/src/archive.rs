//! Checks that an image archive is whole, since containerd accepts some that are not.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, ensure};

const GZIP: &[u8] = &[0x1f, 0x8b];
const ZSTD: &[u8] = &[0x28, 0xb5, 0x2f, 0xfd];
const BLOCK: u64 = 512;

/// Gives the archive as a plain tar that can be read many times. One that is compressed or comes through a pipe is
/// unpacked to a nameless file in `scratch`.
pub fn open_whole(path: &Path, scratch: &Path) -> Result<File> {
    let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let kind = file.metadata()?.file_type();
    ensure!(!kind.is_dir(), "{} is a directory; give an image archive, as made by `docker save`", path.display());
    let not_whole = || format!("{} is truncated or is not an image archive; save the image again", path.display());
    let mut input = BufReader::new(&file);
    let start = input.fill_buf().with_context(|| format!("cannot read {}", path.display()))?;
    let tar = if start.starts_with(GZIP) {
        spool(flate2::bufread::MultiGzDecoder::new(input), scratch, not_whole)?
    } else if start.starts_with(ZSTD) {
        spool(zstd::Decoder::with_buffer(input)?, scratch, not_whole)?
    } else if kind.is_file() {
        file
    } else {
        spool(input, scratch, not_whole)?
    };
    check(&tar).with_context(not_whole)?;
    Ok(tar)
}

fn spool(mut input: impl Read, scratch: &Path, not_whole: impl Fn() -> String) -> Result<File> {
    let mut copy = tempfile::tempfile_in(scratch)?;
    match io::copy(&mut input, &mut copy) {
        Ok(_) => Ok(copy),
        Err(error) if error.kind() == io::ErrorKind::StorageFull => {
            Err(error).with_context(|| format!("cannot unpack the archive in {}", scratch.display()))
        }
        Err(error) => Err(error).with_context(not_whole),
    }
}

fn check(mut file: &File) -> Result<()> {
    let length = file.metadata()?.len();
    file.rewind()?;
    let (mut end, mut has_manifest) = (0, false);
    for entry in tar::Archive::new(file).entries_with_seek()? {
        // The reader's own message would quote the bytes that it took for a header.
        let entry = entry.ok().context("a tar header is cut short or not valid")?;
        let name = entry.path()?;
        end = entry.raw_file_position().saturating_add(entry.size());
        ensure!(end <= length, "it ends in the middle of {name:?}");
        has_manifest |= matches!(name.to_string_lossy().trim_start_matches("./"), "manifest.json" | "index.json");
    }
    ensure!(end.next_multiple_of(BLOCK) + BLOCK <= length, "its end marker is missing");
    ensure!(has_manifest, "it has neither manifest.json nor index.json");
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn tar_of(names: &[&str]) -> Vec<u8> {
        let mut builder = tar::Builder::new(Vec::new());
        for name in names {
            let mut header = tar::Header::new_gnu();
            header.set_size(700);
            builder.append_data(&mut header, name, [7; 700].as_slice()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    fn open(bytes: &[u8]) -> Result<Vec<u8>> {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        std::fs::write(&path, bytes).unwrap();
        let (mut file, mut content) = (open_whole(&path, directory.path())?, Vec::new());
        file.rewind().unwrap();
        file.read_to_end(&mut content).unwrap();
        Ok(content)
    }

    #[test]
    fn a_whole_archive_opens_and_one_cut_anywhere_is_refused() {
        let plain = tar_of(&["manifest.json", "layer.tar"]);
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(&plain).unwrap();
        let zstd = zstd::encode_all(plain.as_slice(), 1).unwrap();
        // The second of a tar's two closing blocks is optional.
        for (bytes, spare, step) in [(plain.clone(), 512, 64), (gzip.finish().unwrap(), 0, 1), (zstd, 0, 1)] {
            assert_eq!(open(&bytes).unwrap(), plain);
            for length in (0..bytes.len() - spare).step_by(step) {
                assert!(open(&bytes[..length]).unwrap_err().to_string().contains("truncated"), "at {length}");
            }
        }
    }

    #[test]
    fn a_tar_of_something_else_is_refused() {
        assert!(format!("{:#}", open(&tar_of(&["notes.txt"])).unwrap_err()).contains("neither manifest.json"));
    }
}
