//! What one Ingress and one namespace may ask for.
//!
//! A node takes 64 MiB of orders, and the record of owners holds 1 MiB. No namespace can fill either alone.

use std::collections::{BTreeMap, BTreeSet};

use coracle_addon::Trouble;

use crate::objects::Ingress;

pub const REASON: &str = "OverLimit";

pub const MOST_RULES: usize = 1_000;
pub const MOST_PATHS: usize = 5_000;
pub const MOST_TLS_ENTRIES: usize = 1_000;

/// One takes up to 322 bytes in the record.
pub const NAMESPACE_HOSTS: usize = 2_000;
pub const NAMESPACE_PATHS: usize = 10_000;
pub const NAMESPACE_PATH_BYTES: usize = 1 << 20;
pub const NAMESPACE_SECRET_BYTES: usize = 16 << 20;

#[derive(Default)]
struct Used<'a> {
    hosts: BTreeSet<&'a str>,
    paths: usize,
    path_bytes: usize,
}

impl<'a> Used<'a> {
    /// One that does not fit uses nothing.
    fn add(&mut self, ingress: &'a Ingress) -> Result<(), String> {
        let paths = || ingress.rules.iter().flat_map(|rule| &rule.paths);
        let own_paths = paths().count();
        for (count, most, what) in [
            (ingress.rules.len(), MOST_RULES, "rules"),
            (own_paths, MOST_PATHS, "paths"),
            (ingress.tls.len(), MOST_TLS_ENTRIES, "tls entries"),
        ] {
            if count > most {
                return Err(format!("it has over {most} {what}; split it"));
            }
        }
        let hosts: BTreeSet<_> = ingress.hosts().filter(|host| !self.hosts.contains(host)).collect();
        // A default backend can become a path of each rule.
        let all_paths = self.paths + own_paths + ingress.default.as_ref().map_or(0, |_| ingress.rules.len());
        let path_bytes = self.path_bytes + paths().map(|path| path.path.len()).sum::<usize>();
        for (count, most, what) in [
            (self.hosts.len() + hosts.len(), NAMESPACE_HOSTS, "hosts"),
            (all_paths, NAMESPACE_PATHS, "paths"),
            (path_bytes, NAMESPACE_PATH_BYTES, "bytes of paths"),
        ] {
            if count > most {
                return Err(format!("its namespace would have over {most} {what}; remove some, or use another"));
            }
        }
        self.hosts.extend(hosts);
        (self.paths, self.path_bytes) = (all_paths, path_bytes);
        Ok(())
    }
}

/// Those that fit, and what the others are told. `ingresses` are the oldest first.
pub fn admit<'a>(ingresses: &[&'a Ingress]) -> (Vec<&'a Ingress>, Vec<Trouble>) {
    let (mut used, mut admitted, mut troubles) = (BTreeMap::<&str, Used<'a>>::new(), Vec::new(), Vec::new());
    for &ingress in ingresses {
        match used.entry(&ingress.namespace).or_default().add(ingress) {
            Ok(()) => admitted.push(ingress),
            Err(why) => {
                let message = format!("nothing of this Ingress is used: {why}");
                troubles.push(Trouble { subject: ingress.subject(), reason: REASON, message });
            }
        }
    }
    (admitted, troubles)
}
