//! nft has no binary release: use the host's, or unpack the distribution's package.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use crate::{
    Error, Program, Progress,
    cache::Writer,
    directory::is_executable,
    error::At,
    machine::Machine,
    packages::{apt::Apt, copy_libraries, try_out},
    pins::PINS,
    probe::{self, VERSION_LIMIT, run},
    reported,
};

const ITEM: &str = "nft from the distribution";

/// The host's nft, if it is new enough.
pub(crate) async fn of_host(machine: &Machine) -> Option<PathBuf> {
    let candidates: Vec<_> = machine.path.iter().chain(&machine.system_dirs).map(|dir| dir.join("nft")).collect();
    for nft in candidates {
        if !is_executable(&nft) {
            continue;
        }
        match run(Command::new(&nft).arg("--version"), VERSION_LIMIT).await.and_then(|printed| new_enough(&printed)) {
            Ok(_) => return Some(nft),
            Err(cause) => tracing::info!("not using {}: {cause}", nft.display()),
        }
    }
    None
}

fn new_enough(printed: &str) -> Result<String, String> {
    match probe::version_in(printed) {
        Some(version) if probe::at_least(version, &PINS.nft_minimum) => Ok(version.to_owned()),
        version => Err(format!("its version is {}", version.unwrap_or("unknown"))),
    }
}

pub(crate) async fn install(
    machine: &Machine,
    writer: &Writer,
    prefer_bundled: bool,
    progress: &dyn Progress,
) -> Result<(), Error> {
    progress.start(ITEM, None);
    reported(progress, ITEM, from_distribution(machine, writer).await).map_err(|error| match error {
        Error::Packages(cause) => Error::Nft { minimum: PINS.nft_minimum.clone(), cause, prefer_bundled },
        other => other,
    })
}

async fn from_distribution(machine: &Machine, writer: &Writer) -> Result<(), Error> {
    let scratch = writer.scratch()?;
    let apt = Apt::of_machine(machine, scratch.path()).await.map_err(Error::Packages)?;
    let mut packages = apt.closure("nftables").await.map_err(Error::Packages)?;
    // The C library must stay the one that matches the host's loader.
    packages.retain(|name| name == "nftables" || (name.starts_with("lib") && name != "libc6"));
    let tree = apt.unpack(&packages).await.map_err(Error::Packages)?.tree;

    let mut draft = writer.draft(Program::Nft)?;
    let nft = tree.join("usr/sbin/nft");
    let triple = format!("{}-linux-gnu", env::consts::ARCH);
    copy_libraries(&nft, &tree, &format!("usr/lib/{triple}:lib/{triple}"), &mut draft).await?;
    draft.copy(&nft, "libexec", "nft").await?;
    let printed = try_out(&draft, &draft.dir.join("libexec/nft"), Program::Nft).await?;
    let version = new_enough(&printed).map_err(|cause| Error::Packages(format!("there is a package, but {cause}")))?;

    let script = draft.add("bin", "nft")?;
    fs::write(&script, launcher(&draft.entry)).at("write", &script)?;
    draft.is_fixed = true;
    draft.install(format!("the distribution's nftables {version}")).await
}

/// It names its directory outright, so that it works through links and with any `PATH`.
fn launcher(entry: &Path) -> String {
    let quoted = entry.to_string_lossy().replace('\'', r"'\''");
    format!("#!/bin/sh\nLD_LIBRARY_PATH='{quoted}/lib' exec '{quoted}/libexec/nft' \"$@\"\n")
}
