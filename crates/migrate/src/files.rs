//! Which files of a data directory go from k3s to Coracle, and back.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use coracle_config::Layout;

use crate::tree::{self, How};

struct Part {
    path: &'static str,
    what: &'static str,
    /// Gets the path from the part's root on.
    choose: fn(&Path) -> How,
    goes_back: bool,
}

const fn part(path: &'static str, what: &'static str, choose: fn(&Path) -> How, goes_back: bool) -> Part {
    Part { path, what, choose, goes_back }
}

const MANIFESTS: [&str; 2] = ["server/manifests", "agent/pod-manifests"];

/// The cluster's keys go back as bootstrap data, and k3s makes its own leaves from them.
const PARTS: [Part; 14] = [
    part("server/tls", "authorities and certificates", tls, false),
    part("server/cred", "passwords and encryption keys", credential, false),
    part("server/token", "the token", |_| How::Copy, true),
    part(MANIFESTS[0], "manifests", |_| How::Copy, true),
    part("server/static", "files served at /static", |_| How::Copy, true),
    part("server/db/snapshots", "snapshots", |_| How::Share, false),
    part("agent", "the node's certificates and known servers", identity, true),
    part(MANIFESTS[1], "static pods", |_| How::Copy, true),
    part("agent/images", "image archives", archive, false),
    part("agent/containerd", "containerd's images", image, false),
    part("agent/cri-dockerd", "cri-dockerd's records", |_| How::Copy, false),
    part("agent/etc/containerd", "containerd's templates and drop-ins", template, false),
    part("agent/etc", "your kubelet drop-ins and CNI configuration", configuration, false),
    part("data/cni", "your CNI plugins", |_| How::Copy, false),
];

fn names(path: &Path) -> Vec<&str> {
    path.iter().map(|name| name.to_str().unwrap_or("?")).collect()
}

fn copy_if(wanted: bool) -> How {
    if wanted { How::Copy } else { How::Skip }
}

fn tls(path: &Path) -> How {
    copy_if(!matches!(names(path)[..], ["temporary-certs" | "dynamic-cert.json"]))
}

/// A kubeconfig names files in the directory that it was written for.
fn credential(path: &Path) -> How {
    copy_if(path.extension().is_none_or(|ending| ending != "kubeconfig"))
}

fn identity(path: &Path) -> How {
    let is_key = path.extension().is_some_and(|ending| ending == "crt" || ending == "key");
    copy_if(is_key || matches!(names(path)[..], [] | ["k3s-agent-load-balancer.json" | "node-password.txt"]))
}

fn archive(path: &Path) -> How {
    if path == Path::new(".cache.json") { How::Skip } else { How::Share }
}

/// Layers and blobs are never written again. The databases are, so each side has its own.
fn image(path: &Path) -> How {
    match names(path)[..] {
        [name] if name.starts_with("containerd") || name == "tmpmounts" => How::Skip,
        [_, "snapshots" | "blobs", ..] => How::Share,
        _ => How::Copy,
    }
}

fn template(path: &Path) -> How {
    copy_if(names(path).first().is_none_or(|name| name.ends_with(".tmpl") || name.ends_with(".toml.d")))
}

fn configuration(path: &Path) -> How {
    copy_if(match names(path)[..] {
        ["kubelet.conf.d", "00-k3s-defaults.conf" | "10-cli-config.conf" | "20-cli-config-dir"] => false,
        ["cni", "net.d", "10-flannel.conflist"] => false,
        [] | ["kubelet.conf.d" | "cni", ..] => true,
        _ => false,
    })
}

pub struct Transfer<'a> {
    pub from: &'a Layout,
    pub to: &'a Layout,
    pub is_server: bool,
    /// Relative to the data directory.
    pub left_behind: &'a [PathBuf],
}

#[derive(Default)]
pub struct Survey {
    pub lines: Vec<String>,
    /// What the copy will take up.
    pub bytes: u64,
    pub manifests: Vec<PathBuf>,
}

impl Transfer<'_> {
    fn parts(&self) -> impl Iterator<Item = &'static Part> {
        let all: &'static [Part] = &PARTS;
        all.iter().filter(|part| self.is_server || !part.path.starts_with("server"))
    }

    fn choose(&self, part: &Part, path: &Path) -> How {
        let whole = Path::new(part.path).join(path);
        // k3s links its own plugins to the release that it has unpacked.
        let is_k3ss_plugin = || {
            let target = self.from.root().join(&whole).read_link();
            target.is_ok_and(|target| target.ends_with("bin/cni") || target == Path::new("cni"))
        };
        if self.left_behind.contains(&whole) || (part.path == "data/cni" && is_k3ss_plugin()) {
            return How::Skip;
        }
        (part.choose)(path)
    }

    pub fn survey(&self) -> io::Result<Survey> {
        let mut survey = Survey::default();
        for part in self.parts() {
            let (root, mut files, mut shared) = (self.from.root().join(part.path), 0, 0);
            let can_link = tree::can_link(&root, self.to.root());
            tree::walk(&root, &|path| self.choose(part, path), &mut |path, facts, how| {
                let is_linked = can_link && how == How::Share && !facts.is_dir();
                *(if is_linked { &mut shared } else { &mut survey.bytes }) += facts.blocks() * 512;
                files += usize::from(!facts.is_dir());
                if MANIFESTS.contains(&part.path) && !facts.is_dir() {
                    survey.manifests.push(Path::new(part.path).join(path));
                }
                Ok(())
            })?;
            if files > 0 {
                let linked = if shared > 0 { format!(", {} as hard links", size(shared)) } else { String::new() };
                survey.lines.push(format!("{}, from {}{linked}", part.what, root.display()));
            }
        }
        Ok(survey)
    }

    pub fn carry(&self) -> io::Result<()> {
        self.parts().try_for_each(|part| self.copy(part))
    }

    /// `manifests` are those that once went the other way. One that was deleted since must not be applied again.
    pub fn carry_back(&self, manifests: &[PathBuf]) -> io::Result<()> {
        for part in self.parts().filter(|part| part.goes_back) {
            let (ours, theirs) = (self.from.root().join(part.path), self.to.root().join(part.path));
            // Scripts may have gone on writing to k3s's directories.
            let is_peoples = MANIFESTS.contains(&part.path) || part.path == "server/static";
            let stays = |path: &Path| is_peoples && is_later(&theirs.join(path), &ours.join(path));
            tree::copy(&ours, &theirs, &|path| if stays(path) { How::Skip } else { self.choose(part, path) })?;
        }
        for path in manifests.iter().filter(|path| self.from.root().join(path).symlink_metadata().is_err()) {
            let file = self.to.root().join(path);
            if file.symlink_metadata().is_ok() {
                let hidden = format!(".{}.deleted", file.file_name().unwrap_or_default().display());
                std::fs::rename(&file, file.with_file_name(hidden))?;
            }
        }
        Ok(())
    }

    fn copy(&self, part: &Part) -> io::Result<()> {
        tree::copy(&self.from.root().join(part.path), &self.to.root().join(part.path), &|path| self.choose(part, path))
    }
}

