//! Medians over the rounds, and ratios beside their targets.

use std::collections::BTreeMap;

use crate::peers::Peer;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Column {
    Rate,
    Median,
    P99,
    Longest,
    Failed,
    Missed,
    Cpu,
    DatabaseCpu,
    Syncs,
    Written,
    Memory,
    DatabaseMemory,
    Client,
}

impl Column {
    fn title(self) -> &'static str {
        match self {
            Self::Rate => "op/s",
            Self::Median => "p50 ms",
            Self::P99 => "p99 ms",
            Self::Longest => "max ms",
            Self::Failed => "failed",
            Self::Missed => "missed",
            Self::Cpu => "CPU µs/op",
            Self::DatabaseCpu => "db's part",
            Self::Syncs => "syncs/op",
            Self::Written => "KiB/op",
            Self::Memory => "MiB",
            Self::DatabaseMemory => "db MiB",
            Self::Client => "client %",
        }
    }
}

pub type Figures = BTreeMap<Column, f64>;

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Below(f64),
}

struct Row {
    work: String,
    peer: Peer,
    rounds: Vec<Figures>,
}

impl Row {
    /// The median of the rounds, except that no round's fault or longest wait is hidden.
    fn figure(&self, column: Column) -> Option<f64> {
        let values: Vec<_> = self.rounds.iter().filter_map(|figures| figures.get(&column).copied()).collect();
        match column {
            Column::Failed | Column::Missed => values.into_iter().reduce(|sum, value| sum + value),
            Column::Longest => values.into_iter().reduce(f64::max),
            _ => median(values),
        }
    }
}

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
}

impl Report {
    pub fn add(&mut self, work: &str, peer: Peer, figures: Figures) {
        let shown = [Column::Rate, Column::P99]
            .map(|column| Some(format!("{} {}", short(*figures.get(&column)?), column.title())));
        if let [Some(rate), Some(wait)] = shown {
            eprintln!("  {work}, {}: {rate}, {wait}", peer.name());
        }
        match self.rows.iter_mut().find(|row| row.work == work && row.peer == peer) {
            Some(row) => row.rounds.push(figures),
            None => self.rows.push(Row { work: work.to_owned(), peer, rounds: vec![figures] }),
        }
    }

    pub fn figure(&self, work: &str, peer: Peer, column: Column) -> Option<f64> {
        self.rows.iter().find(|row| row.work == work && row.peer == peer)?.figure(column)
    }

    /// Coracle's failed writes and missed events.
    pub fn faults(&self) -> f64 {
        let ours = self.rows.iter().filter(|row| row.peer == Peer::Coracle);
        ours.flat_map(|row| [row.figure(Column::Failed), row.figure(Column::Missed)]).flatten().fold(0.0, |a, b| a + b)
    }

    pub fn print(&self, title: &str) {
        let mut columns: Vec<_> = self.rows.iter().flat_map(|row| &row.rounds).flat_map(Figures::keys).collect();
        columns.sort();
        columns.dedup();
        let line = |work: &str, peer: &str, cell: &dyn Fn(Column) -> String| {
            let cells =
                columns.iter().map(|&&column| format!(" {:>1$}", cell(column), column.title().chars().count().max(7)));
            println!("{work:<26} {peer:<7}{}", cells.collect::<String>());
        };
        println!("\n{title}");
        line("", "", &|column| column.title().to_owned());
        let mut rows: Vec<_> = self.rows.iter().collect();
        rows.sort_by_key(|row| self.rows.iter().position(|first| first.work == row.work));
        for row in rows {
            line(&row.work, row.peer.name(), &|column| row.figure(column).map_or("-".to_owned(), short));
        }
    }

    /// Prints Coracle's figure over the peer's, if both ran.
    pub fn compare(&self, work: &str, column: Column, peer: Peer, target: Target) {
        if let (Some(ours), Some(theirs)) = (self.figure(work, Peer::Coracle, column), self.figure(work, peer, column))
        {
            judge_ratio(&format!("{work}, {} over {}'s", column.title(), peer.name()), ours, theirs, target);
        }
    }
}

pub fn judge_ratio(what: &str, over: f64, under: f64, target: Target) {
    judge(&format!("{what} ({} / {})", short(over), short(under)), over / under, target);
}

pub fn judge(what: &str, value: f64, target: Target) {
    let (words, bound, met) = match target {
        Target::AtLeast(bound) => ("at least", bound, value >= bound),
        Target::AtMost(bound) => ("at most", bound, value <= bound),
        Target::Below(bound) => ("below", bound, value < bound),
    };
    println!("{:<6} {what}: {}, target {words} {bound}", if met { "met" } else { "MISSED" }, short(value));
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

/// About three significant digits.
pub fn short(value: f64) -> String {
    let decimals =
        if value.fract() == 0.0 { 0 } else { [1.0, 10.0, 100.0].iter().filter(|step| value < **step).count() };
    format!("{value:.decimals$}")
}
