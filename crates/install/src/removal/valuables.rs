//! Local volumes, snapshots, and what it takes to restore one.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use coracle_backup::Directory;
use coracle_config::Resolved;
use coracle_host::fs::{context, read_optional};
use serde_json::Value;

use super::files::Files;
use super::tree::Root;

/// Out of the way of a new cluster, which would overwrite `server/token`.
const SAVED_TOKEN: &str = "token-of-snapshots";

pub struct Valuables<'a> {
    pub data: &'a Root,
    pub settings: &'a Resolved,
    /// Another node runs on this machine, or is its service. A directory that the settings name may be that one's.
    pub has_neighbour: bool,
}

impl Valuables<'_> {
    fn json(&self, dir: &str, name: &str) -> io::Result<Value> {
        let Some(file) = self.data.list(dir, |found| found == name)?.pop() else { return Ok(Value::Null) };
        Ok(serde_json::from_slice(&read_optional(&file)?.unwrap_or_default()).unwrap_or_default())
    }

    /// From the settings files, and from the command line of a server that was run by hand.
    fn setting(&self, name: &str) -> io::Result<Vec<String>> {
        let mut found =
            self.settings.get(name).filter(|it| it.is_set()).map(|it| it.exposed_texts()).unwrap_or_default();
        found.extend(self.json("server", "snapshot-settings.json")?["flags"][name].as_str().map(Into::into));
        Ok(found)
    }

    /// Says whether any are kept.
    pub fn add_volumes(&self, files: &mut Files, delete: bool) -> io::Result<bool> {
        let mut dirs = BTreeSet::from([self.data.path.join("storage")]);
        dirs.extend(self.setting("default-local-storage-path")?.into_iter().map(PathBuf::from));
        let recorded = self.json("agent", "volumes.json")?["roots"].take();
        dirs.extend(serde_json::from_value::<Vec<PathBuf>>(recorded).unwrap_or_default());
        let why = if delete { "not named as volumes are" } else { "local volumes; --delete-volumes removes them" };
        let (remote, local): (BTreeSet<_>, BTreeSet<_>) =
            dirs.into_iter().partition(|dir| delete && files.open(dir).is_some_and(|root| is_remote(&root.path)));
        let keeps_remote = self.add(files, remote, "on a network file system, which other nodes may use", |_| false)?;
        Ok(self.add(files, local, why, |name| delete && name.starts_with("pvc-"))? || keeps_remote)
    }

    /// Says whether any are kept, here or in S3.
    pub fn add_snapshots(&self, files: &mut Files, delete: bool) -> io::Result<bool> {
        let why = if delete { "not this node's snapshots" } else { "snapshots; --delete-snapshots removes them" };
        let is_doomed = |name: &str| delete && name.ends_with(".snapshot");
        let in_default = self.add(files, [self.data.path.join("server/db/snapshots")].into(), why, is_doomed)?;
        // Servers may share one that is elsewhere.
        let node = self.setting("node-name")?.pop().unwrap_or_else(coracle_host::hostname).to_lowercase();
        let dirs: BTreeSet<PathBuf> = self.setting("etcd-snapshot-dir")?.into_iter().map(PathBuf::from).collect();
        let open = dirs.iter().filter(|_| delete).filter_map(|dir| files.open(dir));
        let listed: Vec<_> = open.flat_map(|root| Directory::new(root.path).list().unwrap_or_default()).collect();
        let is_own = |name: &str| listed.iter().any(|entry| entry.file_name == name && entry.header.node == node);
        let elsewhere = self.add(files, dirs, why, |name| is_doomed(name) && is_own(name))?;
        Ok(in_default || elsewhere || self.setting("etcd-s3")?.iter().any(|on| on != "false"))
    }

    fn add(
        &self,
        files: &mut Files,
        dirs: BTreeSet<PathBuf>,
        why: &str,
        goes: impl Fn(&str) -> bool,
    ) -> io::Result<bool> {
        let mut keeps = false;
        for dir in dirs {
            let Some(root) = files.open(&dir) else {
                keeps |= files.spared.contains(&dir);
                continue;
            };
            let is_shared = self.has_neighbour && ![&dir, &root.path].iter().any(|it| it.starts_with(&self.data.path));
            let goes = |name: &str| !is_shared && goes(name);
            let why = if is_shared { "another node on this machine may use it" } else { why };
            files.doomed.extend(root.list("", goes)?.into_iter().map(|path| (root.clone(), path)));
            if !root.list("", |name| !goes(name) && name != "lost+found")?.is_empty() {
                keeps = true;
                files.keep(&root.path, why);
                // With a link on the way to it.
                files.spared.insert(dir);
            } else {
                let inside = |dir: &&Path| dir.starts_with(&self.data.path) && *dir != self.data.path;
                files.pruned.extend(dir.ancestors().take_while(inside).map(Path::to_owned));
            }
        }
        Ok(keeps)
    }

    /// Returns where the server's token is to be saved, if it has one. Those saved earlier always stay.
    pub fn add_tokens(&self, files: &mut Files, has_snapshots: bool, has_run: bool) -> io::Result<Option<PathBuf>> {
        let mut saved = self.data.list("", |name| name.starts_with(SAVED_TOKEN))?;
        let mut place = None;
        if let Some(token) = self.token()?.filter(|_| has_snapshots && has_run) {
            let fits = |path: &PathBuf| !saved.contains(path) || std::fs::read(path).is_ok_and(|it| it == token);
            let name = |n| if n == 0 { SAVED_TOKEN.to_owned() } else { format!("{SAVED_TOKEN}-{n}") };
            place = (0..=saved.len()).map(|n| self.data.path.join(name(n))).find(fits);
            saved.extend(place.clone());
        }
        saved
            .into_iter()
            .for_each(|path| files.keep(path, "needed to restore any copy of a snapshot, as --token-file"));
        for dir in self.data.list("server", |name| name == "former-tokens" && (has_snapshots || !has_run))? {
            files.keep(dir, "needed to restore the snapshots from before a `token rotate`");
        }
        Ok(place)
    }

    fn token(&self) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = self.data.list("server", |name| name == "token")?.pop() else { return Ok(None) };
        read_optional(&file)
    }
}

