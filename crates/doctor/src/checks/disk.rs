//! Room, inodes and the time that a sync takes, on the file systems that a node writes to.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags, StatVfsMountFlags};

use crate::examine::{Case, Notes};
use crate::{Finding, Id, Level};

const MIB: u64 = 1 << 20;
/// The kubelet evicts pods below this share.
const FULL_PERCENT: u64 = 5;
const FULL_BYTES: u64 = 100 * MIB;
/// A warning needs both: a tenth of a large disk is plenty.
const LOW_PERCENT: u64 = 10;
const LOW_BYTES: u64 = 2048 * MIB;
/// Several times what a spinning disk or an SD card takes.
const QUICK_SYNC: Duration = Duration::from_millis(100);
/// Others' work delays some syncs; only a slow disk delays all of them.
const QUICK_SYNCS_NEEDED: usize = 3;
const LONGEST_TRIAL: Duration = Duration::from_secs(15);

/// The nearest directory that exists.
fn existing(path: &Path) -> PathBuf {
    path.ancestors().find(|path| path.is_dir()).unwrap_or(Path::new("/")).to_owned()
}

#[derive(Clone, Copy)]
struct Usage {
    bytes: u64,
    free_bytes: u64,
    inodes: u64,
    free_inodes: u64,
    is_read_only: bool,
}

pub(super) fn space(case: &Case, notes: &Notes) {
    let (layout, mut seen) = (case.subject.layout(), BTreeSet::new());
    let mut places = vec![layout.root().to_owned(), layout.server_db()];
    if case.subject.runs_pods() {
        places.extend([layout.agent_containerd(), "/var/lib/kubelet".into(), "/var/log/pods".into()]);
    }
    for place in places.iter().map(|place| existing(place)) {
        if place.metadata().is_ok_and(|directory| !seen.insert(directory.dev())) {
            continue;
        }
        match rustix::fs::statvfs(&place) {
            Err(error) => notes.skipped(format!("cannot look at {}: {error}", place.display())),
            Ok(disk) => {
                let usage = Usage {
                    bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
                    free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
                    inodes: disk.f_files,
                    free_inodes: disk.f_ffree,
                    is_read_only: disk.f_flag.contains(StatVfsMountFlags::RDONLY),
                };
                notes.all(shortages(&place, usage));
            }
        }
    }
}

fn shortages(place: &Path, usage: Usage) -> Vec<Finding> {
    let (place, Usage { bytes, free_bytes, inodes, free_inodes, .. }) = (place.display(), usage);
    if usage.is_read_only {
        return vec![Id::DiskReadOnly.problem(
            format!("the file system of {place} is mounted read-only"),
            "look for disk errors with `dmesg`, then repair it and mount it writable, or choose another --data-dir",
        )];
    }
    let is_below = |free: u64, all: u64, percent: u64| u128::from(free) * 100 < u128::from(all) * u128::from(percent);
    let mut findings = Vec::new();
    // Some file systems count neither, and say zero.
    let is_full = is_below(free_bytes, bytes, FULL_PERCENT) || bytes > 0 && free_bytes < FULL_BYTES;
    if is_full || is_below(free_bytes, bytes, LOW_PERCENT) && free_bytes < LOW_BYTES {
        findings.push(Id::DiskFull.at(
            if is_full { Level::Problem } else { Level::Warning },
            format!("the file system of {place} has {} MiB free of {}", free_bytes / MIB, bytes / MIB),
            format!("see what fills it with `du -xh -d2 {place}`, and free some or grow it; below {FULL_PERCENT}% pods are evicted"),
        ));
    }
    if is_below(free_inodes, inodes, FULL_PERCENT) {
        findings.push(Id::DiskInodes.problem(
            format!("the file system of {place} has {free_inodes} inodes free of {inodes}"),
            format!(
                "find the many small files with `du -x --inodes -d3 {place}`, and remove those that are not needed"
            ),
        ));
    }
    findings
}

