//! Takes a machine over from k3s, and gives it back.
//!
//! ```text
//! Source::find  ->  Plan::make   reads only  ->  .listing, .problems  ->  .apply  ->  finish
//!                   Undo::plan   reads only  ->  .listing, .problems  ->  .apply
//! ```

mod datastore;
pub mod etcd;
mod files;
mod forward;
pub mod kine;
mod machine;
mod numbers;
pub mod packaged;
mod plan;
mod record;
mod settings;
mod source;
mod tree;
mod undo;

use std::fmt;

use coracle_config::{Layout, ServerSettings};
pub use forward::{finish, is_copied};
pub use machine::take_turn;
pub use plan::{Plan, Request};
pub use record::unfinished;
pub use source::Source;
pub use undo::Undo;

/// Gets a line for each step.
pub type Say<'a> = &'a mut dyn FnMut(&str);

/// A server's two sides.
pub struct Site<'a> {
    pub k3s: &'a Layout,
    /// Coracle's.
    pub settings: &'a ServerSettings,
}

/// What is going to happen, for people. It holds no secret.
#[derive(Default)]
pub struct Listing {
    title: String,
    carried: Vec<String>,
    left: Vec<String>,
    notes: Vec<String>,
}

impl fmt::Display for Listing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", self.title)?;
        for (heading, lines) in
            [("Carries over", &self.carried), ("Does not carry over", &self.left), ("Mind", &self.notes)]
        {
            if !lines.is_empty() {
                writeln!(f, "\n{heading}:")?;
            }
            lines.iter().try_for_each(|line| writeln!(f, "  - {line}"))?;
        }
        Ok(())
    }
}

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(7);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
