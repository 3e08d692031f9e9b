//! Children, directories and ports, none of which outlives the test program however it ends.
//!
//! PR_SET_PDEATHSIG would not do: it fires when the spawning thread ends, and a database clears it by changing user.
//! So a warden waits for the end of a pipe that only this program holds, and then clears up.

use std::fs::{self, File, Permissions};
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::LazyLock;

use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;
use tokio::net::TcpSocket;

/// Each file in `children` is named after a process group and holds the signal that ends it.
const WARDEN: &str = r#"
read -r _
for child in "$1"/children/*; do
  [ -f "$child" ] && kill "-$(cat "$child")" "-${child##*/}" && kill -CONT "-${child##*/}"
done
for _ in 1 2 3; do sleep 1; rm -rf "$1"; done
"#;

/// Anyone may pass through, as the databases run as `nobody`.
fn passable() -> Permissions {
    Permissions::from_mode(0o755)
}

static ROOT: LazyLock<(PathBuf, Child)> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("coracle-store-").permissions(passable()).tempdir().unwrap().keep();
    fs::create_dir(root.join("children")).unwrap();
    let mut warden = Command::new("sh");
    warden.args(["-c", WARDEN, "warden"]).arg(&root).process_group(0);
    (root, warden.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
});

/// An empty directory, removed when it is dropped or else at exit.
pub fn scratch() -> TempDir {
    tempfile::Builder::new().prefix("t").permissions(passable()).tempdir_in(&ROOT.0).unwrap()
}

/// A loopback port that the kernel gives to nobody else while this lives.
///
/// It is bound with SO_REUSEADDR and never listened on, so a server that is told the number can still use it.
pub struct Port(TcpSocket);

impl Port {
    pub fn reserve() -> Self {
        let socket = TcpSocket::new_v4().unwrap();
        socket.set_reuseaddr(true).unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        Self(socket)
    }

    pub fn address(&self) -> SocketAddr {
        self.0.local_addr().unwrap()
    }

    pub fn number(&self) -> u16 {
        self.address().port()
    }
}

/// A child in a process group of its own, with its output in a file. Dropping it ends the group.
pub struct Process {
    child: Child,
    ending: Signal,
    exited: Option<ExitStatus>,
    logs: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_ended_by(command, Signal::KILL)
    }

    pub(super) fn spawn_ended_by(command: &mut Command, ending: Signal) -> Self {
        let logs = scratch();
        let log = File::create(logs.path().join("log")).unwrap();
        command.process_group(0).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {:?}: {error}", command.get_program()));
        let process = Self { child, ending, exited: None, logs };
        fs::write(process.record(), ending.as_raw().to_string()).unwrap();
        process
    }

    fn record(&self) -> PathBuf {
        ROOT.0.join("children").join(self.pid().to_string())
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard output and error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.logs.path().join("log")).unwrap_or_default()).into_owned()
    }

    pub fn signal(&self, signal: Signal) {
        // Once it is reaped, the number may be another's.
        if self.exited.is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), signal);
        }
    }

    pub fn exited(&mut self) -> Option<ExitStatus> {
        if self.exited.is_none() {
            self.exited = self.child.try_wait().unwrap();
            if self.exited.is_some() {
                let _ = fs::remove_file(self.record());
            }
        }
        self.exited
    }

    pub fn wait(&mut self) -> ExitStatus {
        super::eventually("a child to exit", || self.exited())
    }

    /// `kill -9`, and waits.
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        self.wait();
    }

    /// Waits until `ready`, which is given the log. The error is the log of a child that exited first.
    pub fn wait_until(&mut self, mut ready: impl FnMut(&str) -> bool) -> Result<(), String> {
        super::eventually("a child to be ready", || {
            let (exited, log) = (self.exited(), self.log());
            if ready(&log) { Some(Ok(())) } else { exited.map(|_| Err(log)) }
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            eprintln!("===== process {}\n{}", self.pid(), lines[lines.len().saturating_sub(20)..].join("\n"));
        }
        self.signal(self.ending);
        self.signal(Signal::CONT);
        if self.exited.is_none() {
            let _ = self.child.wait();
            let _ = fs::remove_file(self.record());
        }
    }
}
