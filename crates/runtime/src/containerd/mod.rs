//! The managed containerd.

pub(crate) mod client;
mod config;
mod dialects;
mod fuse;
pub(crate) mod handlers;
mod overrides;
pub(crate) mod template;
#[cfg(test)]
mod tests;

use std::ffi::OsString;
use std::path::PathBuf;

use coracle_config::{Layout, Runtime, Snapshotter};
use coracle_host::machine::Machine;
use coracle_host::memory::Memory;
use coracle_registries::Registries;
use coracle_supervise::{Backoff, Process, Tier};
use toml::{Table, Value};

use self::config::in_cri;
use self::overrides::{DROP_INS, TEMPLATES};
use crate::error::Error;
use crate::files::{self, UserFile};
use crate::{cgroups, mounts, selinux};

const HEADER: &str = "# Rewritten by Coracle at start. Put your own settings in config.toml.d/*.toml.\n\n";

#[derive(Clone, Debug)]
pub struct Containerd {
    pub program: PathBuf,
    /// Its `PATH`: it looks there for shims and runc, and the CNI plugins for nft or iptables.
    pub search_path: OsString,
    pub layout: Layout,
    pub runtime: Runtime,
    /// With `--flannel-backend none`: the user's CNI, in its standard directories.
    pub own_cni: bool,
    pub debug: bool,
    pub registries: Registries,
}

/// containerd's configuration with the user's files applied, and what others must know of it.
#[derive(Clone, Debug)]
pub struct Plan {
    config: Table,
    pub snapshotter: String,
    /// The snapshotter's own program and socket, which must answer before containerd starts.
    pub plugin: Option<(Process, &'static str)>,
    pub systemd_cgroups: bool,
    /// The user's files name other CNI directories than ours.
    pub moves_cni: bool,
    pub warnings: Vec<String>,
}

impl Containerd {
    /// Changes nothing.
    pub fn plan(&self, machine: &Machine) -> Result<Plan, Error> {
        let dir = self.layout.agent_etc_containerd();
        let templates: Vec<_> = TEMPLATES.iter().map(|name| dir.join(name)).filter(|path| path.exists()).collect();
        let template = templates.first().map(|path| UserFile::read(path)).transpose()?;
        let handlers = handlers::find(&self.whole_path());
        let ours = config::generate(self, machine, &handlers)?;
        let fields = template::fields::of(self, machine, &handlers, &ours)?;
        let config = overrides::apply(ours.clone(), template.as_ref(), &fields, &drop_ins(&self.layout)?)?;

        let mut warnings = self.undone(&ours, &config);
        if let [used, unused] = &templates[..] {
            warnings.push(format!("{} is not used beside {}; remove one", unused.display(), used.display()));
        }
        let snapshotter = in_cri(&config, &["containerd", "snapshotter"]).and_then(Value::as_str);
        let is_moved = |name: &&str| in_cri(&config, &["cni", name]) != in_cri(&ours, &["cni", name]);
        let plugin = (self.runtime.snapshotter == Some(Snapshotter::FuseOverlayfs))
            .then(|| fuse::process(&self.layout.agent_containerd(), &self.whole_path()));
        Ok(Plan {
            plugin: plugin.transpose()?.map(|process| (process, fuse::SOCKET)),
            snapshotter: snapshotter.unwrap_or("overlayfs").to_owned(),
            systemd_cgroups: uses_systemd_cgroups(&config)?,
            moves_cni: ["conf_dir", "bin_dir"].iter().any(is_moved),
            warnings,
            config,
        })
    }

    /// Writes the configuration and checks that the snapshotter can work. It may add to the plan's warnings.
    pub fn prepare(&self, plan: &mut Plan, machine: &Machine) -> Result<Process, Error> {
        let config = self.write_config(plan)?;
        let root = self.layout.agent_containerd();
        files::create_dir(&root)?;
        if self.runtime.selinux {
            plan.warnings.extend(selinux::prepare(self));
        }
        if plan.snapshotter == "overlayfs" {
            mounts::check_overlay(&root)?;
        }
        cgroups::vacate_container_root(machine)?;
        Ok(Process::new("containerd", &self.program)
            .args(["--config".to_owned(), files::path_text(config)?])
            .env("PATH", self.whole_path())
            .envs(Memory::detect().go_variables_for_containerd())
            .log(root.join("containerd.log"))
            .tier(Tier::Api))
    }

