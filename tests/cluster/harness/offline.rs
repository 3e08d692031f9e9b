//! Runs a bundle as on a machine that has nothing else.

use super::{Background, Host, Outcome, PATIENCE, eventually};

/// Without the sandbox's programs and variables.
fn line(file: &str, arguments: &str) -> String {
    format!("exec env -i KUBECACHEDIR=/run/kubectl PATH=/usr/sbin:/usr/bin:/sbin:/bin {file} {arguments}")
}

impl Host<'_> {
    /// Covers the machine's cache of programs until the host's next boot.
    pub fn hide_upstream_programs(&self) {
        self.sh(
            r#"cache=${XDG_CACHE_HOME:-$HOME/.cache}/coracle; [ ! -d "$cache" ] || mount -t tmpfs -r tmpfs "$cache""#,
        );
    }

    pub fn offline(&self, file: &str, arguments: &str) -> Outcome {
        self.try_sh(&line(file, arguments))
    }

    /// Returns once the node is ready.
    pub fn spawn_offline(&self, file: &str, arguments: &str) -> Background {
        let node = self.spawn(&["sh", "-c", &line(file, arguments)]);
        eventually("the node", PATIENCE, || self.offline(file, "status").map_err(|said| said + &node.output()));
        node
    }

    pub fn run_offline_pod(&self, file: &str, name: &str, image: &str) {
        let run = format!("kubectl run {name} --image {image} --image-pull-policy Never -- sleep 3600");
        eventually("the pod to be accepted", PATIENCE, || self.offline(file, &run));
        eventually("the pod to run", PATIENCE, || self.offline(file, &format!("kubectl exec {name} -- true")));
    }
}
