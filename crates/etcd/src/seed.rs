//! A database from which this server founds the cluster anew, after a restore, a reset or a move from SQLite.
//!
//! One rename puts it in place as `db/etcd/seed`, and that decides the matter: all that follows is repeated at each
//! start until the new member has a log of its own, and only then is the seed removed.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use coracle_host::fs;

use crate::Home;

/// In a `member` that was made from the seed and has served nobody.
const SPROUT: &str = "member/from-seed";

impl Home {
    fn seed(&self) -> PathBuf {
        self.data.join("seed")
    }

    pub fn is_seeded(&self) -> bool {
        self.seed().exists()
    }

    /// The database that has this server's latest revision, if it has one.
    pub fn database(&self) -> PathBuf {
        if self.is_seeded() { self.seed() } else { self.data.join("member/snap/db") }
    }

    /// An empty directory on the data's disk, for one who holds the data directory's lock.
    pub fn workshop(&self) -> io::Result<Workshop> {
        let dir = self.data.with_file_name("etcd-draft");
        remove_tree(&dir)?;
        fs::create_private_dir(self.data.parent().unwrap_or(&dir))?;
        fs::create_private_dir(&dir)?;
        Ok(Workshop(dir))
    }

    /// `database` is synced, and in the [`workshop`](Self::workshop). Returns where the former data is now.
    pub fn plant(&self, database: &Path) -> io::Result<Option<PathBuf>> {
        fs::create_private_dir(&self.data)?;
        sync(&self.data.join(".."))?;
        rename(database, &self.seed())?;
        self.clear_ground()
    }

    /// For a cluster that has moved to another kind of datastore. Returns where the data is now.
    pub fn abandon(&self) -> io::Result<Option<PathBuf>> {
        self.forget()?;
        self.data.exists().then(|| self.set_aside()).transpose()
    }

    fn clear_ground(&self) -> io::Result<Option<PathBuf>> {
        self.forget()?;
        if self.data.join(SPROUT).exists() {
            // In one step, lest half of it pass for data that is worth keeping.
            let doomed = self.data.join("unused");
            remove_tree(&doomed)?;
            rename(&self.data.join("member"), &doomed)?;
            remove_tree(&doomed)?;
        }
        let aside = self.has_data().then(|| self.free_place());
        if let Some(aside) = &aside {
            fs::create_private_dir(aside)?;
        }
        for name in ["name", crate::epoch::FILE, crate::epoch::OUTDATED, "member"] {
            match (self.data.join(name), &aside) {
                (path, Some(aside)) if path.exists() => rename(&path, &aside.join(name))?,
                (path, _) => fs::remove(&path)?,
            }
        }
        Ok(aside)
    }

    /// Gives etcd a copy of the seed, and no log.
    pub(crate) fn sprout(&self) -> io::Result<()> {
        if let Some(aside) = self.clear_ground()? {
            tracing::info!("etcd's former data is kept in {}", aside.display());
        }
        let database = self.data.join("member/snap/db");
        fs::write_atomic(&self.data.join(SPROUT), "", 0o600)?;
        fs::create_private_dir(&self.data.join("member"))?;
        fs::create_private_dir(&self.data.join("member/snap"))?;
        std::fs::copy(self.seed(), &database).map_err(|error| fs::context("write", &database, error))?;
        ["member/snap/db", "member/snap", "member", "."].iter().try_for_each(|path| sync(&self.data.join(path)))
    }

    /// Before anything is written to the new cluster.
    pub(crate) fn take_root(&self) -> io::Result<()> {
        fs::remove(&self.data.join(SPROUT))?;
        sync(&self.data.join("member"))?;
        fs::remove(&self.seed())?;
        sync(&self.data)
    }
}

/// Removed when it is dropped, or else by the next one.
pub struct Workshop(PathBuf);

impl Workshop {
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Workshop {
    fn drop(&mut self) {
        let _ = remove_tree(&self.0);
    }
}

fn remove_tree(dir: &Path) -> io::Result<()> {
    match std::fs::remove_dir_all(dir) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(fs::context("remove", dir, error)),
        _ => Ok(()),
    }
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    std::fs::rename(from, to).map_err(|error| fs::context("move", from, error))?;
    sync(to.parent().unwrap_or(to))
}

fn sync(path: &Path) -> io::Result<()> {
    File::open(path).and_then(|file| file.sync_all()).map_err(|error| fs::context("sync", path, error))
}

#[cfg(test)]
mod tests {
    use coracle_config::Layout;

    use super::*;
    use crate::home::Known;

    #[test]
    fn however_often_a_start_is_cut_short_the_old_data_is_kept_once_and_the_seed_wins() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path()).unwrap();
        let home = Home::new(&layout);
        let write = |path: &str, text: &str| fs::write_atomic(&home.data.join(path), text, 0o600).unwrap();
        let kept = || -> Vec<String> {
            let all = std::fs::read_dir(layout.server_db()).unwrap().map(|entry| entry.unwrap().path());
            let old = all.filter(|path| path.to_str().unwrap().contains("etcd-old-"));
            let mut logs: Vec<_> = old.map(|old| std::fs::read_to_string(old.join("member/wal/0")).unwrap()).collect();
            logs.sort();
            logs
        };
        write("member/wal/0", "first");
        let name = home.name("a").unwrap();
        home.remember(Known { cluster_id: 1, member_id: 2, others: vec!["b".into()], ..Known::default() }).unwrap();

        // As if a restore had ended right after its rename.
        write("seed", "restored");
        for _ in 0..3 {
            assert!(home.is_member());
            home.sprout().unwrap();
            assert!(!home.knows_others() && !home.data.join("member/wal").exists());
            write("member/wal/0", "second");
        }
        assert_ne!(home.name("a").unwrap(), name);
        home.take_root().unwrap();
        assert_eq!(std::fs::read_to_string(home.database()).unwrap(), "restored");
        assert_eq!(kept(), ["first"]);

        let workshop = home.workshop().unwrap();
        std::fs::write(workshop.path().join("db"), "again").unwrap();
        assert!(home.plant(&workshop.path().join("db")).unwrap().is_some());
        assert_eq!(kept(), ["first", "second"]);
    }
}
