//! slirp4netns, which turns the node's packets into the user's sockets, and the machine's ports into packets.

use std::fs::File;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use coracle_config::{Layout, Rootless};
use coracle_host::{fs, signals, socket};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const SOCKET: &str = "slirp.sock";
const PATIENCE: Duration = Duration::from_secs(30);
const LARGEST_ANSWER: u64 = 4 << 20;

/// slirp4netns fixes this place in the range.
pub(crate) fn resolver(network: &Rootless) -> Ipv4Addr {
    (network.range.network().to_bits() + 3).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Proto {
    Tcp,
    Udp,
}

/// From the machine to the node's address, in slirp4netns's words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Forward {
    pub proto: Proto,
    pub host_port: u16,
    pub host_addr: Ipv4Addr,
    pub guest_port: u16,
}

/// Always from loopback too, which the kubeconfig names.
pub(crate) fn gateway_forwards(network: &Rootless) -> Vec<Forward> {
    let mut addresses = vec![network.bind_address];
    if ![Ipv4Addr::UNSPECIFIED, Ipv4Addr::LOCALHOST].contains(&network.bind_address) {
        addresses.push(Ipv4Addr::LOCALHOST);
    }
    let from = |port| move |&host_addr| Forward { proto: Proto::Tcp, host_port: port, host_addr, guest_port: port };
    network.gateway_ports.iter().flat_map(|&port| addresses.iter().map(from(port))).collect()
}

/// Ended when it is dropped.
pub(crate) struct Slirp {
    child: Child,
    api: Api,
    log: PathBuf,
}

impl Slirp {
    /// Returns once the namespace of `init` has its link, and the gateway's ports lead there.
    pub fn start(layout: &Layout, network: &Rootless, init: Pid) -> Result<Self> {
        let (api, log) = (Api::of(layout), layout.logs().join("slirp4netns.log"));
        fs::remove(&api.0)?;
        let output = File::create(&log).map_err(|error| fs::context("write", &log, error))?;
        let (mut ready, ready_end) = std::io::pipe()?;
        let descriptor = ready_end.as_raw_fd();
        let mut command = Command::new(crate::needs::find("slirp4netns")?);
        command.args(["--configure", &format!("--cidr={}", network.range), &format!("--mtu={}", network.mtu)]);
        command.args((!network.host_loopback).then_some("--disable-host-loopback"));
        // By a relative name, since a socket's path is short.
        command.current_dir(layout.rootless()).arg(format!("--api-socket={SOCKET}"));
        command.args([&format!("--ready-fd={descriptor}"), &init.as_raw_nonzero().to_string(), "tap0"]);
        // Its own process group keeps Ctrl-C from it: pods need it until they have stopped.
        command.env_clear().process_group(0).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        // SAFETY: between fork and exec the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                libc::fcntl(descriptor, libc::F_SETFD, 0);
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
                signals::unblock_all()
            });
        }
        let slirp = Self { child: command.spawn().context("cannot run slirp4netns")?, api, log };
        drop(ready_end);
        ready.read_exact(&mut [0]).map_err(|_| slirp.failure())?;
        // It may say that it is ready before it listens.
        let deadline = Instant::now() + PATIENCE;
        while slirp.api.list().is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        for forward in gateway_forwards(network) {
            if !slirp.api.add(forward)? {
                bail!("port {} of this machine is in use; choose another with --https-listen-port", forward.host_port);
            }
        }
        Ok(slirp)
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    pub fn failure(&self) -> anyhow::Error {
        let said = std::fs::read_to_string(&self.log).unwrap_or_default();
        let (last, log) = (said.lines().last().unwrap_or("nothing"), self.log.display());
        anyhow!("slirp4netns, the node's network, has ended, and last said: {last}; see {log}, and start again")
    }
}

impl Drop for Slirp {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait(), fs::remove(&self.api.0));
    }
}

/// Its socket takes one request on each connection. The calls block.
#[derive(Clone)]
pub(crate) struct Api(PathBuf);

impl Api {
    pub fn of(layout: &Layout) -> Self {
        Self(layout.rootless().join(SOCKET))
    }

    /// False if the port cannot be had; slirp4netns does not say why.
    pub fn add(&self, forward: Forward) -> Result<bool> {
        Ok(self.ask("add_hostfwd", json!(forward))?.get("error").is_none())
    }

    pub fn remove(&self, id: u64) -> Result<()> {
        match self.ask("remove_hostfwd", json!({"id": id}))?.get("error") {
            Some(error) => bail!("slirp4netns keeps a port open ({error}); restart the server"),
            None => Ok(()),
        }
    }

    /// Each with its id.
    pub fn list(&self) -> Result<Vec<(u64, Forward)>> {
        let answer = self.ask("list_hostfwd", json!({}))?;
        // Its manual has them in `return`, and its code beside that.
        let entries = answer.get("return").unwrap_or(&answer)["entries"].as_array();
        let entry = |entry: &Value| Some((entry["id"].as_u64()?, Forward::deserialize(entry).ok()?));
        let all = entries.and_then(|entries| entries.iter().map(entry).collect());
        all.context("slirp4netns's list of ports is not understood; install version 1.0 or later")
    }

    fn ask(&self, action: &str, arguments: Value) -> Result<Value> {
        let ask = || -> Result<Value> {
            let (mut stream, mut answer) = (socket::connect(&self.0)?, Vec::new());
            stream.set_read_timeout(Some(PATIENCE))?;
            stream.write_all(json!({"execute": action, "arguments": arguments}).to_string().as_bytes())?;
            stream.shutdown(Shutdown::Write)?;
            stream.take(LARGEST_ANSWER).read_to_end(&mut answer)?;
            Ok(serde_json::from_slice(&answer)?)
        };
        ask().with_context(|| format!("slirp4netns does not answer at {}", self.0.display()))
    }
}
