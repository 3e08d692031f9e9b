//! Verified copies on disk.
//!
//! Each program has an entry, `ROOT/ARCH/NAME-VERSION`, that holds its files and a receipt. An entry
//! is built aside, synced and renamed into place, so readers take no lock. Writers hold `ROOT/lock`.

use std::{
    fs::{self, File, Permissions, TryLockError},
    io::{self, Write},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir};

use crate::{Error, Minor, Program, Progress, blocking, checksum, error::At, pins::Pin};

const RECEIPT: &str = "receipt.json";
const FORMAT: u32 = 1;
const LOCK_POLL: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
struct Receipt {
    format: u32,
    /// For a person who wonders what this copy is.
    origin: String,
    /// Set if the files name their own directory, and so work nowhere else.
    fixed_at: Option<PathBuf>,
    files: Vec<Record>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    path: PathBuf,
    size: u64,
    modified: (i64, i64),
    sha256: String,
}

#[derive(Clone)]
pub(crate) struct Cache {
    root: PathBuf,
    arch: &'static str,
    minor: Minor,
}

impl Cache {
    pub fn new(root: PathBuf, arch: &'static str) -> Self {
        Self { root, arch, minor: Minor::NEWEST }
    }

    /// The same cache, with this minor's entries for the Kubernetes programs.
    pub fn of_minor(self, minor: Minor) -> Self {
        Self { minor, ..self }
    }

    /// The directory of its entries.
    pub fn home(&self) -> PathBuf {
        self.root.join(self.arch)
    }

    pub fn entry(&self, program: Program) -> PathBuf {
        let version = Pin::in_minor(program, self.minor).map_or("distribution", |pin| &pin.project.version);
        self.root.join(self.arch).join(format!("{program}-{version}"))
    }

    pub fn path(&self, program: Program) -> PathBuf {
        program.path_in(&self.entry(program).join("bin"))
    }

    /// The program's path, if the copy here is whole.
    pub fn find(&self, program: Program) -> Option<PathBuf> {
        is_whole(&self.entry(program), program).unwrap_or(false).then(|| self.path(program))
    }

    fn open_lock(&self) -> io::Result<File> {
        if self.root.as_os_str().as_encoded_bytes().contains(&b':') {
            return Err(io::Error::other("a directory with a colon in its path cannot be on a PATH"));
        }
        fs::create_dir_all(self.root.join(self.arch))?;
        File::options().create(true).append(true).open(self.root.join("lock"))
    }
}

/// A file is hashed only if its time has changed.
pub(crate) fn is_whole(entry: &Path, program: Program) -> io::Result<bool> {
    let mut receipt: Receipt = serde_json::from_slice(&fs::read(entry.join(RECEIPT))?)?;
    let is_listed = |name: &&str| receipt.files.iter().any(|record| record.path == Path::new("bin").join(name));
    if receipt.format != FORMAT || !program.files().iter().all(is_listed) {
        return Ok(false);
    }
    if let Some(home) = &receipt.fixed_at
        && fs::canonicalize(home)? != fs::canonicalize(entry)?
    {
        return Ok(false);
    }
    let mut touched = false;
    for record in &mut receipt.files {
        let path = entry.join(&record.path);
        let now = fs::metadata(&path)?;
        if now.len() != record.size || now.mode() & 0o100 == 0 {
            return Ok(false);
        }
        if modified(&now) != record.modified {
            if checksum::of_file(&path)? != record.sha256 {
                return Ok(false);
            }
            record.modified = modified(&now);
            touched = true;
        }
    }
    if touched && let Err(error) = write_receipt(entry, &receipt) {
        tracing::debug!(%error, "{} will be hashed again at the next start", entry.display());
    }
    Ok(true)
}

fn modified(metadata: &fs::Metadata) -> (i64, i64) {
    (metadata.mtime(), metadata.mtime_nsec())
}

fn write_receipt(entry: &Path, receipt: &Receipt) -> io::Result<()> {
    let mut file = NamedTempFile::new_in(entry)?;
    file.write_all(&serde_json::to_vec_pretty(receipt)?)?;
    file.as_file().set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(entry.join(RECEIPT))?;
    Ok(())
}

/// The right to change a cache. The kernel takes it back if the process dies.
pub(crate) struct Writer {
    pub cache: Cache,
    _lock: File,
}

