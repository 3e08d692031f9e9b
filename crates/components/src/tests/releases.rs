use std::{env, fs, time::Duration};

use tar::EntryType;
use tokio::process::Command;

use super::{
    World, assert_says, released,
    server::{Fault::*, Server, archive, contents},
};
use crate::{Program, Quiet, Request, Source, directory::is_executable};

#[tokio::test]
async fn every_release_is_installed_for_both_processors_with_one_download_each() {
    let pinned = Program::ALL.iter().copied().filter(|&program| program != Program::Nft);
    let programs: Vec<_> = pinned.chain([Program::Crictl]).collect();
    for arch in ["amd64", "arm64"] {
        let world = World::with_arch(arch).await;
        let components = world.resolve(&released(&programs)).await.unwrap();
        for &program in &programs {
            for name in program.files() {
                let file =
                    if program == Program::Cni { components.cni_dir().join(name) } else { components.path(program) };
                assert!(is_executable(&file) && fs::read(&file).unwrap() == contents(name, arch), "{name}");
            }
        }
        assert_eq!(world.server.offsets().len(), 12);
        assert!(world.partial_downloads().is_empty());
        let size = contents("runc", arch).len();
        assert_says(
            &world.heard.take(),
            &[&format!("Some({size})"), &format!("advance runc 1.4.1 {size}"), "1.4.1 true"],
        );
    }
}

#[tokio::test]
async fn a_cut_download_resumes_where_it_stopped() {
    let world = World::new().await;
    world.server.misbehave(&[CutAfter(1000), Status(503), CutAfter(500)]);
    world.kubectl().await.unwrap();
    assert_eq!(world.server.offsets(), [0, 1000, 1000, 1500]);
}

/// Leaves 1000 bytes of kubectl behind.
async fn interrupted() -> World {
    let world = World::new().await;
    world.server.misbehave(&[CutAfter(1000), Status(403)]);
    assert_says(&world.kubectl().await.unwrap_err(), &["403", "/kubectl", "--components-dir"]);
    world.server.state.lock().offsets.clear();
    world
}

#[tokio::test]
async fn the_next_run_resumes_an_interrupted_download() {
    let world = interrupted().await;
    world.kubectl().await.unwrap();
    assert_eq!(world.server.offsets(), [1000]);
}

#[tokio::test]
async fn a_download_that_was_whole_but_not_installed_is_used() {
    let world = interrupted().await;
    fs::write(&world.partial_downloads()[0], contents("kubectl", "amd64")).unwrap();
    world.kubectl().await.unwrap();
    assert_eq!(world.server.offsets(), [contents("kubectl", "amd64").len()]);
}

#[tokio::test]
async fn a_damaged_part_is_discarded_and_fetched_from_the_start() {
    for length in [1000, 100_000] {
        let world = interrupted().await;
        fs::write(&world.partial_downloads()[0], vec![0; length]).unwrap();
        world.kubectl().await.unwrap();
        assert_eq!(world.server.offsets(), [length, 0]);
        assert_says(&world.heard.take(), &["failed its checksum and was discarded"]);
    }
}

#[tokio::test]
async fn a_server_that_cannot_resume_still_gives_the_right_file() {
    for (fault, offsets) in [(IgnoreRange, &[1000][..]), (WrongRange, &[1000, 0])] {
        let world = interrupted().await;
        world.server.misbehave(&[fault]);
        world.kubectl().await.unwrap();
        assert_eq!(world.server.offsets(), offsets);
    }
}

#[tokio::test]
async fn a_file_that_changed_upstream_is_not_resumed() {
    let world = interrupted().await;
    world.server.publish(Program::Kubectl, "amd64", vec![7; 2000]);
    let components = world.resolve(&released(&[Program::Kubectl])).await.unwrap();
    assert_eq!(fs::read(components.path(Program::Kubectl)).unwrap(), [7; 2000]);
    assert_eq!(world.server.offsets(), [0]);
}

#[tokio::test]
async fn a_bad_checksum_is_reported_and_nothing_is_kept() {
    let world = World::new().await;
    world.server.misbehave(&[Corrupt]);
    assert_says(&world.kubectl().await.unwrap_err(), &["SHA-256", "discarded"]);
    assert!(world.partial_downloads().is_empty());
    assert_eq!(fs::read_dir(world.at("cache/components/amd64")).unwrap().count(), 0);
}

#[tokio::test]
async fn a_login_page_in_place_of_the_checksums_stops_the_download() {
    let world = World::new().await;
    world.server.state.lock().files.values_mut().for_each(|body| *body = b"<html>Log in</html>".to_vec());
    assert_says(&world.kubectl().await.unwrap_err(), &["no SHA-256 checksum for kubectl"]);
    assert!(world.server.offsets().is_empty());
}

