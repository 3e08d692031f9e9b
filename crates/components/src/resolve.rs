//! Looks for each program in order, and fetches what is nowhere.

use std::{
    collections::BTreeMap,
    path::{self, Path, PathBuf},
};

use crate::{
    Components, Error, Program, Progress, Request, Source, blocking, bundle,
    cache::{Cache, Writer},
    directory,
    error::At,
    machine::Machine,
    nft, packages,
    pins::Pin,
    program, releases,
};

type Paths = BTreeMap<Program, PathBuf>;

/// Finds every requested program: in the running file's bundle, otherwise in `components_dir` if there is one,
/// otherwise in the cache or the data directory, otherwise by fetching it.
pub async fn resolve(request: &Request, progress: &dyn Progress) -> Result<Components, Error> {
    let machine = Machine::from_env();
    match bundle::running()? {
        Some(bundle) => bundle::resolve(bundle, &machine, request, progress).await,
        None => resolve_on(&machine, request, progress).await,
    }
}

pub(crate) async fn resolve_on(
    machine: &Machine,
    request: &Request,
    progress: &dyn Progress,
) -> Result<Components, Error> {
    let mut wanted = request.programs.clone();
    wanted.sort();
    wanted.dedup();
    let caches = caches(machine, request)?;
    if let Some(dir) = &request.components_dir {
        let dir = path::absolute(dir).at("find", dir)?;
        return from_directory(dir, &wanted, &caches, machine, request).await;
    }
    if request.minor.version().is_none() && wanted.iter().any(|program| program.is_kubernetes()) {
        return Err(Error::Minor(request.minor));
    }

    let mut paths = Paths::new();
    if wanted.contains(&Program::Nft) && !request.prefer_bundled {
        paths.extend(nft::of_host(machine).await.map(|path| (Program::Nft, path)));
    }
    paths.extend(cached(&caches, lacking(&wanted, &paths)).await);
    if paths.len() < wanted.len() {
        let writer = Writer::lock(&caches, progress).await?;
        // Whoever held the lock may have fetched the same programs.
        paths.extend(cached(&caches, lacking(&wanted, &paths)).await);
        let missing = lacking(&wanted, &paths);
        fetch(&missing, machine, request, &writer, progress).await?;
        paths.extend(missing.into_iter().map(|program| (program, writer.cache.path(program))));
    }
    Ok(Components { paths, minor: request.minor })
}

fn caches(machine: &Machine, request: &Request) -> Result<Vec<Cache>, Error> {
    let data_dir = request.data_dir.as_deref().map(|dir| path::absolute(dir).at("find", dir)).transpose()?;
    let bases = machine.cache.iter().chain(&data_dir);
    Ok(bases.map(|base| Cache::new(Path::join(base, "components"), machine.arch).of_minor(request.minor)).collect())
}

fn lacking(wanted: &[Program], paths: &Paths) -> Vec<Program> {
    wanted.iter().copied().filter(|program| !paths.contains_key(program)).collect()
}

async fn cached(caches: &[Cache], programs: Vec<Program>) -> Paths {
    let caches = caches.to_vec();
    let find = move |program| Some((program, caches.iter().find_map(|cache| cache.find(program))?));
    blocking(move || programs.into_iter().filter_map(find).collect()).await
}

/// Fetches nothing. Only nft may come from outside the directory.
async fn from_directory(
    dir: PathBuf,
    wanted: &[Program],
    caches: &[Cache],
    machine: &Machine,
    request: &Request,
) -> Result<Components, Error> {
    let (mut paths, mut missing) = directory::search(&dir, wanted, request.minor);
    if let Some(index) = missing.iter().position(|name| name == Program::Nft.name()) {
        let ours = cached(caches, vec![Program::Nft]).await.remove(&Program::Nft);
        let nft = if request.prefer_bundled && ours.is_some() { ours } else { nft::of_host(machine).await.or(ours) };
        match nft {
            Some(nft) => {
                paths.insert(Program::Nft, nft);
                missing.remove(index);
            }
            None => missing[index].push_str(" (or install the nftables package)"),
        }
    }
    if missing.is_empty() {
        Ok(Components { paths, minor: request.minor })
    } else {
        Err(Error::Incomplete { dir, missing })
    }
}

async fn fetch(
    missing: &[Program],
    machine: &Machine,
    request: &Request,
    writer: &Writer,
    progress: &dyn Progress,
) -> Result<(), Error> {
    if !matches!(machine.arch, "amd64" | "arm64") {
        return Err(Error::Architecture(machine.arch));
    }
    let mut damaged = Vec::new();
    for &program in missing {
        if writer.discard(program)? {
            damaged.push(program);
        }
    }
    if !damaged.is_empty() {
        progress.note(&format!("Damaged or moved in the cache, so fetched again: {}", program::names(&damaged)));
    }
    // First, so that a machine that cannot have nft is told before the long downloads.
    if missing.contains(&Program::Nft) {
        nft::install(machine, writer, request.prefer_bundled, progress).await?;
    }

    let from = async |way| {
        let not_installed = missing.iter().copied().filter(|&program| !writer.cache.entry(program).exists());
        let pins: Vec<Pin> = not_installed.filter_map(|program| Pin::in_minor(program, request.minor)).collect();
        match way {
            _ if pins.is_empty() => Ok(()),
            Way::Releases => releases::install(&pins, machine, writer, progress).await,
            Way::Packages => packages::install(&pins, machine, writer, progress).await,
        }
    };
    let source =
        if request.source == Source::Auto && missing == [Program::Crictl] { Source::Releases } else { request.source };
    let (first, second) = ways(source, machine.mirror.is_some(), packages::are_usable(machine));
    match (from(first).await, second) {
        (Err(first @ Error::Mirror), _) | (Err(first), None) => Err(first),
        (Err(first), Some(way)) => {
            progress.note(&format!("Trying the other source: {first}"));
            from(way).await.map_err(|second| Error::BothSources { first: first.into(), second: second.into() })
        }
        (Ok(()), _) => Ok(()),
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Releases,
    Packages,
}

/// The way to try first, and the one to fall back on. Whoever sets a mirror means it to be used.
fn ways(source: Source, has_mirror: bool, packages_usable: bool) -> (Way, Option<Way>) {
    match source {
        Source::Releases => (Way::Releases, None),
        Source::Packages => (Way::Packages, None),
        Source::Auto if packages_usable && !has_mirror => (Way::Packages, Some(Way::Releases)),
        Source::Auto => (Way::Releases, Some(Way::Packages)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_prefers_usable_packages_unless_a_mirror_is_set() {
        assert_eq!(ways(Source::Auto, false, true), (Way::Packages, Some(Way::Releases)));
        assert_eq!(ways(Source::Auto, true, true), (Way::Releases, Some(Way::Packages)));
        assert_eq!(ways(Source::Auto, false, false), (Way::Releases, Some(Way::Packages)));
    }

    #[test]
    fn a_source_picked_by_hand_has_no_fallback() {
        assert_eq!(ways(Source::Releases, false, true), (Way::Releases, None));
        assert_eq!(ways(Source::Packages, true, false), (Way::Packages, None));
    }
}