impl Writer {
    /// Locks the first of `caches` that can be written to.
    pub async fn lock(caches: &[Cache], progress: &dyn Progress) -> Result<Self, Error> {
        let mut refusals = Vec::new();
        for cache in caches {
            match cache.open_lock() {
                Ok(lock) => {
                    wait_for(&lock, progress).await.at("lock", &cache.root)?;
                    // Whatever is in here was left by a writer that died.
                    remove_dir(&cache.root.join("work"))?;
                    return Ok(Self { cache: cache.clone(), _lock: lock });
                }
                Err(error) => refusals.push(format!("{}: {error}", cache.root.display())),
            }
        }
        let tried = if refusals.is_empty() { "HOME is not set".to_owned() } else { refusals.join("; ") };
        Err(Error::NoCache { tried })
    }

    /// Removes an entry that was found not to be whole, and tells whether there was one.
    pub fn discard(&self, program: Program) -> Result<bool, Error> {
        remove_dir(&self.cache.entry(program))
    }

    /// A private directory on the cache's file system.
    pub fn scratch(&self) -> Result<TempDir, Error> {
        let work = self.cache.root.join("work");
        fs::create_dir_all(&work).at("create", &work)?;
        tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(&work).at("write in", &work)
    }

    /// Where the download with this digest grows. It outlives the process, to be resumed.
    pub fn partial(&self, sha256: &str) -> Result<PathBuf, Error> {
        let downloads = self.cache.root.join("downloads");
        fs::create_dir_all(&downloads).at("create", &downloads)?;
        Ok(downloads.join(format!("{sha256}.part")))
    }

    pub fn draft(&self, program: Program) -> Result<Draft, Error> {
        let scratch = self.scratch()?;
        let dir = scratch.path().join("entry");
        Ok(Draft { dir, entry: self.cache.entry(program), files: Vec::new(), is_fixed: false, _scratch: scratch })
    }
}

async fn wait_for(lock: &File, progress: &dyn Progress) -> io::Result<()> {
    let mut told = false;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(()),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => {
                if !std::mem::replace(&mut told, true) {
                    progress.note("Waiting for another coracle that is fetching the upstream programs");
                }
                tokio::time::sleep(LOCK_POLL).await;
            }
        }
    }
}

fn remove_dir(dir: &Path) -> Result<bool, Error> {
    match fs::remove_dir_all(dir) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        outcome => outcome.map(|()| true).at("remove", dir),
    }
}

/// An entry being built.
pub(crate) struct Draft {
    pub dir: PathBuf,
    /// Where it will be once installed.
    pub entry: PathBuf,
    /// Whether its files name `entry`.
    pub is_fixed: bool,
    files: Vec<PathBuf>,
    _scratch: TempDir,
}

impl Draft {
    /// Lists a file in the receipt, and returns the path at which the caller must write it.
    pub fn add(&mut self, folder: &str, name: &str) -> Result<PathBuf, Error> {
        let dir = self.dir.join(folder);
        fs::create_dir_all(&dir).at("create", &dir)?;
        self.files.push(Path::new(folder).join(name));
        Ok(dir.join(name))
    }

    pub async fn copy(&mut self, from: &Path, folder: &str, name: &str) -> Result<(), Error> {
        let to = self.add(folder, name)?;
        tokio::fs::copy(from, &to).await.at("copy", from)?;
        fs::set_permissions(&to, Permissions::from_mode(0o755)).at("change", &to)
    }

    pub async fn install(self, origin: String) -> Result<(), Error> {
        blocking(move || self.seal_and_move(origin).at("install", &self.entry)).await
    }

    fn seal_and_move(&self, origin: String) -> io::Result<()> {
        let files = self.files.iter().map(|path| self.seal(path)).collect::<io::Result<_>>()?;
        let fixed_at = self.is_fixed.then(|| self.entry.clone());
        write_receipt(&self.dir, &Receipt { format: FORMAT, origin, fixed_at, files })?;
        fs::rename(&self.dir, &self.entry)
    }

    fn seal(&self, relative: &Path) -> io::Result<Record> {
        let path = self.dir.join(relative);
        let file = File::open(&path)?;
        file.set_permissions(Permissions::from_mode(0o755))?;
        // Size and time can survive a power cut that the contents do not.
        file.sync_all()?;
        let metadata = file.metadata()?;
        let sha256 = checksum::of_file(&path)?;
        Ok(Record { path: relative.to_owned(), size: metadata.len(), modified: modified(&metadata), sha256 })
    }
}
