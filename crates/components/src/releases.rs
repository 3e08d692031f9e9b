//! Installs programs from their makers' own releases.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
};

use flate2::read::GzDecoder;
use reqwest::Url;

use crate::{
    Error, Progress, blocking,
    cache::Writer,
    download::{Downloader, shown},
    error::At,
    machine::Machine,
    pins::Pin,
    reported,
};

/// The largest real archive unpacks to under 200 MiB.
const MAX_UNPACKED_BYTES: u64 = 1 << 30;

pub(crate) async fn install(
    pins: &[Pin],
    machine: &Machine,
    writer: &Writer,
    progress: &dyn Progress,
) -> Result<(), Error> {
    let downloader = Downloader::new(machine, writer, progress)?;
    let mut by_download: BTreeMap<String, Vec<Pin>> = BTreeMap::new();
    for &pin in pins {
        by_download.entry(pin.url(machine.arch)).or_default().push(pin);
    }
    for (url, pins) in by_download {
        let first = pins[0];
        let url = address(&url, machine.mirror.as_deref())?;
        let checksums = address(&first.checksums_url(machine.arch), machine.mirror.as_deref())?;
        let name = if pins.len() == 1 { first.program.name() } else { &first.project.name };
        let item = format!("{name} {}", first.project.version);
        let work = async {
            let file = downloader.fetch(&item, &url, &checksums).await?;
            place(file, &url, &pins, machine.arch, writer).await
        };
        reported(progress, &item, work.await)?;
    }
    Ok(())
}

/// A mirror holds `https://HOST/PATH` at `MIRROR/HOST/PATH`.
fn address(url: &str, mirror: Option<&str>) -> Result<Url, Error> {
    let url = match mirror {
        Some(mirror) => format!("{}/{}", mirror.trim().trim_end_matches('/'), url.trim_start_matches("https://")),
        None => url.to_owned(),
    };
    Url::parse(&url).ok().filter(|url| matches!(url.scheme(), "http" | "https")).ok_or(Error::Mirror)
}

/// Turns one verified download into an entry for each program that it holds.
async fn place(download: PathBuf, url: &Url, pins: &[Pin], arch: &str, writer: &Writer) -> Result<(), Error> {
    let mut drafts = Vec::new();
    let mut members = BTreeMap::new();
    for pin in pins {
        let mut draft = writer.draft(pin.program)?;
        for name in pin.program.files() {
            let target = draft.add("bin", name)?;
            match pin.member(arch, name) {
                Some(member) => drop(members.insert(PathBuf::from(member), target)),
                None => fs::rename(&download, &target).at("move", &download)?,
            }
        }
        drafts.push(draft);
    }
    if !members.is_empty() {
        let url = shown(url);
        blocking(move || {
            let unpacked = unpack(&download, members);
            fs::remove_file(&download).at("remove", &download)?;
            unpacked.map_err(|cause| match cause.raw_os_error() {
                Some(_) => Error::File { action: "unpack", path: download, cause },
                None => Error::Release { url, cause: cause.to_string() },
            })
        })
        .await?;
    }
    for draft in drafts {
        draft.install(shown(url)).await?;
    }
    Ok(())
}

/// Copies the wanted regular files to paths of our choosing. No name or link in the archive decides
/// where anything is written.
fn unpack(archive: &Path, mut wanted: BTreeMap<PathBuf, PathBuf>) -> io::Result<()> {
    let mut archive = tar::Archive::new(GzDecoder::new(File::open(archive)?).take(MAX_UNPACKED_BYTES));
    for entry in archive.entries()? {
        let mut entry = entry?;
        let path = entry.path()?.into_owned();
        if entry.header().entry_type().is_file()
            && let Some(target) = wanted.remove(path.strip_prefix(".").unwrap_or(&path))
            && io::copy(&mut entry, &mut File::create(target)?)? != entry.size()
        {
            return Err(io::Error::other(format!("{} is cut short or too large", path.display())));
        }
    }
    match wanted.keys().next() {
        Some(missing) => Err(io::Error::other(format!("it holds no file {}", missing.display()))),
        None => Ok(()),
    }
}
