//! Keeps containerd's images in step with the images directory.

mod import;
mod lists;
pub(crate) mod pause;
mod record;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::fs;
use std::io::Cursor;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use coracle_config::{Layout, Runtime};
use futures::StreamExt;
use inotify::{EventMask, EventOwned, Inotify, WatchMask};

use self::record::{Record, Stamp};
use crate::containerd::client::Client;
use crate::containerd_ready;
use crate::error::{Error, io_error};
use crate::files;

/// A list that could not be pulled is tried again, at first soon.
const RETRIES: std::ops::Range<Duration> = Duration::from_secs(2)..Duration::from_secs(900);

#[derive(Clone, Debug)]
pub struct Images {
    pub ctr: PathBuf,
    pub layout: Layout,
    pub runtime: Runtime,
    /// The one in containerd's final configuration.
    pub snapshotter: String,
}

/// A file in the images directory that was not imported.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot import {}: {reason}", path.display())]
pub struct BadArchive {
    pub path: PathBuf,
    pub reason: String,
}

impl Images {
    /// Does nothing when containerd has the image, or `--pause-image` names another.
    pub async fn import_pause(&self) -> Result<(), Error> {
        if self.runtime.pause_image.is_some() {
            return Ok(());
        }
        let mut client = Client::connect().await?;
        if !names(&mut client).await?.contains(pause::name()) {
            import::run(self, || Ok(Box::new(Cursor::new(pause::archive()?)))).await.map_err(Error::PauseImage)?;
        }
        set_pins(&mut client, |name| (name == pause::name()).then_some(true)).await
    }

    /// Imports and pins what is new or lost, and unpins what was removed. Bad archives are returned.
    /// Lists are left to [`Self::follow`], so that no registry holds up a start.
    pub async fn sync(&self) -> Result<Vec<BadArchive>, Error> {
        self.sync_those(|path| !lists::is_list(path)).await
    }

    async fn sync_those(&self, is_wanted: fn(&Path) -> bool) -> Result<Vec<BadArchive>, Error> {
        let dir = self.layout.agent_images();
        files::create_dir(&dir)?;
        let record_file = self.layout.agent_containerd().join("imported-archives.json");
        let mut record = Record::load(&record_file)?;
        let mut client = Client::connect().await?;
        let present = names(&mut client).await?;

        let paths = files::list(&dir)?;
        let mut bad = Vec::new();
        record.keep_only(&paths);
        for path in paths.into_iter().filter(|path| is_wanted(path)) {
            match self.import_if_needed(&path, &mut record, &present).await {
                Ok(true) => record.save(&record_file)?,
                Ok(false) => {}
                Err(reason) => bad.push(BadArchive { path, reason }),
            }
        }
        set_pins(&mut client, |name| record.should_be_pinned(name)).await?;
        record.forget_released();
        record.save(&record_file)?;
        Ok(bad)
    }

    async fn import_if_needed(
        &self,
        path: &Path,
        record: &mut Record,
        present: &BTreeSet<String>,
    ) -> Result<bool, String> {
        let metadata = fs::metadata(path).map_err(|cause| cause.to_string())?;
        import::check_kind(path, &metadata)?;
        let stamp = Stamp::of(&metadata);
        let extra = &self.runtime.extra_registries;
        let is_tagged =
            record.images(path).flat_map(|name| lists::at_registries(name, extra)).all(|it| present.contains(&it));
        if is_tagged && record.is_current(path, stamp, present) {
            return Ok(false);
        }
        if lists::is_list(path) {
            let (ids, failures) = lists::pull(path).await;
            record.insert(path, if failures.is_empty() { stamp } else { Stamp::UNFINISHED }, ids);
            return if failures.is_empty() { Ok(true) } else { Err(failures.join("; ")) };
        }
        let archive = path.to_owned();
        let mut images = import::run(self, move || import::open(&archive)).await?;
        for name in images.clone() {
            for further in lists::at_registries(&name, extra).filter(|further| *further != name) {
                import::tag(self, &name, &further).await?;
                images.insert(further);
            }
        }
        tracing::info!(archive = %path.display(), ?images, "imported images");
        record.insert(path, stamp, images);
        Ok(true)
    }

    /// Syncs now and whenever the directory changes, and hands `report` the bad archives of each pass.
    /// After an error, such as containerd going away, call it again.
    pub async fn follow(&self, mut report: impl FnMut(Vec<BadArchive>)) -> Result<Infallible, Error> {
        const EVENTS_AT_ONCE: usize = 256;
        let dir = self.layout.agent_images();
        let inotify = Inotify::init().map_err(io_error("watch", &dir))?;
        let mut watches = inotify.watches();
        let events = inotify.into_event_stream(vec![0; 4096]).map_err(io_error("watch", &dir))?;
        let mut events = events.ready_chunks(EVENTS_AT_ONCE);
        let mask =
            WatchMask::CLOSE_WRITE | WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::MOVE_SELF;
        let mut pause = RETRIES.start;
        loop {
            // Again each time, since the directory itself may have been replaced.
            files::create_dir(&dir)?;
            watches.add(&dir, mask).map_err(io_error("watch", &dir))?;
            containerd_ready().await;
            let (archives, lists) = (self.sync().await?, self.sync_those(lists::is_list).await?);
            let retry = (!lists.is_empty()).then(|| tokio::time::Instant::now() + pause);
            pause = if retry.is_some() { RETRIES.end.min(pause * 2) } else { RETRIES.start };
            report([archives, lists].concat());
            while let Some(batch) = match retry {
                Some(at) => tokio::time::timeout_at(at, events.next()).await.ok().flatten(),
                None => events.next().await,
            } {
                let batch: Vec<_> = batch.into_iter().collect::<Result<_, _>>().map_err(io_error("watch", &dir))?;
                if batch.iter().any(|event| is_finished_change(&dir, event)) {
                    break;
                }
            }
        }
    }
}

/// A new plain file is still being written, and reports again when it is closed. A new link does not.
fn is_finished_change(dir: &Path, event: &EventOwned) -> bool {
    match &event.name {
        Some(name) if name.as_encoded_bytes().starts_with(b".") => false,
        Some(name) if event.mask.contains(EventMask::CREATE) => {
            fs::symlink_metadata(dir.join(name)).is_ok_and(|file| !file.is_file() || file.nlink() > 1)
        }
        _ => true,
    }
}

async fn names(client: &mut Client) -> Result<BTreeSet<String>, Error> {
    Ok(client.images().await?.into_iter().map(|image| image.name).collect())
}

/// `wanted` gives `None` for an image that is not ours to change.
async fn set_pins(client: &mut Client, wanted: impl Fn(&str) -> Option<bool>) -> Result<(), Error> {
    for image in client.images().await? {
        if let Some(pinned) = wanted(&image.name).filter(|&pinned| pinned != image.is_pinned()) {
            client.set_pinned(image, pinned).await?;
        }
    }
    Ok(())
}
