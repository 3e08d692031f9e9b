//! A whole sandbox: making it, finding it and taking it down.

use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use ipnet::{Ipv4Net, Ipv6Net};
use rustix::fs::{AtFlags, CWD, linkat};
use serde::Serialize;

use crate::layout::{self, MAX_HOSTS, Role, Subnet};
use crate::netlink::Namespace;
use crate::process::{self, Daemon};
use crate::state::{self, RECORD, Record};
use crate::{Host, HostReport, Name, cgroups, filesystem, internet, network};

const ROUTER: &str = "router";
const ROUTER_RECORD: &str = "router.json";
const OWN_PROGRAM: &str = "shared/bin/coracle";

/// What `up` was asked for.
pub struct Plan {
    pub name: Name,
    pub servers: u8,
    pub agents: u8,
    pub server_arguments: Vec<String>,
    pub agent_arguments: Vec<String>,
    pub internet: bool,
}

pub struct Sandbox {
    pub(crate) directory: PathBuf,
    pub(crate) record: Record,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub name: Name,
    pub subnet: Ipv4Net,
    pub subnet6: Ipv6Net,
    /// Where hosts reach the machine.
    pub machine_address: Ipv4Addr,
    pub internet: bool,
    pub hosts: Vec<HostReport>,
}

impl Plan {
    /// Refuses what could not work, and makes nothing.
    pub fn check(&self) -> Result<()> {
        let hosts = usize::from(self.servers) + usize::from(self.agents);
        ensure!(self.servers > 0, "a sandbox needs at least one server");
        ensure!(hosts <= MAX_HOSTS, "a sandbox holds at most {MAX_HOSTS} hosts, not {hosts}");
        ensure!(self.agents > 0 || self.agent_arguments.is_empty(), "--agent-arg has no effect without --agents");
        let base = state::base_directory()?;
        state::refuse_overlay(&base)?;
        ensure!(!base.join(self.name.to_string()).exists(), self.taken());
        if self.internet { internet::check() } else { Ok(()) }
    }

    fn taken(&self) -> String {
        format!("the sandbox {0} exists; remove it with `coracle sandbox down {0}`, or choose another name", self.name)
    }
}

impl Sandbox {
    /// Makes the hosts and boots them, without starting coracle. `export` fills the directory that it is given with
    /// the upstream programs. A failure leaves nothing behind.
    pub fn create(plan: &Plan, export: impl FnOnce(&Path) -> Result<()>) -> Result<Self> {
        plan.check()?;
        let (sandbox, lock) = Self::reserve(plan)?;
        let furnished = sandbox.furnish(plan, export);
        drop(lock);
        match furnished.and_then(|()| sandbox.hosts().try_for_each(|host| host.boot())) {
            Ok(()) => Ok(sandbox),
            Err(error) => Err(sandbox.abandon(error)),
        }
    }

