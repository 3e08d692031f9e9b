//! Packs every upstream program, with the libraries that a bare machine would lack.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use coracle_components::{
    Minor, Program, Progress, Request, Source,
    bundle::{self, Bundle, BundleWriter, Found, Member, Packed, Span},
};

use crate::libraries::{self, Linkage};

pub struct Packer<'a> {
    pub writer: &'a mut BundleWriter,
    pub arch: &'static str,
    /// Bundles whose programs are taken over, the first before the second.
    pub donors: Vec<Arc<Bundle>>,
    pub request: &'a Request,
    pub progress: &'a dyn Progress,
}

impl Packer<'_> {
    pub async fn pack(mut self, minors: &BTreeSet<Minor>) -> Result<Vec<Packed>> {
        let mut all = Vec::new();
        for (position, &minor) in minors.iter().rev().enumerate() {
            let mut programs = Vec::new();
            for &program in Program::ALL.iter().filter(|program| position == 0 || program.is_kubernetes()) {
                match self.take_over(program, minor)? {
                    Some(packed) => all.push(packed),
                    None if program == Program::Nft => all.push(self.pack_nft().await?),
                    None => programs.push(program),
                }
            }
            let request = Request { programs, minor, ..self.request.clone() };
            for found in bundle::find_for(self.arch, &request, self.progress).await? {
                all.push(self.pack_found(&found, minor).with_context(|| format!("cannot bundle {}", found.program))?);
            }
        }
        let crictl = self.pack_crictl(all.iter().any(|packed| packed.origin.starts_with("http"))).await?;
        all.extend(crictl);
        let position = |packed: &Packed| Program::ALL.iter().position(|program| program.name() == packed.name);
        all.sort_by_key(|packed| (packed.minor.is_none(), packed.minor, position(packed)));
        Ok(all)
    }

    /// No package holds it and no node needs it, so it is fetched only where the makers' releases are in use.
    async fn pack_crictl(&mut self, has_releases: bool) -> Result<Option<Packed>> {
        if let Some(packed) = self.take_over(Program::Crictl, Minor::NEWEST)? {
            return Ok(Some(packed));
        }
        let source =
            if self.request.source == Source::Auto && !has_releases { Source::Packages } else { self.request.source };
        let request = Request { programs: vec![Program::Crictl], source, ..self.request.clone() };
        match bundle::find_for(self.arch, &request, self.progress).await {
            Ok(found) => found.first().map(|found| self.pack_found(found, Minor::NEWEST)).transpose(),
            Err(error) => {
                self.progress.note(&format!("warning: the bundle will lack crictl: {error}"));
                Ok(None)
            }
        }
    }

    fn take_over(&mut self, program: Program, minor: Minor) -> Result<Option<Packed>> {
        let held = self.donors.iter().find_map(|donor| Some((donor, donor.index.program(program, minor)?.clone())));
        let Some((donor, mut packed)) = held else { return Ok(None) };
        for file in &mut packed.files {
            file.blob = self.writer.take_over(donor, &file.name, &file.blob)?;
        }
        Ok(Some(packed))
    }

    fn pack_found(&mut self, found: &Found, minor: Minor) -> Result<Packed> {
        let mut packed = self.begin(found);
        if found.program.is_kubernetes() {
            let is_right = found.version.parse::<Minor>().ok().is_none_or(|actual| actual == minor);
            ensure!(is_right, "it is version {}, not {minor}; correct --kubernetes-version", found.version);
            packed.minor = Some(minor);
        }
        for (name, path) in &found.files {
            let linkage = self.linkage(path)?;
            let mut library_path = None;
            if let Some(library) = linkage.needed.iter().find(|name| !libraries::is_glibc(name)) {
                let Some(room) = linkage.library_path.filter(|room| room.length >= libraries::LEAST_ROOM) else {
                    bail!("{} needs {library}, which cannot go with it; use its makers' static build", path.display());
                };
                library_path = Some(room);
                for (name, library) in libraries::closure(&linkage, &beside(path), self.arch, libraries::is_glibc)? {
                    packed.glibc = libraries::later(packed.glibc.take(), Linkage::open(&library)?.glibc);
                    packed.files.push(self.member("lib", &name, &library, None)?);
                }
            }
            packed.glibc = libraries::later(packed.glibc.take(), linkage.glibc);
            packed.files.push(self.member("bin", name, path, library_path)?);
        }
        Ok(packed)
    }

    /// nft has no static build anywhere, so it takes along even its C library and loader, and then runs on any host.
    async fn pack_nft(&mut self) -> Result<Packed> {
        let scratch = tempfile::tempdir()?;
        let is_native = Linkage::open(Path::new(bundle::RUNNING_FILE))?.arch == Some(self.arch);
        let (found, root) = if is_native || self.request.components_dir.is_some() {
            let request = Request { programs: vec![Program::Nft], ..self.request.clone() };
            let found = bundle::find_for(self.arch, &request, self.progress).await?;
            (found.into_iter().next().context("there is no nft")?, PathBuf::from("/"))
        } else {
            self.progress.note(&format!("Fetching nft for {} from the distribution", self.arch));
            bundle::unpack_nft_for(self.arch, scratch.path()).await?
        };
        let mut packed = self.begin(&found);
        for (name, path) in &found.files {
            // In a cache, `bin` has only a script that starts it.
            let real = path.ancestors().nth(2).map(|entry| entry.join("libexec").join(name));
            let path = real.filter(|real| real.is_file()).unwrap_or_else(|| path.clone());
            let linkage = self.linkage(&path)?;
            let dirs = [beside(&path), libraries::system_dirs(&root, self.arch)].concat();
            for (name, library) in libraries::closure(&linkage, &dirs, self.arch, |_| false)? {
                packed.files.push(self.member("lib", &name, &library, None)?);
            }
            packed.files.push(self.member(
                if linkage.loader.is_some() { "libexec" } else { "bin" },
                name,
                &path,
                None,
            )?);
            packed.loader = linkage.loader;
        }
        Ok(packed)
    }

    fn begin(&self, Found { program, version, origin, .. }: &Found) -> Packed {
        self.progress.note(&format!("Packing {program} {version}"));
        let (name, version, origin) = (program.name().to_owned(), version.clone(), origin.clone());
        Packed { name, minor: None, version, origin, glibc: None, loader: None, files: Vec::new() }
    }

    fn linkage(&self, path: &Path) -> Result<Linkage> {
        let linkage = Linkage::open(path)?;
        ensure!(linkage.arch == Some(self.arch), "{} is not a program for {}", path.display(), self.arch);
        Ok(linkage)
    }

    fn member(&mut self, folder: &str, name: &str, path: &Path, library_path: Option<Span>) -> Result<Member> {
        let open = || File::open(path).with_context(|| format!("cannot read {}", path.display()));
        let blob = match library_path {
            None => self.writer.add_from(open()?, path)?,
            Some(Span { offset, length }) => {
                let mut rest = open()?;
                rest.seek(SeekFrom::Start(offset + length))?;
                self.writer.add_from(open()?.take(offset).chain(io::repeat(0).take(length)).chain(rest), path)?
            }
        };
        Ok(Member { folder: folder.into(), name: name.into(), blob, library_path })
    }
}

/// The `lib` beside a program's folder.
fn beside(program: &Path) -> Vec<PathBuf> {
    Vec::from_iter(program.ancestors().nth(2).map(|entry| entry.join("lib")))
}
