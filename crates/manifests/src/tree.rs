//! Finds the manifests below a directory, and says what must be watched to hear of any change to them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::ErrorKind;
use std::path::{Component, Path, PathBuf};

use crate::file::Stamp;
use crate::limits::{DEEPEST_DIRECTORY, MOST_ENTRIES, MOST_FILES};

/// As many as the kernel follows.
const MOST_LINKS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Treatment {
    Apply,
    Skip,
    Remove,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub stamp: Stamp,
    pub treatment: Treatment,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tree {
    /// By their paths below the directory.
    pub files: BTreeMap<PathBuf, Entry>,
    pub problems: Vec<String>,
}

impl Tree {
    /// The other files that are applied under the same Addon.
    pub(crate) fn namesakes<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = &'a PathBuf> {
        let name = addon_name(path);
        let applied = self.files.iter().filter(|(_, entry)| entry.treatment == Treatment::Apply);
        applied.map(|(other, _)| other).filter(move |other| *other != path && addon_name(other) == name)
    }
}

/// Each is announced before it is looked at, so no change falls between the two.
pub(crate) enum Interest<'a> {
    Directory,
    /// One name in the directory, on the way to the manifests or to a link's target.
    Name(&'a OsStr),
    /// Writes through a mount or another hard link do not show in the file's directory.
    File,
}

/// Up to the first dot, as in k3s.
pub(crate) fn addon_name(path: &Path) -> String {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split('.').next().unwrap_or_default().to_owned()
}

pub(crate) fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

/// By the file's name without its extension, or by a directory's path.
pub(crate) fn is_named(path: &Path, name: &str) -> bool {
    path.file_stem().is_some_and(|stem| stem == name)
        || (!name.is_empty() && path.parent().is_some_and(|directory| directory.starts_with(name)))
}

pub(crate) fn scan(root: &Path, disabled: &BTreeSet<String>, watch: &mut dyn FnMut(&Path, Interest<'_>)) -> Tree {
    let mut scan = Scan { watch, found: Vec::new(), skipped: BTreeSet::new(), problems: Vec::new(), entries: 0 };
    // A missing directory is an empty one: it may be in the middle of being replaced.
    if let Some(real) = scan.follow(PathBuf::from("/"), root, &mut 0) {
        scan.directory(Path::new(""), &mut vec![real]);
    }
    let Scan { found, skipped, mut problems, entries, .. } = scan;
    if entries > MOST_ENTRIES || found.len() > MOST_FILES {
        // The part that was not read may hold a `.skip`.
        let limit = format!("over {MOST_FILES} manifests or {MOST_ENTRIES} entries");
        return Tree {
            files: BTreeMap::new(),
            problems: vec![format!("it has {limit}, so none is applied; remove some")],
        };
    }
    let treat = |(path, stamp): (PathBuf, Stamp)| {
        let treatment = if disabled.iter().any(|name| is_named(&path, name)) {
            Treatment::Remove
        } else if path.file_name().is_some_and(|name| skipped.contains(name)) {
            Treatment::Skip
        } else {
            Treatment::Apply
        };
        (path, Entry { stamp, treatment })
    };
    problems.sort();
    Tree { files: found.into_iter().map(treat).collect(), problems }
}

struct Scan<'a> {
    watch: &'a mut dyn FnMut(&Path, Interest<'_>),
    found: Vec<(PathBuf, Stamp)>,
    /// As in k3s, a `.skip` counts for that name in every directory.
    skipped: BTreeSet<OsString>,
    problems: Vec<String>,
    entries: usize,
}

impl Scan<'_> {
    /// `above` has the real paths of this directory and of those that led to it.
    fn directory(&mut self, path: &Path, above: &mut Vec<PathBuf>) {
        let Some(real) = above.last().cloned() else { return };
        (self.watch)(&real, Interest::Directory);
        let entries = fs::read_dir(&real).and_then(|entries| entries.take(MOST_ENTRIES + 1).collect());
        let entries: Vec<fs::DirEntry> = match entries {
            Ok(entries) => entries,
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            Err(error) => return self.problems.push(format!("cannot read {}: {error}", real.display())),
        };
        self.entries += entries.len();
        for entry in entries {
            if self.entries > MOST_ENTRIES || self.found.len() > MOST_FILES {
                return;
            }
            let (name, path) = (entry.file_name(), path.join(entry.file_name()));
            // Editors' locks, `.git`, and the `..data` behind a mounted ConfigMap's links.
            if name.as_encoded_bytes().starts_with(b".") {
                continue;
            }
            if path.extension().is_some_and(|extension| extension == "skip") {
                self.skipped.extend(path.file_stem().map(OsStr::to_owned));
                continue;
            }
            let is_link = entry.file_type().is_ok_and(|kind| kind.is_symlink());
            let target = if is_link { self.follow(real.clone(), Path::new(&name), &mut 0) } else { Some(entry.path()) };
            self.entry(path, target, above);
        }
    }

    fn entry(&mut self, path: PathBuf, target: Option<PathBuf>, above: &mut Vec<PathBuf>) {
        let is_manifest = ["yaml", "yml", "json"].iter().any(|extension| has_extension(&path, extension));
        let problem = match target {
            Some(target) if target.is_dir() && above.contains(&target) => return,
            Some(target) if target.is_dir() && above.len() <= DEEPEST_DIRECTORY => {
                above.push(target);
                self.directory(&path, above);
                above.pop();
                return;
            }
            Some(target) if target.is_dir() => format!("is over {DEEPEST_DIRECTORY} directories deep; move it up"),
            _ if !is_manifest => return,
            None => "is a link that leads nowhere; mend or remove it".to_owned(),
            Some(target) => {
                (self.watch)(&target, Interest::File);
                match fs::metadata(&target) {
                    Ok(about) if about.is_file() => return self.found.push((path, Stamp::from(&about))),
                    Ok(_) => "is not a regular file; remove it".to_owned(),
                    Err(error) if error.kind() == ErrorKind::NotFound => return,
                    Err(error) => format!("cannot be read: {error}"),
                }
            }
        };
        self.problems.push(format!("{} {problem}", path.display()));
    }

    /// The real path of `path` in the real directory `at`. Every name on the way may be replaced, so each is watched.
    fn follow(&mut self, mut at: PathBuf, path: &Path, links: &mut usize) -> Option<PathBuf> {
        for component in path.components() {
            match component {
                Component::RootDir => at = PathBuf::from("/"),
                Component::ParentDir => _ = at.pop(),
                Component::Normal(name) => {
                    (self.watch)(&at, Interest::Name(name));
                    match fs::read_link(at.join(name)) {
                        Ok(target) if *links < MOST_LINKS => {
                            *links += 1;
                            at = self.follow(at, &target, links)?;
                        }
                        // It is no link.
                        Err(error) if error.kind() == ErrorKind::InvalidInput => at.push(name),
                        _ => return None,
                    }
                }
                _ => {}
            }
        }
        Some(at)
    }
}
