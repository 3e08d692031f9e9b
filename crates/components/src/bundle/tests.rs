//! Small bundles of scripts, behind the smallest ELF header.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::{Duration, SystemTime},
};

use proptest::{prelude::*, test_runner::RngSeed};
use tempfile::TempDir;

use super::*;
use crate::{Program, Quiet, Request, Source, machine::Machine};

const FORMAT_1: &[u8] = include_bytes!("format-1.bundle");
const ELF_LENGTH: usize = 64;

struct World {
    dir: TempDir,
    machine: Machine,
}

impl World {
    fn new() -> Self {
        let dir = tempfile::Builder::new().prefix("it's here").tempdir().unwrap();
        fs::create_dir(dir.path().join("data")).unwrap();
        let cache = Some(dir.path().join("cache"));
        Self { machine: Machine { cache, path: Vec::new(), system_dirs: Vec::new(), ..Machine::from_env() }, dir }
    }

    fn at(&self, path: &str) -> PathBuf {
        self.dir.path().join(path)
    }

    fn open(&self, bytes: &[u8]) -> Result<Option<Bundle>, String> {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(bytes).unwrap();
        Bundle::read(file, Path::new("FILE")).map_err(|error| error.to_string())
    }

    /// kubectl 1.34 and a runc that say `word`, a ctr that does not, and one image.
    fn make(&self, word: &str, change: impl FnOnce(&mut Index)) -> Arc<Bundle> {
        let mut elf = [0; ELF_LENGTH];
        elf[..7].copy_from_slice(b"\x7fELF\x02\x01\x01");
        (elf[18], elf[52]) = (62, ELF_LENGTH as u8);
        let mut executable = tempfile::tempfile().unwrap();
        executable.write_all(&elf).unwrap();
        let mut writer = BundleWriter::create(&self.at(word), &executable, 1).unwrap();
        let executable_sha256 = writer.executable_sha256.clone();
        let mut add = |text: &str| writer.add_from(text.as_bytes(), Path::new("text")).unwrap();
        let programs =
            [(Program::Kubectl, word), (Program::Runc, word), (Program::Ctr, "same")].map(|(program, word)| {
                let blob = add(&format!("#!/bin/sh\necho {word}\n"));
                Packed {
                    name: program.name().into(),
                    minor: program.is_kubernetes().then_some(Minor(34)),
                    version: "1.34.3".into(),
                    origin: "a test".into(),
                    glibc: None,
                    loader: None,
                    files: vec![Member { folder: "bin".into(), name: program.name().into(), blob, library_path: None }],
                }
            });
        let mut index = Index {
            coracle: "0.1.0".into(),
            arch: "amd64".into(),
            glibc: None,
            executable_sha256,
            programs: programs.into(),
            images: vec![Image { names: vec![format!("{word}:1")], blob: add(word) }],
            licences: add("the terms"),
        };
        change(&mut index);
        writer.finish(&index).unwrap();
        Arc::new(Bundle::open(&self.at(word)).unwrap().unwrap())
    }

    fn request(&self, program: Program) -> Request {
        let (programs, data_dir) = (vec![program], Some(self.at("data")));
        Request { programs, minor: Minor(34), data_dir, source: Source::Packages, ..Request::default() }
    }

    async fn resolve(&self, bundle: &Arc<Bundle>, request: &Request) -> Result<PathBuf, String> {
        let found = resolve(bundle.clone(), &self.machine, request, &Quiet).await;
        Ok(found.map_err(|error| error.to_string())?.path(request.programs[0]))
    }

    async fn get(&self, bundle: &Arc<Bundle>, program: Program) -> PathBuf {
        self.resolve(bundle, &self.request(program)).await.unwrap()
    }
}

fn says(script: &Path) -> String {
    String::from_utf8(Command::new("/bin/sh").arg(script).output().unwrap().stdout).unwrap()
}

fn names_in(dir: &Path) -> Vec<String> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

