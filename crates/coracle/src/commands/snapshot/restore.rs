//! `coracle snapshot restore`. All that can refuse comes before the first change.

use std::fmt::Write;
use std::io;

use anyhow::{Context, Result, ensure};
use coracle_backup::Snapshot;
use coracle_config::{DatastoreEndpoint, Layout};
use coracle_host::lock::{self, Lock};
use coracle_server::snapshots::{self, Planted, Source, Unsealed, label, own_endpoint};
use coracle_store::Endpoint;
use coracle_store::restore::{Contents, Holds, Target};

use super::subject::{Options, Subject};
use crate::commands::print;
use crate::node::locate;

#[derive(clap::Args)]
pub struct Args {
    /// A file, a name from `list`, or s3://BUCKET/KEY; one of k3s or etcdctl works too
    snapshot: String,
    /// Replace a datastore that has data; what it held is kept
    #[arg(long)]
    force: bool,
    /// Restore into managed etcd, as a server that is a member does anyway
    #[arg(long)]
    cluster_init: bool,
    #[command(flatten)]
    options: Options,
}

pub async fn run(Args { snapshot: given, force, cluster_init, mut options }: Args) -> Result<()> {
    let url = snapshots::split_s3_url(&given)?;
    if let Some((bucket, folder, _)) = url {
        options.flags.set("etcd-s3-bucket", bucket);
        options.flags.set("etcd-s3-folder", folder);
    }
    let mut subject = Subject::find(options)?;
    ensure!(
        subject.socket.is_none(),
        "a running store cannot be restored; stop it, and give its database as --endpoint"
    );
    let endpoint = destination(&mut subject, cluster_init)?;

    let (name, dir) = (url.map_or(given.as_str(), |(.., name)| name), &subject.settings.snapshots.dir);
    let (snapshot, sealed) = snapshots::fetch(name, dir, url.is_some(), subject.bucket()).await?;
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

    let was_member = subject.layout().is_some_and(snapshots::has_etcd_data);
    let _stopped = subject.layout().map(keep_server_out).transpose()?;
    if let Some(layout) = subject.layout() {
        snapshots::ensure_others_are_down(layout).await?;
    }
    let (into, Planted { revision, kept }) = match &endpoint {
        Some(endpoint) => {
            (endpoint.to_string(), into_store(&subject, endpoint, &snapshot, keys.as_ref(), force).await?)
        }
        None => {
            ensure!(
                force || !snapshots::has_local_data(&subject.settings),
                "this server has data; to replace it, add --force. What it holds now will be kept"
            );
            let keys = keys.as_ref().context("managed etcd needs a cluster's keys")?;
            ("managed etcd".to_owned(), snapshots::restore_into_etcd(&subject.settings, &snapshot, keys).await?)
        }
    };
    let (header, mut report) = (&snapshot.header, String::new());
    let time = if snapshot.is_dated { format!(", as of {:.0},", header.time) } else { String::new() };
    writeln!(report, "Restored {} keys of {}{time} into {into}", snapshot.keys, header.node)?;
    writeln!(report, "The revision went from {} to {revision}, so that clients read anew", header.revision)?;
    for kept in kept {
        let kind = if kept.is_dir() { "etcd data" } else { "file" };
        writeln!(report, "The {kind} that was there is kept as {}", kept.display())?;
    }
    print(std::mem::take(&mut report))?;
    let Some((keys, layout)) = keys.zip(subject.layout()) else {
        return Ok(print("\nNext: start the store, and restart each kube-apiserver that uses it.\n")?);
    };
    let is_shared = endpoint.as_ref().is_some_and(Endpoint::is_shared);
    if !is_shared {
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
    let minor = keys
        .minor
        .map(|minor| format!("the snapshot is of Kubernetes {minor}: a later --kubernetes-version upgrades it"));
    let notes = [
        (minor.is_some(), minor.as_deref().unwrap_or_default()),
        (configured.is_some_and(|token| !keys.has_token(&token)), "its --token is another cluster's: leave it out"),
        (endpoint.is_some() && !subject.is_the_servers_datastore(), "give it the datastore that you gave here"),
        (endpoint.is_some() && was_member, "leave out --cluster-init and --server"),
        (cluster_init && !subject.is_the_servers_datastore(), "leave out --datastore-endpoint"),
        (keys.encrypts_secrets(), "it needs --secrets-encryption"),
        (true, &format!("the token is in {}", token_file.display())),
        (is_shared, "then start the other servers, with that token"),
        (endpoint.is_none(), snapshots::REJOINING),
    ];
    notes.iter().filter(|(applies, _)| *applies).try_for_each(|(_, note)| writeln!(report, "  - {note}"))?;
    Ok(print(report)?)
}

/// `None` is managed etcd. What this command names beats what the server has run on.
fn destination(subject: &mut Subject, cluster_init: bool) -> Result<Option<Endpoint>> {
    let (is_named, settings) = (subject.flags.given("datastore-endpoint").is_some(), &mut subject.settings);
    let is_local = matches!(settings.datastore.endpoint, DatastoreEndpoint::Sqlite(_));
    if is_named {
        ensure!(!cluster_init, "give --cluster-init or an endpoint, not both");
        (settings.datastore.cluster_init, settings.join.servers) = (false, Vec::new());
    } else if cluster_init && !is_local {
        settings.datastore.endpoint = DatastoreEndpoint::Sqlite(settings.layout.state_db());
    }
    if cluster_init
        || settings.uses_managed_etcd()
        || (is_local && !is_named && snapshots::has_etcd_data(&settings.layout))
    {
        return Ok(None);
    }
    let endpoint = own_endpoint(settings)?.context(
        "restoring into an etcd that Coracle does not run is not possible, since its API cannot set revisions; restore \
         into SQLite, PostgreSQL or MySQL, or into managed etcd with --cluster-init",
    )?;
    Ok(Some(endpoint))
}

async fn into_store(
    subject: &Subject,
    endpoint: &Endpoint,
    snapshot: &Snapshot,
    keys: Option<&Unsealed>,
    force: bool,
) -> Result<Planted> {
    let member = subject.layout().filter(|layout| snapshots::has_etcd_data(layout));
    ensure!(force || member.is_none(), "this server has etcd data; to leave that, add --force. It will be kept");
    let target = Target::claim(endpoint).await?;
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

    let restored = target.restore(contents(snapshot, keys)?).await?;
    let left = member.map(snapshots::leave_etcd).transpose()?.flatten();
    Ok(Planted { revision: restored.revision, kept: restored.kept.into_iter().chain(left).collect() })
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
        age: snapshot.age(),
        leases: snapshot.leases.iter().map(|lease| (lease.id, lease.ttl)).collect(),
        keys: match unsealed {
            Some(unsealed) => Box::new(unsealed.among(keys)),
            None => Box::new(keys),
        },
    })
}
