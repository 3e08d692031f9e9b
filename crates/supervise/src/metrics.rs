//! The board, as metrics.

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
