//! The real conda-forge and Debian through this machine's own clients, and a mock for their faults.

use std::{fs, path::Path, process::Command};

use super::{World, assert_says, script, server::Fault};
use crate::{
    KUBERNETES_VERSION, Program, Quiet, Request, Source, cache::Cache, machine::Machine, resolve, resolve::resolve_on,
};

fn from_packages(programs: &[Program]) -> Request {
    Request { programs: programs.to_vec(), source: Source::Packages, prefer_bundled: true, ..Request::default() }
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn libraries(file: &Path) -> String {
    output(Command::new(file).env_clear().env("LD_TRACE_LOADED_OBJECTS", "1"))
}

/// Uses the user's cache, which the cluster tests share.
#[tokio::test]
async fn every_program_runs_through_an_export_with_no_environment() {
    assert!(crate::packages::are_usable(&Machine::from_env()), "these tests need Debian, with micromamba on the PATH");
    // Spawned, because callers rely on being able to.
    let fetched = tokio::spawn(async { resolve(&from_packages(Program::ALL), &Quiet).await });
    let dir = tempfile::tempdir().unwrap();
    fetched.await.unwrap().unwrap_or_else(|error| panic!("{error}")).export(dir.path()).unwrap();

    let request = Request { components_dir: Some(dir.path().into()), ..from_packages(Program::ALL) };
    let components = resolve(&request, &Quiet).await.unwrap();
    for &program in Program::ALL {
        for name in program.files() {
            let file = if program == Program::Cni { components.cni_dir().join(name) } else { components.path(program) };
            let printed = output(Command::new(file).args(program.version_args()).env_clear());
            assert_eq!(printed.contains(KUBERNETES_VERSION), name.starts_with("kube"), "{name}: {printed}");
        }
    }
}

#[tokio::test]
async fn a_fresh_fetch_into_an_odd_path_brings_its_own_libraries() {
    let dir = tempfile::Builder::new().prefix("it's a cache").tempdir().unwrap();
    let machine = Machine { cache: Some(dir.path().into()), ..Machine::from_env() };
    let request = from_packages(&[Program::Runc, Program::Nft]);
    let components = resolve_on(&machine, &request, &Quiet).await.unwrap_or_else(|error| panic!("{error}"));

    let runc = components.path(Program::Runc);
    let own = runc.parent().unwrap().with_file_name("lib").join("libseccomp.so.2");
    assert!(libraries(&runc).contains(own.to_str().unwrap()), "{}", libraries(&runc));

    let nft = components.path(Program::Nft);
    assert!(nft.starts_with(dir.path()));
    assert!(output(Command::new(&nft).arg("--version").env_clear()).starts_with("nftables v"));
    let loading = Command::new(&nft).arg("--version").env_clear().env("LD_DEBUG", "libs").output().unwrap();
    let own = nft.parent().unwrap().with_file_name("lib").join("libnftables.so.1");
    assert!(String::from_utf8_lossy(&loading.stderr).contains(&format!("calling init: {}", own.display())));

    assert_eq!(fs::read_dir(dir.path().join("components/work")).unwrap().count(), 0);

    // Both name their own directory, so a copy that has moved must not be trusted.
    fs::rename(dir.path().join("components"), dir.path().join("moved")).unwrap();
    let moved = Cache::new(dir.path().join("moved"), machine.arch);
    assert_eq!((moved.find(Program::Runc), moved.find(Program::Nft)), (None, None));
}

#[tokio::test]
async fn debian_packages_are_fetched_where_apt_was_never_updated() {
    let mut world = World::new().await;
    let real = Machine::from_env();
    fs::create_dir(world.at("lists")).unwrap();
    let (apt_get, lists) = (real.which("apt-get").unwrap(), world.at("lists"));
    script(&world.at("path/apt-get"), &format!("exec {apt_get:?} -o Dir::State::Lists={lists:?} \"$@\""));
    world.machine.path.extend(real.path);

    let components = world.resolve(&from_packages(&[Program::Cni])).await.unwrap();
    assert_says(
        &output(Command::new(components.cni_dir().join("portmap")).env("CNI_COMMAND", "VERSION")),
        &["\"1.1.0\""],
    );
    assert_eq!(fs::read_dir(lists).unwrap().count(), 0);
}

fn mock_conda(world: &World, version: &str) {
    script(&world.at("kubectl"), &format!("echo Client Version: v{version}"));
    let kubectl = world.at("kubectl");
    let copy = format!(r#"until [ "$1" = --prefix ]; do shift; done; mkdir -p "$2/bin"; cp {kubectl:?} "$2/bin""#);
    script(&world.at("path/micromamba"), &copy);
}

#[tokio::test]
async fn a_package_of_another_version_is_refused() {
    let world = World::new().await;
    mock_conda(&world, "1.33.4");
    let error = world.resolve(&from_packages(&[Program::Kubectl])).await.unwrap_err();
    assert_says(&error, &["kubectl is version 1.33.4", KUBERNETES_VERSION]);
}

#[tokio::test]
async fn a_failing_client_is_quoted() {
    let world = World::new().await;
    script(&world.at("path/micromamba"), "echo nothing provides it >&2; exit 1");
    let error = world.resolve(&from_packages(&[Program::Kubectl])).await.unwrap_err();
    assert_says(&error, &["micromamba failed", "nothing provides it", "--components-source releases"]);
}

#[tokio::test]
async fn auto_falls_back_on_the_other_source_and_says_why() {
    let world = World::new().await;
    mock_conda(&world, KUBERNETES_VERSION);
    world.server.misbehave(&[Fault::Status(404)]);
    let components = world.resolve(&Request { source: Source::Auto, ..from_packages(&[Program::Kubectl]) }).await;
    assert_eq!(fs::read(components.unwrap().path(Program::Kubectl)).unwrap(), fs::read(world.at("kubectl")).unwrap());
    assert_says(&world.heard.take(), &["Trying the other source", "404"]);
}
