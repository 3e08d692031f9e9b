//! Decides from what a database holds whether the store may open it, or make its tables there.

use crate::{Error, FORMAT};

pub const LOG: &str = "coracle_log";
pub const LEASE: &str = "coracle_lease";
pub const HEAD: &str = "coracle_head";
pub const KINE: &str = "kine";
/// In the order in which they are made. The head's row comes last of all.
pub const OURS: [&str; 3] = [LOG, LEASE, HEAD];
/// In place of a format: a restore has made lost tables anew, and has not filled them.
pub const UNRESTORED: i64 = 0;

#[derive(Debug, Default)]
pub struct Found {
    pub tables: Vec<&'static str>,
    /// Those that have rows.
    pub filled: Vec<&'static str>,
    /// From the head's row.
    pub format: Option<i64>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum State {
    Ready,
    /// Nothing, or the empty tables that an interrupted first start left.
    Blank,
    Damaged(String),
}

impl Found {
    pub fn missing(&self) -> Vec<&'static str> {
        OURS.into_iter().filter(|table| !self.tables.contains(table)).collect()
    }

    pub fn state(&self) -> Result<State, Error> {
        let missing = self.missing();
        let has_rows = OURS.iter().any(|table| self.filled.contains(table));
        Ok(match self.format {
            Some(format) if format > FORMAT => {
                return Err(Error::Refused(format!(
                    "the database is in format {format}, and this Coracle knows only format {FORMAT}; run the newer \
                     Coracle that wrote it"
                )));
            }
            Some(format) if format <= UNRESTORED => State::Damaged("a restore into it did not finish".into()),
            Some(_) if missing.is_empty() => State::Ready,
            None if !has_rows && OURS.ends_with(&missing) => State::Blank,
            _ if missing.is_empty() => State::Damaged(NO_HEAD.into()),
            _ => State::Damaged(format!("it lacks {}", missing.join(" and "))),
        })
    }

    /// Whether a starting store must make its tables.
    pub fn needs_making(&self) -> Result<bool, Error> {
        match self.state()? {
            State::Ready => Ok(false),
            State::Damaged(how) => Err(damaged(&how)),
            State::Blank if self.filled.contains(&KINE) => Err(Error::Refused(
                "the database holds a k3s cluster in the table kine; take it over with `coracle migrate`, or name \
                 another database in the endpoint"
                    .into(),
            )),
            State::Blank => Ok(true),
        }
    }
}

pub const NO_HEAD: &str = "the row of coracle_head is gone";

pub fn damaged(how: &str) -> Error {
    Error::Damaged(how.into())
}
