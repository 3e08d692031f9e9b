//! Gives a request the programs of a bundle, each unpacked when it is first asked for.
//!
//! They become entries of a cache of their own, `bundled`, and so are built aside, synced and renamed into place.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    os::unix::fs::{FileExt, PermissionsExt},
    path::{self, Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use futures::{StreamExt, stream};
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::{Bundle, Packed, Span, sweep};
use crate::{
    Components, Error, Program, Progress, Request, blocking,
    cache::{Cache, Draft, Writer, is_whole},
    error::At,
    machine::Machine,
    nft,
    packages::try_out,
    program,
    resolve::resolve_on,
};

pub(super) const FOLDER: &str = "bundled";
const AT_ONCE: usize = 4;

type Paths = BTreeMap<Program, PathBuf>;

/// What the bundle lacks is looked for as if there were none.
pub(crate) async fn resolve(
    bundle: Arc<Bundle>,
    machine: &Machine,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Components, Error> {
    let mut paths = Paths::new();
    // An older nft can fail on the rules that a newer one wrote, and the host's firewall uses the host's.
    if request.programs.contains(&Program::Nft) && !request.prefer_bundled {
        paths.extend(nft::of_host(machine).await.map(|path| (Program::Nft, path)));
    }
    let wanted = || request.programs.iter().copied().filter(|program| !paths.contains_key(program));
    let packed = |program| bundle.index.program(program, request.minor);
    let held: BTreeMap<_, _> = wanted().filter_map(|program| Some((program, packed(program)?.clone()))).collect();
    let rest = Request { programs: wanted().filter(|program| packed(*program).is_none()).collect(), ..request.clone() };

    if !rest.programs.is_empty() {
        let found = resolve_on(machine, &rest, progress).await.map_err(|cause| lacking(&bundle, &rest, &cause))?;
        paths.extend(found.paths);
    }
    paths.extend(unpacked(&bundle, held, machine, request, progress).await?);
    Ok(Components { paths, minor: request.minor })
}

fn lacking(bundle: &Bundle, rest: &Request, cause: &Error) -> Error {
    let minor = rest.minor;
    Error::Bundle(if bundle.index.minors().contains(&minor) {
        format!("this bundle lacks {}, and {cause}", program::names(&rest.programs))
    } else {
        format!(
            "this bundle lacks Kubernetes {minor}; make one with `coracle bundle --kubernetes-version {minor}`. \
             Looking elsewhere failed: {cause}"
        )
    })
}

async fn unpacked(
    bundle: &Arc<Bundle>,
    mut held: BTreeMap<Program, Packed>,
    machine: &Machine,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Paths, Error> {
    let absolute = |dir: &Option<PathBuf>| dir.as_deref().map(|dir| path::absolute(dir).at("find", dir)).transpose();
    // A client must not make a data directory on a machine that has no node.
    let data_dir = absolute(&request.data_dir)?.filter(|dir| dir.is_dir() && allows_programs(dir));
    let roots: Vec<_> = data_dir.iter().chain(&machine.cache).map(|base| base.join(FOLDER)).collect();
    let places = Places {
        homes: roots.iter().map(|root| root.join(machine.arch)).collect(),
        links: absolute(&request.components_dir)?,
    };
    let mut paths = places.take_found(&mut held).await;
    if held.is_empty() {
        return Ok(paths);
    }
    let caches: Vec<_> = roots.iter().map(|root| Cache::new(root.clone(), machine.arch)).collect();
    let writer = Writer::lock(&caches, progress).await?;
    // Whoever held the lock may have unpacked the same programs.
    paths.extend(places.take_found(&mut held).await);
    let home = writer.cache.home();
    if data_dir.is_none_or(|dir| !home.starts_with(dir.join(FOLDER))) {
        sweep::user_cache(bundle, &home);
    }
    if !held.is_empty() {
        let names = program::names(&Vec::from_iter(held.keys().copied()));
        progress.note(&format!("Unpacking {names} into {}", home.display()));
    }
    let mut installs = Vec::new();
    for (program, packed) in held {
        installs.push(install(bundle.clone(), program, packed, &writer));
    }
    // All run to their end, so that nothing is still being written once the lock is given up.
    for installed in stream::iter(installs).buffer_unordered(AT_ONCE).collect::<Vec<_>>().await {
        paths.extend([installed?]);
    }
    Ok(paths)
}

fn allows_programs(dir: &Path) -> bool {
    statvfs(dir).is_ok_and(|mount| !mount.f_flag.contains(StatVfsMountFlags::NOEXEC))
}

#[derive(Clone)]
struct Places {
    homes: Vec<PathBuf>,
    /// A `--components-dir`. A sandbox's links to what the same bundle unpacked, which spares each host a copy.
    links: Option<PathBuf>,
}

impl Places {
    async fn take_found(&self, held: &mut BTreeMap<Program, Packed>) -> Paths {
        let places = self.clone();
        let names: Vec<_> = held.iter().map(|(&program, packed)| (program, packed.entry_name())).collect();
        let find = move |(program, name): (Program, String)| Some((program, places.find(program, &name)?));
        let found: Paths = blocking(move || names.into_iter().filter_map(find).collect()).await;
        held.retain(|program, _| !found.contains_key(program));
        found
    }

    fn find(&self, program: Program, name: &str) -> Option<PathBuf> {
        let linked = self.links.as_ref().and_then(|dir| {
            let link = dir.join(if program == Program::Cni { "cni" } else { "bin" }).join(program.files().first()?);
            Some(link.canonicalize().ok()?.ancestors().nth(2)?.to_owned()).filter(|entry| entry.ends_with(name))
        });
        let mut entries = self.homes.iter().map(|home| home.join(name)).chain(linked);
        let entry = entries.find(|entry| is_whole(entry, program).unwrap_or(false))?;
        // For the sweep, which cannot remove what cannot be changed either.
        let _ = File::open(&entry).and_then(|dir| dir.set_modified(SystemTime::now()));
        Some(program.path_in(&entry.join("bin")))
    }
}

async fn install(
    bundle: Arc<Bundle>,
    program: Program,
    packed: Packed,
    writer: &Writer,
) -> Result<(Program, PathBuf), Error> {
    let entry = writer.cache.home().join(packed.entry_name());
    if entry.exists() {
        fs::remove_dir_all(&entry).at("remove", &entry)?;
    }
    let mut draft = writer.draft(program)?;
    draft.entry = entry.clone();
    let (draft, packed) = blocking(move || fill(&bundle, &packed, &mut draft).map(|()| (draft, packed))).await?;
    // Starting a program only to try it takes a small machine many seconds, so it is done only in doubt.
    let doubted = packed.glibc.as_ref().filter(|needed| !crate::probe::has_glibc(needed));
    if let (Some(glibc), Some(file)) = (doubted, program.files().first()) {
        try_out(&draft, &draft.dir.join("bin").join(file), program).await.map_err(|error| {
            let cause = if let Error::Packages(cause) = error { cause } else { error.to_string() };
            Error::Bundle(format!(
                "the bundled {program} does not run here ({cause}); it needs glibc {glibc} or later, so for an older \
                 system make the bundle from the makers' own builds, with --components-source releases"
            ))
        })?;
    }
    draft.install(format!("a bundle, from {}", packed.origin)).await?;
    Ok((program, program.path_in(&entry.join("bin"))))
}

fn fill(bundle: &Bundle, packed: &Packed, draft: &mut Draft) -> Result<(), Error> {
    for member in &packed.files {
        let path = draft.add(&member.folder, &member.name)?;
        let mut file = File::create(&path).at("write", &draft.entry)?;
        bundle.extract(&member.name, &member.blob, &mut file, &draft.entry)?;
        if let Some(span) = member.library_path {
            point_at(&draft.entry.join("lib"), &file, span)?;
            draft.is_fixed = true;
        }
        file.set_permissions(fs::Permissions::from_mode(0o755)).at("change", &path)?;
    }
    if let Some(loader) = &packed.loader {
        let (name, entry) = (&packed.name, draft.entry.to_string_lossy().replace('\'', r"'\''"));
        let start = format!("'{entry}/lib/{loader}' --library-path '{entry}/lib' '{entry}/libexec/{name}'");
        let script = draft.add("bin", name)?;
        fs::write(&script, format!("#!/bin/sh\nexec {start} \"$@\"\n")).at("write", &draft.entry)?;
        draft.is_fixed = true;
    }
    Ok(())
}

/// runc starts itself again from memory with no environment, so it finds its libraries only by an absolute path.
fn point_at(libraries: &Path, file: &File, span: Span) -> Result<(), Error> {
    let path = libraries.as_os_str().as_encoded_bytes();
    if path.len() as u64 > span.length {
        return Err(Error::Bundle(format!(
            "{} is longer than the {} bytes that the program has room for; use a shorter --data-dir",
            libraries.display(),
            span.length
        )));
    }
    file.write_all_at(path, span.offset).at("write", libraries)
}
