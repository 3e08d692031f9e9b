//! Sends several statements in one packet, and reads their answers within time limits.

use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Value};

use crate::patience::{ANSWER, within};
use crate::{Error, rows};

/// One row of an answer.
pub struct Cells(Vec<Value>);

impl Cells {
    fn new(row: mysql_async::Row) -> Self {
        Self(row.unwrap_raw().into_iter().map(|cell| cell.unwrap_or(Value::NULL)).collect())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn maybe_number(&self, column: usize) -> Option<i64> {
        match self.0.get(column)? {
            Value::Int(number) => Some(*number),
            Value::UInt(number) => (*number).try_into().ok(),
            Value::Bytes(digits) => std::str::from_utf8(digits).ok()?.parse().ok(),
            _ => None,
        }
    }

    pub fn number(&self, column: usize) -> Result<i64, Error> {
        self.maybe_number(column).ok_or_else(rows::unexpected)
    }

    /// A setting is a number in one server, and a word in another.
    pub fn is_on(&self, column: usize) -> bool {
        !(self.maybe_number(column) == Some(0)
            || matches!(self.0.get(column), Some(Value::Bytes(word)) if word == b"OFF"))
    }

    pub fn take_bytes(&mut self, column: usize) -> Result<Bytes, Error> {
        match self.0.get_mut(column) {
            Some(Value::Bytes(bytes)) => Ok(std::mem::take(bytes).into()),
            _ => Err(rows::unexpected()),
        }
    }

    pub fn take_text(&mut self, column: usize) -> Result<String, Error> {
        Ok(String::from_utf8_lossy(&self.take_bytes(column)?).into_owned())
    }
}

pub struct Session(Option<Conn>);

impl Drop for Session {
    fn drop(&mut self) {
        // Left to itself, the driver would read on to the end of any answer, for ever if need be. This marks the
        // connection as closed and says goodbye if that takes no waiting.
        if let Some(connection) = self.0.take() {
            let _ = connection.disconnect().now_or_never();
        }
    }
}

impl Session {
    pub fn new(connection: Conn) -> Self {
        Self(Some(connection))
    }

    pub fn driver(&mut self) -> Result<&mut Conn, Error> {
        self.0.as_mut().ok_or_else(|| Error::Unavailable("the connection to the database is closed".into()))
    }

    /// The server stops at the first statement that fails. `silence` limits the wait for each row or result.
    pub async fn each(
        &mut self,
        silence: Duration,
        sql: &[u8],
        mut visit: impl FnMut(Cells) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut answer = within(silence, self.driver()?.query_iter(sql)).await?;
        loop {
            match within(silence, answer.next()).await? {
                Some(row) => visit(Cells::new(row))?,
                None if answer.is_empty() => return within(silence, answer.drop_result()).await,
                None => {}
            }
        }
    }

    pub async fn all(&mut self, silence: Duration, sql: impl AsRef<[u8]>) -> Result<Vec<Cells>, Error> {
        let mut all = Vec::new();
        self.each(silence, sql.as_ref(), |cells| {
            all.push(cells);
            Ok(())
        })
        .await?;
        Ok(all)
    }

    pub async fn one(&mut self, sql: impl AsRef<[u8]>) -> Result<Cells, Error> {
        self.all(ANSWER, sql).await?.pop().ok_or_else(rows::unexpected)
    }

    /// The statement is parsed once for each connection.
    pub async fn prepared(&mut self, sql: &'static str) -> Result<Option<Cells>, Error> {
        Ok(within(ANSWER, self.driver()?.exec_first(sql, ())).await?.map(Cells::new))
    }
}
