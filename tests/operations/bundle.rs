//! One file is all that a machine with no network needs.

use std::path::Path;

use serde_json::Value;

use crate::harness::{BUSYBOX, Sandbox, assert_mentions, busybox_image, coracle, try_coracle};

#[test]
fn a_bundle_starts_a_cluster_and_runs_its_own_image_on_a_bare_host() {
    let sandbox = Sandbox::bare("bundle", &[]);
    let at = |name: &str| sandbox.scratch().join(name).to_str().unwrap().to_owned();
    let (file, image) = (at("coracle"), busybox_image().to_str().unwrap());
    coracle(&["bundle", "-o", &file, "--image", image, "--compression", "1"]);
    let host = sandbox.host("server-1");
    host.hide_upstream_programs();

    let listed: Value = serde_json::from_str(&host.offline(&file, "bundle list -o json").unwrap()).unwrap();
    assert_eq!(listed["images"][0], BUSYBOX);
    // Whether crictl is there depends on the source.
    let programs = listed["programs"].as_array().unwrap().iter().filter(|program| program["name"] != "crictl");
    assert_eq!(programs.count(), coracle_components::Program::ALL.len());
    let licences = host.offline(&file, "bundle licences").unwrap();
    assert_mentions(&licences, &["The Kubernetes Authors", "---- tokio ", "libnftables", "GNU GENERAL PUBLIC"]);

    let full = "/var/lib/coracle/bundled";
    host.sh(&format!("mkdir -p {full}; mount -t tmpfs -o size=1m tmpfs {full}"));
    assert_mentions(&host.offline(&file, "kubectl version --client").unwrap_err(), &["No space left", full]);
    assert_eq!(host.sh(&format!("find {full} -type f -size +0; umount {full}")), "");

    let _server = host.spawn_offline(&file, "server --prefer-bundled-bin");
    host.run_offline_pod(&file, "app", BUSYBOX);
    let running = host.sh("readlink /proc/$(pgrep -x kubelet)/exe; readlink /var/lib/coracle/run/programs/bin/nft");
    assert!(running.lines().all(|program| program.starts_with(full)), "{running}");

    // From the bundle alone.
    host.offline(&file, &format!("bundle -o {} --compression 1", at("second"))).unwrap();
    let list = |file: &str| coracle(&["bundle", "list", file]);
    assert_eq!(list(&at("second")), list(&file));
    coracle(&["bundle", "verify", &at("second")]);
    host.run(&["truncate", "--size=-1M", &at("second")]);
    assert_mentions(&host.offline(&at("second"), "bundle list").unwrap_err(), &["is cut short", "copy it"]);
}

#[test]
fn a_mistake_is_named_and_leaves_no_file() {
    let dir = tempfile::tempdir().unwrap();
    let other = if cfg!(target_arch = "aarch64") { "amd64" } else { "arm64" };
    let not_an_image = Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml");
    for (option, value, complaint) in [
        ("--image", not_an_image.to_str().unwrap(), "not a whole image archive"),
        ("--kubernetes-version", "1.20", "no programs for Kubernetes 1.20"),
        ("--arch", other, "--binary"),
        ("--binary", "/bin/sh", "not a build of this release"),
    ] {
        let words = ["bundle", "-o", &dir.path().join("out").to_string_lossy(), option, value].map(str::to_owned);
        assert_mentions(&try_coracle(&words.each_ref().map(String::as_str)).unwrap_err(), &[complaint]);
        assert_eq!(dir.path().read_dir().unwrap().count(), 0);
    }
    assert_mentions(&try_coracle(&["bundle", "list"]).unwrap_err(), &["holds no bundle"]);
}

#[test]
fn every_command_has_a_manual_page() {
    let dir = tempfile::tempdir().unwrap();
    coracle(&["man-pages", dir.path().to_str().unwrap()]);
    let page = |name: &str| std::fs::read_to_string(dir.path().join(format!("coracle-{name}.1"))).unwrap();
    let help = coracle(&["--help"]);
    let listed = help.split_once("Commands:\n").unwrap().1.lines().take_while(|line| !line.is_empty());
    let commands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    for command in commands.filter(|command| !["", "help"].contains(command)) {
        assert_mentions(&page(command), &[".SH SYNOPSIS"]);
    }
    assert_mentions(&page("server"), &[r"\-\-cluster\-init"]);
    assert_mentions(&page("bundle-list"), &["coracle bundle list"]);
}
