//! Authorities that near their end, and leaves that should have been renewed.

use std::path::{Path, PathBuf};

use coracle_join::NodeLeaf;
use coracle_pki::server::{Ca, Files, Leaf};
use coracle_pki::{Chain, Lifetime, clock};
use time::{Duration, OffsetDateTime};

use crate::examine::{Case, Notes};
use crate::{Id, Level, State};

const CA_WARNING: Duration = Duration::days(365);
const CA_PROBLEM: Duration = Duration::days(90);

pub(super) fn check(case: &Case, notes: &Notes) {
    let subject = &case.subject;
    if !case.is_root && subject.state != State::New {
        return notes.needs_root();
    }
    let (mut authorities, mut leaves) = (Vec::new(), Vec::new());
    if subject.server().is_some() {
        let files = Files::new(&subject.layout().server());
        authorities.extend(Ca::ALL.map(|ca| files.authority(ca).certificate));
        leaves.extend(Leaf::ALL.map(|leaf| files.leaf(leaf).certificate));
    } else {
        authorities.extend([subject.files().server_ca(), subject.files().client_ca()]);
    }
    if subject.runs_pods() {
        leaves.extend(NodeLeaf::ALL.map(|leaf| subject.files().leaf(leaf).certificate));
    }
    let load = |paths: Vec<PathBuf>| -> Vec<(PathBuf, Chain)> {
        let load = |path: PathBuf| match Chain::load(&path) {
            Ok(chain) => Some((path, chain)),
            Err(error) => {
                notes.found(Id::CertificateDamaged.quoting(
                    Level::Problem,
                    &error.to_string(),
                    "restore it from a backup",
                ));
                None
            }
        };
        paths.into_iter().filter(|path| path.exists()).filter_map(load).collect()
    };
    let now = clock::now();

    // A bundle may also hold an authority that was replaced, whose end harms nobody.
    let end = |chain: &Chain| chain.first().not_after.min(chain.root().unwrap_or(chain.first()).not_after);
    let ending = load(authorities).into_iter().map(|(path, chain)| (end(&chain), path));
    if let Some((end, evidence)) = describe(ending.filter(|(end, _)| *end - now < CA_WARNING).collect(), now) {
        let level = if end - now < CA_PROBLEM { Level::Problem } else { Level::Warning };
        notes.found(Id::CaExpiry.at(level, evidence, "replace them with `coracle certificate rotate-ca` on a server"));
    }

    let lifetime = case.config.as_ref().map_or(Lifetime::DEFAULT, |config| config.certificate_lifetime());
    // Halfway from the time of renewal to the end.
    let is_overdue = |chain: &Chain| {
        let (leaf, due) = (chain.first(), lifetime.renewal_time(chain.first()));
        now >= due + (leaf.not_after - due) / 2_u32
    };
    let overdue = load(leaves).into_iter().filter(|(_, chain)| is_overdue(chain));
    if let Some((end, evidence)) = describe(overdue.map(|(path, chain)| (chain.first().not_after, path)).collect(), now)
    {
        let level = if end <= now || case.is_running() { Level::Problem } else { Level::Warning };
        let fix = "check the clock, and start or restart Coracle, which renews them; an agent needs a server for that, \
                   and its --token once they have expired";
        notes.found(Id::CertificateExpiry.at(level, evidence, fix));
    }
}

/// The first end, and all of them in words.
fn describe(mut ending: Vec<(OffsetDateTime, PathBuf)>, now: OffsetDateTime) -> Option<(OffsetDateTime, String)> {
    ending.sort();
    let ((end, first), others) = ending.split_first()?;
    let when = match *end > now {
        true => format!("expires in {} days, at", (*end - now).whole_days()),
        false => "expired at".to_owned(),
    };
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let others: Vec<_> = others.iter().map(|(_, path)| name(path)).collect();
    let rest = if others.is_empty() { String::new() } else { format!(", and next come {}", others.join(", ")) };
    Some((*end, format!("{} {when} {}{rest}", first.display(), clock::format(*end))))
}
