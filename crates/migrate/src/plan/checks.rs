//! What stands in the way of a migration.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use coracle_components::Minor;
use coracle_components::skew::Supported;
use coracle_config::{Layout, Problems, Program, Role};

use super::contents_of;
use crate::datastore::Kind;
use crate::record::{self, Record};
use crate::source::Source;
use crate::{Listing, files, machine, settings, tree};

/// Besides the copies: the first snapshot, logs, and what a node writes as it starts.
const HEADROOM: u64 = 128 << 20;

pub(super) fn check_places(source: &Source, ours: &Layout, earlier: Option<&Record>) -> Result<()> {
    let (k3s, role) = (&source.layout, source.resolved.role());
    let (from, to, is_server) = (k3s.root().display(), ours.root().display(), k3s.server_cred().exists());
    let has_run = if role == Role::Server { is_server } else { k3s.agent().join("server-ca.crt").exists() };
    ensure!(has_run, "no {role} of k3s has run in {from}; check its --data-dir");
    let real = |path: &Path| -> Result<PathBuf> {
        let nearest = tree::nearest(path);
        Ok(nearest.canonicalize()?.join(path.strip_prefix(nearest)?))
    };
    let (old, new) = (real(k3s.root())?, real(ours.root())?);
    let is_apart = |part: &str| !old.starts_with(new.join(part)) && !new.starts_with(old.join(part));
    ensure!(old != new && is_apart("server") && is_apart("agent"), "{to} overlaps k3s's {from}; give another --to");
    if let Some(earlier) = earlier.filter(|it| it.from != k3s.root() || it.to != ours.root() || it.role() != role) {
        bail!(
            "the migration of a {} from {} to {} is unfinished; run it as before, or run `coracle migrate --undo`",
            earlier.role(),
            earlier.from.display(),
            earlier.to.display()
        );
    }
    Ok(())
}

pub(super) fn check_vacant(ours: &Layout, has_begun: bool, problems: &mut Problems) {
    let is_half_migrated = has_begun && record::marker(ours).exists();
    if !is_half_migrated && !contents_of(ours).is_empty() {
        let dir = ours.root().display();
        problems.push(format!("{dir} holds a node of Coracle's; remove it with `coracle uninstall`, or give --to"));
    }
    let config = Program::Coracle.config_file();
    let has_drop_ins = std::fs::read_dir(format!("{config}.d")).is_ok_and(|mut entries| entries.next().is_some());
    if has_drop_ins || (!has_begun && Path::new(config).exists()) {
        problems.push(format!("Coracle has settings in {config} or {config}.d; move them away until afterwards"));
    }
    if !matches!(coracle_install::installed_data_dir(), Ok(None)) {
        problems.push("Coracle is installed as a service here; remove it with `coracle uninstall`");
    }
}

/// Pods that are left in another runtime would run twice, on the same volumes.
pub(super) fn check_former_runtime(source: &Source, is_managed: bool, listing: &mut Listing, problems: &mut Problems) {
    let given = |name: &str| settings::text(&source.resolved, name);
    // The flag may have been taken out of k3s's settings.
    let had_docker = given("docker").as_deref() == Some("true") || Path::new("/run/k3s/cri-dockerd").exists();
    if is_managed && had_docker && machine::docker_runs_pods() {
        problems.push(
            "Docker still runs k3s's pods, which would then run twice; stop them with \
             `docker stop $(docker ps -qf label=io.kubernetes.pod.uid)`",
        );
    }
    if is_managed && given("container-runtime-endpoint").is_some() {
        listing.notes.push("Stop the pods in k3s's runtime first, or they run twice, on the same volumes.".into());
    }
}

pub(super) fn check_space(
    k3s: &Layout,
    ours: &Layout,
    kind: Option<&Kind>,
    mut bytes: u64,
    problems: &mut Problems,
) -> Result<()> {
    let data = match kind {
        Some(Kind::Sqlite(file)) => Some(file.clone()),
        Some(Kind::ManagedEtcd) => Some(k3s.etcd_data()),
        _ => None,
    };
    if let Some(data) = data {
        tree::walk(&data, &|_| tree::How::Copy, &mut |_, facts, _| {
            bytes += facts.len();
            Ok(())
        })?;
    }
    let (needed, free) = (bytes + HEADROOM, tree::free_space(ours.root())?);
    if needed > free {
        problems.push(format!(
            "{} needs {} and has {} free; make room, or give --to a directory on the mount of {}, where images take none",
            ours.root().display(),
            files::size(needed),
            files::size(free),
            k3s.root().display()
        ));
    }
    Ok(())
}

pub(super) fn version_problem(minor: Option<Minor>) -> Option<String> {
    let Supported { oldest, newest } = Supported::THIS_RELEASE;
    let Some(minor) = minor else {
        return Some(format!("cannot tell which Kubernetes k3s ran; give --k3s-version, such as {newest}"));
    };
    let fix = if minor < oldest {
        format!("first upgrade k3s to {oldest}, one minor at a time")
    } else {
        format!("install a release that has {minor}")
    };
    (!(oldest..=newest).contains(&minor))
        .then(|| format!("k3s ran Kubernetes {minor}, and this release of Coracle runs {oldest} to {newest}; {fix}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_minor_that_this_release_runs_is_taken_over() {
        assert!(Minor::SUPPORTED.iter().all(|minor| version_problem(Some(*minor)).is_none()));
        assert!(version_problem(Some(Minor(Minor::OLDEST.0 - 1))).unwrap().contains("first upgrade k3s"));
        assert!(version_problem(Some(Minor(Minor::NEWEST.0 + 1))).unwrap().contains("install a release"));
        assert!(version_problem(None).unwrap().contains("--k3s-version"));
    }
}
