use std::{
    io,
    path::{Path, PathBuf},
};

/// Each message is whole: it holds its cause and the fix.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "--components-dir {} lacks: {}; put programs in its bin directory and CNI plugins in its cni \
         directory, or leave the flag out to have them fetched",
        dir.display(), missing.join(", ")
    )]
    Incomplete { dir: PathBuf, missing: Vec<String> },

    #[error(
        "there is nowhere to keep the upstream programs ({tried}); set XDG_CACHE_HOME to a writable \
         directory, or use --components-dir"
    )]
    NoCache { tried: String },

    #[error("cannot {action} {}: {cause}; check its permissions and the free space there", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },

    #[error(
        "this release of Coracle has no programs for Kubernetes {0}; choose a minor from {oldest} to {newest}",
        oldest = crate::Minor::OLDEST, newest = crate::Minor::NEWEST
    )]
    Minor(crate::Minor),

    #[error(
        "--components-dir {} holds Kubernetes {held}, and {wanted} is needed; put the programs of {wanted} in {}, or \
         if you mean to run {held}, give --kubernetes-version {held}",
        dir.display(), dir.join(wanted.folder()).display()
    )]
    OtherMinor { dir: PathBuf, wanted: crate::Minor, held: crate::Minor },

    #[error("no upstream programs are pinned for {0} processors; build them and use --components-dir")]
    Architecture(&'static str),

    #[error("CORACLE_COMPONENTS_MIRROR is not an http or https address; correct or unset it")]
    Mirror,

    #[error(
        "cannot fetch {url}: {cause}; check the network, set HTTPS_PROXY or CORACLE_COMPONENTS_MIRROR, \
         or use --components-dir"
    )]
    Download { url: String, cause: String },

    #[error(
        "{url} has SHA-256 {actual}, not the published {expected}, and was discarded; try again, and if \
         it recurs check any proxy or mirror in between"
    )]
    Checksum { url: String, expected: String, actual: String },

    #[error("{url} is unusable: {cause}; check any mirror in use, or use --components-dir")]
    Release { url: String, cause: String },

    #[error("cannot get packages: {0}; correct that, or use --components-source releases or --components-dir")]
    Packages(String),

    #[error(
        "nft {minimum} or later is needed and cannot be fetched: {cause}; install your distribution's \
         nftables package{}", if *prefer_bundled { " and leave out --prefer-bundled-bin" } else { "" }
    )]
    Nft { minimum: String, cause: String, prefer_bundled: bool },

    #[error("{0}")]
    Bundle(String),

    #[error("neither source gave the upstream programs:\n  {first}\n  {second}")]
    BothSources { first: Box<Error>, second: Box<Error> },
}

/// Adds the path and the action to a file error.
pub(crate) trait At<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error>;
}

impl<T> At<T> for io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> Result<T, Error> {
        self.map_err(|cause| Error::File { action, path: path.to_owned(), cause })
    }
}
