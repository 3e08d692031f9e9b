//! Installs programs from conda-forge and Debian, keeping only the files that they need to run.

pub(crate) mod apt;

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
};

use tokio::process::Command;

use crate::{
    Error, Program, Progress,
    cache::{Draft, Writer},
    machine::Machine,
    pins::{Client, PINS, Pin},
    probe::{self, CLIENT_LIMIT, VERSION_LIMIT, run},
    reported,
};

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
    let with = |client| install_with(client, pins, machine, writer, progress);
    let (conda, apt) = tokio::join!(with(Client::Conda), with(Client::Apt));
    match (conda, apt) {
        (Err(Error::Packages(conda)), Err(Error::Packages(apt))) => Err(Error::Packages(format!("{conda}; {apt}"))),
        (conda, apt) => conda.and(apt),
    }
}

async fn install_with(
    client: Client,
    pins: &[Pin],
    machine: &Machine,
    writer: &Writer,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let pins: Vec<Pin> = pins.iter().copied().filter(|pin| pin.project.package.client == client).collect();
    if pins.is_empty() {
        return Ok(());
    }
    let mut projects: Vec<_> = pins.iter().map(|pin| pin.project.name.as_str()).collect();
    projects.dedup();
    let origin = if client == Client::Conda { "conda-forge" } else { "Debian" };
    let item = format!("{} from {origin}", projects.join(", "));
    progress.start(&item, None);
    let work = async {
        let scratch = writer.scratch()?;
        let tree = match client {
            Client::Conda => from_conda(&pins, machine, scratch.path(), &writer.cache.entry(Program::Runc)).await,
            Client::Apt => from_debian(&pins, machine, scratch.path()).await,
        };
        let tree = tree.map_err(Error::Packages)?;
        for &pin in &pins {
            keep(pin, &tree, origin, writer).await?;
        }
        Ok(())
    };
    reported(progress, &item, work.await)
}

async fn from_conda(pins: &[Pin], machine: &Machine, scratch: &Path, runc_entry: &Path) -> Result<PathBuf, String> {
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
    Ok(tree)
}

async fn from_debian(pins: &[Pin], machine: &Machine, scratch: &Path) -> Result<PathBuf, String> {
    let names: BTreeSet<_> = pins.iter().map(|pin| pin.package_name.to_owned()).collect();
    apt::Apt::of_debian(machine, scratch, &PINS.debian_suite).await?.unpack(&Vec::from_iter(names)).await
}

/// Copies a program out of `tree`, and installs it if it runs there and has the pinned version.
async fn keep(pin: Pin, tree: &Path, origin: &str, writer: &Writer) -> Result<(), Error> {
    let Pin { program, project, package_name } = pin;
    let series = &project.package.series;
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
    // conda-forge's CNI plugins do not know their version, so the package's own has to do.
    let version = if program == Program::Cni { series } else { probe::version_in(&printed).unwrap_or("unknown") };
    if !probe::in_series(version, series) {
        return Err(Error::Packages(format!("{origin}'s {program} is version {version}, and {series} is needed")));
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
