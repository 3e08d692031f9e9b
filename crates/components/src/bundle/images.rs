//! A bundle's images become archives in the images directory, from where the node imports and pins them.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    path::Path,
};

use super::{Blob, Bundle, index::id};
use crate::{Error, error::At};

const PREFIX: &str = "coracle-bundle-";
const ENDING: &str = ".tar.zst";
/// Hidden, so that it is not imported.
const DRAFT: &str = ".coracle-bundle-draft";

pub(super) fn place(bundle: Option<&Bundle>, dir: &Path) -> Result<(), Error> {
    let blobs = bundle.iter().flat_map(|bundle| &bundle.index.images).map(|image| &image.blob);
    let mut missing: BTreeMap<_, _> =
        blobs.map(|blob| (format!("{PREFIX}{}{ENDING}", id(&blob.sha256)), blob)).collect();
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if missing.get(&name).is_some_and(|blob| entry.metadata().is_ok_and(|file| file.len() == blob.length)) {
            missing.remove(&name);
        } else if is_ours(&name) {
            fs::remove_file(entry.path()).at("remove", &entry.path())?;
        }
    }
    let Some(bundle) = bundle else { return Ok(()) };
    for (name, blob) in missing {
        fs::create_dir_all(dir).at("create", dir)?;
        let draft = dir.join(DRAFT);
        write(bundle, blob, &draft, &dir.join(name)).inspect_err(|_| drop(fs::remove_file(&draft)))?;
    }
    Ok(())
}

fn is_ours(name: &str) -> bool {
    let middle = name.strip_prefix(PREFIX).and_then(|rest| rest.strip_suffix(ENDING));
    name == DRAFT || middle.is_some_and(|hex| hex.len() == id("").len() && hex.bytes().all(|b| b.is_ascii_hexdigit()))
}

fn write(bundle: &Bundle, blob: &Blob, draft: &Path, path: &Path) -> Result<(), Error> {
    let mut file = File::create(draft).at("write", path)?;
    bundle.copy("an image", blob, &mut file, path)?;
    file.sync_all().and_then(|()| fs::rename(draft, path)).at("write", path)
}
