//! Feeds one archive to `ctr`, decompressed on the way.

use std::collections::BTreeSet;
use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;

use super::Images;
use crate::{CONTAINERD_NAMESPACE, CONTAINERD_SOCKET};

const ENDINGS: [&str; 10] =
    [".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst", ".tar.bz2", ".tbz", ".tbz2", ".tar.lz4", ".txt"];
/// 1 GiB, for archives made with `zstd --long=30`. Memory is taken only as an archive asks for it.
const MAX_ZSTD_WINDOW_LOG: u32 = 30;

pub fn check_kind(path: &Path, file: &Metadata) -> Result<(), String> {
    let name = path.to_string_lossy().to_ascii_lowercase();
    if !file.is_file() {
        Err("it is not a file; put archives directly in the images directory".to_owned())
    } else if !ENDINGS.iter().any(|ending| name.ends_with(ending)) {
        Err(format!("only {} files are imported; convert or remove it", ENDINGS.join(", ")))
    } else {
        Ok(())
    }
}

/// The first bytes decide, since browsers and people decompress files without renaming them.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
    Ok(match file.fill_buf()? {
        [] => return Err(io::Error::other("the file is empty")),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [b'B', b'Z', b'h', b'1'..=b'9', 0x31, 0x41, ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(file)),
        // The second is the legacy format of `lz4 -l`.
        [0x04, 0x22, 0x4d, 0x18, ..] | [0x02, 0x21, 0x4c, 0x18, ..] => {
            Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(file)))
        }
        // A frame, or a skippable one as parallel compressors write first.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG)?;
            Box::new(decoder)
        }
        _ => Box::new(file),
    })
}

/// The decoder reports an end after each frame.
struct Lz4Frames(lz4_flex::frame::FrameDecoder<BufReader<File>>);

impl Read for Lz4Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
        }
    }
}

/// Gives an image a further name.
pub async fn tag(images: &Images, name: &str, further: &str) -> Result<(), String> {
    let mut ctr = Command::new(&images.ctr);
    ctr.args(["--address", CONTAINERD_SOCKET, "--namespace", CONTAINERD_NAMESPACE, "images", "tag", "--force", "--"]);
    let output = ctr.args([name, further]).kill_on_drop(true).output().await.map_err(|cause| cause.to_string())?;
    let complaint = || format!("cannot name it {further}: {}", String::from_utf8_lossy(&output.stderr).trim());
    output.status.success().then_some(()).ok_or_else(complaint)
}

/// The names of the imported images, or why there are none.
pub async fn run(
    images: &Images,
    open: impl FnOnce() -> io::Result<Box<dyn Read>> + Send + 'static,
) -> Result<BTreeSet<String>, String> {
    let cannot_run = |cause| format!("cannot run {}: {cause}", images.ctr.display());
    let (input, mut feed) = io::pipe().map_err(cannot_run)?;
    // The command holds the pipe's reading end, so it must not outlive this statement.
    let ctr = Command::new(&images.ctr)
        .args(["--address", CONTAINERD_SOCKET, "--namespace", CONTAINERD_NAMESPACE, "images", "import"])
        .args(["--snapshotter", images.snapshotter.as_str(), "-"])
        .stdin(input)
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .kill_on_drop(true)
        .spawn()
        .map_err(cannot_run)?;
    let feeding = tokio::task::spawn_blocking(move || io::copy(&mut open()?, &mut feed));
    let output = ctr.wait_with_output().await.map_err(cannot_run)?;

    match feeding.await.map_err(io::Error::from).flatten() {
        // ctr stops reading at the archive's end mark, or at a fault that it reports itself.
        Err(cause) if cause.kind() != ErrorKind::BrokenPipe => return Err(format!("{cause}; copy it again")),
        _ => {}
    }
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        let complaint = complaint.trim().lines().next_back().map_or_else(|| output.status.to_string(), str::to_owned);
        return Err(format!("{complaint}; it must be a whole image archive for this machine, as `docker save` writes"));
    }
    let names = imported_names(&String::from_utf8_lossy(&output.stdout));
    if names.is_empty() {
        return Err("it holds no named image; save the image by its name and tag, not by its id".to_owned());
    }
    Ok(names)
}

fn imported_names(output: &str) -> BTreeSet<String> {
    output.lines().filter_map(|line| Some(line.strip_prefix("unpacking ")?.split_once(" (")?.0.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::io::Write;

    use super::*;

    const CONTENT: &[u8] = b"the bytes of a tar file";

    fn read(bytes: &[u8]) -> io::Result<Vec<u8>> {
        let file = tempfile::NamedTempFile::new()?;
        fs::write(&file, bytes)?;
        let mut content = Vec::new();
        open(file.path())?.read_to_end(&mut content)?;
        Ok(content)
    }

    fn compressed() -> [Vec<u8>; 4] {
        let (mut bzip2, mut lz4) = (Vec::new(), lz4_flex::frame::FrameEncoder::new(Vec::new()));
        bzip2::read::BzEncoder::new(CONTENT, bzip2::Compression::fast()).read_to_end(&mut bzip2).unwrap();
        lz4.write_all(CONTENT).unwrap();
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        gzip.write_all(CONTENT).unwrap();
        [gzip.finish().unwrap(), zstd::encode_all(CONTENT, 1).unwrap(), bzip2, lz4.finish().unwrap()]
    }

    #[test]
    fn content_and_not_the_name_decides_the_compression() {
        assert_eq!(read(CONTENT).unwrap(), CONTENT);
        for bytes in compressed() {
            assert_eq!(read(&bytes.repeat(2)).unwrap(), CONTENT.repeat(2));
        }
    }

    #[test]
    fn an_empty_or_truncated_file_is_an_error() {
        assert!(read(b"").is_err());
        for bytes in compressed() {
            assert!(read(&bytes[..bytes.len() - 7]).is_err());
        }
    }

    #[test]
    fn other_files_are_refused_with_the_formats_that_work() {
        let file = tempfile::tempfile().unwrap().metadata().unwrap();
        assert_eq!(check_kind(Path::new("My Images.TAR.GZ"), &file), Ok(()));
        assert!(check_kind(Path::new("images.tar.xz"), &file).unwrap_err().contains(".tar.zst"));
    }

    #[test]
    fn every_image_that_ctr_unpacks_is_noted() {
        let output = "unpacking a.test/x:1 (sha256:01)...done\nunpacking a.test:5000/y:2 (sha256:02)...done\n";
        assert_eq!(Vec::from_iter(imported_names(output)), ["a.test/x:1", "a.test:5000/y:2"]);
    }
}
