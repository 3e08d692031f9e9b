//! kine, the datastore of k3s.

use std::path::PathBuf;
use std::process::Command;

const VERSION: &str = "v0.17.6";

/// Built from its source if it is missing.
pub fn kine_program() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("coracle");
    // Not the benchmark's, which is optimised and takes far longer to build.
    let dir = cache.join(format!("kine-{VERSION}-quick"));
    std::fs::create_dir_all(&dir).unwrap();
    let turn = std::fs::File::create(dir.join("lock")).unwrap();
    turn.lock().unwrap();
    if !dir.join("kine").exists() {
        let mut install = Command::new("go");
        install.args(["install", "-ldflags=-s", "-gcflags=all=-N -l -dwarf=false", "-tags=sqlite_dbstat"]);
        install.envs([("CC", "gcc"), ("CGO_ENABLED", "1"), ("CGO_CFLAGS", "-O0")]).env("GOBIN", &dir);
        assert!(
            install.arg(format!("github.com/k3s-io/kine@{VERSION}")).status().unwrap().success(),
            "cannot build kine"
        );
    }
    dir.join("kine")
}
