//! MinIO, an S3 server that checks signatures.

use std::path::PathBuf;
use std::process::Command;

pub const KEY: &str = "coracle";
pub const SECRET: &str = "the-secret-key";
/// With these it contacts nobody.
pub const VARIABLES: [(&str, &str); 5] = [
    ("MINIO_ROOT_USER", KEY),
    ("MINIO_ROOT_PASSWORD", SECRET),
    ("MINIO_UPDATE", "off"),
    ("MINIO_CALLHOME_ENABLE", "off"),
    ("MINIO_BROWSER", "off"),
];

/// Installed from conda-forge if it is missing.
pub fn program() -> PathBuf {
    let home = || PathBuf::from(std::env::var_os("HOME").unwrap()).join(".cache");
    let cache = std::env::var_os("XDG_CACHE_HOME").map_or_else(home, PathBuf::from).join("coracle");
    std::fs::create_dir_all(&cache).unwrap();
    let turn = std::fs::File::create(cache.join("minio.lock")).unwrap();
    turn.lock().unwrap();
    let program = cache.join("minio/bin/minio");
    if !program.exists() {
        let mut install = Command::new("micromamba");
        install.args(["create", "-q", "-y", "-c", "conda-forge", "minio-server", "-p"]).arg(cache.join("minio"));
        assert!(install.status().unwrap().success(), "cannot install MinIO");
    }
    program
}
