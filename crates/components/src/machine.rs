//! What the environment decides, read once.

use std::{
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    time::Duration,
};

use crate::directory::is_executable;

#[derive(Clone)]
pub(crate) struct Machine {
    /// The user's cache for Coracle, if the environment names one.
    pub cache: Option<PathBuf>,
    /// In the makers' spelling for the processors that they and we support.
    pub arch: &'static str,
    pub mirror: Option<String>,
    pub path: Vec<PathBuf>,
    /// Where a host keeps nft, whether or not that is on the `PATH`.
    pub system_dirs: Vec<PathBuf>,
    /// By default this honours the proxy variables.
    pub http: fn() -> reqwest::ClientBuilder,
    /// How long a download may stay silent.
    pub stall: Duration,
    /// The pause before the first retry. It doubles each time.
    pub retry_pause: Duration,
}

impl Machine {
    pub fn from_env() -> Self {
        let path = env::var_os("PATH").unwrap_or_default();
        Self {
            cache: cache_dir(env::var_os("XDG_CACHE_HOME"), env::var_os("HOME")),
            arch: match env::consts::ARCH {
                "x86_64" => "amd64",
                "aarch64" => "arm64",
                other => other,
            },
            mirror: env::var_os("CORACLE_COMPONENTS_MIRROR")
                .filter(|mirror| !mirror.is_empty())
                .map(|mirror| mirror.to_string_lossy().into_owned()),
            path: env::split_paths(&path).filter(|dir| dir.is_absolute()).collect(),
            system_dirs: vec!["/usr/sbin".into(), "/sbin".into()],
            http: reqwest::Client::builder,
            stall: Duration::from_secs(30),
            retry_pause: Duration::from_secs(1),
        }
    }

    pub fn which(&self, name: &str) -> Option<PathBuf> {
        self.path.iter().map(|dir| dir.join(name)).find(|path| is_executable(path))
    }
}

/// The XDG specification says to ignore a relative or empty value.
fn cache_dir(xdg_cache_home: Option<OsString>, home: Option<OsString>) -> Option<PathBuf> {
    let absolute = |dir: Option<OsString>| dir.map(PathBuf::from).filter(|dir| Path::is_absolute(dir));
    let base = absolute(xdg_cache_home).or_else(|| Some(absolute(home)?.join(".cache")))?;
    Some(base.join("coracle"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_follows_xdg_then_home_and_may_be_absent() {
        let given = |dir: &str| Some(OsString::from(dir));
        assert_eq!(cache_dir(given("/x"), given("/h")), Some("/x/coracle".into()));
        assert_eq!(cache_dir(given("relative"), given("/h")), Some("/h/.cache/coracle".into()));
        assert_eq!(cache_dir(None, given("")), None);
    }
}
