//! The variables that programs on a host see.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};

use crate::filesystem::SHARED;

pub type Environment = BTreeMap<OsString, OsString>;

const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The caller's PATH, and then the system's directories, which a user's often lacks.
pub fn system_path() -> OsString {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    if !path.is_empty() {
        path.push(":");
    }
    path.push(SYSTEM_PATH);
    path
}

/// The caller's variables, without those that describe the machine's own cluster or way out.
pub fn for_host(internet: bool) -> Environment {
    let mut environment: Environment = std::env::vars_os().filter(|(name, _)| passes(name, internet)).collect();
    let mut path = OsString::from(format!("{SHARED}/bin:{SHARED}/components/bin:"));
    path.push(system_path());
    environment.insert("PATH".into(), path);
    environment.insert("CORACLE_COMPONENTS_DIR".into(), format!("{SHARED}/components").into());
    environment
}

fn passes(name: &OsStr, internet: bool) -> bool {
    let name = name.to_string_lossy().to_ascii_uppercase();
    let ours = name.starts_with("CORACLE_") || name.starts_with("K3S_");
    let the_machines = matches!(name.as_str(), "KUBECONFIG" | "NOTIFY_SOCKET" | "CONTAINERD_ADDRESS");
    !ours && !the_machines && (internet || !name.ends_with("_PROXY"))
}
