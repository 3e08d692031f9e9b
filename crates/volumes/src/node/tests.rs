use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::sync::atomic::{AtomicBool, Ordering};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rustix::fs::{CWD, Mode, OFlags, RenameFlags, mkdirat, open, openat, renameat_with};
use rustix::mount::{MountPropagationFlags, mount_bind, mount_change};
use rustix::thread::{CapabilitySet, CapabilitySets, UnshareFlags};
use tempfile::TempDir;

use super::*;

fn job(step: Step, path: impl Into<PathBuf>) -> Job {
    Job { volume: "pvc-1".into(), uid: "u".into(), claim: "1".into(), step, path: path.into() }
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o7777
}

/// A volume that has been made, and a directory elsewhere with a file that must survive.
struct Disk {
    place: Place,
    volume: PathBuf,
    outside: PathBuf,
    _all: TempDir,
}

impl Disk {
    fn new() -> Self {
        let all = tempfile::tempdir().unwrap();
        let (root, outside) = (all.path().join("data/storage"), all.path().join("outside"));
        let volume = root.join("ns/pvc-1");
        let place = Place::of(&job(Step::Make, &volume), &[root].into()).unwrap();
        disk::make(&place).unwrap();
        fs::create_dir_all(outside.join("pvc-1")).unwrap();
        fs::write(outside.join("pvc-1/precious"), "kept").unwrap();
        Self { place, volume, outside, _all: all }
    }

    fn remove(&self) -> io::Result<()> {
        let outcome = disk::remove(&self.place, &CancellationToken::new());
        assert_eq!(fs::read_to_string(self.outside.join("pvc-1/precious")).unwrap(), "kept");
        assert!(self.place.root.is_dir());
        assert!(outcome.is_err() || self.volume.symlink_metadata().is_err());
        outcome
    }
}

#[test]
fn a_volume_is_open_to_all_in_a_closed_directory_and_making_it_again_changes_nothing() {
    let disk = Disk::new();
    assert_eq!((mode(&disk.place.root), mode(&disk.volume)), (0o700, 0o777));
    fs::write(disk.volume.join("data"), "x").unwrap();
    fs::set_permissions(&disk.volume, Permissions::from_mode(0o750)).unwrap();
    disk::make(&disk.place).unwrap();
    assert_eq!(mode(&disk.volume), 0o750);
}

#[test]
fn discarding_removes_no_data() {
    let disk = Disk::new();
    fs::write(disk.volume.join("data"), "x").unwrap();
    disk::discard(&disk.place).unwrap();
    fs::remove_file(disk.volume.join("data")).unwrap();
    disk::discard(&disk.place).unwrap();
    assert!(!disk.volume.exists());
    disk::discard(&disk.place).unwrap();
}

#[test]
fn a_directory_that_claims_may_share_is_not_discarded() {
    let disk = Disk::new();
    let (record, roots) = (disk.outside.join("record.json"), [disk.place.root.clone()]);
    let shared = disk.place.root.join("app/data");
    disk::make(&examine(&job(Step::Make, &shared), &roots, &record).unwrap().unwrap()).unwrap();
    assert_eq!(examine(&job(Step::Discard, &shared), &roots, &record).unwrap(), None);
    assert!(examine(&job(Step::Discard, &disk.volume), &roots, &record).unwrap().is_some());
}

#[test]
fn a_removal_fails_while_the_storage_directory_is_missing() {
    let disk = Disk::new();
    let away = disk.outside.join("unmounted");
    fs::rename(&disk.place.root, &away).unwrap();
    let error = disk::remove(&disk.place, &CancellationToken::new()).unwrap_err();
    assert!(error.to_string().contains("is missing; mount its disk"), "{error}");
    disk::discard(&disk.place).unwrap();
    fs::rename(&away, &disk.place.root).unwrap();
    disk.remove().unwrap();
}

#[test]
fn no_link_is_followed_in_a_volume_at_it_or_above_it() {
    let disk = Disk::new();
    fs::create_dir(disk.volume.join("sub")).unwrap();
    symlink(&disk.outside, disk.volume.join("sub/link")).unwrap();
    disk.remove().unwrap();
    disk.remove().unwrap();

    symlink(&disk.outside, &disk.volume).unwrap();
    assert!(disk::make(&disk.place).unwrap_err().to_string().contains("is a link"));
    disk.remove().unwrap();

    let parent = disk.volume.parent().unwrap();
    fs::remove_dir(parent).unwrap();
    symlink(&disk.outside, parent).unwrap();
    assert!(disk.remove().unwrap_err().to_string().contains("is a link"));
}

#[test]
fn a_link_that_is_swapped_in_meanwhile_is_not_followed() {
    for _ in 0..30 {
        let (disk, is_over) = (Disk::new(), AtomicBool::new(false));
        let pairs: Vec<_> =
            (0..8).map(|n| (disk.volume.join(format!("a{n}")), disk.volume.join(format!("b{n}")))).collect();
        for (directory, link) in &pairs {
            fs::create_dir_all(directory.join("pvc-1/precious")).unwrap();
            symlink(&disk.outside, link).unwrap();
        }
        let (started, has_started) = std::sync::mpsc::channel();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                started.send(()).unwrap();
                for (a, b) in pairs.iter().cycle().take_while(|_| !is_over.load(Ordering::Relaxed)) {
                    let _ = renameat_with(CWD, a, CWD, b, RenameFlags::EXCHANGE);
                }
            });
            has_started.recv().unwrap();
            let _ = disk::remove(&disk.place, &CancellationToken::new());
            is_over.store(true, Ordering::Relaxed);
        });
        disk.remove().unwrap();
    }
}

