//! A container image that needs no registry.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tar::{Builder, EntryType, Header};

use super::command::{finish, must};

pub const BUSYBOX: &str = "test.local/busybox:1";

/// Debian's static busybox, installed if need be. Hosts see it at the same path.
pub fn busybox_program() -> &'static str {
    static PROGRAM: LazyLock<&str> = LazyLock::new(|| {
        let program = "/bin/busybox";
        let is_dynamic = finish(Command::new("ldd").arg(program), b"").is_ok();
        if is_dynamic || !Path::new(program).exists() {
            must(finish(
                Command::new("sh").args(["-c", "apt-get update -qq && apt-get install -qy busybox-static"]),
                b"",
            ));
        }
        program
    });
    &PROGRAM
}

/// The path of an archive that holds [`BUSYBOX`].
pub fn busybox_image() -> &'static Path {
    static ARCHIVE: LazyLock<PathBuf> = LazyLock::new(|| build().expect("the busybox image"));
    &ARCHIVE
}

fn build() -> io::Result<PathBuf> {
    let layer = layer()?;
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Cmd": ["sh"], "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", hex::encode(digest(&SHA256, &layer)))]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [BUSYBOX], "Layers": ["layer.tar"]}]);
    let mut archive = Builder::new(Vec::new());
    let files = [("manifest.json", manifest.to_string().into()), ("config.json", config.to_string().into())];
    for (name, content) in files.into_iter().chain([("layer.tar", layer)]) {
        archive.append_data(&mut header(EntryType::Regular, 0o644, content.len()), name, content.as_slice())?;
    }
    // Renamed into place, since another run may be reading it.
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let mut draft = tempfile::NamedTempFile::new_in(directory)?;
    draft.write_all(&archive.into_inner()?)?;
    let path = directory.join("busybox.tar");
    draft.persist(&path)?;
    Ok(path)
}

fn layer() -> io::Result<Vec<u8>> {
    let mut layer = Builder::new(Vec::new());
    for (name, mode) in [("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        layer.append_data(&mut header(EntryType::Directory, mode, 0), name, io::empty())?;
    }
    let program = std::fs::read(busybox_program())?;
    layer.append_data(&mut header(EntryType::Regular, 0o755, program.len()), "bin/busybox", program.as_slice())?;
    let applets = must(finish(Command::new(busybox_program()).arg("--list"), b""));
    for applet in applets.lines().filter(|&applet| applet != "busybox") {
        layer.append_link(&mut header(EntryType::Symlink, 0o777, 0), format!("bin/{applet}"), "busybox")?;
    }
    layer.into_inner()
}

fn header(kind: EntryType, mode: u32, size: usize) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(size as u64);
    header
}
