mod caching;
mod directory;
mod packages;
mod releases;
mod server;

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use tempfile::TempDir;

use crate::{Components, Program, Progress, Request, Source, machine::Machine, resolve::resolve_on};
use server::Server;

/// A machine with an empty cache, a local mirror, and no programs but those that a test gives it.
struct World {
    dir: TempDir,
    server: Server,
    machine: Machine,
    heard: Heard,
}

impl World {
    async fn new() -> Self {
        Self::with_arch("amd64").await
    }

    async fn with_arch(arch: &'static str) -> Self {
        let dir = tempfile::Builder::new().prefix("with a space").tempdir().unwrap();
        let server = Server::start(arch).await;
        let machine = Machine {
            cache: Some(dir.path().join("cache")),
            arch,
            mirror: Some(server.url.clone()),
            path: vec![dir.path().join("path")],
            system_dirs: vec![dir.path().join("sbin")],
            http: || reqwest::Client::builder().no_proxy(),
            stall: Duration::from_secs(60),
            retry_pause: Duration::ZERO,
        };
        Self { dir, server, machine, heard: Heard::default() }
    }

    async fn resolve(&self, request: &Request) -> Result<Components, String> {
        resolve_on(&self.machine, request, &self.heard).await.map_err(|error| error.to_string())
    }

    /// The path of kubectl, having checked its contents.
    async fn kubectl(&self) -> Result<PathBuf, String> {
        let path = self.resolve(&released(&[Program::Kubectl])).await?.path(Program::Kubectl);
        assert!(fs::read(&path).unwrap() == server::contents("kubectl", self.machine.arch));
        Ok(path)
    }

    fn at(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    fn partial_downloads(&self) -> Vec<PathBuf> {
        fs::read_dir(self.at("cache/components/downloads")).unwrap().map(|entry| entry.unwrap().path()).collect()
    }
}

fn released(programs: &[Program]) -> Request {
    Request { programs: programs.to_vec(), source: Source::Releases, ..Request::default() }
}

fn script(path: &Path, body: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, format!("#!/bin/sh\n{body}\n")).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

#[track_caller]
fn assert_says(text: &str, phrases: &[&str]) {
    for phrase in phrases {
        assert!(text.contains(phrase), "{phrase:?} is not in {text:?}");
    }
}

#[derive(Default)]
struct Heard(Mutex<String>);

impl Heard {
    fn take(&self) -> String {
        std::mem::take(&mut self.0.lock())
    }
}

impl Progress for Heard {
    fn start(&self, item: &str, total: Option<u64>) {
        self.note(&format!("start {item} {total:?}"));
    }

    fn advance(&self, item: &str, done: u64) {
        self.note(&format!("advance {item} {done}"));
    }

    fn finish(&self, item: &str, succeeded: bool) {
        self.note(&format!("finish {item} {succeeded}"));
    }

    fn note(&self, message: &str) {
        self.0.lock().extend([message, "\n"]);
    }
}
