//! The client behind bench/store: one thread that loads Coracle, etcd and kine alike. Not part of the product.

mod client;
mod meter;
mod objects;
mod parts;
mod peers;
mod process;
mod report;
mod settings;
mod watchers;
mod wire;
mod work;

use anyhow::{Context, Result, ensure};

use crate::parts::Part;
use crate::peers::Engine;
use crate::report::Report;
use crate::settings::Settings;

const PARTS: [&str; 7] = ["writes", "latency", "list", "postgres", "mariadb", "million", "compact"];

fn main() -> Result<()> {
    let mut names: Vec<String> = std::env::args().skip(1).collect();
    for name in &names {
        ensure!(PARTS.contains(&name.as_str()), "there is no part {name:?}; use {}", PARTS.join(", "));
    }
    if names.is_empty() {
        names = PARTS.map(String::from).into();
    }
    let settings = Settings::from_env()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let mut failures = 0;
    for name in &names {
        // One broken part does not cost the figures of the others.
        if let Err(error) = tokio::task::LocalSet::new().block_on(&runtime, run(name, &settings)) {
            eprintln!("{error:#}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} parts failed", names.len());
    Ok(())
}

async fn run(name: &str, settings: &Settings) -> Result<()> {
    let mut part = Part { name, settings, report: Report::default() };
    let outcome = match name {
        "writes" => part.writes().await,
        "latency" => part.latency().await,
        "list" => part.list().await,
        "postgres" => part.shared(Engine::Postgres).await,
        "mariadb" => part.shared(Engine::Mariadb).await,
        "million" => part.million().await,
        _ => part.compact().await,
    };
    outcome.context(name.to_owned())?;
    ensure!(part.report.faults() == 0.0, "{name}: Coracle failed writes or missed events");
    Ok(())
}
