//! `--components-dir`, exports, and the host's nft.

use std::fs;

use super::{World, assert_says, released, script};
use crate::{Minor, Program, Request, minors_in};

fn in_dir(world: &World, dir: &str, programs: &[Program]) -> Request {
    Request { components_dir: Some(world.at(dir)), ..released(programs) }
}

#[tokio::test]
async fn all_that_a_directory_lacks_is_listed_and_nothing_is_fetched() {
    let world = World::new().await;
    script(&world.at("given/bin/kubelet"), "");
    script(&world.at("given/cni/bridge"), "");
    fs::write(world.at("given/bin/runc"), "").unwrap();
    let error = world.resolve(&in_dir(&world, "given", Program::NODE)).await.unwrap_err();
    assert_says(
        &error,
        &["kube-proxy, containerd,", "runc (there, but not an executable", "portmap", "nftables package"],
    );
    assert!(!error.contains("kubelet") && !error.contains("bridge"), "{error}");
    assert!(world.server.state.lock().targets.is_empty());
}

#[tokio::test]
async fn a_flat_directory_works_and_its_programs_come_before_the_hosts() {
    let world = World::new().await;
    for name in Program::Cni.files().into_iter().chain(["etcd"]) {
        script(&world.at("flat").join(name), "");
    }
    script(&world.at("sbin/nft"), "echo nftables v1.0.1");
    let components =
        world.resolve(&in_dir(&world, "flat", &[Program::Nft, Program::Cni, Program::Etcd])).await.unwrap();
    assert_eq!(components.cni_dir(), world.at("flat"));
    assert_eq!(components.bin_dirs(), [world.at("flat"), world.at("sbin")]);
}

#[tokio::test]
async fn an_export_is_a_valid_directory_and_can_be_repeated() {
    let world = World::new().await;
    script(&world.at("path/nft"), "echo nftables v1.1.3");
    let fetched = world.resolve(&released(Program::ALL)).await.unwrap();
    fetched.export(&world.at("export")).unwrap();
    fetched.export(&world.at("export")).unwrap();
    let exported = world.resolve(&in_dir(&world, "export", Program::ALL)).await.unwrap();
    assert_eq!((exported.bin_dirs(), exported.cni_dir()), (vec![world.at("export/bin")], world.at("export/cni")));

    // Exporting onto itself must not turn the links into loops.
    exported.export(&world.at("export")).unwrap();
    assert_eq!(fs::read(exported.path(Program::Runc)).unwrap(), fs::read(fetched.path(Program::Runc)).unwrap());
}

#[tokio::test]
async fn the_hosts_nft_is_used_only_if_new_enough_and_wanted() {
    let world = World::new().await;
    let request = released(&[Program::Nft]);
    script(&world.at("path/nft"), "echo nftables v0.9.8");
    assert_says(&world.resolve(&request).await.unwrap_err(), &["nft 1.0.1 or later", "nftables package"]);

    script(&world.at("sbin/nft"), "echo nftables v1.0.6");
    assert_eq!(world.resolve(&request).await.unwrap().path(Program::Nft), world.at("sbin/nft"));

    let bundled = Request { prefer_bundled: true, ..request };
    assert_says(&world.resolve(&bundled).await.unwrap_err(), &["--prefer-bundled-bin"]);
}

#[tokio::test]
async fn a_directory_holds_several_minors_and_tells_which() {
    let world = World::new().await;
    script(&world.at("given/bin/kubelet"), "echo Kubernetes v1.34.1");
    script(&world.at("given/bin/runc"), "");
    script(&world.at("given/kubernetes-1.33/kubelet"), "");
    assert_eq!(minors_in(&world.at("given"), Program::Kubelet).await, [Minor(33), Minor(34)].into());
    for (minor, kubelet) in [(33, "given/kubernetes-1.33/kubelet"), (34, "given/bin/kubelet")] {
        let request = Request { minor: Minor(minor), ..in_dir(&world, "given", &[Program::Kubelet, Program::Runc]) };
        let found = world.resolve(&request).await.unwrap();
        assert_eq!(
            [Program::Kubelet, Program::Runc].map(|p| found.path(p)),
            [kubelet, "given/bin/runc"].map(|p| world.at(p))
        );
    }

    // One minor's programs never fill a gap in another's.
    script(&world.at("given/bin/kubectl"), "");
    let request = Request { minor: Minor(33), ..in_dir(&world, "given", &[Program::Kubectl]) };
    assert_says(&world.resolve(&request).await.unwrap_err(), &["lacks: kubectl"]);
}

#[tokio::test]
async fn a_minor_that_cannot_be_fetched_leaves_the_other_in_the_cache() {
    let world = World::new().await;
    let kept = world.kubectl().await.unwrap();
    let of = |minor| Request { minor, ..released(&[Program::Kubectl]) };
    assert_says(&world.resolve(&of(Minor::OLDEST)).await.unwrap_err(), &[Minor::OLDEST.version().unwrap()]);
    assert_says(&world.resolve(&of(Minor(20))).await.unwrap_err(), &["no programs for Kubernetes 1.20"]);
    assert!(kept.exists());
}
