//! The real crictl. No package holds it, and it takes minutes to build.

use crate::harness::{BUSYBOX, Sandbox, assert_mentions, busybox_image, go_program};

#[test]
fn crictl_reaches_the_nodes_runtime() {
    let (_, version) = coracle_components::pinned_versions().into_iter().find(|(name, _)| *name == "crictl").unwrap();
    let dir = go_program("sigs.k8s.io/cri-tools/cmd/crictl", &format!("v{version}"));
    let sandbox = Sandbox::up("crictl", &[]);
    sandbox.load(busybox_image());
    sandbox.deploy_web("web", "");
    let host = sandbox.host("server-1");
    host.sh("mkdir /var/lib/bin; ln -s $(realpath $(command -v coracle)) /var/lib/bin/crictl");
    // The link is the only crictl on the PATH, so the real one is found as the other programs are.
    let start = format!("export PATH=/var/lib/bin CORACLE_COMPONENTS_DIR={}", dir.display());
    let crictl = |line: &str| host.sh(&format!("{start}; crictl {line} 2>&1"));
    let listed = crictl("images");
    assert_mentions(&listed, &[BUSYBOX.split(':').next().unwrap()]);
    assert!(!listed.to_lowercase().contains("warn"), "{listed}");
    let container = crictl("ps --name web -q");
    assert_eq!(crictl(&format!("exec {} hostname", container.trim())).trim(), sandbox.pod_of("web"));
}
