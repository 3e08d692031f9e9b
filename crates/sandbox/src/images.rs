//! Imports an image archive on every host.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Seek;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::process::poll_until;
use crate::{Host, Progress, Sandbox, State, archive};

/// containerd's CRI plugin puts this label on an image once the kubelet can see it.
const UNSEEN_FILTER: &str = r#"labels."io.cri-containerd.image"!=managed"#;
const SEEN_LIMIT: Duration = Duration::from_secs(120);

impl Sandbox {
    /// Returns when pods can use the archive's images on every host whose runtime is running.
    pub fn load(&self, path: &Path, progress: Progress<'_>) -> Result<()> {
        let mut archive = archive::open_whole(path, &self.directory)?;
        let mut loaded = false;
        for host in self.hosts() {
            if host.settings()?.no_runtime {
                continue;
            }
            if host.state() < State::Starting {
                progress(&format!("{} is skipped, since coracle is not running there", host.name()));
                continue;
            }
            archive.rewind()?;
            host.import(&archive).with_context(|| format!("cannot load {} on {}", path.display(), host.name()))?;
            progress(&format!("{} has the archive's images", host.name()));
            loaded = true;
        }
        ensure!(loaded, "no host of {} runs a container runtime; start one first", self.record.name);
        Ok(())
    }
}

impl Host<'_> {
    fn import(&self, archive: &File) -> Result<()> {
        let unseen = || -> Result<BTreeSet<String>> {
            let listed = self.ctr_images(&["list", "--quiet", UNSEEN_FILTER], Stdio::null())?;
            Ok(listed.lines().map(str::to_owned).collect())
        };
        let before = unseen()?;
        self.ctr_images(&["import", "-"], archive.try_clone()?.into())?;
        let seen = poll_until(SEEN_LIMIT, || Ok(unseen()?.is_subset(&before)))?;
        ensure!(seen, "containerd does not offer the images to the kubelet; are they built for this machine's CPU?");
        Ok(())
    }

    fn ctr_images(&self, arguments: &[&str], input: Stdio) -> Result<String> {
        let mut command = Command::new("coracle");
        command.args(["ctr", "--namespace", "k8s.io", "images"]).args(arguments);
        command.env_clear().envs(self.client_environment()?).stdin(input);
        self.output(command)
    }
}
