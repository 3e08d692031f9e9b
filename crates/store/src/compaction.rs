//! Removes compacted history in short steps between commits.
//!
//! Only the compacted revision is stored. What is left to do follows from it and the log, so a restart resumes by
//! sweeping again. Rows go oldest first: a deletion must outlast the values it hides, or a crash would revive them.

use std::ops::ControlFlow::{self, Break, Continue};

use crate::backend::Writer;
use crate::change::Position;
use crate::error::Error;
use crate::state::Shared;

const CHUNKS_PER_STEP: usize = if cfg!(test) { 1 } else { 32 };
const ROWS_PER_STEP: usize = if cfg!(test) { 8 } else { 500 };

#[derive(Default)]
pub struct Sweep {
    phase: Phase,
    /// Rows that the index has dropped and the database still has. Newest first while deleting.
    garbage: Vec<Position>,
}

#[derive(Default)]
enum Phase {
    #[default]
    Idle,
    Prune(Box<[u8]>),
    Delete,
    Reclaim,
}

impl Sweep {
    pub fn restart(&mut self) {
        self.phase = Phase::Prune(Box::default());
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    /// A step that fails can be tried again.
    pub fn step(&mut self, shared: &Shared, database: &mut dyn Writer) -> Result<(), Error> {
        match &self.phase {
            Phase::Idle => {}
            Phase::Prune(from) => match self.prune(shared, from.clone()) {
                Continue(next) => self.phase = Phase::Prune(next),
                Break(()) => {
                    self.garbage.sort_unstable_by(|a, b| b.cmp(a));
                    self.phase = Phase::Delete;
                }
            },
            Phase::Delete if self.garbage.is_empty() => *self = Self { phase: Phase::Reclaim, garbage: Vec::new() },
            Phase::Delete => {
                let rest = self.garbage.len().saturating_sub(ROWS_PER_STEP);
                database.delete(&self.garbage[rest..])?;
                self.garbage.truncate(rest);
            }
            Phase::Reclaim => {
                if database.reclaim()?.is_break() {
                    self.phase = Phase::Idle;
                }
            }
        }
        Ok(())
    }

    fn prune(&mut self, shared: &Shared, from: Box<[u8]>) -> ControlFlow<(), Box<[u8]>> {
        (0..CHUNKS_PER_STEP).try_fold(from, |from, _| {
            let mut state = shared.state.write();
            let compacted = state.compacted;
            state.index.prune(&from, compacted, &mut self.garbage)
        })
    }
}
