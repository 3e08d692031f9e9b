//! `coracle store serve` as a child.

use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use coracle_etcd_api::kv_client::KvClient;
use rustix::process::Signal;
use tempfile::TempDir;
use tonic::transport::{Channel, Endpoint};

use super::{PATIENCE, Process, scratch};

/// To `unix://PATH` or `http://HOST:PORT`. It connects when first used, and must be made inside a runtime.
pub fn channel(address: &str) -> Channel {
    Endpoint::from_shared(address.to_owned()).unwrap().timeout(PATIENCE).connect_lazy()
}

pub struct Served {
    pub process: Process,
    dir: TempDir,
}

impl Served {
    #[track_caller]
    pub fn start(endpoint: &str, arguments: &[&str]) -> Self {
        Self::try_start(endpoint, arguments).unwrap_or_else(|log| panic!("the store did not start:\n{log}"))
    }

    /// The error is the output of a store that exited without serving.
    pub fn try_start(endpoint: &str, arguments: &[&str]) -> Result<Self, String> {
        Self::spawn(Command::new(env!("CARGO_BIN_EXE_coracle")), endpoint, arguments).serving()
    }

    /// Does not wait. `coracle` is the binary, with any variables, limits or wrapper that the test wants.
    pub fn spawn(mut coracle: Command, endpoint: &str, arguments: &[&str]) -> Self {
        let dir = scratch();
        let listen = format!("unix://{}/store.sock", dir.path().display());
        coracle.args(["store", "serve", "--endpoint", endpoint, "--listen", &listen]).args(arguments);
        Self { process: Process::spawn(&mut coracle), dir }
    }

    pub fn serving(mut self) -> Result<Self, String> {
        let address = self.address();
        self.process.wait_until(|log| log.lines().any(|line| line.contains("serving ") && line.contains(&address)))?;
        Ok(self)
    }

    pub fn socket(&self) -> PathBuf {
        self.dir.path().join("store.sock")
    }

    /// `unix://PATH`.
    pub fn address(&self) -> String {
        format!("unix://{}", self.socket().display())
    }

    pub fn channel(&self) -> Channel {
        channel(&self.address())
    }

    pub fn kv(&self) -> KvClient<Channel> {
        KvClient::new(self.channel()).max_decoding_message_size(usize::MAX)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid()
    }

    pub fn log(&self) -> String {
        self.process.log()
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.process.kill();
    }

    /// SIGTERM, and waits.
    pub fn stop(&mut self) -> ExitStatus {
        self.process.signal(Signal::TERM);
        self.process.wait()
    }
}
