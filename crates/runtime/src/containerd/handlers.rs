//! Runtimes other than runc, which pods choose through a RuntimeClass.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

use toml::{Table, toml};

const RUNC: &str = "io.containerd.runc.v2";
/// Where NVIDIA's operator and kwasm install, after the `PATH`.
pub const USUAL_PLACES: &str = ":/usr/local/nvidia/toolkit:/opt/kwasm/bin";

/// k3s's: the handler's name, its type, and its program.
const KNOWN: [(&str, &str, &str); 11] = [
    ("crun", RUNC, "crun"),
    ("nvidia", RUNC, "nvidia-container-runtime"),
    ("nvidia-experimental", RUNC, "nvidia-container-runtime-experimental"),
    ("nvidia-cdi", RUNC, "nvidia-container-runtime.cdi"),
    ("lunatic", "io.containerd.lunatic.v1", "containerd-shim-lunatic-v1"),
    ("slight", "io.containerd.slight.v1", "containerd-shim-slight-v1"),
    ("spin", "io.containerd.spin.v2", "containerd-shim-spin-v2"),
    ("wasmedge", "io.containerd.wasmedge.v1", "containerd-shim-wasmedge-v1"),
    ("wasmer", "io.containerd.wasmer.v1", "containerd-shim-wasmer-v1"),
    ("wasmtime", "io.containerd.wasmtime.v1", "containerd-shim-wasmtime-v1"),
    ("wws", "io.containerd.wws.v1", "containerd-shim-wws-v1"),
];

#[derive(Clone, Debug)]
pub struct Handler {
    pub name: &'static str,
    pub kind: &'static str,
    pub program: String,
}

impl Handler {
    pub fn section(&self, systemd_cgroups: bool) -> Table {
        let (kind, mut options) = (self.kind, toml! { SystemdCgroup = systemd_cgroups });
        // Any other kind is a shim, which containerd finds by itself.
        if kind == RUNC {
            options.insert("BinaryName".into(), self.program.as_str().into());
        }
        toml! {
            runtime_type = kind
            options = options
        }
    }
}

pub fn find(search_path: &OsStr) -> Vec<Handler> {
    let found = |(name, kind, program)| Some(Handler { name, kind, program: which(program, search_path)? });
    KNOWN.into_iter().filter_map(found).collect()
}

pub fn which(program: &str, search_path: &OsStr) -> Option<String> {
    let places = std::env::split_paths(search_path).filter(|dir| dir.is_absolute()).map(|dir| dir.join(program));
    let runnable = places.filter(|path| path.metadata().is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0));
    runnable.filter_map(|path| path.into_os_string().into_string().ok()).next()
}

pub fn program_of(handler: &str) -> Option<&'static str> {
    KNOWN.iter().find(|(name, ..)| *name == handler).map(|(.., program)| *program)
}
