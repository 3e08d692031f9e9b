//! One host: its power, its cable and its files.

use std::fs::{self, File};
use std::io::Read;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};
use rustix::process::{Signal, pidfd_send_signal};
use serde::Serialize;

use crate::control::{Connection, Request, Status};
use crate::layout::Member;
use crate::process::{self, Daemon};
use crate::{Sandbox, cgroups, network, state};

/// In a host's directory: what coracle printed, over all its runs.
pub const OUTPUT: &str = "output.log";
const INIT_RECORD: &str = "init.json";
const CUT_MARK: &str = "cut";
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub(crate) sandbox: &'a Sandbox,
    pub(crate) member: &'a Member,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// No process runs.
    Off,
    /// The host is up, without coracle.
    Stopped,
    Starting,
    Ready,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct HostReport {
    pub name: String,
    pub address: Ipv4Addr,
    pub address6: Ipv6Addr,
    pub state: State,
    pub cut: bool,
    /// The last that coracle said of itself.
    pub status: String,
    /// Coracle's process, as the machine numbers it.
    pub pid: Option<i32>,
    /// The same process, as the host numbers it.
    pub pid_on_host: Option<i32>,
    /// The host's process 1, as the machine numbers it.
    pub init_pid: Option<i32>,
}

impl<'a> Host<'a> {
    pub fn name(&self) -> &'a str {
        &self.member.name
    }

    pub fn address(&self) -> Ipv4Addr {
        self.sandbox.record.subnet.address(self.number())
    }

    pub(crate) fn path(&self, file: &str) -> PathBuf {
        self.sandbox.directory.join(self.name()).join(file)
    }

    pub(crate) fn init(&self) -> Option<Daemon> {
        Daemon::find(&self.path(INIT_RECORD), &self.sandbox.record.id)
    }

    pub(crate) fn require_up(&self) -> Result<Daemon> {
        let (sandbox, host) = (&self.sandbox.record.name, self.name());
        self.init().with_context(|| format!("{host} is off; boot it with `coracle sandbox start {sandbox} {host}`"))
    }

    /// Does nothing to a host that is up.
    pub fn boot(&self) -> Result<()> {
        let _lock = self.sandbox.lock()?;
        let router = self.sandbox.ensure_router()?;
        if self.init().is_some() {
            return Ok(());
        }
        self.power_off()?; // An earlier boot may have been interrupted.
        let record = &self.sandbox.record;
        let network = network::create_host(&router, record.subnet, self.member, self.number(), self.is_cut())?;
        let mut command = self.sandbox.own_command("init");
        command.arg(&self.sandbox.directory).arg(self.name());
        let cgroups = cgroups::create_child(&record.cgroups, self.name())?;
        process::launch(command, cgroups, network.file()?, &self.path(INIT_RECORD), &record.id)
            .with_context(|| format!("cannot boot {}", self.name()))?;
        Ok(())
    }

    /// Like a power cut: peers are told nothing, and only the disk remains.
    pub fn kill(&self) -> Result<()> {
        let _lock = self.sandbox.lock()?;
        self.power_off()
    }

    pub(crate) fn power_off(&self) -> Result<()> {
        // The cable goes first, or the kernel would close the dead processes' connections politely.
        if let Some(router) = self.sandbox.router()? {
            network::unplug(&router, self.member)?;
        }
        if let Some(init) = self.init() {
            // The kernel ends the rest at once, so none sees another die. It fails only if it has ended already.
            let _ = pidfd_send_signal(&init.handle, Signal::KILL);
        }
        cgroups::remove_child(&self.sandbox.record.cgroups, self.name())?;
        state::remove(&self.path(INIT_RECORD))
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.path(CUT_MARK).exists()
    }

    /// Drops all of the host's packets, or stops doing so. It lasts across boots.
    pub fn set_cut(&self, cut: bool) -> Result<()> {
        let _lock = self.sandbox.lock()?;
        if cut {
            fs::write(self.path(CUT_MARK), "")?;
        } else {
            state::remove(&self.path(CUT_MARK))?;
        }
        match (self.init(), self.sandbox.router()?) {
            (Some(_), Some(router)) => network::set_cut(&router, self.member, cut),
            _ => Ok(()),
        }
    }

    /// Everything that coracle has printed on this host.
    pub fn log(&self) -> Result<File> {
        File::open(self.path(OUTPUT)).with_context(|| format!("{} has never booted", self.name()))
    }

    /// Reads a small file as the host sees it, links included.
    pub(crate) fn read(&self, path: &Path) -> Result<String> {
        let root = File::open(self.require_up()?.root())?;
        let mut content = String::new();
        let opened = openat2(root, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::IN_ROOT);
        let file = File::from(opened.with_context(|| format!("cannot open {} on {}", path.display(), self.name()))?);
        file.take(MAX_FILE_BYTES).read_to_string(&mut content)?;
        Ok(content)
    }

    /// None if the host is off.
    pub(crate) fn status(&self) -> Option<Status> {
        let mut connection = Connection::open(&self.init()?, &Request::Watch).ok()?;
        connection.next(Instant::now() + Duration::from_secs(60)).ok()?
    }

    pub(crate) fn state(&self) -> State {
        state_of(self.status().as_ref())
    }

    pub(crate) fn report(&self) -> HostReport {
        let status = self.status();
        let pid_on_host = status.as_ref().and_then(|status| status.pid);
        let on_machine = |inner| {
            let all = cgroups::host_processes(&self.sandbox.record.cgroups, self.name());
            all.into_iter().find(|&pid| process::inner_pid(pid) == Some(inner))
        };
        HostReport {
            name: self.name().to_owned(),
            address: self.address(),
            address6: self.sandbox.record.subnet.address6(self.number()),
            state: state_of(status.as_ref()),
            cut: self.is_cut(),
            status: status.map(|status| status.message).unwrap_or_default(),
            pid: pid_on_host.and_then(on_machine).map(|pid| pid.as_raw_nonzero().get()),
            pid_on_host,
            init_pid: self.init().map(|init| init.pid()),
        }
    }
}

fn state_of(status: Option<&Status>) -> State {
    match status {
        None => State::Off,
        Some(Status { pid: None, .. }) => State::Stopped,
        Some(Status { ready: false, .. }) => State::Starting,
        Some(_) => State::Ready,
    }
}

impl std::fmt::Display for State {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.pad(match self {
            Self::Off => "off",
            Self::Stopped => "stopped",
            Self::Starting => "starting",
            Self::Ready => "ready",
        })
    }
}
