//! Puts a bundle together.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use coracle_components::{
    Minor, Progress, Request,
    bundle::{self, Bundle, BundleWriter, Executable, Image, Index},
};

use crate::{Reference, archive, libraries::Linkage, licences, programs::Packer, pull};

pub struct Plan {
    pub output: PathBuf,
    /// The Coracle to put in it, if not the running one. Its processor is the bundle's.
    pub binary: Option<PathBuf>,
    /// A processor that the bundle must be for.
    pub arch: Option<String>,
    /// If empty, those that the binary's own bundle has, or else the newest.
    pub minors: Vec<Minor>,
    pub archives: Vec<PathBuf>,
    pub pulls: Vec<Reference>,
    /// Whether the images of the binary's own bundle stay.
    pub keep_images: bool,
    /// zstd's.
    pub level: i32,
    /// Where to find the programs that no bundle at hand has.
    pub request: Request,
}

/// Writes the file whole or not at all, and returns its index.
pub async fn make(plan: &Plan, progress: &dyn Progress) -> Result<Index> {
    check(plan)?;
    let (executable, arch, own) = open_binary(plan)?;
    let mut writer = BundleWriter::create(&plan.output, &executable, plan.level)?;
    let scratch = plan.output.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));

    // Images first, since a mistake in them is likelier and quicker to find.
    let mut images = Vec::new();
    for path in &plan.archives {
        let add = File::open(path).map_err(Into::into).and_then(|file| archive::add(&mut writer, file, arch));
        images.push(add.with_context(|| format!("cannot bundle --image {}", path.display()))?);
    }
    for reference in &plan.pulls {
        let add = async {
            let pulled = pull::to_archive(reference, arch, tempfile::tempfile_in(scratch)?, progress).await?;
            archive::add(&mut writer, pulled, arch)
        };
        images.push(add.await.with_context(|| format!("cannot bundle --pull {reference}"))?);
    }
    let mut names = BTreeSet::new();
    for name in images.iter().flat_map(|image| &image.names) {
        ensure!(names.insert(name.clone()), "the image {name} is given twice; leave one out");
    }
    if let Some(own) = own.as_ref().filter(|_| plan.keep_images) {
        for image in &own.index.images {
            if is_kept(&image.names, &names)? {
                images.push(Image { blob: writer.take_over(own, "an image", &image.blob)?, ..image.clone() });
            }
        }
    }

    let mut minors = BTreeSet::from_iter(plan.minors.iter().copied());
    if minors.is_empty() {
        minors.extend(own.as_ref().map_or(vec![Minor::NEWEST], |own| own.index.minors()));
    }
    let running = bundle::running()?.filter(|running| running.index.arch == arch);
    let donors = own.into_iter().chain(running).collect();
    let packer = Packer { writer: &mut writer, arch, donors, request: &plan.request, progress };
    let programs = packer.pack(&minors).await?;

    let text = licences::of_bundle(&programs, progress);
    let index = Index {
        coracle: env!("CARGO_PKG_VERSION").into(),
        arch: arch.into(),
        glibc: Linkage::read(&executable)?.glibc,
        executable_sha256: writer.executable_sha256.clone(),
        programs,
        images,
        licences: writer.add_from(text.as_bytes(), Path::new("the licences"))?,
    };
    writer.finish(&index)?;
    Ok(index)
}

fn check(plan: &Plan) -> Result<()> {
    if let Some(&minor) = plan.minors.iter().find(|minor| minor.version().is_none()) {
        bail!(coracle_components::Error::Minor(minor));
    }
    let output = plan.output.display();
    if let Ok(existing) = fs::metadata(&plan.output) {
        ensure!(existing.is_file(), "{output} is not a file; give -o the name of the file to write");
        let is_input = |input: &PathBuf| input.canonicalize().ok() == plan.output.canonicalize().ok();
        ensure!(!plan.archives.iter().any(is_input), "{output} is also an --image; give -o another name");
    }
    Ok(())
}

/// The executable, its processor, and its bundle if it has one.
fn open_binary(plan: &Plan) -> Result<(File, &'static str, Option<Arc<Bundle>>)> {
    let path = plan.binary.as_deref().unwrap_or(Path::new(bundle::RUNNING_FILE));
    let name = plan.binary.as_ref().map_or("this Coracle".into(), |path| path.display().to_string());
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    let own = if plan.binary.is_some() { Bundle::open(path)?.map(Arc::new) } else { bundle::running()? };
    own.as_deref().map(Bundle::verify_executable).transpose()?;
    let arch = Executable::read(&file)?.arch.with_context(|| format!("{name} is not for x86-64 or arm64"))?;
    if let Some(wanted) = plan.arch.as_ref().filter(|wanted| *wanted != arch) {
        bail!("{name} is for {arch}; to bundle for {wanted}, pass a Coracle built for it as --binary");
    }
    ensure!(
        Executable::has_our_pins(&file)?,
        "{name} is not a build of this release of Coracle; make the bundle with the release that it is to hold"
    );
    Ok((file, arch, own))
}

/// An archive gives way to new images of the same names. With some of each, the order of import would decide.
fn is_kept(held: &[String], new: &BTreeSet<String>) -> Result<bool> {
    match held.iter().partition::<Vec<_>, _>(|name| new.contains(*name)) {
        (replaced, kept) if !replaced.is_empty() && !kept.is_empty() => bail!(
            "{} shares a bundled archive with {}, so it cannot be replaced alone; add --drop-images and name them all",
            replaced[0],
            kept[0]
        ),
        (replaced, _) => Ok(replaced.is_empty()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_archive_is_replaced_whole_or_not_at_all() {
        let held = ["a:1".to_owned(), "b:1".to_owned()];
        let with = |new: &[&str]| is_kept(&held, &new.iter().map(ToString::to_string).collect()).ok();
        assert_eq!([with(&["a:2"]), with(&["a:1", "b:1"]), with(&["b:1"])], [Some(true), Some(false), None]);
    }
}
