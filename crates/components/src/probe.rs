//! Runs other programs, and reads versions from what they print.

use std::{io, path::Path, process::Stdio, time::Duration};

use tokio::process::Command;

/// Time enough for a package client on a slow line.
pub(crate) const CLIENT_LIMIT: Duration = Duration::from_secs(30 * 60);
/// Time enough to print a version on a small, busy machine.
pub(crate) const VERSION_LIMIT: Duration = Duration::from_secs(300);
const ERROR_LINES: usize = 6;

/// The command's standard output, or why it failed.
pub(crate) async fn run(command: &mut Command, limit: Duration) -> Result<String, String> {
    let name = Path::new(command.as_std().get_program()).file_name().unwrap_or_default().display().to_string();
    command.stdin(Stdio::null()).env("LC_ALL", "C").kill_on_drop(true);
    let finished = async {
        loop {
            match command.output().await {
                // A file just written stays open in any child that another thread has forked but not yet started.
                Err(error) if error.kind() == io::ErrorKind::ExecutableFileBusy => {
                    tokio::time::sleep(Duration::from_millis(20)).await;
                }
                outcome => return outcome,
            }
        }
    };
    let output = tokio::time::timeout(limit, finished)
        .await
        .map_err(|_| format!("{name} did not finish in {} s", limit.as_secs()))?
        .map_err(|error| format!("cannot run {name}: {error}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(if output.stderr.is_empty() { &output.stdout } else { &output.stderr });
    let lines: Vec<_> = said.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let last = &lines[lines.len().saturating_sub(ERROR_LINES)..];
    Err(format!("{name} failed ({}): {}", output.status, last.join(" / ")))
}

/// The first version of three numbers in `text`.
pub(crate) fn version_in(text: &str) -> Option<&str> {
    text.split(|c: char| !c.is_ascii_digit() && c != '.').find(|word| numbers(word).is_some_and(|n| n.len() == 3))
}

pub(crate) fn in_series(version: &str, series: &str) -> bool {
    numbers(version).zip(numbers(series)).is_some_and(|(version, series)| version.starts_with(&series))
}

pub(crate) fn at_least(version: &str, minimum: &str) -> bool {
    numbers(version).zip(numbers(minimum)).is_some_and(|(version, minimum)| version >= minimum)
}

/// False if this program does not use the machine's C library, and so cannot tell.
pub(crate) fn has_glibc(minimum: &str) -> bool {
    #[cfg(all(target_env = "gnu", not(target_feature = "crt-static")))]
    // SAFETY: it returns a constant string that ends in a zero.
    let present = unsafe { std::ffi::CStr::from_ptr(libc::gnu_get_libc_version()) }.to_str().ok();
    #[cfg(not(all(target_env = "gnu", not(target_feature = "crt-static"))))]
    let present = None;
    present.is_some_and(|present| at_least(present, minimum))
}

fn numbers(version: &str) -> Option<Vec<u32>> {
    version.split('.').map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_the_programs_print_them() {
        assert_eq!(version_in("containerd github.com/containerd/containerd 1.7.24~ds1 1.7.24~ds1-6"), Some("1.7.24"));
        assert_eq!(version_in("containerd-shim-runc-v2:\n  Version:  1.7.24~ds1"), Some("1.7.24"));
        assert_eq!(version_in("nftables v1.0.6 (Lester Gooch #5)"), Some("1.0.6"));
        assert_eq!(version_in("version unknown"), None);
    }

    #[test]
    fn versions_compare_as_numbers() {
        assert!(in_series("1.7.24", "1.7") && !in_series("1.70.1", "1.7") && !in_series("1.34.30", "1.34.3"));
        assert!(at_least("1.0.10", "1.0.2") && at_least("1.0.1", "1.0.1") && !at_least("0.9.8", "1.0.1"));
    }
}
