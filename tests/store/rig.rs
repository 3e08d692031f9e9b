//! Databases, stores and upstream programs for the tests to run.

mod database;
mod kine;
mod process;
mod served;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use coracle_components::{Program, Quiet, Request};
pub use database::{Database, Engine};
pub use kine::kine_program;
pub use process::{Port, Process, scratch};
pub use served::{Served, channel};

/// Long enough for a heavily loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// What CORACLE_TEST_SCALE multiplies a test's rounds by.
pub fn scale() -> u64 {
    std::env::var("CORACLE_TEST_SCALE").map_or(1, |given| given.parse().expect("CORACLE_TEST_SCALE is a number"))
}

/// Asks until there is an answer.
#[track_caller]
pub fn eventually<T>(what: &str, mut ask: impl FnMut() -> Option<T>) -> T {
    let (started, mut pause) = (Instant::now(), Duration::from_millis(5));
    loop {
        if let Some(answer) = ask() {
            return answer;
        }
        assert!(started.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

/// The pinned upstream program of that name, fetched if it is missing.
pub fn program(name: &str) -> PathBuf {
    let program = *Program::ALL.iter().find(|program| program.name() == name).expect("a pinned program");
    let components_dir = std::env::var_os("CORACLE_COMPONENTS_DIR").map(PathBuf::from);
    let request = Request { programs: vec![program], components_dir, ..Request::default() };
    // A thread of its own, as the caller may be inside a runtime.
    let resolving = std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(coracle_components::resolve(&request, &Quiet)).unwrap().path(program)
    });
    resolving.join().unwrap()
}
