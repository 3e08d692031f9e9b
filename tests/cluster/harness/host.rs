//! One host of a sandbox.

use std::net::{Ipv4Addr, Ipv6Addr};
use std::process::Command;

use serde_json::Value;

use super::command::{finish, must};
use super::{Background, CORACLE, Outcome, Sandbox};

pub struct Host<'a> {
    pub(super) sandbox: &'a Sandbox,
    pub(super) name: String,
}

impl Host<'_> {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its entry in `coracle sandbox list -o json`.
    pub fn report(&self) -> Value {
        let report = self.sandbox.report();
        let mut hosts = report["hosts"].as_array().into_iter().flatten();
        hosts.find(|host| host["name"] == self.name).expect("a listed host").clone()
    }

    pub fn address(&self) -> Ipv4Addr {
        serde_json::from_value(self.report()["address"].take()).expect("an address")
    }

    pub fn address6(&self) -> Ipv6Addr {
        serde_json::from_value(self.report()["address6"].take()).expect("an address")
    }

    /// Coracle's process as the host numbers it, for `kill` and /proc there.
    pub fn coracle_pid(&self) -> Option<u64> {
        self.report()["pidOnHost"].as_u64()
    }

    fn verb(&self, verb: &str) -> Command {
        let mut command = Command::new(CORACLE);
        command.args(["sandbox", verb, self.sandbox.name(), &self.name]);
        command
    }

    /// For a test that needs the streams.
    pub fn command(&self, words: &[&str]) -> Command {
        let mut command = self.verb("exec");
        command.arg("--").args(words);
        command
    }

    #[track_caller]
    pub fn run(&self, words: &[&str]) -> String {
        must(self.try_run(words))
    }

    pub fn try_run(&self, words: &[&str]) -> Outcome {
        finish(&mut self.command(words), b"")
    }

    /// Runs a shell script, which stops at its first failure.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        must(self.try_sh(script))
    }

    pub fn try_sh(&self, script: &str) -> Outcome {
        self.try_run(&["sh", "-ec", script])
    }

    pub fn spawn(&self, words: &[&str]) -> Background {
        Background::spawn(&mut self.command(words))
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        self.run(&["cat", "--", path])
    }

    /// Makes the file's directory too.
    #[track_caller]
    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        let script = r#"mkdir -p -- "$(dirname -- "$0")"; cat >"$0""#;
        must(finish(&mut self.command(&["sh", "-ec", script, path]), content.as_ref()));
    }

    /// Boots the host if it is off, starts coracle and waits until it is ready.
    #[track_caller]
    pub fn start(&self) {
        self.start_with(&[]);
    }

    /// `options` are those of `coracle sandbox start`, as in `["--no-wait", "--env", "A=b", "--", "--debug"]`.
    #[track_caller]
    pub fn start_with(&self, options: &[&str]) {
        must(self.try_start(options));
    }

    pub fn try_start(&self, options: &[&str]) -> Outcome {
        self.sandbox.count_as_cluster();
        finish(self.verb("start").args(options), b"")
    }

    #[track_caller]
    pub fn stop(&self) {
        must(finish(&mut self.verb("stop"), b""));
    }

    #[track_caller]
    pub fn kill(&self) {
        must(finish(&mut self.verb("kill"), b""));
    }

    #[track_caller]
    pub fn cut(&self) {
        must(finish(&mut self.verb("cut"), b""));
    }

    #[track_caller]
    pub fn heal(&self) {
        must(finish(&mut self.verb("heal"), b""));
    }

    /// Coracle's own output, over all its runs.
    #[track_caller]
    pub fn logs(&self) -> String {
        must(self.try_logs())
    }

    pub(super) fn try_logs(&self) -> Outcome {
        finish(&mut self.verb("logs"), b"")
    }
}
