//! Finds the snapshot that a restore names.

use std::path::Path;

use anyhow::{Context, Result, bail};
use coracle_backup::{Bucket, Snapshot};

use super::Sealed;

/// The bucket, the folder and the file's name of `s3://BUCKET/KEY`.
pub fn split_s3_url(name: &str) -> Result<Option<(&str, &str, &str)>> {
    let Some(place) = name.strip_prefix("s3://") else { return Ok(None) };
    let (bucket, key) = place.split_once('/').context("name a snapshot in S3 as s3://BUCKET/KEY")?;
    let (folder, file_name) = key.rsplit_once('/').unwrap_or(("", key));
    Ok(Some((bucket, folder, file_name)))
}

/// A path, else a name in `dir`, else one in S3. All of it is checked.
pub async fn fetch(
    name: &str,
    dir: &Path,
    only_in_s3: bool,
    bucket: impl Future<Output = Result<Option<Bucket>>>,
) -> Result<(Snapshot, Sealed)> {
    // The temporary directory may be in memory.
    let is_writable = |dir: &&Path| dir.is_dir() && coracle_host::fs::check_writable(&dir.join("draft")).is_ok();
    let room = dir.ancestors().find(is_writable).map_or_else(std::env::temp_dir, Into::into);
    let is_missing = |path: &Path| path.try_exists().is_ok_and(|exists| !exists);
    let (file, location) = match [name.into(), dir.join(name)].into_iter().find(|path| !only_in_s3 && !is_missing(path))
    {
        Some(path) => (Snapshot::file(&path)?, path.display().to_string()),
        None => {
            let bucket = if name.contains('/') { None } else { bucket.await? };
            let Some(bucket) = bucket else {
                bail!("there is no {name}, here or in {}; `coracle snapshot list` shows what there is", dir.display());
            };
            (bucket.download(name, &room).await?, bucket.location(name))
        }
    };
    let mut sealed = Sealed::default();
    Ok((Snapshot::import(file, &location, &room, |key| sealed.notice(key))?, sealed))
}
