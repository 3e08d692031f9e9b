//! How commands talk to a host's process 1: one request, then a status now and at every change, as JSON lines.

use std::ffi::OsString;
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use crate::process::Daemon;

pub const SOCKET: &str = "/run/sandbox/control";

#[derive(Serialize, Deserialize)]
pub enum Request {
    Watch,
    /// Does nothing if coracle is running.
    Start(Launch),
    Stop,
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub arguments: Vec<String>,
    pub environment: Vec<(OsString, OsString)>,
    pub directory: OsString,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    /// Coracle's number on the host, while it runs.
    pub pid: Option<i32>,
    pub ready: bool,
    /// The last that coracle said of itself.
    pub message: String,
    /// How its last run ended.
    pub ended: Option<String>,
}

pub struct Connection(BufReader<UnixStream>);

impl Connection {
    pub fn open(init: &Daemon, request: &Request) -> Result<Self> {
        let path = init.root().join(SOCKET.trim_start_matches('/'));
        let mut stream = UnixStream::connect(path).context("cannot reach the host's first process")?;
        send(&mut stream, request)?;
        Ok(Self(BufReader::new(stream)))
    }

    /// The next status, or none if `deadline` comes first.
    pub fn next(&mut self, deadline: Instant) -> Result<Option<Status>> {
        let Some(left) = deadline.checked_duration_since(Instant::now()).filter(|left| !left.is_zero()) else {
            return Ok(None);
        };
        self.0.get_ref().set_read_timeout(Some(left))?;
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Ok(0) | Err(_) => bail!("the host went down"),
            Ok(_) => Ok(Some(serde_json::from_str(&line)?)),
        }
    }
}

pub fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(stream.write_all(&line)?)
}
