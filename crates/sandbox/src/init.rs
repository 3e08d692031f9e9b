//! A host's process 1. It reaps orphans, and runs coracle on request as a service manager would, but never
//! restarts it.

use std::fs::File;
use std::io::{BufRead, BufReader, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use coracle_host::signals::{self, Signals};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};
use rustix::process::{Pid, Signal, WaitOptions, kill_process, wait};
use rustix::thread::UnshareFlags;

use crate::control::{self, Launch, Request, Status};
use crate::filesystem::{self, SHARED};
use crate::host::OUTPUT;
use crate::process;
use crate::state::Record;

const NOTIFY_SOCKET: &str = "/run/sandbox/notify";
const MAX_REQUEST_BYTES: u64 = 16 << 20;
const REQUEST_LIMIT: Duration = Duration::from_secs(30);

/// The body of the process that keeps a sandbox's router namespace alive.
pub fn run_router() -> Result<()> {
    process::close_inherited()?;
    process::announce_ready()?;
    loop {
        std::thread::park();
    }
}

/// The body of process 1 of `host`, in the sandbox whose directory is `sandbox`.
pub fn run_host(sandbox: &Path, host: &str) -> Result<()> {
    anyhow::ensure!(rustix::process::getpid().is_init(), "only `coracle sandbox` can boot a host");
    process::close_inherited()?;
    let record = Record::read(sandbox)?.context("the sandbox is gone")?;
    let member = record.members.iter().find(|member| member.name == host).context("no such host")?;
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o022));
    process::unshare(UnshareFlags::NEWNS | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | UnshareFlags::NEWCGROUP)?;
    let output = File::options().create(true).append(true).open(sandbox.join(host).join(OUTPUT))?;
    rustix::system::sethostname(host.as_bytes()).context("cannot set the host's name")?;
    filesystem::set_up(sandbox, &record, member)?;

    let notices = UnixDatagram::bind(NOTIFY_SOCKET)?;
    rustix::net::sockopt::set_socket_passcred(&notices, true)?;
    let init = Init {
        children: Signals::catch(&[libc::SIGCHLD])?,
        requests: UnixListener::bind(control::SOCKET)?,
        notices,
        output,
        status: Status::default(),
        watchers: Vec::new(),
    };
    process::announce_ready()?;
    init.run()
}

struct Init {
    children: Signals,
    requests: UnixListener,
    notices: UnixDatagram,
    output: File,
    status: Status,
    watchers: Vec<UnixStream>,
}

impl Init {
    fn run(mut self) -> Result<()> {
        loop {
            let mut sources = vec![
                PollFd::new(&self.notices, PollFlags::IN),
                PollFd::new(&self.children, PollFlags::IN),
                PollFd::new(&self.requests, PollFlags::IN),
            ];
            sources.extend(self.watchers.iter().map(|watcher| PollFd::new(watcher, PollFlags::IN)));
            rustix::io::retry_on_intr(|| poll(&mut sources, None))?;
            let woken: Vec<bool> = sources.iter().map(|source| !source.revents().is_empty()).collect();

            // A watcher sends nothing more, so one that is readable has left.
            let mut left = woken[3..].iter();
            self.watchers.retain(|_| left.next() == Some(&false));
            let before = self.status.clone();
            if woken[0] {
                self.read_notices();
            }
            if woken[1] {
                self.children.next()?;
                self.reap();
            }
            // A caller that fails harms only itself.
            let newcomer = if woken[2] { self.serve().ok() } else { None };
            if self.status != before {
                self.watchers.retain_mut(|watcher| control::send(watcher, &self.status).is_ok());
            }
            if let Some(mut watcher) = newcomer
                && control::send(&mut watcher, &self.status).is_ok()
            {
                self.watchers.push(watcher);
            }
        }
    }

    fn serve(&mut self) -> Result<UnixStream> {
        let (stream, _) = self.requests.accept()?;
        stream.set_read_timeout(Some(REQUEST_LIMIT))?;
        let mut line = String::new();
        BufReader::new((&stream).take(MAX_REQUEST_BYTES)).read_line(&mut line)?;
        match (serde_json::from_str(&line)?, self.status.pid.and_then(Pid::from_raw)) {
            (Request::Start(launch), None) => {
                self.status = match self.start(launch) {
                    Ok(pid) => Status { pid: Some(pid), ..Status::default() },
                    Err(error) => Status { ended: Some(format!("{error:#}")), ..Status::default() },
                }
            }
            (Request::Stop, Some(pid)) => kill_process(pid, Signal::TERM)?,
            _ => {}
        }
        stream.set_nonblocking(true)?;
        Ok(stream)
    }

    fn start(&self, launch: Launch) -> Result<i32> {
        let mut command = Command::new(format!("{SHARED}/bin/coracle"));
        command.args(launch.arguments).env_clear().envs(launch.environment).env("NOTIFY_SOCKET", NOTIFY_SOCKET);
        command.stdin(Stdio::null()).stdout(self.output.try_clone()?).stderr(self.output.try_clone()?);
        if Path::new(&launch.directory).is_dir() {
            command.current_dir(launch.directory);
        }
        // SAFETY: between fork and exec the closure makes only system calls.
        unsafe {
            command.pre_exec(|| {
                rustix::process::setsid()?;
                signals::unblock_all()
            });
        }
        Ok(i32::try_from(command.spawn()?.id())?)
    }

    fn reap(&mut self) {
        while let Ok(Some((pid, how))) = wait(WaitOptions::NOHANG) {
            if self.status.pid == Some(pid.as_raw_nonzero().get()) {
                self.status.pid = None;
                self.status.ready = false;
                self.status.ended = Some(ExitStatus::from_raw(how.as_raw()).to_string());
            }
        }
    }

    fn read_notices(&mut self) {
        let mut text = [0; 4096];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmCredentials(1))];
        loop {
            let mut extras = RecvAncillaryBuffer::new(&mut space);
            let received = recvmsg(&self.notices, &mut [IoSliceMut::new(&mut text)], &mut extras, RecvFlags::DONTWAIT);
            let Ok(received) = received else { return };
            // containerd and the kubelet speak this protocol too, and their readiness is not the node's.
            let from_coracle = extras.drain().any(|extra| {
                matches!(extra, RecvAncillaryMessage::ScmCredentials(sender)
                    if self.status.pid == Some(sender.pid.as_raw_nonzero().get()))
            });
            if from_coracle {
                apply_notice(&mut self.status, &String::from_utf8_lossy(&text[..received.bytes]));
            }
        }
    }
}

fn apply_notice(status: &mut Status, notice: &str) {
    for assignment in notice.lines().filter_map(|line| line.split_once('=')) {
        match assignment {
            ("READY", "1") => status.ready = true,
            ("STOPPING", "1") => status.ready = false,
            ("STATUS", message) => status.message = message.to_owned(),
            _ => {}
        }
    }
}