    /// Claims the name and a subnet.
    fn reserve(plan: &Plan) -> Result<(Self, File)> {
        let base = state::base_directory()?;
        fs::create_dir_all(&base).with_context(|| format!("cannot make {}", base.display()))?;
        let _all = state::lock(&base)?;
        let mut taken = Namespace::current()?.routed()?;
        taken.extend(Self::all()?.iter().map(|other| other.record.subnet.range()));
        let id = state::random_hex(5)?;
        let free: Vec<Subnet> = Subnet::free(&taken).collect();
        ensure!(!free.is_empty(), "this machine routes all of 198.18.0.0/15; take down a sandbox, or free a /24 there");
        // At random, since sandboxes in other directories choose under another lock.
        let subnet = free[usize::from_str_radix(&id[..4], 16)? % free.len()];
        let record = Record {
            version: state::VERSION,
            name: plan.name.clone(),
            cgroups: cgroups::plan(&format!("{}-{id}", plan.name))?,
            id,
            subnet,
            internet: plan.internet,
            members: layout::members(plan.servers, plan.agents),
        };
        let directory = base.join(plan.name.to_string());
        match DirBuilder::new().mode(0o700).create(&directory) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => bail!(plan.taken()),
            made => made.with_context(|| format!("cannot make {}", directory.display()))?,
        }
        let lock = state::lock(&directory)?;
        if let Err(error) = state::write(&directory.join(RECORD), &record) {
            state::remove(&directory)?;
            return Err(error);
        }
        Ok((Self { directory, record }, lock))
    }

    fn furnish(&self, plan: &Plan, export: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        fs::create_dir_all(self.directory.join("shared/bin"))?;
        // The sandbox keeps this very program, even if it is rebuilt or upgraded meanwhile.
        let program = self.directory.join(OWN_PROGRAM);
        if linkat(CWD, "/proc/self/exe", CWD, &program, AtFlags::SYMLINK_FOLLOW).is_err() {
            fs::copy("/proc/self/exe", &program).with_context(|| format!("cannot write {}", program.display()))?;
        }
        self.add_programs(export)?;
        fs::write(self.directory.join("token"), state::random_hex(24)?)?;
        self.hosts().try_for_each(|host| {
            fs::create_dir(self.directory.join(host.name()))?;
            host.set_arguments(match host.member.role {
                Role::Server => &plan.server_arguments,
                Role::Agent => &plan.agent_arguments,
            })
        })
    }

    /// Lets `export` put links to upstream programs in the hosts' components directory.
    pub fn add_programs(&self, export: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let components = self.directory.join("shared/components");
        export(&components)?;
        let links = ["bin", "cni"].into_iter().flat_map(|folder| fs::read_dir(components.join(folder))).flatten();
        for link in links {
            let program = fs::canonicalize(link?.path())?;
            ensure!(
                !filesystem::is_hidden(&program),
                "hosts cannot see {}; keep the upstream programs outside /var/lib, /var/log and /run",
                program.display()
            );
        }
        Ok(())
    }

    /// Takes down a sandbox that could not be completed, and hands the cause back.
    pub fn abandon(self, cause: anyhow::Error) -> anyhow::Error {
        match self.remove() {
            Ok(()) => cause,
            Err(error) => anyhow::anyhow!("{cause:#}\ncleaning up failed too: {error:#}"),
        }
    }

    pub fn open(name: &Name) -> Result<Self> {
        let directory = state::base_directory()?.join(name.to_string());
        let record = Record::read(&directory)?;
        let record = record.with_context(|| format!("there is no sandbox {name}; see `coracle sandbox list`"))?;
        Ok(Self { directory, record })
    }

    /// Every sandbox whose record can be read, by name.
    pub fn all() -> Result<Vec<Self>> {
        let entries = fs::read_dir(state::base_directory()?).into_iter().flatten().flatten();
        let open = |directory: PathBuf| Some(Self { record: Record::read(&directory).ok()??, directory });
        let mut all: Vec<Self> = entries.filter_map(|entry| open(entry.path())).collect();
        all.sort_by(|a, b| a.record.name.cmp(&b.record.name));
        Ok(all)
    }

    /// Removes every trace of a sandbox, however far `up` came. False if there was none.
    pub fn down(name: &Name) -> Result<bool> {
        let base = state::base_directory()?;
        let directory = base.join(name.to_string());
        if !directory.exists() {
            return Ok(false);
        }
        let all = state::lock(&base)?;
        if let Some(record) = Record::read(&directory)? {
            drop(all);
            return Self { directory, record }.remove().map(|()| true);
        }
        // Without a record there is at most its unfinished draft. Anything else is not ours to delete.
        for entry in fs::read_dir(&directory).into_iter().flatten() {
            let entry = entry?;
            let is_draft = entry.file_name().as_encoded_bytes().starts_with(b".tmp");
            ensure!(is_draft, "{} is not a sandbox, so it stays", directory.display());
        }
        state::remove(&directory).map(|()| true)
    }

    fn remove(self) -> Result<()> {
        let Ok(_lock) = self.lock() else { return Ok(()) }; // Another `down` was quicker.
        cgroups::remove(&self.record.cgroups)?;
        network::disconnect_machine(&self.record)?;
        if self.record.internet {
            internet::close(&self.record)?;
        }
        // The record goes last, so that an interrupted `down` can be run again.
        for entry in fs::read_dir(&self.directory)? {
            let entry = entry?;
            if entry.file_name() != RECORD {
                state::remove(&entry.path())?;
            }
        }
        let _all = state::lock(&state::base_directory()?)?;
        cgroups::restore_caller(&self.record.cgroups)?;
        state::remove(&self.directory)
    }

    /// Orders changes to this sandbox, and keeps them from following its `down`.
    pub(crate) fn lock(&self) -> Result<File> {
        let lock = state::lock(&self.directory);
        let current = Record::read(&self.directory)?;
        ensure!(current.is_some_and(|record| record.id == self.record.id), "{} was taken down", self.record.name);
        lock
    }

    pub fn hosts(&self) -> impl Iterator<Item = Host<'_>> {
        self.record.members.iter().map(|member| Host { sandbox: self, member })
    }

    pub(crate) fn hosts_in(&self, role: Role) -> impl Iterator<Item = Host<'_>> {
        self.hosts().filter(move |host| host.member.role == role)
    }

    pub fn host(&self, name: &str) -> Result<Host<'_>> {
        self.hosts().find(|host| host.name() == name).with_context(|| {
            let names: Vec<&str> = self.hosts().map(|host| host.name()).collect();
            format!("{} has no host {name:?}; its hosts are {}", self.record.name, names.join(", "))
        })
    }

    pub fn report(&self) -> Report {
        let subnet = self.record.subnet;
        Report {
            name: self.record.name.clone(),
            subnet: subnet.range(),
            subnet6: subnet.range6(),
            machine_address: subnet.machine(),
            internet: self.record.internet,
            hosts: self.hosts().map(|host| host.report()).collect(),
        }
    }

    /// One of the hidden subcommands that lead to [`crate::run_host`] and [`crate::run_router`].
    pub(crate) fn own_command(&self, subcommand: &str) -> Command {
        let mut command = Command::new(self.directory.join(OWN_PROGRAM));
        command.args(["sandbox", subcommand]);
        command
    }

    pub(crate) fn router(&self) -> Result<Option<Namespace>> {
        let holder = Daemon::find(&self.directory.join(ROUTER_RECORD), &self.record.id);
        holder.and_then(|holder| holder.network().ok()).map(Namespace::open).transpose()
    }

    /// Makes the network at first, and again after the machine's reboot. The caller holds this sandbox's lock.
    pub(crate) fn ensure_router(&self) -> Result<Namespace> {
        if let Some(router) = self.router()? {
            return Ok(router);
        }
        let record = &self.record;
        // Hosts that outlived their router are plugged into nothing.
        cgroups::remove(&record.cgroups)?;
        network::disconnect_machine(record)?;

        let _all = state::lock(&state::base_directory()?)?;
        cgroups::create(&record.cgroups)?;
        let router = network::create_router(record.subnet)?;
        let connected = network::connect_machine(&router, record)?;
        ensure!(connected, "another sandbox has taken {}; make this one again", record.subnet.range());
        if record.internet {
            internet::open(record)?;
        }
        for other in Self::all()? {
            let Some(far) = other.router()? else { continue };
            let joined = network::connect_routers((&router, record.subnet), (&far, other.record.subnet));
            joined.with_context(|| format!("cannot connect to the sandbox {}", other.record.name))?;
        }
        let cgroups = cgroups::create_child(&record.cgroups, ROUTER)?;
        let holder = self.directory.join(ROUTER_RECORD);
        process::launch(self.own_command(ROUTER), cgroups, router.file()?, &holder, &record.id)
            .context("cannot start the sandbox's router")?;
        Ok(router)
    }
}
