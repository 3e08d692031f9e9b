//! Turns k3s's settings, from wherever they came, into one file of Coracle's.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use coracle_config::{Env, Problems, Program, Resolved, Role, quote};

use crate::{Listing, numbers};

/// A cluster does the same without them. They are left out where they would be refused.
const HARMLESS: [&str; 6] =
    ["enable-pprof", "kine-tls", "helm-job-image", "servicelb-namespace", "system-default-registry", "disable-selinux"];
const NEVER_KEPT: [&str; 4] = ["config", "data-dir", "cluster-reset", "cluster-reset-restore-path"];

pub fn text(resolved: &Resolved, name: &str) -> Option<String> {
    resolved.get(name)?.exposed_texts().pop()
}

/// The settings that a node would start with now.
pub fn current(role: Role) -> Result<Resolved> {
    let matches = coracle_config::command(role).try_get_matches_from([role.as_str()])?;
    Ok(Resolved::load(role, &matches, &Env::default(), Program::Coracle))
}

pub struct Flags {
    role: Role,
    values: BTreeMap<&'static str, Vec<String>>,
}

impl Flags {
    /// `refusals` are what Coracle says of `k3s`. Relative paths start at `base`.
    pub fn of(k3s: &Resolved, base: &Path, refusals: &Problems, without: &[String], listing: &mut Listing) -> Self {
        let uses_s3 = text(k3s, "etcd-s3").is_some_and(|on| on == "true");
        let mut flags = Self { role: k3s.role(), values: BTreeMap::new() };
        for setting in k3s.settings().iter().filter(|it| it.is_set() && !NEVER_KEPT.contains(&it.name())) {
            let name = setting.name();
            let is_about = |line: &&str| line.split([' ', ':']).next() == Some(&format!("--{name}"));
            if without.iter().any(|unwanted| unwanted.trim_start_matches('-') == name) {
                listing.left.push(format!("--{name}, as --without asks"));
            } else if let Some(refusal) = refusals.iter().find(is_about).filter(|_| HARMLESS.contains(&name)) {
                listing.left.push(refusal.to_owned());
            } else if uses_s3 || !setting.source().starts_with("environment AWS_") {
                let place = |text: String| if setting.is_path() { base.join(text).display().to_string() } else { text };
                flags.values.insert(name, setting.exposed_texts().into_iter().map(place).collect());
            }
        }
        let is_set = |name: &str| k3s.settings().iter().any(|it| it.is_set() && it.name() == name);
        for name in without.iter().map(|name| name.trim_start_matches('-')).filter(|name| !is_set(name)) {
            // What follows the name may be a secret.
            let name = name.split('=').next().unwrap_or(name);
            listing.notes.push(format!("--without {name} does nothing; give the bare name of a flag that k3s has."));
        }
        flags
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name)?.last().map(String::as_str)
    }

    pub fn set(&mut self, name: &'static str, value: impl ToString) {
        self.values.insert(name, vec![value.to_string()]);
    }

    pub fn add(&mut self, name: &'static str, value: &str) {
        let list = self.values.entry(name).or_default();
        if list.iter().all(|present| present != value) {
            list.push(value.to_owned());
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.values.remove(name);
    }

    pub fn names(&self) -> Vec<&'static str> {
        self.values.keys().copied().collect()
    }

    /// Those that name something below `dir`.
    pub fn mentioning(&self, dir: &Path) -> Vec<&'static str> {
        let dir = format!("{}/", dir.display());
        self.values.iter().filter(|(_, all)| all.iter().any(|it| it.contains(&dir))).map(|(name, _)| *name).collect()
    }

    /// Gives `name` the value that k3s read, if that differs. `is_in_use` settles it, where there is evidence.
    pub fn keep_reading(&mut self, k3s: &Resolved, name: &'static str, is_in_use: impl Fn(&str) -> bool) -> bool {
        let Some(written) = self.get(name) else { return false };
        let Some(read) = numbers::misread(written).filter(|_| !is_in_use(written)) else { return false };
        let line = || {
            let source = k3s.get(name)?.source();
            let (path, number) = source.rsplit_once(':')?;
            let text = coracle_config::read_text(Path::new(path)).ok()?;
            text.lines().nth(number.parse::<usize>().ok()?.checked_sub(1)?).map(str::to_owned)
        };
        let differs = is_in_use(&read) || line().is_some_and(|line| numbers::is_plain(&line, written));
        if differs {
            self.set(name, read);
        }
        differs
    }

    /// As a node will find them once [`Self::render`] is its settings file.
    pub fn resolve(&self) -> Result<Resolved> {
        let words = self.values.iter().flat_map(|(name, all)| all.iter().map(move |text| format!("--{name}={text}")));
        let command = coracle_config::command(self.role).no_binary_name(true);
        let matches = command.try_get_matches_from(words.chain(["--config=/dev/null".to_owned()]))?;
        Ok(Resolved::load(self.role, &matches, &Env::default(), Program::Coracle))
    }

    pub fn render(&self) -> String {
        let line = |(name, all): (&&str, &Vec<String>)| match &all[..] {
            [one] => format!("{name}: {}\n", quote(one)),
            _ => format!("{name}: [{}]\n", all.iter().map(|text| quote(text)).collect::<Vec<_>>().join(", ")),
        };
        let lines: String = self.values.iter().map(line).collect();
        format!("# Taken over from k3s by `coracle migrate`. This file is yours to change.\n{lines}")
    }
}

