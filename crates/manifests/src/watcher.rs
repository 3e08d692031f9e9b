//! Keeps a [`Tree`] current. Any event that may matter leads to a new scan, so no event needs to be understood.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use inotify::{EventMask, EventOwned, EventStream, Inotify, WatchDescriptor, WatchMask, Watches};
use tokio::sync::watch;

use crate::tree::{self, Interest, Tree};
use crate::{Settings, file};

/// One save is several events.
const GATHER: Duration = Duration::from_millis(50);
/// Only while events cannot be relied on. It is k3s's period.
const POLL: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Watched {
    /// The names that matter in each; `None` for all.
    names: HashMap<WatchDescriptor, Option<BTreeSet<OsString>>>,
    is_remote: bool,
    failure: Option<io::Error>,
}

impl Watched {
    fn add(&mut self, watches: &mut Watches, path: &Path, interest: Interest<'_>) {
        let mask = match interest {
            Interest::File => WatchMask::MODIFY | WatchMask::CLOSE_WRITE | WatchMask::ATTRIB,
            _ => WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE,
        };
        let names = match watches.add(path, mask | WatchMask::MASK_ADD) {
            Ok(descriptor) => self.names.entry(descriptor).or_insert_with(|| Some(BTreeSet::new())),
            // The directory above has told of that.
            Err(error) if error.kind() == ErrorKind::NotFound => return,
            Err(error) => return self.failure = Some(error),
        };
        match (interest, names) {
            (Interest::Name(name), Some(names)) => _ = names.insert(name.to_owned()),
            (Interest::Name(_), None) => {}
            (_, names) => {
                *names = None;
                self.is_remote |= file::is_remote(path);
            }
        }
    }

    fn matters(&self, event: &EventOwned) -> bool {
        match (self.names.get(&event.wd), &event.name) {
            (Some(Some(names)), Some(name)) => names.contains(name),
            (Some(_), _) => true,
            (None, _) => event.mask.contains(EventMask::Q_OVERFLOW),
        }
    }
}

type Events = EventStream<Vec<u8>>;

fn listen() -> io::Result<Events> {
    Inotify::init()?.into_event_stream(vec![0; 4096])
}

/// Ends only with an error.
pub(crate) async fn follow(settings: Arc<Settings>, trees: watch::Sender<Arc<Tree>>) -> io::Result<()> {
    let (mut events, mut watched) = (listen(), Watched::default());
    loop {
        let (settings, mut watches) = (settings.clone(), events.as_ref().ok().map(Events::watches));
        let scan = move || {
            let mut watched = Watched::default();
            let tree = tree::scan(&settings.directory, &settings.disabled, &mut |path, interest| {
                if let Some(watches) = &mut watches {
                    watched.add(watches, path, interest);
                }
            });
            (tree, watched)
        };
        let (mut tree, new) = tokio::task::spawn_blocking(scan).await?;
        let old = std::mem::replace(&mut watched, new);
        if let Some(error) = events.as_ref().err().or(watched.failure.as_ref()) {
            let fix = "raise fs.inotify.max_user_watches and max_user_instances";
            tree.problems.push(format!("cannot watch it ({error}), so changes take {} s; {fix}", POLL.as_secs()));
        }
        let must_poll = watched.is_remote || !tree.problems.is_empty();
        trees.send_replace(Arc::new(tree));

        let Ok(stream) = &mut events else {
            tokio::time::sleep(POLL).await;
            events = listen();
            continue;
        };
        for descriptor in old.names.into_keys().filter(|descriptor| !watched.names.contains_key(descriptor)) {
            // The kernel has already dropped that of a deleted file.
            let _ = stream.watches().remove(descriptor);
        }
        tokio::select! {
            heard = hear(stream, &watched) => heard?,
            () = tokio::time::sleep(POLL), if must_poll => {}
        }
    }
}

async fn hear(events: &mut Events, watched: &Watched) -> io::Result<()> {
    /// The length of the kernel's queue.
    const QUEUED: usize = 16_384;
    while !watched.matters(&events.next().await.ok_or(ErrorKind::UnexpectedEof)??) {}
    tokio::time::sleep(GATHER).await;
    // The scan that follows covers these.
    std::iter::from_fn(|| events.next().now_or_never().flatten()).take(QUEUED).for_each(drop);
    Ok(())
}
