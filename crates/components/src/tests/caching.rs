use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt},
    path::Path,
    time::{Duration, SystemTime},
};

use super::{World, assert_says, released, script};
use crate::{Program, Request};

fn set_time(path: &Path, time: SystemTime) {
    File::open(path).unwrap().set_modified(time).unwrap();
}

fn overwrite_first_byte(path: &Path) {
    File::options().write(true).open(path).unwrap().write_all_at(b"!", 0).unwrap();
}

#[tokio::test]
async fn a_cached_program_is_found_silently_and_without_reading_it() {
    let world = World::new().await;
    let path = world.kubectl().await.unwrap();
    world.heard.take();
    // The first start after a change of time hashes the file, and records the new time.
    let time = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
    set_time(&path, time);
    world.kubectl().await.unwrap();
    // Only hashing could notice this.
    overwrite_first_byte(&path);
    set_time(&path, time);
    assert_eq!(world.resolve(&released(&[Program::Kubectl])).await.unwrap().path(Program::Kubectl), path);
    assert_eq!((world.server.offsets().len(), world.heard.take().as_str()), (1, ""));
}

#[tokio::test]
async fn a_damaged_copy_is_fetched_again() {
    let damages: [fn(&Path); 5] = [
        |path| fs::write(path, "short").unwrap(),
        |path| {
            overwrite_first_byte(path);
            set_time(path, SystemTime::UNIX_EPOCH);
        },
        |path| fs::remove_file(path).unwrap(),
        |path| fs::set_permissions(path, fs::Permissions::from_mode(0o644)).unwrap(),
        |path| fs::write(path.parent().unwrap().with_file_name("receipt.json"), "{").unwrap(),
    ];
    let world = World::new().await;
    let path = world.kubectl().await.unwrap();
    for (done, damage) in damages.into_iter().enumerate() {
        damage(&path);
        world.kubectl().await.unwrap();
        assert_eq!(world.server.offsets().len(), done + 2);
        assert_says(&world.heard.take(), &["fetched again: kubectl"]);
    }
}

#[tokio::test]
async fn a_receipt_of_the_first_format_is_read() {
    let world = World::new().await;
    let entry = world.at(&format!("cache/components/amd64/kubectl-{}", crate::KUBERNETES_VERSION));
    script(&entry.join("bin/kubectl"), "");
    fs::write(entry.join("bin/kubectl"), "abc").unwrap();
    fs::write(entry.join("receipt.json"), include_str!("receipt-1.json")).unwrap();
    world.resolve(&released(&[Program::Kubectl])).await.unwrap();
    assert!(world.server.offsets().is_empty());
}

/// Each opens the lock file for itself, so they contend just as processes do.
#[tokio::test]
async fn fetches_at_the_same_time_download_once() {
    let world = World::new().await;
    let (a, b, c) = tokio::join!(world.kubectl(), world.kubectl(), world.kubectl());
    assert_eq!([a.unwrap(), b.unwrap()], [c.clone().unwrap(), c.unwrap()]);
    assert_eq!(world.server.offsets(), [0]);
}

#[tokio::test]
async fn what_a_killed_fetch_left_is_cleared() {
    let world = World::new().await;
    script(&world.at("cache/components/work/old/entry/bin/kubectl"), "");
    world.kubectl().await.unwrap();
    assert!(!world.at("cache/components/work/old").exists());
}

#[tokio::test]
async fn the_data_directory_serves_when_there_is_no_usable_cache() {
    let mut world = World::new().await;
    let request = Request { data_dir: Some(world.at("data dir")), ..released(&[Program::Kubectl]) };
    fs::write(world.at("a file"), "").unwrap();
    for cache in [Some(world.at("a file")), None, Some(world.at("empty"))] {
        world.machine.cache = cache;
        assert!(world.resolve(&request).await.unwrap().path(Program::Kubectl).starts_with(world.at("data dir")));
    }
    assert_eq!(world.server.offsets(), [0]);

    world.machine.cache = None;
    assert_says(&world.kubectl().await.unwrap_err(), &["HOME is not set", "XDG_CACHE_HOME"]);
}
