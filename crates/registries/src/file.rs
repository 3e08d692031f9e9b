//! Reads `registries.yaml`. No message quotes a value, since some are passwords.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use base64::prelude::*;
use coracle_config::yaml::{self, Content, Entry, Node};
use coracle_config::{Problems, Secret};
use serde::Serialize;

use crate::address::{Address, registry_name};
use crate::rewrite::Rewrite;

const MOST_REWRITES: usize = 1_000;

#[derive(Debug, Default)]
pub(crate) struct File {
    pub mirrors: BTreeMap<String, Mirror>,
    pub configs: BTreeMap<String, Config>,
    pub warnings: Vec<String>,
}

#[derive(Debug, Default)]
pub(crate) struct Mirror {
    pub endpoints: Vec<Address>,
    pub rewrites: Vec<Rewrite>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Config {
    pub credentials: Option<Credentials>,
    pub tls: Tls,
}

/// containerd takes the name and password first, then the identity token, then `auth`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credentials {
    pub username: Option<Secret>,
    pub password: Option<Secret>,
    pub auth: Option<Secret>,
    pub identity_token: Option<Secret>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

impl Tls {
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.ca_file, &self.cert_file, &self.key_file].into_iter().filter_map(Option::as_deref)
    }
}

pub(crate) fn parse(path: &Path, text: &str) -> Result<File, Problems> {
    let mut reader = Reader { path, problems: Problems::new(), file: File::default(), rewrites: 0 };
    match yaml::parse(text) {
        Ok(entries) => reader.top(entries),
        Err(fault) => reader.refuse(fault.line, fault.message),
    }
    reader.problems.into_result(reader.file)
}

struct Reader<'a> {
    path: &'a Path,
    problems: Problems,
    file: File,
    rewrites: usize,
}

