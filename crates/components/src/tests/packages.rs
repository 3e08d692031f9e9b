//! The real conda-forge and Debian, through this machine's own clients.

use std::{fs, path::Path, process::Command};

use crate::{KUBERNETES_VERSION, Program, Quiet, Request, Source, machine::Machine, resolve, resolve::resolve_on};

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
    let request = from_packages(&[Program::Runc, Program::Nft, Program::Etcdctl]);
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

    assert!(output(Command::new(components.path(Program::Etcdctl)).arg("version")).contains("3.5."));
    assert_eq!(fs::read_dir(dir.path().join("components/work")).unwrap().count(), 0);
}
