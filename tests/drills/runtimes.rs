//! Runtimes whose programs are large, or have to be built.

use crate::harness::{
    Host, PATIENCE, Sandbox, assert_mentions, busybox_image, eventually, go_program, holds, unpacked,
};

fn path_with(host: &Host, dirs: &str) -> String {
    format!("PATH={dirs}:{}", host.sh("echo $PATH").trim())
}

#[test]
fn pods_run_on_fuse_overlayfs_and_outlive_a_restart() {
    let package = "github.com/containerd/fuse-overlayfs-snapshotter/v2/cmd/containerd-fuse-overlayfs-grpc";
    let dirs =
        [go_program(package, "v2.1.7"), unpacked("fuse-overlayfs").join("usr/bin"), unpacked("fuse3").join("sbin")];
    let cluster = Sandbox::bare("fuse", &[]);
    let host = cluster.host("server-1");
    let flags = ["--", "--snapshotter=fuse-overlayfs"];
    assert_mentions(&host.try_start(&flags).unwrap_err(), &["--snapshotter fuse-overlayfs needs the program"]);

    let path = path_with(&host, &std::env::join_paths(dirs).unwrap().into_string().unwrap());
    host.start_with(&[&["--env", &path], &flags[..]].concat());
    cluster.load(busybox_image());
    cluster.deploy_web("web", "");
    let containers = cluster.containers();
    host.stop();
    host.start_with(&["--env", &path]);
    eventually("the root", PATIENCE, || holds(&cluster.try_exec("web", "grep ' / ' /proc/mounts")?, "fuse-overlayfs"));
    assert_eq!(cluster.containers(), containers);
    host.sh("coracle killall");
    eventually("its processes to end", PATIENCE, || host.try_sh("! pgrep -a fuse-overlayfs"));
}

/// Docker is real. containerd stands in for cri-dockerd, with the settings that the arguments give.
const SHIM: &str = r#"#!/bin/sh
printf '%s\n' "$@" >/run/arguments
given() { sed -n "s|^--$1=\(unix://\)\?||p" /run/arguments; }
cat >/run/shim.toml <<END
version = 2
root = "$(given cri-dockerd-root-directory)"
state = "/run/shim"
disabled_plugins = ["io.containerd.internal.v1.opt"]
grpc.address = "$(given container-runtime-endpoint)"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$(given pod-infra-container-image)"
restrict_oom_score_adj = true
disable_apparmor = true
cni = {conf_dir = "$(given cni-conf-dir)", bin_dir = "$(given cni-bin-dir)"}
END
ln -sf "$(command -v containerd)" /run/cri-dockerd
exec /run/cri-dockerd --config=/run/shim.toml
"#;

#[test]
fn docker_gets_the_pause_image_and_loses_only_the_pods_containers() {
    let (root, cluster) = (unpacked("docker.io"), Sandbox::bare("docker", &[]));
    let (host, root) = (cluster.host("server-1"), root.display());
    let flags = ["--", "--docker", "--container-runtime-endpoint=unix:///run/other.sock"];
    assert_mentions(&host.try_start(&flags).unwrap_err(), &["--docker needs the program cri-dockerd"]);

    host.write("/var/lib/bin/cri-dockerd", SHIM);
    host.sh("chmod +x /var/lib/bin/cri-dockerd");
    let path = path_with(&host, "/var/lib/bin");
    host.start_with(&[&["--no-wait", "--env", &path], &flags[..]].concat());
    host.await_word("Docker fails at /run/other.sock");
    let daemon = format!(
        "PATH=$CORACLE_COMPONENTS_DIR/bin:$PATH exec {root}/usr/sbin/dockerd -H unix:///run/other.sock \
         --iptables=false --bridge=none --ip-forward=false --userland-proxy=false --oom-score-adjust=0"
    );
    let _daemon = host.spawn(&["sh", "-c", &daemon]);
    let docker = |line: &str| host.sh(&format!("{root}/usr/bin/docker -H unix:///run/other.sock {line}"));
    host.await_ready();
    assert_mentions(
        &host.read("/run/arguments"),
        &["--docker-endpoint=unix:///run/other.sock", "--cni-cache-dir=/var/lib/cni"],
    );

    let pause = docker("images --format {{.Repository}}:{{.Tag}}").trim().to_owned();
    docker(&format!("save -o /run/pause.tar {pause}"));
    let ctr = "coracle ctr --address /run/k3s/cri-dockerd/cri-dockerd.sock";
    host.sh(&format!("{ctr} images import /run/pause.tar; {ctr} images import - <{}", busybox_image().display()));
    cluster.deploy_web("web", "");
    cluster.try_exec("web", "true").unwrap();
    docker(&format!("run -d --name bystander {pause}"));
    docker(&format!("run -d --name of-a-pod --label io.kubernetes.docker.type=podsandbox {pause}"));

    host.sh("coracle killall; ! pgrep -x httpd");
    assert_eq!(docker("ps -a --format {{.Names}}").trim(), "bystander");
    docker(&format!("run -d --label io.kubernetes.docker.type=podsandbox {pause}"));
    host.start_with(&["--no-wait", "--"]);
    host.await_word("would run twice");
}