#[tokio::test]
async fn a_bundle_of_format_1_is_read() {
    let world = World::new();
    let bundle = Arc::new(world.open(FORMAT_1).unwrap().unwrap());
    bundle.verify().unwrap();
    assert_eq!((bundle.licences().unwrap().as_str(), bundle.index.minors()), ("the terms", vec![Minor(34)]));
    assert_eq!(says(&world.get(&bundle, Program::Kubectl).await), "one\n");
}

#[test]
fn a_file_cut_anywhere_in_its_bundle_says_so() {
    let world = World::new();
    assert!(world.open(&FORMAT_1[..ELF_LENGTH]).unwrap().is_none());
    for length in (4..FORMAT_1.len()).filter(|&length| length != ELF_LENGTH) {
        let complaint = world.open(&FORMAT_1[..length]).err().unwrap_or_default();
        assert!(complaint.starts_with("FILE is cut short"), "{length}: {complaint}");
    }
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let mut bytes = FORMAT_1.to_vec();
    bytes[ELF_LENGTH + file::MARK.len()] = 2;
    assert!(World::new().open(&bytes).err().unwrap().contains("format 2"));
}

#[test]
fn no_name_in_an_index_leads_out_of_its_directory() {
    let index = World::new().open(FORMAT_1).unwrap().unwrap().index;
    assert!(index.is_sound(u64::MAX) && !index.is_sound(0));
    for name in ["..", "a/b", "/bin", "", "a'b"] {
        let mut index = index.clone();
        index.programs[0].files[0].folder = name.into();
        assert!(!index.is_sound(u64::MAX), "{name}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 512, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_changed_bit_goes_unnoticed(at in 0..FORMAT_1.len() - file::MARK.len(), bit in 0..8u8) {
        let mut bytes = FORMAT_1.to_vec();
        bytes[at] ^= 1 << bit;
        let is_noticed = World::new().open(&bytes).map_or(true, |bundle| bundle.is_some_and(|b| b.verify().is_err()));
        prop_assert!(is_noticed);
    }
}

#[tokio::test]
async fn a_program_is_unpacked_once_and_again_if_it_is_damaged() {
    let world = World::new();
    let bundle = world.make("one", |_| {});
    let kubectl = world.get(&bundle, Program::Kubectl).await;
    assert!(kubectl.starts_with(world.at("data/bundled")));
    let written = || kubectl.metadata().unwrap().modified().unwrap();
    let first = written();
    assert_eq!((world.get(&bundle, Program::Kubectl).await, written()), (kubectl.clone(), first));
    fs::write(&kubectl, "broken").unwrap();
    assert_eq!(says(&world.get(&bundle, Program::Kubectl).await), "one\n");
}

#[tokio::test]
async fn a_damaged_program_is_never_installed() {
    let world = World::new();
    let bundle = world.make("one", |index| index.programs[0].files[0].blob.sha256.replace_range(..8, "00000000"));
    let complaint = world.resolve(&bundle, &world.request(Program::Kubectl)).await.unwrap_err();
    assert!(complaint.contains("damaged: the checksum of kubectl"), "{complaint}");
    for dir in [world.machine.arch, "work"] {
        assert_eq!(names_in(&world.at("data/bundled").join(dir)), [""; 0]);
    }
}

#[tokio::test]
async fn what_an_interrupted_unpacking_left_is_cleared() {
    let world = World::new();
    fs::create_dir_all(world.at("data/bundled/work/left/entry")).unwrap();
    world.get(&world.make("one", |_| {}), Program::Kubectl).await;
    assert_eq!(names_in(&world.at("data/bundled/work")), [""; 0]);
}

#[tokio::test]
async fn the_bundle_comes_before_a_directory_which_serves_what_it_lacks() {
    let world = World::new();
    let bundle = world.make("one", |_| {});
    let other = world.get(&world.make("two", |_| {}), Program::Kubectl).await;
    let request = Request { components_dir: other.parent().map(Path::to_owned), ..world.request(Program::Kubectl) };
    assert_eq!(says(&world.resolve(&bundle, &request).await.unwrap()), "one\n");
    assert_eq!(world.resolve(&bundle, &Request { minor: Minor(33), ..request }).await.unwrap(), other);
    let offline = Request { minor: Minor(33), ..world.request(Program::Kubectl) };
    assert!(world.resolve(&bundle, &offline).await.unwrap_err().contains("this bundle lacks Kubernetes 1.33"));
}

#[tokio::test]
async fn a_sandbox_host_uses_the_machines_copy() {
    let (machine, host) = (World::new(), World::new());
    let bundle = machine.make("one", |_| {});
    let found = resolve(bundle.clone(), &machine.machine, &machine.request(Program::Runc), &Quiet).await.unwrap();
    found.export(&host.at("links")).unwrap();
    let request = Request { components_dir: Some(host.at("links")), ..host.request(Program::Runc) };
    assert_eq!(host.resolve(&bundle, &request).await.unwrap(), found.path(Program::Runc));
}

#[tokio::test]
async fn a_program_that_does_not_run_here_is_refused_with_its_need() {
    let world = World::new();
    let bundle = world.make("one; exit 1", |index| index.programs[1].glibc = Some("2.99".into()));
    let complaint = world.resolve(&bundle, &world.request(Program::Runc)).await.unwrap_err();
    assert!(complaint.contains("needs glibc 2.99"), "{complaint}");
}

#[tokio::test]
async fn another_bundles_runc_is_kept_while_a_shim_would_run_it_and_no_longer() {
    let world = World::new();
    let (old, new) = (world.make("older", |_| {}), world.make("newer", |_| {}));
    let mut paths = Vec::new();
    for program in [Program::Kubectl, Program::Runc, Program::Ctr] {
        paths.push(world.get(&old, program).await);
    }
    let shim = world.at("containerd-shim-runc-v2");
    assert!(Command::new("cp").arg("/bin/sh").arg(&shim).status().unwrap().success());
    let path = std::env::join_paths(paths.iter().filter_map(|path| path.parent())).unwrap();
    let piped = std::process::Stdio::piped;
    let mut shim = Command::new(shim)
        .args(["-c", "echo; read x"])
        .env("PATH", path)
        .stdin(piped())
        .stdout(piped())
        .spawn()
        .unwrap();
    std::io::Read::read_exact(shim.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    let left = async || {
        sweep::data_dir(Some(&new), &world.at("data"), &Quiet).await.unwrap();
        paths.iter().map(|path| path.exists()).collect::<Vec<_>>()
    };
    assert_eq!(left().await, [false, true, true]);
    shim.wait().unwrap();
    assert_eq!(left().await, [false, false, true]);
}

#[tokio::test]
async fn a_client_uses_the_cache_where_copies_last_a_month_from_their_last_use() {
    let world = World::new();
    let client = Request { data_dir: Some(world.at("none")), ..world.request(Program::Kubectl) };
    let get = async |word| world.resolve(&world.make(word, |_| {}), &client).await.unwrap();
    let (unused, used) = (get("unused").await, get("used").await);
    for path in [&unused, &used] {
        let long_ago = SystemTime::now() - Duration::from_secs(31 * 24 * 60 * 60);
        File::open(path.ancestors().nth(2).unwrap()).unwrap().set_modified(long_ago).unwrap();
    }
    get("used").await;
    get("new").await;
    assert_eq!([unused, used, world.at("none")].map(|path| path.exists()), [false, true, false]);
}

#[test]
fn the_images_directory_holds_the_running_bundles_archives_beside_the_users() {
    let world = World::new();
    let dir = world.at("images");
    let place = |word| images::place(Some(&world.make(word, |_| {})), &dir).unwrap();
    place("one");
    place("two");
    let [name] = &names_in(&dir)[..] else { panic!("{:?}", names_in(&dir)) };
    assert_eq!(zstd::decode_all(File::open(dir.join(name)).unwrap()).unwrap(), b"two");
    fs::write(dir.join("coracle-bundle-mine.tar.zst"), "").unwrap();
    images::place(None, &dir).unwrap();
    assert_eq!(names_in(&dir), ["coracle-bundle-mine.tar.zst"]);
}

#[test]
fn a_build_shows_its_pins_and_another_program_has_none() {
    let has_them = |path| Executable::has_our_pins(&File::open(path).unwrap()).unwrap();
    assert!(has_them(RUNNING_FILE) && !has_them("/bin/sh"));
}
