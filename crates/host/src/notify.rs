//! Learns of changed files without polling.

use std::io;
use std::path::Path;

use futures::StreamExt;
use inotify::{EventStream, Inotify, WatchMask};

use crate::fs::{context, parent};

pub struct FileWatch(EventStream<Vec<u8>>);

impl FileWatch {
    /// Watches the files' directories, since a file that is replaced is a new file.
    pub fn new<'a>(files: impl IntoIterator<Item = &'a Path>) -> io::Result<Self> {
        let inotify = Inotify::init()?;
        let mask = WatchMask::CLOSE_WRITE | WatchMask::MOVED_TO | WatchMask::CREATE;
        for file in files {
            let real = file.canonicalize().unwrap_or_else(|_| file.to_owned());
            for dir in [parent(file), parent(&real)] {
                inotify.watches().add(dir, mask).map_err(|error| context("watch", dir, error))?;
            }
        }
        Ok(Self(inotify.into_event_stream(vec![0; 1024])?))
    }

    /// Returns when one of the files may have changed.
    pub async fn changed(&mut self) -> io::Result<()> {
        self.0.next().await.unwrap_or_else(|| Err(io::ErrorKind::UnexpectedEof.into())).map(drop)
    }
}