#[tokio::test]
async fn retries_are_bounded_and_the_error_hides_a_mirrors_password() {
    let mut world = World::new().await;
    world.machine.mirror = Some(world.server.url.replace("//", "//user:hunter2@"));
    world.server.misbehave(&[Status(503); 9]);
    let said = world.kubectl().await.unwrap_err() + &world.heard.take();
    assert_says(&said, &["503", "5 attempts"]);
    assert!(!said.contains("hunter2"));
    assert_eq!(world.server.offsets().len(), 5);
}

#[tokio::test]
async fn a_stalled_download_is_dropped_and_resumed() {
    let mut world = World::new().await;
    world.machine.stall = Duration::from_secs(2);
    world.server.misbehave(&[StallAfter(1000)]);
    world.kubectl().await.unwrap();
    assert_eq!(world.server.offsets().last(), Some(&1000));
    assert_says(&world.heard.take(), &["stalled"]);
}

#[tokio::test]
async fn an_oversized_download_is_refused_at_once() {
    let world = World::new().await;
    world.server.misbehave(&[Huge]);
    assert_says(&world.kubectl().await.unwrap_err(), &["limit of 512 MiB"]);
    assert_eq!(world.server.offsets(), [0]);
}

#[tokio::test]
async fn only_regular_files_with_the_expected_names_leave_an_archive() {
    let world = World::new().await;
    let link = archive(&[("bin/ctr".into(), Vec::new())], EntryType::Symlink);
    let stray = archive(&[("../bin/ctr".into(), b"x".to_vec())], EntryType::Regular);
    for (body, phrase) in [(link, "no file bin/ctr"), (stray, "no file bin/ctr"), (vec![1; 99], "is unusable")] {
        world.server.publish(Program::Ctr, "amd64", body);
        assert_says(&world.resolve(&released(&[Program::Ctr])).await.unwrap_err(), &[phrase]);
        for folder in ["amd64", "work", "downloads"] {
            assert_eq!(fs::read_dir(world.at("cache/components").join(folder)).unwrap().count(), 0);
        }
    }
}

#[tokio::test]
async fn a_malformed_mirror_is_named() {
    let mut world = World::new().await;
    world.machine.mirror = Some("not an address".into());
    assert_says(&world.kubectl().await.unwrap_err(), &["CORACLE_COMPONENTS_MIRROR is not"]);
}

#[tokio::test]
async fn auto_reports_the_causes_from_both_sources() {
    let world = World::new().await;
    world.server.misbehave(&[Status(404)]);
    let request = Request { source: Source::Auto, ..released(&[Program::Kubectl]) };
    assert_says(&world.resolve(&request).await.unwrap_err(), &["404", "micromamba is not on the PATH"]);
}

/// The variables belong to a whole process, so this test runs itself again as the client.
#[tokio::test]
async fn the_proxy_variables_are_honoured() {
    const AS_CLIENT: &str = "CORACLE_TEST_AS_CLIENT";
    if env::var_os(AS_CLIENT).is_some() {
        crate::resolve(&released(&[Program::Kubectl]), &Quiet).await.unwrap();
        return;
    }
    let this_test = std::thread::current().name().unwrap().to_owned();
    // Whether the fetch succeeded, and the requests that the mirror and the proxy saw.
    let fetch = async |scheme: &str, variable: &str, no_proxy: &str| {
        let (world, proxy) = (World::new().await, Server::start("amd64").await);
        let mut client = Command::new(env::current_exe().unwrap());
        client.args(["--exact", &this_test]).env_clear().env(AS_CLIENT, "1").kill_on_drop(true);
        client.env("XDG_CACHE_HOME", world.at("xdg")).env(variable, &proxy.url).env("NO_PROXY", no_proxy);
        client.env("CORACLE_COMPONENTS_MIRROR", world.server.url.replace("http", scheme));
        let asked_for_tunnel = async {
            while !proxy.state.lock().targets.iter().any(|target| world.server.url == format!("http://{target}")) {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let outcome = tokio::select! {
            output = client.output() => if output.unwrap().status.success() { "fetched" } else { "failed" },
            () = asked_for_tunnel => "tunnel",
        };
        (outcome, world.server.offsets().len(), proxy.offsets().len())
    };
    assert_eq!(fetch("http", "HTTP_PROXY", "").await, ("fetched", 0, 1));
    assert_eq!(fetch("http", "http_proxy", "127.0.0.1").await, ("fetched", 1, 0));
    assert_eq!(fetch("https", "HTTPS_PROXY", "").await, ("tunnel", 0, 0));
}
