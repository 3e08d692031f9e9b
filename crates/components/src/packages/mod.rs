//! Installs programs from conda-forge and Debian, keeping only the files that they need to run.

pub(crate) mod apt;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    path::{Path, PathBuf},
};

use futures::future::join_all;
use tokio::process::Command;

use crate::{
    Error, Program, Progress,
    cache::{Draft, Writer},
    machine::Machine,
    pins::{Pin, Repository},
    probe::{self, CLIENT_LIMIT, VERSION_LIMIT, run},
    reported,
};

pub(crate) struct Unpacked {
    pub tree: PathBuf,
    /// The version of each Debian package in it.
    pub versions: BTreeMap<String, String>,
}

/// Whether this machine has both clients, and apt can verify Debian's packages.
pub(crate) fn are_usable(machine: &Machine) -> bool {
    ["micromamba", "apt-get", "dpkg-deb"].iter().all(|client| machine.which(client).is_some())
        && Path::new(apt::DEBIAN_KEYRING).exists()
}

pub(crate) async fn install(
    pins: &[Pin],
    machine: &Machine,
    writer: &Writer,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let mut by_repository: BTreeMap<&Repository, Vec<Pin>> = BTreeMap::new();
    for &pin in pins {
        by_repository.entry(&pin.project.package.from).or_default().push(pin);
    }
    let mut installs = Vec::new();
    for (repository, pins) in by_repository {
        installs.push(install_from(repository, pins, machine, writer, progress));
    }
    let mut causes = Vec::new();
    for outcome in join_all(installs).await {
        match outcome {
            Err(Error::Packages(cause)) => causes.push(cause),
            other => other?,
        }
    }
    causes.dedup();
    if causes.is_empty() { Ok(()) } else { Err(Error::Packages(causes.join("; "))) }
}

async fn install_from(
    repository: &Repository,
    pins: Vec<Pin>,
    machine: &Machine,
    writer: &Writer,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let mut projects: Vec<_> = pins.iter().map(|pin| pin.project.name.as_str()).collect();
    projects.dedup();
    let origin = if *repository == Repository::CondaForge { "conda-forge" } else { "Debian" };
    let item = format!("{} from {origin}", projects.join(", "));
    progress.start(&item, None);
    let work = async {
        let scratch = writer.scratch()?;
        let dir = scratch.path();
        let unpacked = match repository {
            Repository::CondaForge => from_conda(&pins, machine, dir, &writer.cache.entry(Program::Runc)).await,
            Repository::Debian(suite) => from_debian(&pins, machine, dir, suite).await,
            Repository::Nowhere => Err(format!("no package holds {}", projects.join(", "))),
        };
        let unpacked = unpacked.map_err(Error::Packages)?;
        for &pin in &pins {
            keep(pin, &unpacked, origin, writer).await?;
        }
        Ok(())
    };
    reported(progress, &item, work.await)
}

async fn from_conda(pins: &[Pin], machine: &Machine, scratch: &Path, runc_entry: &Path) -> Result<Unpacked, String> {
    let mut command = Command::new(machine.which("micromamba").ok_or("micromamba is not on the PATH")?);
    let tree = scratch.join("conda");
    let specs: BTreeSet<_> =
        pins.iter().map(|pin| format!("{}={}", pin.package_name, pin.project.package.series)).collect();
    command.args(["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]);
    // runc starts itself again from memory with no environment, so it finds libseccomp only through
    // the absolute path that is written into it now.
    command.arg("--prefix").arg(&tree).arg("--relocate-prefix").arg(runc_entry).args(specs);
    if env::var_os("HOME").is_none_or(|home| home.is_empty()) {
        command.env("HOME", scratch);
    }
    run(&mut command, CLIENT_LIMIT).await?;
    Ok(Unpacked { tree, versions: BTreeMap::new() })
}

async fn from_debian(pins: &[Pin], machine: &Machine, scratch: &Path, suite: &str) -> Result<Unpacked, String> {
    let names: BTreeSet<_> = pins.iter().map(|pin| pin.package_name.to_owned()).collect();
    apt::Apt::of_debian(machine, scratch, suite).await?.unpack(&Vec::from_iter(names)).await
}

/// Copies a program out of `tree`, and installs it if it runs there and has the pinned version.
async fn keep(pin: Pin, Unpacked { tree, versions }: &Unpacked, origin: &str, writer: &Writer) -> Result<(), Error> {
    let Pin { program, project, package_name } = pin;
    let mut draft = writer.draft(program)?;
    let mut printed = String::new();
    for name in program.files() {
        let file = tree.join(&project.package.folder).join(name);
        if !file.is_file() {
            return Err(Error::Packages(format!("{origin}'s {package_name} holds no {name}")));
        }
        draft.copy(&file, "bin", name).await?;
        if program == Program::Runc {
            copy_libraries(&file, tree, "lib", &mut draft).await?;
            draft.is_fixed = true;
        }
        printed = try_out(&draft, &draft.dir.join("bin").join(name), program).await?;
    }
    // Debian's CNI plugins do not know their version, so the package's has to do.
    let stated = if program == Program::Cni { versions.get(package_name) } else { Some(&printed) };
    let version = stated.and_then(|text| probe::version_in(text)).unwrap_or("unknown");
    if !project.package.accepts(version) {
        let range = project.package.range();
        return Err(Error::Packages(format!("{origin}'s {program} is version {version}, and {range} is needed")));
    }
    draft.install(format!("{origin} {package_name} {version}")).await
}

/// Runs a file of the draft, with the draft's libraries, and returns the version text that it prints.
pub(crate) async fn try_out(draft: &Draft, file: &Path, program: Program) -> Result<String, Error> {
    let mut command = Command::new(file);
    command.args(program.version_args()).env_clear().env("LD_LIBRARY_PATH", draft.dir.join("lib"));
    run(&mut command, VERSION_LIMIT).await.map_err(Error::Packages)
}

/// Copies those libraries of `tree` that the dynamic loader picks for `file`.
///
/// `search_path` is relative to `tree`, in the form of `LD_LIBRARY_PATH`.
pub(crate) async fn copy_libraries(
    file: &Path,
    tree: &Path,
    search_path: &str,
    draft: &mut Draft,
) -> Result<(), Error> {
    let mut command = Command::new(file);
    command.arg("--version").current_dir(tree).env_clear();
    command.env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_LIBRARY_PATH", search_path);
    let trace = run(&mut command, VERSION_LIMIT).await.map_err(Error::Packages)?;
    for (name, place) in trace.lines().filter_map(|line| line.trim().split_once(" => ")) {
        let Some((path, _address)) = place.rsplit_once(" (") else { continue };
        let path = tree.join(path);
        if path.starts_with(tree) {
            draft.copy(&path, "lib", name).await?;
        }
    }
    Ok(())
}