/// Whether `file` was written after `copy` was made or last changed.
fn is_later(file: &Path, copy: &Path) -> bool {
    let (Ok(file), Ok(copy)) = (file.symlink_metadata(), copy.symlink_metadata()) else { return false };
    file.is_file() && (file.mtime(), file.mtime_nsec()) > (copy.ctime(), copy.ctime_nsec())
}

pub fn size(bytes: u64) -> String {
    format!("{} MiB", bytes.div_ceil(1 << 20))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_the_users_goes_over_and_changes_come_back() {
        let dir = tempfile::tempdir().unwrap();
        let [k3s, ours] = ["k3s", "ours"].map(|name| Layout::new(dir.path().join(name)).unwrap());
        let write = |layout: &Layout, path: &str| coracle_host::fs::write_atomic(&layout.root().join(path), "x", 0o600);
        let carried = [
            "agent/client-kubelet.key",
            "agent/containerd/io.containerd.metadata.v1.bolt/meta.db",
            "agent/etc/cni/net.d/00-multus.conf",
            "agent/etc/containerd/config.toml.tmpl",
            "agent/etc/kubelet.conf.d/50-mine.conf",
            "data/cni/multus",
            "server/cred/passwd",
            "server/manifests/app/mine.yaml",
            "server/token",
        ];
        let left = [
            "agent/containerd/containerd.log",
            "agent/etc/cni/net.d/10-flannel.conflist",
            "agent/etc/containerd/config.toml",
            "agent/etc/kubelet.conf.d/00-k3s-defaults.conf",
            "agent/kubelet.kubeconfig",
            "data/1a2b/bin/cni",
            "server/cred/admin.kubeconfig",
            "server/db/state.db",
            "server/manifests/packaged/dns.yaml",
            "storage/pvc-1/data",
        ];
        carried.iter().chain(&left).for_each(|path| write(&k3s, path).unwrap());
        std::os::unix::fs::symlink(k3s.root().join("data/1a2b/bin/cni"), k3s.root().join("data/cni/bridge")).unwrap();
        let left_behind = &["server/manifests/packaged".into()];
        let there = Transfer { from: &k3s, to: &ours, is_server: true, left_behind };
        let survey = there.survey().unwrap();
        assert!(!ours.root().exists() && survey.lines.len() == 8, "{:?}", survey.lines);
        there.carry().unwrap();
        let mut found = Vec::new();
        let mut note = |path: &Path, facts: &std::fs::Metadata, _| {
            found.extend((!facts.is_dir()).then(|| path.display().to_string()));
            Ok(())
        };
        tree::walk(ours.root(), &|_| How::Copy, &mut note).unwrap();
        found.sort();
        assert_eq!(found, carried);

        std::fs::remove_file(ours.server_manifests().join("app/mine.yaml")).unwrap();
        write(&ours, "server/manifests/new.yaml").unwrap();
        Transfer { from: &ours, to: &k3s, is_server: true, left_behind }.carry_back(&survey.manifests).unwrap();
        let has = |name: &str| k3s.server_manifests().join(name).exists();
        assert!(has("new.yaml") && has("packaged/dns.yaml") && has("app/.mine.yaml.deleted") && !has("app/mine.yaml"));
    }

    #[test]
    fn a_manifest_that_was_changed_later_on_k3ss_side_stays() {
        let dir = tempfile::tempdir().unwrap();
        let [k3s, ours] = ["k3s", "ours"].map(|name| Layout::new(dir.path().join(name)).unwrap());
        let names = ["earlier.yaml", "later.yaml"];
        for (layout, text) in [(&k3s, "theirs"), (&ours, "ours")] {
            for name in names {
                coracle_host::fs::write_atomic(&layout.server_manifests().join(name), text, 0o600).unwrap();
            }
        }
        let later = std::time::SystemTime::now() + std::time::Duration::from_secs(60);
        std::fs::File::open(k3s.server_manifests().join("later.yaml")).unwrap().set_modified(later).unwrap();
        Transfer { from: &ours, to: &k3s, is_server: true, left_behind: &[] }.carry_back(&[]).unwrap();
        let found = names.map(|name| std::fs::read_to_string(k3s.server_manifests().join(name)).unwrap());
        assert_eq!(found, ["ours", "theirs"]);
    }
}
