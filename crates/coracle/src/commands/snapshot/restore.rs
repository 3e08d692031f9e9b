//! `coracle snapshot restore`. All that can refuse comes before the first change.

use std::fmt::Write;
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use coracle_backup::Snapshot;
use coracle_config::Layout;
use coracle_host::lock::{self, Lock};
use coracle_server::snapshots::{Sealed, Source, Unsealed, label, own_endpoint};
use coracle_store::restore::{Contents, Holds, Target};

use super::subject::{Options, Subject};
use crate::commands::print;
use crate::node::locate;

#[derive(clap::Args)]
pub struct Args {
    /// A file, a name from `list`, or s3://BUCKET/KEY
    snapshot: String,
    /// Replace a datastore that has data; what it held is kept
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    options: Options,
}

pub async fn run(Args { snapshot: mut name, force, mut options }: Args) -> Result<()> {
    let in_s3 = name.starts_with("s3://");
    if let Some(place) = name.strip_prefix("s3://") {
        let (bucket, key) = place.split_once('/').context("name a snapshot in S3 as s3://BUCKET/KEY")?;
        let (folder, file_name) = key.rsplit_once('/').unwrap_or(("", key));
        options.flags.set("etcd-s3-bucket", bucket);
        options.flags.set("etcd-s3-folder", folder);
        name = file_name.to_owned();
    }
    let subject = Subject::find(options)?;
    ensure!(
        subject.socket.is_none(),
        "a running store cannot be restored; stop it, and give its database as --endpoint"
    );
    let is_member = subject.layout().is_some_and(|layout| layout.etcd_data().exists());
    let endpoint = own_endpoint(&subject.settings)?.filter(|_| !is_member).context(
        "restoring into etcd is not available in this release; restore into SQLite, PostgreSQL or MySQL, in a \
         --data-dir that holds no etcd data",
    )?;

    let mut sealed = Sealed::default();
    let snapshot = fetch(&subject, &name, in_s3, &mut sealed).await?;
    let (configured, on_disk) = subject.servers_tokens();
    let own_tokens: Vec<_> = configured.iter().cloned().chain(on_disk).collect();
    let mut keys = sealed.open(subject.flags.token()?, &own_tokens)?;
    ensure!(
        keys.is_some() || subject.layout().is_none(),
        "this snapshot holds no keys of a Coracle or k3s cluster, so a server could not start on it; to restore it for \
         `coracle store serve`, give --endpoint. Nothing was changed"
    );
    let mut keeps_token = false;
    if let (Some(keys), Some(layout), Some(token)) = (&mut keys, subject.layout(), own_tokens.first()) {
        keeps_token = keys.keep_token(layout, token)?;
    }

    let _stopped = subject.layout().map(keep_server_out).transpose()?;
    let target = Target::claim(&endpoint).await?;
    let has_data = target.holds() == Holds::Data;
    ensure!(force || !has_data, "{endpoint} has data; to replace it, add --force. What it holds now will be kept");
    ensure!(
        force || !(endpoint.is_shared() && target.holds() == Holds::Damage),
        "{endpoint} is damaged, so what it holds cannot be kept as a snapshot; dump it with the database's own tools if \
         you want it, and add --force"
    );
    if has_data && endpoint.is_shared() {
        let (source, label) = (Source::Database(endpoint.clone()), label("before-restore", &subject.node()));
        let saved = source.save(&subject.directory(), &label, false).await;
        let entry = saved.context("nothing was changed, since what the database holds could not be saved")?;
        print(format!("What the database held is kept in {}\n", entry.location))?;
    }

    let restored = target.restore(contents(&snapshot, keys.as_ref())?).await?;
    let (header, mut report) = (&snapshot.header, String::new());
    writeln!(report, "Restored {} keys of {}, as of {:.0}, into {endpoint}", snapshot.keys, header.node, header.time)?;
    writeln!(report, "The revision went from {} to {}, so that clients read anew", header.revision, restored.revision)?;
    if let Some(kept) = restored.kept {
        writeln!(report, "The file that was there is kept as {}", kept.display())?;
    }
    print(std::mem::take(&mut report))?;
    let Some((keys, layout)) = keys.zip(subject.layout()) else {
        return Ok(print("\nNext: start the store, and restart each kube-apiserver that uses it.\n")?);
    };
    if !endpoint.is_shared() {
        coracle_server::forget_move(layout)?;
    }
    let unfinished = "the datastore is restored, but the keys are not; mend this, and restore again with --force";
    if let Some(aside) = keys.install(layout).context(unfinished)? {
        writeln!(report, "The keys that were there differ from the snapshot's, and are kept in {}", aside.display())?;
    }
    if keeps_token {
        writeln!(report, "The token was rotated after the snapshot, and stays as this server has it")?;
    } else {
        writeln!(report, "The snapshot's token is in force; if it was rotated since, rotate it again")?;
    }
    writeln!(report, "\nNext: start `coracle server` with the flags that the cluster had.")?;
    let token_file = layout.server_token();
    let notes = [
        (configured.is_some_and(|token| !keys.has_token(&token)), "its --token is another cluster's: leave it out"),
        (!subject.is_the_servers_datastore(), "give it the datastore that you gave here"),
        (keys.encrypts_secrets(), "it needs --secrets-encryption"),
        (true, &format!("the token is in {}", token_file.display())),
        (endpoint.is_shared(), "then start the other servers, with that token"),
    ];
    notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| writeln!(report, "  - {note}"))?;
    Ok(print(report)?)
}

/// A path, else a name in the directory, else one in S3.
async fn fetch(subject: &Subject, name: &str, in_s3: bool, sealed: &mut Sealed) -> Result<Snapshot> {
    let dir = &subject.settings.snapshots.dir;
    let is_missing = |path: &Path| path.try_exists().is_ok_and(|exists| !exists);
    if let Some(path) = [name.into(), dir.join(name)].into_iter().find(|path| !in_s3 && !is_missing(path)) {
        return Ok(Snapshot::open(&path, |key| sealed.notice(key))?);
    }
    let bucket = if name.contains('/') { None } else { subject.bucket().await? };
    let Some(bucket) = bucket else {
        bail!("there is no {name}, here or in {}; `coracle snapshot list` shows what there is", dir.display());
    };
    // The temporary directory may be in memory.
    let is_writable = |dir: &&Path| dir.is_dir() && coracle_host::fs::check_writable(&dir.join(name)).is_ok();
    let room = dir.ancestors().find(is_writable).map_or_else(std::env::temp_dir, Into::into);
    Ok(Snapshot::verify(bucket.download(name, &room).await?, &bucket.location(name), |key| sealed.notice(key))?)
}

fn keep_server_out(layout: &Layout) -> Result<Lock> {
    let running = || format!("a server is using {}; stop it, and try again", layout.root().display());
    ensure!(lock::holder(&locate::lock(layout))?.is_none(), running());
    if !layout.root().exists() {
        coracle_host::fs::create_private_dir(layout.root())?;
    }
    coracle_host::fs::create_private_dir(&layout.run())?;
    Lock::acquire(&locate::lock(layout))?.with_context(running)
}

fn contents(snapshot: &Snapshot, unsealed: Option<&Unsealed>) -> Result<Contents> {
    let keys = snapshot.read_keys()?.map(|key| key.map_err(io::Error::other));
    Ok(Contents {
        revision: snapshot.header.revision,
        age: snapshot.header.age(),
        leases: snapshot.leases.iter().map(|lease| (lease.id, lease.ttl)).collect(),
        keys: match unsealed {
            Some(unsealed) => Box::new(unsealed.among(keys)),
            None => Box::new(keys),
        },
    })
}
