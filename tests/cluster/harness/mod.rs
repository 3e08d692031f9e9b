//! Drives the built `coracle` through `coracle sandbox`. Everything blocks, and panics on failure unless its name
//! starts with `try_`.

mod apps;
mod command;
mod host;
mod image;
mod limiter;
mod nets;
mod offline;
mod packages;
mod sandbox;
mod upstream;

use std::time::{Duration, Instant};

pub use apps::{assert_mentions, fake_clock, holds};
pub use command::{Background, CORACLE, Outcome, coracle, try_coracle};
pub use host::Host;
pub use image::{BUSYBOX, busybox_image, busybox_program};
pub use nets::{IdlePod, RunningPod};
pub use packages::{go_program, registry_program, unpacked};
pub use sandbox::{Lasting, Sandbox, shared};
pub use upstream::Upstream;

/// Long enough for anything quick, even on a machine that is heavily loaded.
pub const PATIENCE: Duration = Duration::from_secs(180);

/// Repeats `attempt` until it succeeds, and panics with its last complaint once `limit` has passed.
#[track_caller]
pub fn eventually<T>(what: &str, limit: Duration, mut attempt: impl FnMut() -> Result<T, String>) -> T {
    let started = Instant::now();
    loop {
        match attempt() {
            Ok(value) => return value,
            Err(complaint) if started.elapsed() > limit => panic!("waited {limit:?} for {what}: {complaint}"),
            Err(_) => {}
        }
        std::thread::sleep((started.elapsed() / 5).clamp(Duration::from_millis(20), Duration::from_secs(1)));
    }
}
