//! Finds the programs for a new bundle, which may be for another processor.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use crate::{
    Error, Program, Progress, Request, Source,
    machine::Machine,
    packages::apt::Apt,
    probe::{VERSION_LIMIT, run, version_in},
    resolve::resolve_on,
};

pub struct Found {
    pub program: Program,
    /// Each executable's name and real path.
    pub files: Vec<(&'static str, PathBuf)>,
    pub version: String,
    pub origin: String,
}

/// As [`crate::resolve`] without the running file's bundle. For another processor nothing that is fetched can be run,
/// so it comes from the makers' releases, and nft only from a `--components-dir`.
pub async fn find_for(arch: &'static str, request: &Request, progress: &dyn Progress) -> Result<Vec<Found>, Error> {
    let (mut machine, mut request) = (Machine::from_env(), request.clone());
    let is_native = machine.arch == arch;
    if !is_native {
        if request.source == Source::Packages {
            return Err(Error::Bundle(format!("packages serve only this machine; use releases for {arch}")));
        }
        machine = Machine { arch, path: Vec::new(), system_dirs: Vec::new(), ..machine };
        request.source = Source::Releases;
    }
    let components = resolve_on(&machine, &request, progress).await?;
    let mut found = Vec::new();
    for &program in &request.programs {
        let path = components.path(program);
        let file = |name| if program == Program::Cni { path.join(name) } else { path.clone() };
        let real = |name| (name, file(name).canonicalize().unwrap_or_else(|_| file(name)));
        let files: Vec<_> = program.files().into_iter().map(real).collect();
        let origin = files.first().and_then(|(_, file)| origin_of(file));
        let mut version = origin.as_deref().and_then(version_in).map(str::to_owned);
        if version.is_none() && is_native && program != Program::Cni {
            let printed = run(Command::new(&path).args(program.version_args()), VERSION_LIMIT).await;
            version = printed.ok().as_deref().and_then(version_in).map(str::to_owned);
        }
        let origin = origin.unwrap_or_else(|| "the machine that made the bundle".into());
        found.push(Found { program, files, version: version.unwrap_or_else(|| "unknown".into()), origin });
    }
    Ok(found)
}

/// What the receipt says, if the file is in a cache.
fn origin_of(file: &Path) -> Option<String> {
    let receipt = fs::read(file.ancestors().nth(2)?.join("receipt.json")).ok()?;
    Some(serde_json::from_slice::<serde_json::Value>(&receipt).ok()?["origin"].as_str()?.to_owned())
}

/// Unpacks the distribution's nft for `arch` below `scratch`, with all its libraries. Returns the tree's root too.
pub async fn unpack_nft_for(arch: &'static str, scratch: &Path) -> Result<(Found, PathBuf), Error> {
    let unpack = async {
        let apt = Apt::of_machine(&Machine { arch, ..Machine::from_env() }, scratch).await?;
        let mut packages = apt.closure("nftables").await?;
        packages.retain(|name| name == "nftables" || name.starts_with("lib"));
        apt.unpack(&packages).await
    };
    let unpacked = unpack.await.map_err(|cause| {
        Error::Bundle(format!("cannot get nft for {arch}: {cause}; bundle on an {arch} machine, or on Debian"))
    })?;
    let version = unpacked.versions.get("nftables").and_then(|text| version_in(text)).unwrap_or("unknown").to_owned();
    let origin = format!("the distribution's nftables {version}");
    let files = vec![(Program::Nft.name(), unpacked.tree.join("usr/sbin/nft"))];
    Ok((Found { program: Program::Nft, files, version, origin }, unpacked.tree))
}