    fn whole_path(&self) -> OsString {
        let mut path = self.search_path.clone();
        path.push(handlers::USUAL_PLACES);
        path
    }

    fn write_config(&self, plan: &Plan) -> Result<PathBuf, Error> {
        let path = self.layout.agent_etc_containerd().join("config.toml");
        files::write(&path, format!("{HEADER}{}", toml::to_string(&plan.config)?).as_bytes())?;
        Ok(path)
    }

    /// Warnings of settings that the user's files leave out or overrule.
    fn undone(&self, ours: &Table, config: &Table) -> Vec<String> {
        let Self { runtime, registries, .. } = self;
        let differs = |key: &[&str]| in_cri(ours, key) != in_cri(config, key);
        let lacks_credentials = |host: &String| differs(&["registry", "configs", host, "auth"]);
        let has_hosts = !registries.by_name.is_empty();
        let undone = [
            ("the mirrors and TLS settings of registries.yaml", has_hosts && differs(&["registry", "config_path"])),
            ("the credentials of registries.yaml", registries.credentials.keys().any(lacks_credentials)),
            ("--snapshotter", runtime.snapshotter.is_some() && differs(&["containerd", "snapshotter"])),
            (
                "--default-runtime",
                runtime.default_runtime.is_some() && differs(&["containerd", "default_runtime_name"]),
            ),
            ("--pause-image", runtime.pause_image.is_some() && differs(&["sandbox_image"])),
            ("--selinux", runtime.selinux && differs(&["enable_selinux"])),
            ("--nonroot-devices", runtime.nonroot_devices && differs(&["device_ownership_from_security_context"])),
        ];
        let dir = self.layout.agent_etc_containerd();
        let fix = "begin a template with {{ template \"base\" . }}, and set each thing in one place";
        let warn = |what| format!("your files in {} leave out or overrule {what}; {fix}", dir.display());
        undone.into_iter().filter(|(_, is_undone)| *is_undone).map(|(what, _)| warn(what)).collect()
    }
}

/// As runc's handler has it, or else the default one. Refuses a default that is no handler.
fn uses_systemd_cgroups(config: &Table) -> Result<bool, Error> {
    let none = Table::new();
    let all = in_cri(config, &["containerd", "runtimes"]).and_then(Value::as_table).unwrap_or(&none);
    let default = in_cri(config, &["containerd", "default_runtime_name"]).and_then(Value::as_str).unwrap_or("runc");
    if default != "runc" && !all.contains_key(default) {
        let names = all.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
        let fix = match handlers::program_of(default) {
            Some(program) => format!("put {program} on the PATH"),
            None => "define it in a drop-in of containerd".to_owned(),
        };
        return Err(Error::NoDefaultRuntime {
            name: default.to_owned(),
            fix: format!("{fix}, or choose from {names}"),
        });
    }
    let options = all.get("runc").or(all.get(default)).and_then(|handler| handler.get("options"));
    Ok(options.and_then(|options| options.get("SystemdCgroup")).and_then(Value::as_bool).unwrap_or(false))
}

fn drop_ins(layout: &Layout) -> Result<Vec<UserFile>, Error> {
    let [older, newer] = DROP_INS.map(|name| UserFile::read_all(&layout.agent_etc_containerd().join(name), "toml"));
    Ok([older?, newer?].concat())
}

pub(crate) fn users_files(layout: &Layout) -> Result<Vec<PathBuf>, Error> {
    let templates = TEMPLATES.iter().map(|name| layout.agent_etc_containerd().join(name)).filter(|path| path.exists());
    Ok(templates.chain(drop_ins(layout)?.into_iter().map(|file| file.path)).collect())
}

/// Returns once containerd has recovered its containers and would answer the kubelet.
pub async fn containerd_ready() {
    let mut backoff = Backoff::LOCAL;
    while client::Client::connect().await.is_err() {
        backoff.sleep().await;
    }
}

/// Kills only the process that holds a pod's namespaces. The kubelet then stops the containers, with their hooks and
/// grace period, and makes the pod's sandbox again. False if that process does not run.
pub async fn end_sandbox(id: &str) -> Result<bool, Error> {
    client::Client::connect().await?.kill(id).await
}
