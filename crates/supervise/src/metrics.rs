//! The board and this process, as metrics.

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, EncodeMetric};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::ConstCounter;

use crate::{Board, ChildState};

impl Collector for Board {
    fn encode(&self, mut out: DescriptorEncoder) -> std::fmt::Result {
        let report = self.report();
        let mut running =
            out.encode_descriptor("child_running", "1 while the program runs.", None, MetricType::Gauge)?;
        for child in &report.processes {
            let runs = i64::from(child.state == ChildState::Running);
            running.encode_family(&[("name", child.name.as_str())])?.encode_gauge(&runs)?;
        }
        let help = "Starts after an exit that nobody asked for.";
        let mut restarts = out.encode_descriptor("child_restarts", help, None, MetricType::Counter)?;
        for child in &report.processes {
            let count = ConstCounter::new(u64::from(child.restarts));
            count.encode(restarts.encode_family(&[("name", child.name.as_str())])?)?;
        }
        for (name, help, count) in [
            ("waits", "Things that this node waits for; `coracle status` names them.", report.waiting.len()),
            ("warnings", "Standing warnings; `coracle status` shows them.", report.warnings.len()),
        ] {
            out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&(count as i64))?;
        }
        Ok(())
    }
}

#[derive(Debug)]
pub(crate) struct OwnProcess;

impl Collector for OwnProcess {
    fn encode(&self, mut out: DescriptorEncoder) -> std::fmt::Result {
        /// USER_HZ, the unit of times in /proc.
        const TICKS_PER_SECOND: f64 = 100.0;
        let read = |name: &str| std::fs::read_to_string(format!("/proc/self/{name}")).unwrap_or_default();
        let (status, stat) = (read("status"), read("stat"));
        let number = |label: &str| {
            status.lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse::<i64>().ok())
        };
        let open = std::fs::read_dir("/proc/self/fd").ok().map(|entries| entries.count() as i64);
        let tasks = tokio::runtime::Handle::try_current().ok().map(|it| it.metrics().num_alive_tasks() as i64);
        for (name, help, value) in [
            ("process_tasks", "Asynchronous tasks.", tasks),
            ("process_resident_memory_bytes", "Memory in use, children aside.", number("VmRSS:").map(|kib| kib << 10)),
            ("process_threads", "Threads.", number("Threads:")),
            ("process_open_fds", "Open files and connections.", open),
        ] {
            if let Some(value) = value {
                out.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&value)?;
            }
        }
        // User and system time are the 12th and 13th field after the program's name.
        let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
        let ticks: f64 = after_name.skip(11).take(2).filter_map(|field| field.parse::<f64>().ok()).sum();
        let help = "Processor time, children aside.";
        let encoder = out.encode_descriptor("process_cpu_seconds", help, None, MetricType::Counter)?;
        ConstCounter::new(ticks / TICKS_PER_SECOND).encode(encoder)
    }
}
