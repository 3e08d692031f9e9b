//! A sandbox that lasts as long as its test.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Once, OnceLock};

use coracle_components::{Program, Quiet, Request};
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

use super::command::{finish, must};
use super::limiter::Slot;
use super::{Background, Host, Outcome, busybox_image, coracle, try_coracle};

/// Then comes the test process's number, which tells a later run whether the sandbox is a leftover.
const PREFIX: &str = "cluster-test-";
const TAIL_LINES: usize = 40;

pub struct Sandbox {
    name: String,
    scratch: TempDir,
    slot: OnceLock<Slot>,
}

/// One default cluster with [`super::BUSYBOX`] loaded, for tests that disturb nothing outside a namespace of
/// their own.
pub fn shared() -> &'static Sandbox {
    static SHARED: Lasting = Lasting::new();
    SHARED.get("shared", &[])
}

/// A cluster with [`super::BUSYBOX`] loaded, which starts at first use and is taken down when the tests end.
#[derive(Default)]
pub struct Lasting(OnceLock<Result<Sandbox, String>>);

impl Lasting {
    pub const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub fn get(&'static self, name: &str, options: &[&str]) -> &'static Sandbox {
        static ALL: parking_lot::Mutex<Vec<&Lasting>> = parking_lot::Mutex::new(Vec::new());
        extern "C" fn take_down() {
            for sandbox in ALL.lock().drain(..).filter_map(|lasting| lasting.0.get()?.as_ref().ok()) {
                let _ = try_coracle(&["sandbox", "down", &sandbox.name]);
                let _ = std::fs::remove_dir_all(sandbox.scratch.path());
            }
        }
        let made = self.0.get_or_init(|| {
            ALL.lock().push(self);
            // SAFETY: the handler is a plain function that lives as long as the process.
            unsafe { libc::atexit(take_down) };
            let sandbox = Sandbox::create(name, options, None)?;
            sandbox.try_load(busybox_image())?;
            Ok(sandbox)
        });
        made.as_ref().unwrap_or_else(|complaint| panic!("the {name} cluster did not start: {complaint}"))
    }
}

impl Sandbox {
    /// A ready cluster. `options` are those of `coracle sandbox up`.
    #[track_caller]
    pub fn up(name: &str, options: &[&str]) -> Self {
        Self::try_up(name, options).expect("a cluster")
    }

    /// A ready cluster that will mostly idle, and so keeps no other test waiting.
    #[track_caller]
    pub fn idling(name: &str, options: &[&str]) -> Self {
        Self::create(name, options, None).expect("a cluster")
    }

    pub fn try_up(name: &str, options: &[&str]) -> Result<Self, String> {
        Self::create(name, options, Some(Slot::take()))
    }

    /// Hosts on which coracle has not been started.
    #[track_caller]
    pub fn bare(name: &str, options: &[&str]) -> Self {
        Self::create(name, &[options, &["--no-start"]].concat(), None).expect("bare hosts")
    }

