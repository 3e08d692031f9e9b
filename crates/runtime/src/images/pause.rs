//! The built-in pause image: one static program, in an archive whose bytes depend on nothing else.

use std::io;
use std::sync::LazyLock;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

/// The tag follows the program, so that a present name means a current image. No registry has it.
pub fn name() -> &'static str {
    static NAME: LazyLock<String> = LazyLock::new(|| format!("localhost/coracle/pause:{}", &sha256(PROGRAM)[..12]));
    &NAME
}

/// In the format of `docker save`.
pub fn archive() -> io::Result<Vec<u8>> {
    let layer = tar_of(&[("pause", PROGRAM)])?;
    let config = json!({
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": {"Entrypoint": ["/pause"], "User": "65535:65535"},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name()], "Layers": ["layer.tar"]}]);
    tar_of(&[
        ("manifest.json", manifest.to_string().as_bytes()),
        ("config.json", config.to_string().as_bytes()),
        ("layer.tar", &layer),
    ])
}

fn tar_of(files: &[(&str, &[u8])]) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    for &(name, content) in files {
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o755);
        header.set_uid(0);
        header.set_gid(0);
        header.set_mtime(0);
        tar.append_data(&mut header, name, content)?;
    }
    tar.into_inner()
}

fn sha256(bytes: &[u8]) -> String {
    hex::encode(digest(&SHA256, bytes))
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::process::Command;
    use std::time::{Duration, Instant};

    use rustix::process::{Pid, Signal, kill_process};

    use super::*;

    fn entry(archive: &[u8], name: &str) -> Vec<u8> {
        let mut archive = tar::Archive::new(archive);
        let mut entries = archive.entries().unwrap().map(Result::unwrap);
        let mut content = Vec::new();
        entries.find(|entry| *entry.path_bytes() == *name.as_bytes()).unwrap().read_to_end(&mut content).unwrap();
        content
    }

    fn wait_until(what: &str, holds: impl Fn() -> bool) {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !holds() {
            assert!(Instant::now() < deadline, "timed out waiting until {what}");
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    #[test]
    fn the_archive_holds_the_program_under_the_digest_it_states() {
        let archive = archive().unwrap();
        let layer = entry(&archive, "layer.tar");
        let config: serde_json::Value = serde_json::from_slice(&entry(&archive, "config.json")).unwrap();
        assert_eq!(config["rootfs"]["diff_ids"][0], format!("sha256:{}", sha256(&layer)));
        assert_eq!(entry(&layer, "pause"), PROGRAM);
    }

    #[test]
    fn the_program_needs_no_loader() {
        const PT_INTERP: [u8; 4] = 3u32.to_le_bytes();
        let table = u64::from_le_bytes(PROGRAM[32..40].try_into().unwrap()) as usize;
        let count = usize::from(u16::from_le_bytes([PROGRAM[56], PROGRAM[57]]));
        assert!(count > 0 && PROGRAM[table..].chunks(56).take(count).all(|header| header[..4] != PT_INTERP));
    }

    #[test]
    fn the_program_reaps_children_and_exits_cleanly_when_told_to() {
        for signal in [Signal::TERM, Signal::INT] {
            // The shell leaves a child behind and then becomes the program.
            let script = ["-c", "sleep 600 & echo $!; exec \"$0\"", concat!(env!("OUT_DIR"), "/pause")];
            let mut pause = Command::new("sh").args(script).stdout(std::process::Stdio::piped()).spawn().unwrap();
            let mut line = String::new();
            io::BufRead::read_line(&mut io::BufReader::new(pause.stdout.take().unwrap()), &mut line).unwrap();
            let orphan: i32 = line.trim().parse().unwrap();
            let stat = format!("/proc/{}/stat", pause.id());
            wait_until("it runs", || std::fs::read_to_string(&stat).unwrap().contains("(pause) S"));

            kill_process(Pid::from_raw(orphan).unwrap(), Signal::KILL).unwrap();
            wait_until("the orphan is reaped", || !std::path::Path::new(&format!("/proc/{orphan}")).exists());
            kill_process(Pid::from_child(&pause), signal).unwrap();
            assert_eq!(pause.wait().unwrap().code(), Some(0));
        }
    }
}
