//! Programs and images appended to Coracle's own executable.
//!
//! ```text
//! executable | header | blobs | index | mark
//! ```
//!
//! The header sits where the ELF tables say that the executable ends, so a file that was cut short still says how long
//! it should be. It holds the index's SHA-256, and the index holds that of the executable and of every blob. A blob is
//! one file, compressed with zstd. The kernel maps none of this, so a large bundle starts as fast as the bare program.

mod executable;
mod file;
mod gather;
mod images;
mod index;
mod sweep;
#[cfg(test)]
mod tests;
mod unpack;
mod write;

use std::{
    fs::File,
    path::Path,
    sync::{Arc, LazyLock},
};

pub use executable::Executable;
pub use file::Bundle;
pub use gather::{Found, find_for, unpack_nft_for};
pub use index::{Blob, Image, Index, Member, Packed, Span};
pub(crate) use unpack::resolve;
pub use write::BundleWriter;

use crate::{Error, Minor, Progress, blocking};

pub const RUNNING_FILE: &str = "/proc/self/exe";

/// The running file's bundle. It stays readable after an upgrade has replaced the file.
pub fn running() -> Result<Option<Arc<Bundle>>, Error> {
    static RUNNING: LazyLock<Result<Option<Arc<Bundle>>, String>> = LazyLock::new(|| {
        // A user may be allowed to run a file but not to read it.
        let Ok(file) = File::open(RUNNING_FILE) else { return Ok(None) };
        let name = std::env::current_exe().unwrap_or_else(|_| RUNNING_FILE.into());
        Bundle::read(file, &name).map(|bundle| bundle.map(Arc::new)).map_err(|error| error.to_string())
    });
    RUNNING.clone().map_err(Error::Bundle)
}

/// The minors that the running file holds, oldest first.
pub fn running_minors() -> Result<Vec<Minor>, Error> {
    Ok(running()?.map(|bundle| bundle.index.minors()).unwrap_or_default())
}

/// Removes from a data directory what other bundles unpacked there and no pod needs any more.
///
/// Only for the holder of the data directory's lock, before it starts any child.
pub async fn sweep(data_dir: &Path, progress: &dyn Progress) -> Result<(), Error> {
    sweep::data_dir(running()?.as_deref(), data_dir, progress).await
}

/// Puts the running file's images in a node's images directory, and takes those of other bundles out.
pub async fn place_images(dir: &Path) -> Result<(), Error> {
    let (bundle, dir) = (running()?, dir.to_owned());
    blocking(move || images::place(bundle.as_deref(), &dir)).await
}