#[cfg(test)]
mod tests {
    use coracle_config::{HostFacts, ServerSettings};

    use super::*;

    fn k3s(dir: &Path, file: &str, flags: &[&str]) -> Resolved {
        std::fs::write(dir.join("config.yaml"), file).unwrap();
        let config = format!("--config={}/config.yaml", dir.display());
        let words: Vec<_> = ["server", &config].iter().chain(flags).map(ToString::to_string).collect();
        let variables = [("K3S_AGENT_TOKEN", "007"), ("AWS_ACCESS_KEY_ID", "other")];
        crate::source::resolve(&words, &variables.map(|(a, b)| (a.to_owned(), b.to_owned())).into()).unwrap()
    }

    fn flags(k3s: &Resolved, without: &[String], listing: &mut Listing) -> Flags {
        let refusals = ServerSettings::best_effort(k3s, &HostFacts { hostname: "a".into(), ipv6_only: false }).1;
        Flags::of(k3s, Path::new("/"), &refusals, without, listing)
    }

    #[test]
    fn every_source_ends_up_in_one_file_that_reads_the_same() {
        let (dir, mut listing) = (tempfile::tempdir().unwrap(), Listing::default());
        let file = "tls-san: [a]\ntoken: \"x: \\\"#\"\ndisable-selinux: true\ndebug: true\n";
        let given = k3s(dir.path(), file, &["--tls-san=b", "--log=k3s.log", "--no-flannel", "--data-dir=/k3s"]);
        let flags = flags(&given, &["debug".into(), "debgu".into()], &mut listing);
        assert!(listing.notes.len() == 1 && listing.notes[0].contains("debgu"), "{:?}", listing.notes);
        assert_eq!(flags.names(), ["agent-token", "log", "no-flannel", "tls-san", "token"]);
        assert!(listing.left.len() == 2 && listing.left[1].contains("SELinux"), "{:?}", listing.left);

        let (read, checked) = (k3s(dir.path(), &flags.render(), &[]), flags.resolve().unwrap());
        for name in flags.names() {
            assert_eq!(read.get(name).unwrap().exposed_texts(), checked.get(name).unwrap().exposed_texts());
        }
        assert_eq!(read.get("tls-san").unwrap().exposed_texts(), ["a", "b"]);
        assert_eq!([text(&read, "token").unwrap(), text(&read, "log").unwrap()], ["x: \"#", "/k3s.log"]);
    }

    #[test]
    fn the_token_in_use_is_kept() {
        let dir = tempfile::tempdir().unwrap();
        let kept = |file: &str, name: &'static str, in_use: &str| {
            let given = k3s(dir.path(), file, &[]);
            let mut flags = flags(&given, &[], &mut Listing::default());
            flags.keep_reading(&given, name, |text| text == in_use);
            flags.get(name).unwrap().to_owned()
        };
        assert_eq!(kept("debug: true\ntoken: 0123\n", "token", ""), "83");
        assert_eq!(kept("token: '0123'\n", "token", ""), "0123");
        assert_eq!(kept("token: 0123\n", "token", "0123"), "0123");
        assert_eq!(kept("token:\n  0123\n", "token", "83"), "83");
        assert_eq!(kept("", "agent-token", ""), "007");
    }
}
