//! `--cluster-reset`: this server becomes the only member of a new etcd, with its own data or a snapshot's.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use coracle_components::{Components, Program};
use coracle_config::{Layout, Problems, ServerSettings};
use coracle_etcd::{Home, Survivor};
use coracle_host::fs;
use coracle_supervise::Supervisor;

use super::into_etcd::{Planted, copy_of, replace};
use super::{Source, bucket, config_secret, ensure_others_are_down, fetch, restore_into_etcd, split_s3_url};

/// As in k3s. A flag that is left in a service's settings must not reset the cluster at every start.
fn guard(layout: &Layout) -> PathBuf {
    layout.server_db().join("reset-flag")
}

pub(super) fn check(settings: &ServerSettings, problems: &mut Problems) {
    let (given, guard) = (&settings.datastore, guard(&settings.layout));
    if given.cluster_reset && guard.exists() {
        problems.push(format!(
            "the cluster has been reset already; start without --cluster-reset now. To reset it again, delete {}",
            guard.display()
        ));
    } else if given.cluster_reset && given.restore_path.is_none() && !Home::new(&settings.layout).is_member() {
        problems.push(format!(
            "--cluster-reset finds no etcd data in {}; check --data-dir, or give a snapshot with \
             --cluster-reset-restore-path",
            settings.layout.etcd_data().display()
        ));
    }
}

/// At an ordinary start.
pub(crate) fn allow_reset(layout: &Layout) -> std::io::Result<()> {
    fs::remove(&guard(layout))
}

/// What [`reset`] runs.
pub fn reset_programs(settings: &ServerSettings) -> Vec<Program> {
    Vec::from_iter(settings.datastore.restore_path.is_none().then_some(Program::Etcd))
}

/// Returns what to tell the operator. Until its last step it can simply be run again.
pub async fn reset(settings: &ServerSettings, components: &Components, supervisor: &Supervisor) -> Result<String> {
    let (layout, mut report) = (&settings.layout, String::new());
    ensure_others_are_down(layout).await?;
    let kept = match &settings.datastore.restore_path {
        Some(name) => restore(settings, name, &mut report).await?,
        None if Home::new(layout).is_seeded() => Vec::new(),
        None => {
            let Planted { revision, kept } = keep_own_data(settings, components, supervisor).await?;
            writeln!(report, "The revision is now {revision}, so that clients read anew")?;
            kept
        }
    };
    fs::write_atomic(&guard(layout), "", 0o600)?;
    kept.iter().try_for_each(|path| writeln!(report, "What was there is kept in {}", path.display()))?;
    writeln!(report, "This server is now the only member of etcd.\n\nNext: start it without --cluster-reset.")?;
    writeln!(report, "  - {}", super::REJOINING)?;
    Ok(report)
}

async fn keep_own_data(settings: &ServerSettings, components: &Components, supervisor: &Supervisor) -> Result<Planted> {
    let home = Home::new(&settings.layout);
    let workshop = home.workshop()?;
    let survivor = Survivor::start(&home, &components.path(Program::Etcd), workshop.path(), supervisor).await?;
    let copy = copy_of(settings, &Source::socket(survivor.socket.clone()), &workshop).await;
    survivor.stop().await;
    replace(settings, &workshop, &copy?, None).await
}

async fn restore(settings: &ServerSettings, given: &str, report: &mut String) -> Result<Vec<PathBuf>> {
    let (layout, mut s3, url) = (&settings.layout, settings.snapshots.s3.clone(), split_s3_url(given)?);
    if let Some((bucket, folder, _)) = url {
        (s3.enabled, s3.bucket, s3.folder) = (true, Some(bucket.into()), folder.into());
    }
    let find_bucket = async {
        if !s3.enabled {
            return Ok(None);
        }
        ensure!(
            config_secret(&s3).is_none(),
            "the S3 settings are in a Secret, which cannot be read now; give --etcd-s3-bucket and the other flags"
        );
        Ok(Some(bucket(&s3, None).await?))
    };
    let name = url.map_or(given, |(.., name)| name);
    let (snapshot, sealed) = fetch(name, &settings.snapshots.dir, url.is_some(), find_bucket).await?;
    let on_disk =
        coracle_config::read_text(&layout.server_token()).map(|text| coracle_config::Secret::new(text.trim()));
    let keys = sealed.open(settings.join.token.clone(), &Vec::from_iter(on_disk))?;
    let keys = keys.context("this snapshot holds no keys of a Coracle or k3s cluster. Nothing was changed")?;

    let Planted { revision, mut kept } = restore_into_etcd(settings, &snapshot, &keys).await?;
    kept.extend(
        keys.install(layout).context("the data is restored, but the keys are not; mend this, and reset again")?,
    );
    writeln!(report, "Restored {} keys from {given}", snapshot.keys)?;
    writeln!(report, "The revision went from {} to {revision}, so that clients read anew", snapshot.header.revision)?;
    writeln!(report, "The snapshot's token is in force; if it was rotated since, rotate it again")?;
    if keys.encrypts_secrets() {
        writeln!(report, "Its Secrets are encrypted, so every server needs --secrets-encryption")?;
    }
    Ok(kept)
}
