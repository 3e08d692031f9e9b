//! Where a rootless server keeps what root's has in `/etc` and `/var/lib`.

use std::ffi::OsStr;

use super::Env;
use crate::Program;

/// A user's directories, from the environment.
#[derive(Clone, Debug)]
pub struct Home {
    home: String,
    data: String,
    config: String,
}

impl Home {
    /// `None` without an absolute `HOME`. The XDG specification says to pass over a relative value.
    pub fn of(env: &Env) -> Option<Self> {
        let dir = |name: &str| {
            let path = env.0.get(OsStr::new(name))?.to_str().filter(|path| path.starts_with('/'))?;
            Some(path.trim_end_matches('/').to_owned())
        };
        let home = dir("HOME")?;
        Some(Self {
            data: dir("XDG_DATA_HOME").unwrap_or_else(|| format!("{home}/.local/share")),
            config: dir("XDG_CONFIG_HOME").unwrap_or_else(|| format!("{home}/.config")),
            home,
        })
    }

    /// The flag's default with `--rootless`, if it has one of its own.
    pub fn default_of(&self, flag: &str, program: Program) -> Option<String> {
        let Self { home, data, config } = self;
        Some(match (program, flag) {
            (Program::Coracle, "config") => format!("{config}/coracle/config.yaml"),
            (Program::Coracle, "private-registry") => format!("{config}/coracle/registries.yaml"),
            (Program::Coracle, "data-dir") => format!("{data}/coracle"),
            (Program::Coracle, "write-kubeconfig") => format!("{home}/.kube/coracle.yaml"),
            (Program::K3s, "private-registry") => format!("{home}/.rancher/k3s/etc/rancher/k3s/registries.yaml"),
            (Program::K3s, "data-dir") => format!("{home}/.rancher/k3s"),
            (Program::K3s, "write-kubeconfig") => format!("{home}/.kube/k3s.yaml"),
            _ => return None,
        })
    }
}
