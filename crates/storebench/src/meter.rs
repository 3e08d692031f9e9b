//! What a load cost the store and its database.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use crate::peers::Running;
use crate::process::{cpu_seconds, family, own_cpu_seconds, total};
use crate::report::{Column, Figures};
use crate::work::Done;

/// Runs `work`, and records a profile of the servers in `profile` if there is one.
pub async fn measure(
    store: &Running,
    profile: Option<&Path>,
    work: impl Future<Output = Result<Done>>,
) -> Result<Figures> {
    let servers = store.server_ids();
    let database: Vec<_> = store.database.iter().map(|server| server.process.id()).collect();
    let everyone = || family(&[&servers[..], &database].concat());
    let used = || {
        let pids = everyone();
        [cpu_seconds(&pids), cpu_seconds(&family(&database)), total(&pids, "io", "write_bytes:"), own_cpu_seconds()]
    };
    // What others left unwritten must not land in this run's syncs.
    rustix::fs::syncfs(File::open(&store.dir)?)?;
    let events = "syscalls:sys_enter_fsync,syscalls:sys_enter_fdatasync";
    // Attaching fails if a thread ends at that moment.
    let syncs = (0..3).find_map(|_| Perf::attach(&["stat", "-x,", "-e", events], &everyone()));
    let record = |file: &Path| Perf::attach(&["record", "-g", "-o", file.to_str()?], &servers);
    let recording = profile.map(|file| record(file).context("`perf record` does not work here")).transpose()?;

    let (before, began) = (used(), Instant::now());
    let mut done = work.await?;
    let (elapsed, after) = (began.elapsed(), used());
    let syncs = syncs.and_then(Perf::finish).and_then(|counts| sum_counts(&counts));
    recording.and_then(Perf::finish);

    let [cpu, database_cpu, written, client] = std::array::from_fn(|index| after[index] - before[index]);
    let operations = done.operations as f64;
    done.waits.sort_unstable();
    let mut figures = Figures::from([
        (Column::Rate, done.rate),
        (Column::Median, percentile(&done.waits, 50)),
        (Column::P99, percentile(&done.waits, 99)),
        (Column::Longest, percentile(&done.waits, 100)),
        (Column::Failed, done.failed as f64),
        (Column::Missed, done.missed_events as f64),
        (Column::Cpu, cpu * 1e6 / operations),
        (Column::Written, written / 1024.0 / operations),
        (Column::Memory, resident_mib(store)),
        (Column::Client, client * 100.0 / elapsed.as_secs_f64()),
    ]);
    figures.extend(syncs.map(|syncs| (Column::Syncs, syncs / operations)));
    if !database.is_empty() {
        figures.insert(Column::DatabaseCpu, database_cpu * 1e6 / operations);
        // Resident sizes would count PostgreSQL's shared buffers once for each connection.
        figures.insert(Column::DatabaseMemory, total(&family(&database), "smaps_rollup", "Pss:") / 1024.0);
    }
    Ok(figures)
}

pub fn resident_mib(store: &Running) -> f64 {
    total(&store.server_ids(), "status", "VmRSS:") / 1024.0
}

/// In milliseconds, by nearest rank.
fn percentile(sorted: &[Duration], percent: usize) -> f64 {
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).map_or(f64::NAN, |wait| wait.as_secs_f64() * 1e3)
}

fn sum_counts(report: &str) -> Option<f64> {
    let counts = report.lines().filter(|line| line.contains("syscalls:")).filter_map(|line| line.split(',').next());
    // perf says "not counted" of processes that never ran.
    counts.map(|count| if count == "<not counted>" { Some(0.0) } else { count.parse::<f64>().ok() }).sum()
}

/// perf follows other processes for as long as its own command runs, which here waits for its input to close.
struct Perf(Child);

impl Perf {
    fn attach(arguments: &[&str], pids: &[u32]) -> Option<Self> {
        let pids = pids.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
        let mut command = Command::new("perf");
        command.args(arguments).args(["-p", &pids, "--", "sh", "-c", "echo; exec cat"]).env("LC_ALL", "C");
        let mut perf = Self(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().ok()?);
        if perf.0.stdout.as_mut()?.read_exact(&mut [0]).is_ok() {
            return Some(perf);
        }
        perf.finish();
        None
    }

    fn finish(self) -> Option<String> {
        let output = self.0.wait_with_output().ok().filter(|output| output.status.success())?;
        String::from_utf8(output.stderr).ok()
    }
}