    fn create(name: &str, options: &[&str], slot: Option<Slot>) -> Result<Self, String> {
        static SWEEP: Once = Once::new();
        static COUNT: AtomicU32 = AtomicU32::new(0);
        SWEEP.call_once_force(|_| take_down_leftovers());
        let name = format!("{PREFIX}{}-{}-{name}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
        let scratch = TempDir::new().expect("a temporary directory");
        let sandbox = Self { name, scratch, slot: slot.map(OnceLock::from).unwrap_or_default() };
        // `expect` would put the whole of a failed start on one line.
        try_coracle(&[&["sandbox", "up", &sandbox.name], options].concat()).inspect_err(|all| eprintln!("{all}"))?;
        Ok(sandbox)
    }

    pub(super) fn count_as_cluster(&self) {
        self.slot.get_or_init(Slot::take);
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// A directory of the machine's that hosts see too, removed with the sandbox.
    pub fn scratch(&self) -> &Path {
        self.scratch.path()
    }

    pub fn host(&self, name: &str) -> Host<'_> {
        Host { sandbox: self, name: name.to_owned() }
    }

    /// Its entry in `coracle sandbox list -o json`, or null.
    pub fn report(&self) -> Value {
        list().into_iter().find(|sandbox| sandbox["name"] == self.name).unwrap_or_default()
    }

    #[track_caller]
    pub fn load(&self, archive: &Path) {
        must(self.try_load(archive));
    }

    pub fn try_load(&self, archive: &Path) -> Outcome {
        try_coracle(&["sandbox", "load", &self.name, &archive.to_string_lossy()])
    }

    /// The path of an admin kubeconfig, fetched anew.
    #[track_caller]
    pub fn kubeconfig(&self) -> PathBuf {
        self.try_kubeconfig().expect("a kubeconfig")
    }

    fn try_kubeconfig(&self) -> Result<PathBuf, String> {
        let content = try_coracle(&["sandbox", "kubeconfig", &self.name])?;
        // Renamed into place, since another test may be reading it.
        let (draft, path) = (NamedTempFile::new_in(self.scratch()).expect("a file"), self.scratch().join("kubeconfig"));
        std::fs::write(&draft, content).expect("room for a kubeconfig");
        draft.persist(&path).expect("a kubeconfig");
        Ok(path)
    }

    /// Stock kubectl, run on the machine.
    #[track_caller]
    pub fn kubectl(&self, arguments: &[&str]) -> String {
        must(self.try_kubectl(arguments))
    }

    pub fn try_kubectl(&self, arguments: &[&str]) -> Outcome {
        finish(&mut self.kubectl_command(arguments)?, b"")
    }

    pub fn spawn_kubectl(&self, arguments: &[&str]) -> Background {
        Background::spawn(&mut self.kubectl_command(arguments).expect("a kubeconfig"))
    }

    #[track_caller]
    pub fn apply(&self, yaml: &str) {
        must(self.try_apply(yaml));
    }

    pub fn try_apply(&self, yaml: &str) -> Outcome {
        finish(&mut self.kubectl_command(&["apply", "-f", "-"])?, yaml.as_bytes())
    }

    /// For a test that needs the streams.
    pub fn kubectl_command(&self, arguments: &[&str]) -> Result<Command, String> {
        static KUBECTL: LazyLock<PathBuf> = LazyLock::new(|| {
            let components_dir = std::env::var_os("CORACLE_COMPONENTS_DIR").map(PathBuf::from);
            let request = Request { programs: vec![Program::Kubectl], components_dir, ..Request::default() };
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
            runtime.block_on(coracle_components::resolve(&request, &Quiet)).expect("kubectl").path(Program::Kubectl)
        });
        let mut command = Command::new(&*KUBECTL);
        command.args(arguments).env_clear().env("HOME", self.scratch()).env("KUBECONFIG", self.try_kubeconfig()?);
        command.envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
        Ok(command)
    }

    /// Prints the end of coracle's output and of its children's logs, on every host.
    pub fn print_logs(&self) {
        let report = self.report();
        for name in report["hosts"].as_array().into_iter().flatten().filter_map(|host| host["name"].as_str()) {
            let host = self.host(name);
            let own = host.try_logs().unwrap_or_default();
            let lines: Vec<&str> = own.lines().collect();
            eprintln!("===== coracle on {name}\n{}", lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"));
            let children = host.try_sh(&format!("tail -v -n {TAIL_LINES} /var/lib/coracle/logs/*.log"));
            eprintln!("{}", children.unwrap_or_default());
        }
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let down = ["sandbox", "down", &self.name];
        if std::thread::panicking() {
            self.print_logs();
            let _ = try_coracle(&down);
        } else {
            coracle(&down);
        }
    }
}

fn list() -> Vec<Value> {
    let listed = try_coracle(&["sandbox", "list", "-o", "json"]).unwrap_or_default();
    serde_json::from_str(&listed).unwrap_or_default()
}

/// Removes the sandboxes of runs that were killed, and spares those of runs that go on.
fn take_down_leftovers() {
    for name in list().iter().filter_map(|sandbox| sandbox["name"].as_str()) {
        let owner = name.strip_prefix(PREFIX).and_then(|rest| rest.split('-').next()?.parse::<u32>().ok());
        if owner.is_some_and(|pid| pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists()) {
            coracle(&["sandbox", "down", name]);
        }
    }
}
