//! What goes into a machine's choice of a minor: what it last ran, and what it can have.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use coracle_host::fs;
use serde::{Deserialize, Serialize};

use crate::{Error, Minor, Request, bundle, minors_in, skew::Supported};

const FORMAT: u32 = 1;

/// Releases that kept no [`Record`] ran only this.
pub const UNRECORDED: Minor = Minor(34);

/// The minor to start on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Choice {
    pub minor: Minor,
    /// What ran before, to go on with if the programs of `minor` cannot be had.
    pub before: Option<Minor>,
}

/// What last ran, kept in the directory of a role.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    format: u32,
    pub kubernetes: Minor,
    /// `None` if the minor was only written down, and Coracle has yet to run it here.
    pub coracle: Option<String>,
}

impl Record {
    /// This release runs `kubernetes`.
    pub fn running(kubernetes: Minor) -> Self {
        Self { format: FORMAT, kubernetes, coracle: Some(env!("CARGO_PKG_VERSION").to_owned()) }
    }

    pub fn noted(kubernetes: Minor) -> Self {
        Self { format: FORMAT, kubernetes, coracle: None }
    }

    pub fn path(dir: &Path) -> PathBuf {
        dir.join("version.json")
    }

    pub fn read(dir: &Path) -> io::Result<Option<Self>> {
        let path = Self::path(dir);
        let Some(json) = fs::read_optional(&path)? else { return Ok(None) };
        let record = serde_json::from_slice::<Self>(&json).ok().filter(|record| record.format == FORMAT);
        record.map(Some).ok_or_else(|| {
            io::Error::other(format!(
                "{} is damaged or from a newer release; delete it, and give --kubernetes-version the minor that this \
                 machine last ran",
                path.display()
            ))
        })
    }

    pub fn write(&self, dir: &Path) -> io::Result<()> {
        if !dir.is_dir() {
            fs::create_private_dir(dir)?;
        }
        fs::write_if_changed(&Self::path(dir), serde_json::to_vec(self)?, 0o600).map(drop)
    }
}

/// The minors whose programs this machine can expect to get.
#[derive(Clone, Debug)]
pub struct Offer {
    bundled: Vec<Minor>,
    /// A `--components-dir` and its minors, unless its programs do not tell theirs.
    dir: Option<(PathBuf, BTreeSet<Minor>)>,
}

impl Offer {
    pub async fn of(request: &Request) -> Result<Self, Error> {
        let bundled = bundle::running_minors()?;
        let program = request.programs.iter().copied().find(|program| program.is_kubernetes());
        let Some((dir, program)) = request.components_dir.clone().zip(program) else {
            return Ok(Self { bundled, dir: None });
        };
        let minors = minors_in(&dir, program).await;
        Ok(Self { bundled, dir: (!minors.is_empty()).then_some((dir, minors)) })
    }

    /// A machine with a bundle or a directory is taken to have no network.
    fn minors(&self) -> impl Iterator<Item = Minor> {
        let held: Vec<_> = self.dir.iter().flat_map(|(_, minors)| minors).chain(&self.bundled).copied().collect();
        let minors = if held.is_empty() { Minor::SUPPORTED.to_vec() } else { held };
        minors.into_iter()
    }

    /// Whoever brings programs of their own may be ahead of this release.
    pub fn supported(&self) -> Supported {
        Supported { newest: self.newest().max(Minor::NEWEST), ..Supported::THIS_RELEASE }
    }

    pub fn newest(&self) -> Minor {
        self.minors().max().unwrap_or_default()
    }

    /// For a new agent, whose servers allow `ceiling`.
    pub fn newest_up_to(&self, ceiling: Minor) -> Minor {
        self.minors().filter(|minor| *minor <= ceiling).max().unwrap_or(ceiling)
    }

    /// What a machine that has run, but has no [`Record`], must have been on.
    pub fn unrecorded(&self) -> Minor {
        let only = self.dir.as_ref().and_then(|(_, minors)| minors.first().filter(|_| minors.len() == 1));
        only.copied().unwrap_or(UNRECORDED)
    }

    /// A directory's programs must not run as another minor than they are.
    pub fn check(&self, minor: Minor) -> Result<(), Error> {
        match &self.dir {
            Some((dir, minors)) if !minors.contains(&minor) && !self.bundled.contains(&minor) => {
                Err(Error::OtherMinor { dir: dir.clone(), wanted: minor, held: self.newest() })
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn format_1_opens_and_another_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        assert_eq!(Record::read(dir.path()).unwrap(), None);
        let json = r#"{"format":1,"kubernetes":"1.33","coracle":"0.1.0"}"#;
        std::fs::write(Record::path(dir.path()), json).unwrap();
        let record = Record::read(dir.path()).unwrap().unwrap();
        assert_eq!((record.kubernetes, record.coracle.as_deref()), (Minor(33), Some("0.1.0")));
        for other in [&json.replace(":1,", ":2,"), ""] {
            std::fs::write(Record::path(dir.path()), other).unwrap();
            assert!(Record::read(dir.path()).unwrap_err().to_string().contains("delete it"));
        }
    }

    #[test]
    fn a_directory_limits_the_choice_to_what_it_holds() {
        let offer = Offer { bundled: Vec::new(), dir: Some(("/given".into(), [Minor(33)].into())) };
        assert_eq!([offer.newest(), offer.newest_up_to(Minor(34)), offer.unrecorded()], [Minor(33); 3]);
        assert!(offer.check(Minor(34)).unwrap_err().to_string().contains("/given/kubernetes-1.34"));
        let open = Offer { bundled: Vec::new(), dir: None };
        assert_eq!([open.newest(), open.newest_up_to(Minor::OLDEST)], [Minor::NEWEST, Minor::OLDEST]);
    }
}