pub(super) fn speed(case: &Case, notes: &Notes) {
    let layout = case.subject.layout();
    let place = existing(&if case.subject.server().is_some() { layout.server_db() } else { layout.agent() });
    let (trial, (sender, syncs)) = (LONGEST_TRIAL.min(case.options.limit / 2), mpsc::channel());
    let directory = place.clone();
    // Left behind if the disk holds it.
    std::thread::spawn(move || {
        if let Err(error) = time_syncs(&directory, |took| sender.send(Ok(took)).is_ok()) {
            let _ = sender.send(Err(error));
        }
    });
    let (deadline, mut times) = (Instant::now() + trial, Vec::new());
    while !is_quick(&times) {
        match syncs.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(Ok(took)) => times.push(took),
            Ok(Err(error)) if error.kind() == io::ErrorKind::PermissionDenied => return notes.needs_root(),
            Ok(Err(error)) => return notes.skipped(format!("cannot write to {}: {error}", place.display())),
            Err(_) => return notes.found(slowness(&place, times, trial)),
        }
    }
}

/// The file has no name, so nothing is left whatever becomes of this process.
fn time_syncs(directory: &Path, tell: impl Fn(Duration) -> bool) -> io::Result<()> {
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(directory, flags, Mode::RUSR | Mode::WUSR)?);
    loop {
        let (began, queued) = (Instant::now(), time_without_a_processor());
        file.write_all_at(&[0x55; 4096], 0)?;
        file.sync_data()?;
        if !tell(began.elapsed().saturating_sub(time_without_a_processor().saturating_sub(queued))) {
            return Ok(());
        }
    }
}

/// How long this thread has been ready to run and not running, which is no fault of the disk's.
fn time_without_a_processor() -> Duration {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    Duration::from_nanos(figures.split(' ').nth(1).and_then(|figure| figure.parse().ok()).unwrap_or(0))
}

fn is_quick(times: &[Duration]) -> bool {
    times.iter().filter(|&&took| took <= QUICK_SYNC).count() >= QUICK_SYNCS_NEEDED
}

fn slowness(place: &Path, mut times: Vec<Duration>, trial: Duration) -> Finding {
    let place = place.display();
    times.sort();
    match times.get(times.len() / 2) {
        None => Id::DiskStalled.problem(
            format!("a write of 4 KiB to {place} did not end within {} s", trial.as_secs()),
            "look for disk errors with `dmesg`, and for a frozen file system or a dead network mount",
        ),
        Some(median) => Id::DiskSlow.problem(
            format!("{} syncs of 4 KiB to {place} took {} ms in the median", times.len(), median.as_millis()),
            "move --data-dir to a faster disk, or stop what else writes to this one; every change waits for a sync",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_few_quick_syncs_among_slow_ones_show_a_busy_disk_and_not_a_slow_one() {
        let times = |all: &[u64]| all.iter().copied().map(Duration::from_millis).collect::<Vec<_>>();
        assert!(is_quick(&times(&[4000, 3, 900, 700, 12, 2500, 40])));
        assert!(!is_quick(&times(&[2, 300, 310, 290, 305])));
    }

    #[test]
    fn room_is_judged_by_share_and_by_size() {
        let levels = |bytes: u64, free: u64| {
            let usage =
                Usage { bytes: bytes * MIB, free_bytes: free * MIB, inodes: 0, free_inodes: 0, is_read_only: false };
            shortages(Path::new("/"), usage).iter().map(|finding| finding.level).collect::<Vec<_>>()
        };
        assert_eq!(levels(1_000_000, 80_000), []);
        assert_eq!(levels(1_000_000, 40_000), [Level::Problem]);
        assert_eq!(levels(16_000, 1_200), [Level::Warning]);
        assert_eq!(levels(200, 90), [Level::Problem]);
        assert_eq!(levels(0, 0), []);
    }
}