fn is_remote(dir: &Path) -> bool {
    /// NFS, SMB, CIFS, SMB2, Ceph, GFS2, OCFS2, 9p and FUSE, as `statfs` names them.
    const SHARED: [u32; 9] =
        [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x00c3_6400, 0x0116_1970, 0x7461_636f, 0x0102_1997, 0x6573_5546];
    rustix::fs::statfs(dir).is_ok_and(|found| SHARED.contains(&(found.f_type as u32)))
}

pub fn save_token(data: &Path, place: &Path) -> io::Result<()> {
    let token = data.join("server/token");
    let content = std::fs::read(&token).map_err(|error| context("read", &token, error))?;
    coracle_host::fs::write_if_changed(place, content, 0o600).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn volumes_that_may_be_another_nodes_are_not_deleted() {
        let dir = tempfile::tempdir().unwrap();
        let top = dir.path().canonicalize().unwrap();
        let write = |file: &str, text: &str| coracle_host::fs::write_atomic(&top.join(file), text, 0o600).unwrap();
        write("data/storage/pvc-own/file", "");
        write("disk/pvc-other/file", "");
        write("config.yaml", &format!("default-local-storage-path: {}/disk", top.display()));
        let data = Root::open(top.join("data")).unwrap().unwrap();
        let settings = crate::settings::load(coracle_config::Role::Server, &top.join("config.yaml")).unwrap();
        let doomed = |has_neighbour| -> Vec<PathBuf> {
            let mut files = Files::default();
            Valuables { data: &data, settings: &settings, has_neighbour }.add_volumes(&mut files, true).unwrap();
            files.doomed.into_iter().map(|(_, path)| path).collect()
        };
        let all = ["data/storage/pvc-own", "disk/pvc-other"].map(|path| top.join(path));
        assert_eq!(doomed(false), all);
        assert_eq!(doomed(true), all[..1]);
    }
}