#[test]
fn no_mount_is_crossed_not_even_of_the_same_file_system() {
    for point in ["ns/pvc-1/sub/mount", "ns/pvc-1", "ns"] {
        let disk = Disk::new();
        let point = disk.place.root.join(point);
        fs::create_dir_all(&point).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                // SAFETY: the table of descriptors stays shared.
                unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
                mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC).unwrap();
                mount_bind(&disk.outside, &point).unwrap();
                assert!(disk.remove().unwrap_err().to_string().contains("something is mounted"));
                rustix::mount::unmount(&point, rustix::mount::UnmountFlags::DETACH).unwrap();
            });
        });
        disk.remove().unwrap();
    }
}

#[test]
fn deep_wide_and_unreadable_trees_go_even_without_privileges() {
    let disk = Disk::new();
    for number in 0..600 {
        fs::create_dir_all(disk.volume.join(format!("wide/{number}/inner"))).unwrap();
    }
    // Longer than any path may be, and deeper than a process may usually hold open.
    let mut here = open(&disk.volume, OFlags::DIRECTORY, Mode::empty()).unwrap();
    for _ in 0..3000 {
        mkdirat(&here, "deep", Mode::RWXU).unwrap();
        let below = openat(&here, "deep", OFlags::DIRECTORY, Mode::empty()).unwrap();
        rustix::fs::fchmod(std::mem::replace(&mut here, below), Mode::empty()).unwrap();
    }
    drop(here);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let none = CapabilitySet::empty();
            let sets = CapabilitySets { effective: none, permitted: none, inheritable: none };
            rustix::thread::set_capabilities(None, sets).unwrap();
            assert!(fs::read_dir(&disk.volume).is_err());
            disk.remove().unwrap();
        });
    });
}

#[test]
fn a_removal_stops_when_it_is_told_to() {
    let (disk, stop) = (Disk::new(), CancellationToken::new());
    fs::write(disk.volume.join("data"), "x").unwrap();
    stop.cancel();
    assert_eq!(disk::remove(&disk.place, &stop).unwrap_err().kind(), io::ErrorKind::Interrupted);
}

#[test]
fn only_a_directory_with_the_volumes_name_inside_a_storage_directory_is_removed() {
    let roots = ["/s", "/s/pvc-1/inner"].map(PathBuf::from).into();
    let is_taken = |path| Place::of(&job(Step::Remove, path), &roots).is_ok();
    assert!(["/s/pvc-1_a_b", "/s//a/pvc-1/", "/s/pvc-1/inner/pvc-1"].into_iter().all(is_taken));
    let refused =
        ["", "/", "/s", "/s/.", "/s2/pvc-1", "/s/../pvc-1", "s/pvc-1", "/s/pvc-2", "/s/pvc-1", "/s/pvc-1/inner"];
    assert_eq!(refused.into_iter().find(|path| is_taken(path)), None);
}

#[test]
fn a_former_storage_directory_is_remembered_and_another_must_be_cleared_by_hand() {
    let disk = Disk::new();
    let (record, removal) = (disk.outside.join("record.json"), job(Step::Remove, &disk.volume));
    assert!(examine(&removal, &[], &record).unwrap_err().to_string().contains("outside the storage directories"));
    assert_eq!(examine(&job(Step::Remove, disk.outside.join("gone")), &[], &record).unwrap(), None);
    Record::update(&record, |record| _ = record.roots.insert(disk.place.root.clone())).unwrap();
    assert_eq!(examine(&removal, &[], &record).unwrap().as_ref(), Some(&disk.place));
}

#[test]
fn a_restored_snapshot_does_not_remove_what_a_later_claim_has_used() {
    let disk = Disk::new();
    let (record, roots) = (disk.outside.join("record.json"), vec![disk.place.root.clone()]);
    let work = Jobs { roots, jobs: Vec::new(), reused: [(disk.volume.clone(), "2".into())].into() };
    Record::update(&record, |record| record.note_reuse(&work)).unwrap();
    let stale = job(Step::Remove, &disk.volume);
    assert!(examine(&stale, &work.roots, &record).unwrap_err().to_string().contains("another claim"));
    assert!(examine(&Job { claim: "2".into(), ..stale }, &work.roots, &record).unwrap().is_some());
}

#[test]
fn the_first_version_of_the_record_is_read() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let first = r#"{"version":1,"roots":["/mnt/a"],"reused":{"/mnt/a/pvc-1":"2"}}"#;
    fs::write(&file, first).unwrap();
    let record = Record::read(file.path()).unwrap();
    assert!(record.roots.contains(Path::new("/mnt/a")) && record.has_other_claim(&job(Step::Remove, "/mnt/a/pvc-1")));
    fs::write(&file, first.replace(":1,", ":2,")).unwrap();
    assert!(Record::read(file.path()).is_err());
}

#[test]
fn a_volume_that_a_pod_has_mounted_is_in_use() {
    let mounts = b"9 1 8:1 /s/pvc-12_a_b /var/lib/kubelet/pods/u/volumes/kubernetes.io~local-volume/pvc-12 rw - ext4";
    assert!(is_in_use(mounts, "pvc-12") && !is_in_use(mounts, "pvc-1"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_place_is_always_strictly_inside_its_root(path in r"(/s)?(/(s|\.|\.\.|pvc-1|)){0,5}") {
        if let Ok(place) = Place::of(&job(Step::Make, &path), &["/s".into()].into()) {
            let names: Vec<_> = place.parents.iter().chain([&place.name]).collect();
            prop_assert!(names.iter().all(|name| *name == "s" || *name == "pvc-1"));
            prop_assert_eq!(Path::new("/s").join(PathBuf::from_iter(names)), PathBuf::from(path));
        }
    }
}
