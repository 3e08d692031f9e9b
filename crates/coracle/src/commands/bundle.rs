//! `coracle bundle`: one file with all that a machine needs, and what such a file holds.

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use coracle_bundle::{Plan, Reference};
use coracle_components::bundle::{self, Bundle, Index};
use coracle_components::{Minor, Request, Source};
use indicatif::BinaryBytes;
use serde_json::{Value, json};

use crate::progress::FetchBars;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct Args {
    #[command(subcommand)]
    verb: Option<Verb>,
    /// The file to write
    #[arg(long, short, value_name = "FILE", required = true)]
    output: Option<PathBuf>,
    /// Add the images of an archive: .tar, .tar.gz or .tar.zst (repeatable)
    #[arg(long, value_name = "ARCHIVE")]
    image: Vec<PathBuf>,
    /// Add an image from its registry (repeatable)
    #[arg(long, value_name = "NAME:TAG")]
    pull: Vec<Reference>,
    /// When bundling from a bundle, leave its images out
    #[arg(long)]
    drop_images: bool,
    /// A Kubernetes minor to hold (repeatable) [default: those of the bundle that this is, or else the newest]
    #[arg(long, value_name = "MINOR", value_delimiter = ',')]
    kubernetes_version: Vec<Minor>,
    /// Bundle this build of the same Coracle, such as one for another processor
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// The processor that the bundle must be for; another than this machine's needs --binary
    #[arg(long)]
    arch: Option<Arch>,
    /// From 1, the quickest, to 19, the smallest
    #[arg(long, value_name = "LEVEL", default_value_t = 3, value_parser = clap::value_parser!(i32).range(1..=19))]
    compression: i32,
    /// Take the programs from this directory and fetch nothing
    #[arg(long, value_name = "DIR", env = "CORACLE_COMPONENTS_DIR")]
    components_dir: Option<PathBuf>,
    /// Where to fetch programs that are not in the cache: auto, releases or packages
    #[arg(long, value_name = "SOURCE", env = "CORACLE_COMPONENTS_SOURCE", default_value_t)]
    components_source: Source,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Arch {
    #[value(aliases = ["x86_64", "x86-64"])]
    Amd64,
    #[value(alias = "aarch64")]
    Arm64,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Show the programs and images in a bundle
    List {
        #[command(flatten)]
        subject: Subject,
        /// How to print them
        #[arg(long, short, value_name = "FORMAT", default_value = "text")]
        output: Format,
    },
    /// Check every byte of a bundle against its checksums
    Verify(Subject),
    /// Print the licences of Coracle, its libraries and any bundled programs
    #[command(alias = "licenses")]
    Licences(Subject),
}

#[derive(clap::Args)]
struct Subject {
    /// The bundle [default: the running file]
    file: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Subject {
    fn open(&self) -> Result<Arc<Bundle>> {
        let (bundle, name) = match &self.file {
            Some(path) => (Bundle::open(path)?.map(Arc::new), path.display().to_string()),
            None => (bundle::running()?, "this file".to_owned()),
        };
        bundle.with_context(|| format!("{name} holds no bundle; make one with `coracle bundle -o FILE`"))
    }
}

pub fn run(mut args: Args) -> Result<ExitCode> {
    super::print(match args.verb.take() {
        None => make(args)?,
        Some(Verb::List { subject, output: Format::Text }) => render(&subject.open()?.index),
        Some(Verb::List { subject, output: Format::Json }) => format!("{:#}\n", object(&subject.open()?.index)),
        Some(Verb::Verify(subject)) => subject.open()?.verify().map(|()| "The bundle is whole.\n".to_owned())?,
        Some(Verb::Licences(Subject { file: None })) if bundle::running()?.is_none() => coracle_bundle::own_licences(),
        Some(Verb::Licences(subject)) => subject.open()?.licences()?,
    })?;
    Ok(ExitCode::SUCCESS)
}

fn make(args: Args) -> Result<String> {
    let plan = Plan {
        output: args.output.context("name the file to write with -o")?,
        binary: args.binary,
        arch: args.arch.map(|arch| if matches!(arch, Arch::Arm64) { "arm64" } else { "amd64" }.to_owned()),
        minors: args.kubernetes_version,
        archives: args.image,
        pulls: args.pull,
        keep_images: !args.drop_images,
        level: args.compression,
        request: Request { components_dir: args.components_dir, source: args.components_source, ..Request::default() },
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let index = runtime.block_on(coracle_bundle::make(&plan, &FetchBars::new()))?;
    let size = BinaryBytes(plan.output.metadata()?.len());
    Ok(format!("Wrote {} ({size}): {}\n", plan.output.display(), summary(&index)))
}

fn summary(index: &Index) -> String {
    let minors: Vec<_> = index.minors().iter().map(Minor::to_string).collect();
    let images = index.images.iter().map(|image| image.names.len()).sum::<usize>();
    format!(
        "Coracle {} for {}, with Kubernetes {} and {images} image{}. {}",
        index.coracle,
        index.arch,
        minors.join(", "),
        if images == 1 { "" } else { "s" },
        glibc(index).map_or("It needs no C library.".into(), |version| format!("It needs glibc {version} or later."))
    )
}

fn glibc(index: &Index) -> Option<&String> {
    let needs = index.programs.iter().flat_map(|program| &program.glibc).chain(&index.glibc);
    needs.max_by_key(|version| version.split('.').map(|part| part.parse::<u32>().ok()).collect::<Vec<_>>())
}

fn render(index: &Index) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["PROGRAM", "VERSION", "UNPACKED", "FROM"]);
    for program in &index.programs {
        let size = BinaryBytes(program.files.iter().map(|file| file.blob.size).sum()).to_string();
        table.add_row([&program.name, &program.version, &size, &program.origin]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    let images: String = index.images.iter().flat_map(|image| &image.names).map(|name| format!("{name}\n")).collect();
    let title = if images.is_empty() { "" } else { "\nIMAGE\n" };
    format!("{}\n\n{}\n{title}{images}", summary(index), table.trim_fmt())
}

fn object(index: &Index) -> Value {
    let programs = index.programs.iter().map(|program| {
        let size: u64 = program.files.iter().map(|file| file.blob.size).sum();
        json!({"name": program.name, "version": program.version, "origin": program.origin, "sizeBytes": size})
    });
    json!({
        "coracle": index.coracle,
        "arch": index.arch,
        "glibc": glibc(index),
        "kubernetes": index.minors(),
        "programs": Vec::from_iter(programs),
        "images": Vec::from_iter(index.images.iter().flat_map(|image| &image.names)),
    })
}
