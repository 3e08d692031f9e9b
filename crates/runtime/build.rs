//! Compiles the pause program for the target, with the compiler and linker that Cargo itself uses.

use std::env;
use std::error::Error;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "pause/main.rs";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let target = env::var("TARGET")?;
    if !matches!(env::var("CARGO_CFG_TARGET_ARCH")?.as_str(), "x86_64" | "aarch64") {
        return Err(format!("Coracle runs on x86-64 and arm64, not on {target}").into());
    }

    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args([SOURCE, "--edition=2024", "--crate-name=pause", "--target", &target]);
    rustc.args(["-Cpanic=abort", "-Copt-level=s", "-Clto", "-Cstrip=symbols", "-Crelocation-model=static"]);
    rustc.args(["-Clink-arg=-nostartfiles", "-Clink-arg=-nostdlib", "-Clink-arg=-static"]);
    if env::var("CARGO_CFG_TARGET_ENV")? == "musl" {
        // Rust would add musl's own `_start`.
        rustc.arg("-Clink-self-contained=no");
    }
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.arg("-o").arg(Path::new(&env::var("OUT_DIR")?).join("pause")).status()?;
    if !status.success() {
        return Err(format!("cannot compile {SOURCE} for {target}: {status}").into());
    }
    Ok(())
}
