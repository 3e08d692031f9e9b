//! `coracle snapshot`: backups of any datastore, restorable into any other.

pub mod k3s;
mod listing;
mod restore;
mod subject;

use std::process::ExitCode;

use anyhow::{Context, Result};
use coracle_backup::{Bucket, Entry};
use coracle_server::snapshots::label_in;
use subject::{Options, Subject};

use super::print;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Take a snapshot now; nothing is pruned unless --retention is given
    Save(Options),
    /// List the snapshots on this machine and in S3
    #[command(visible_alias = "ls", alias = "l")]
    List {
        #[arg(long, short, value_name = "FORMAT", default_value = "table")]
        output: listing::Format,
        #[command(flatten)]
        options: Options,
    },
    /// Delete this node's snapshots of one --name, but for the newest
    Prune(Options),
    /// Delete snapshots by name, on this machine and in S3
    Delete(Deletion),
    /// Put a snapshot in the datastore of a stopped server, or of a new one
    Restore(restore::Args),
}

#[derive(clap::Args)]
struct Deletion {
    /// As `list` shows them, without the directory
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    #[command(flatten)]
    options: Options,
}

#[tokio::main]
pub async fn run(args: Args) -> Result<ExitCode> {
    match args.command {
        Command::Save(options) => save(&Subject::find(options)?).await?,
        Command::List { output, options } => list(&Subject::find(options)?, |all| listing::render(all, output)).await?,
        Command::Prune(options) => prune_all(&Subject::find(options)?).await?,
        Command::Delete(Deletion { names, options }) => delete(&Subject::find(options)?, &names).await?,
        Command::Restore(args) => restore::run(args).await?,
    }
    Ok(ExitCode::SUCCESS)
}

async fn save(subject: &Subject) -> Result<()> {
    let (label, harder) = (
        label_in(&subject.settings.layout, subject.name(), &subject.node()),
        subject.settings.snapshots.compress_harder,
    );
    let source = subject.source()?;
    let saved = source.save(&subject.directory(), &label, harder).await;
    let entry = match source {
        coracle_server::snapshots::Source::Served(_) if subject.layout().is_none() => saved.context(
            "no snapshot was saved; check that a store listens at --endpoint, and for one with TLS give https:// with \
             --cacert, --cert and --key",
        )?,
        _ => saved?,
    };
    print(format!("Saved revision {} as {}\n", entry.header.revision, entry.location))?;
    let not_copied = "the snapshot is on this machine, but not in S3";
    let bucket = subject.bucket().await.context(not_copied)?;
    if let Some(bucket) = &bucket {
        bucket.upload(&entry).await.context(not_copied)?;
        print(format!("Copied it to {}\n", bucket.location(&entry.file_name)))?;
    }
    // A retention that is meant for S3 must not delete anything here.
    let given = |name| subject.flags.given(name).is_some();
    let bucket = bucket.filter(|_| given("etcd-s3-retention") || given("etcd-snapshot-retention"));
    prune(subject, given("etcd-snapshot-retention"), bucket.as_ref()).await?;
    Ok(())
}

async fn list(subject: &Subject, render: impl Fn(&[Entry]) -> Result<String>) -> Result<()> {
    let mut entries = subject.directory().list()?;
    let remote = match subject.bucket().await {
        Ok(Some(bucket)) => bucket.list().await.map_err(Into::into),
        other => other.map(|_| Vec::new()),
    };
    // What is on the disk is worth seeing also while S3 is out of reach.
    let outcome = remote.map(|remote| entries.extend(remote));
    print(render(&entries)?)?;
    outcome.context("those in S3 are not listed")
}

async fn delete(subject: &Subject, names: &[String]) -> Result<()> {
    let bucket = subject.bucket().await?;
    let deleted = coracle_server::snapshots::delete(&subject.directory(), bucket.as_ref(), names).await?;
    Ok(deleted.iter().try_for_each(|entry| print(format!("Deleted {}\n", entry.location)))?)
}

async fn prune_all(subject: &Subject) -> Result<()> {
    if prune(subject, true, subject.bucket().await?.as_ref()).await? == 0 {
        let (name, node) = (subject.name(), subject.node());
        eprintln!("No snapshot named {name} of {node} is beyond the retention. --name picks others.");
    }
    Ok(())
}

async fn prune(subject: &Subject, locally: bool, bucket: Option<&Bucket>) -> Result<usize> {
    let (name, node) = (subject.name(), subject.node());
    let report = |deleted: Vec<Entry>| {
        deleted.iter().try_for_each(|entry| print(format!("Deleted {}\n", entry.location))).map(|()| deleted.len())
    };
    let mut count = 0;
    if locally {
        count += report(subject.directory().prune(name, &node, subject.settings.snapshots.retention)?)?;
    }
    if let Some(bucket) = bucket {
        count += report(bucket.prune(name, &node).await?)?;
    }
    Ok(count)
}
