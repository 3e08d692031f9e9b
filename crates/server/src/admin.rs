//! The administrator's kubeconfig.

use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use coracle_config::KubeconfigOutput;
use coracle_host::fs;
use coracle_pki::kubeconfig;
use coracle_pki::server::{Ca, Files, Leaf};

pub(crate) fn group_id(output: &KubeconfigOutput) -> Result<Option<u32>> {
    let find = |group: &String| {
        coracle_host::users::group_id(group)
            .with_context(|| format!("--write-kubeconfig-group {group}: there is no such group; make it with groupadd"))
    };
    output.group.as_ref().map(find).transpose()
}

pub(crate) fn write_kubeconfig(output: &KubeconfigOutput, url: &str, files: &Files) -> Result<()> {
    let (path, ca) = (&output.path, files.authority(Ca::Server).certificate);
    let text = kubeconfig::embedding_as(&output.name, url, &ca, &files.leaf(Leaf::Admin))?;
    match fs::write_if_changed(path, &text, output.mode) {
        // A single file that is mounted into a container cannot be replaced.
        Err(error) if error.kind() == ErrorKind::ResourceBusy => std::fs::write(path, &text).map_err(|_| error)?,
        other => _ = other?,
    }
    if let Some(group) = group_id(output)?.filter(|group| path.metadata().is_ok_and(|file| file.gid() != *group)) {
        std::os::unix::fs::chown(path, None, Some(group))
            .map_err(|error| fs::context("set the group of", path, error))?;
    }
    // A server that is not root may well be unable to write the default place.
    if let Some(Err(error)) = output.link.as_ref().map(|link| fs::replace_symlink(path, link)) {
        tracing::warn!("{error}; use the kubeconfig at {}", path.display());
    }
    Ok(())
}
