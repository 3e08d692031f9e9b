//! Keeps the secrets in our environment from every program that a node runs.

use std::ffi::OsString;
use std::sync::OnceLock;

static HIDDEN: OnceLock<Vec<(OsString, OsString)>> = OnceLock::new();

/// Call it when the settings have been read.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn hide_secrets() {
    let secrets = std::env::vars_os().filter(|(name, _)| is_secret(&name.to_string_lossy()));
    for (name, _) in HIDDEN.get_or_init(|| secrets.collect()) {
        // SAFETY: no other thread reads the environment, as the caller promises.
        unsafe { std::env::remove_var(name) };
    }
}

/// For a new run of this program.
pub(super) fn hidden() -> impl Iterator<Item = (OsString, OsString)> {
    HIDDEN.get().into_iter().flatten().cloned()
}

fn is_secret(name: &str) -> bool {
    let setting = name.strip_prefix("CORACLE_").or(name.strip_prefix("K3S_"));
    setting.is_some_and(|setting| setting == "DATASTORE_ENDPOINT" || setting.ends_with("TOKEN"))
}