impl Reader<'_> {
    fn top(&mut self, entries: Vec<Entry>) {
        // `auths` is the oldest spelling of credentials.
        let (mut auths, known) = (Vec::new(), self.known(entries, &["mirrors", "configs", "auths"]));
        for section in known {
            for (name, entry) in self.registries(&section) {
                let is_again = match section.key.as_str() {
                    "mirrors" => {
                        let mirror = self.mirror(&entry);
                        self.file.mirrors.insert(name.clone(), mirror).is_some()
                    }
                    "configs" => {
                        let config = self.config(&entry);
                        self.file.configs.insert(name.clone(), config).is_some()
                    }
                    _ => {
                        auths.push((name.clone(), self.credentials(&entry)));
                        false
                    }
                };
                if is_again {
                    self.warn(entry.line, format_args!("this replaces an earlier entry for {name}; merge the two"));
                }
            }
        }
        for (name, credentials) in auths {
            let config = self.file.configs.entry(name).or_default();
            config.credentials = config.credentials.take().or(credentials);
        }
    }

    fn registries(&mut self, section: &Entry) -> Vec<(String, Entry)> {
        let mut named = Vec::new();
        for entry in self.entries(section) {
            let is_field = ["endpoint", "rewrite", "auth", "tls"].contains(&entry.key.as_str());
            match registry_name(&entry.key) {
                _ if is_field => {
                    self.refuse(entry.line, format_args!("`{}` belongs below a registry; indent it more", entry.key));
                }
                Some(name) => named.push((name.to_owned(), entry)),
                None => self.warn(
                    entry.line,
                    "skipped an entry that names no registry; write a host, with no path, or \"*\" alone",
                ),
            }
        }
        named
    }

    fn mirror(&mut self, entry: &Entry) -> Mirror {
        let mut mirror = Mirror::default();
        for field in self.fields(entry, &["endpoint", "rewrite"]) {
            if field.key == "rewrite" {
                mirror.rewrites = self.entries(&field).iter().filter_map(|rule| self.rewrite(rule)).collect();
                continue;
            }
            let items = match &field.value.content {
                Content::List(items) => items.clone(),
                _ => vec![field.value.clone()],
            };
            for item in items {
                match self.text("an endpoint", &item).map(|text| Address::parse(text.trim())) {
                    Some(Ok(address)) if !mirror.endpoints.contains(&address) => mirror.endpoints.push(address),
                    Some(Err(reason)) => self.refuse(item.line, format_args!("this endpoint {reason}")),
                    _ => {}
                }
            }
        }
        mirror
    }

    fn rewrite(&mut self, rule: &Entry) -> Option<Rewrite> {
        self.rewrites += 1;
        if self.rewrites > MOST_REWRITES {
            self.problems.push(format_args!("{} has over {MOST_REWRITES} rewrites; merge some", self.path.display()));
            return None;
        }
        let replacement = self.text("a replacement", &rule.value).unwrap_or_default();
        let rewrite = Rewrite::new(&rule.key, replacement.trim());
        let rewrite = rewrite.map_err(|reason| self.refuse(rule.line, format_args!("this pattern {reason}"))).ok()?;
        if let Some(group) = rewrite.unknown_group() {
            let fix = "add the group, or write ${1} where letters follow";
            self.warn(rule.line, format_args!("the pattern has no group ${group}, so that stands for nothing; {fix}"));
        }
        Some(rewrite)
    }

    fn config(&mut self, entry: &Entry) -> Config {
        let mut config = Config::default();
        for field in self.fields(entry, &["auth", "tls"]) {
            match field.key.as_str() {
                "auth" => config.credentials = self.credentials(&field),
                _ => config.tls = self.tls(&field),
            }
        }
        config
    }

    fn credentials(&mut self, entry: &Entry) -> Option<Credentials> {
        let mut found = Credentials::default();
        for field in self.fields(entry, &["username", "password", "auth", "identity_token"]) {
            let text = self.text(&field.key, &field.value);
            match field.key.as_str() {
                "username" => found.username = text.map(Secret::new),
                "password" => found.password = text.map(Secret::new),
                "identity_token" => found.identity_token = text.map(|text| Secret::new(text.trim())),
                _ => {
                    // `base64` wraps its lines.
                    let text = text.map(|text| text.split_whitespace().collect::<String>());
                    let is_pair = |text: &String| BASE64_STANDARD.decode(text).is_ok_and(|pair| pair.contains(&b':'));
                    if !text.as_ref().is_none_or(is_pair) {
                        self.refuse(field.line, "`auth` is not USER:PASSWORD in base64; use `username` and `password`");
                    }
                    found.auth = text.map(Secret::new);
                }
            }
        }
        match (&found.username, &found.password) {
            (Some(_), None) => self.warn(entry.line, "`username` has no `password`; quote one that starts with '#'"),
            (None, Some(_)) => self.warn(entry.line, "`password` has no effect without `username`; add that"),
            _ => {}
        }
        (found != Credentials::default()).then_some(found)
    }

    fn tls(&mut self, entry: &Entry) -> Tls {
        let (mut tls, beside) = (Tls::default(), self.path.parent().unwrap_or(Path::new("/")));
        for field in self.fields(entry, &["ca_file", "cert_file", "key_file", "insecure_skip_verify"]) {
            let text = self.text(&field.key, &field.value).map(str::trim);
            let path = text.map(|text| beside.join(text));
            match (field.key.as_str(), text.map(str::to_ascii_lowercase).as_deref()) {
                ("ca_file", _) => tls.ca_file = path,
                ("cert_file", _) => tls.cert_file = path,
                ("key_file", _) => tls.key_file = path,
                (_, Some("true" | "yes" | "y" | "on")) => tls.insecure_skip_verify = true,
                (_, Some("false" | "no" | "n" | "off") | None) => tls.insecure_skip_verify = false,
                _ => self.refuse(field.line, "`insecure_skip_verify` takes true or false"),
            }
        }
        if tls.key_file.is_some() && tls.cert_file.is_none() {
            self.warn(entry.line, "`key_file` has no effect without `cert_file`; add that");
        }
        tls
    }

    fn fields(&mut self, entry: &Entry, names: &[&str]) -> Vec<Entry> {
        let entries = self.entries(entry);
        self.known(entries, names)
    }

    fn entries(&mut self, entry: &Entry) -> Vec<Entry> {
        yaml::entries_of(&entry.value).unwrap_or_else(|fault| {
            self.refuse(fault.line, "expected `name: value` lines here, with no dashes; check the indentation");
            Vec::new()
        })
    }

    /// Others are skipped, as in k3s, but not in silence.
    fn known(&mut self, entries: Vec<Entry>, names: &[&str]) -> Vec<Entry> {
        let (known, unknown): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| names.contains(&entry.key.as_str()));
        for Entry { key, line, .. } in unknown {
            let likeness = |name: &str| strsim::normalized_damerau_levenshtein(&key.to_ascii_lowercase(), name);
            let nearest = names.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            let fix = match nearest.filter(|name| likeness(name) >= 0.5) {
                Some(name) => format!("did you mean {name}?"),
                None => format!("check the indentation, since only {} belong here", names.join(", ")),
            };
            self.warn(line, format_args!("skipped an unknown key; {fix}"));
        }
        known
    }

    /// `None` if it is blank.
    fn text<'n>(&mut self, what: &str, node: &'n Node) -> Option<&'n str> {
        let Content::Text(text) = &node.content else {
            self.refuse(
                node.line,
                format_args!("{what} must be one value; check the indentation, or put it in quotes"),
            );
            return None;
        };
        // A block scalar ends in a line break that nobody means.
        Some(text.trim_end_matches(['\n', '\r'])).filter(|text| !text.trim().is_empty())
    }

    fn refuse(&mut self, line: usize, message: impl Display) {
        self.problems.push(format_args!("{}:{line}: {message}", self.path.display()));
    }

    fn warn(&mut self, line: usize, message: impl Display) {
        self.file.warnings.push(format!("{}:{line}: {message}", self.path.display()));
    }
}
