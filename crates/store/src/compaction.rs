//! Removes compacted history in short steps between commits.
//!
//! Only the compacted revision is stored. What is left to do follows from it and the log, so a restart resumes by
//! sweeping again. Rows go oldest first: a deletion must outlast the values it hides, or a crash would revive them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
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
    /// Rows that the index has dropped and the database still has. A heap, as sorting them is no short step.
    garbage: BinaryHeap<Reverse<Position>>,
    /// Another compaction came meanwhile. Starting over at each might never get to deleting.
    again: bool,
    /// How often the step has been halved to fit on a full disk.
    halvings: u32,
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
        self.again = matches!(self.phase, Phase::Prune(_) | Phase::Delete);
        if !self.again {
            self.phase = Phase::Prune(Box::default());
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Idle)
    }

    /// Rows known to be garbage that the database still has.
    pub fn unswept(&self) -> usize {
        self.garbage.len()
    }

    /// A step that fails can be tried again.
    pub fn step(&mut self, shared: &Shared, database: &mut dyn Writer) -> Result<(), Error> {
        match &self.phase {
            Phase::Idle => {}
            Phase::Prune(from) => match self.prune(shared, from.clone()) {
                Continue(next) => self.phase = Phase::Prune(next),
                Break(()) => self.phase = Phase::Delete,
            },
            Phase::Delete if self.garbage.is_empty() => {
                let phase = if self.again { Phase::Prune(Box::default()) } else { Phase::Reclaim };
                *self = Self { phase, ..Self::default() };
            }
            Phase::Delete => self.delete(database)?,
            Phase::Reclaim => {
                if database.reclaim()?.is_break() {
                    self.phase = Phase::Idle;
                }
            }
        }
        Ok(())
    }

    fn delete(&mut self, database: &mut dyn Writer) -> Result<(), Error> {
        let oldest = std::iter::from_fn(|| self.garbage.pop()).map(|Reverse(position)| position);
        let rows: Vec<_> = oldest.take(ROWS_PER_STEP >> self.halvings).collect();
        if let Err(error) = database.delete(&rows) {
            self.halvings += u32::from(error == Error::NoSpace && rows.len() > 1);
            self.garbage.extend(rows.into_iter().map(Reverse));
            return Err(error);
        }
        self.halvings = self.halvings.saturating_sub(1);
        Ok(())
    }

    fn prune(&mut self, shared: &Shared, from: Box<[u8]>) -> ControlFlow<(), Box<[u8]>> {
        let mut dropped = Vec::new();
        let next = (0..CHUNKS_PER_STEP).try_fold(from, |from, _| {
            let mut state = shared.state.write();
            let compacted = state.compacted;
            state.index.prune(&from, compacted, &mut dropped)
        });
        self.garbage.extend(dropped.into_iter().map(Reverse));
        next
    }
}
