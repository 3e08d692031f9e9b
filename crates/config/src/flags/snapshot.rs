//! The flags of `coracle snapshot`: those of the server that concern it, laid over what the server was started with.

use std::collections::BTreeMap;
use std::fmt;

use clap::{ArgMatches, Command};

use super::command::arg;
use super::{Flag, Role, command, flags};
use crate::{Env, Problems, Program, Resolved, Secret, Source};

/// Flags beyond `etcd-s3*`, with their short spellings.
const SHORT: &[(&str, &[&str])] = &[
    ("config", &[]),
    ("data-dir", &[]),
    ("debug", &[]),
    ("node-name", &[]),
    ("token", &["etcd-token"]),
    ("token-file", &[]),
    ("datastore-endpoint", &[]),
    ("datastore-cafile", &["cacert"]),
    ("datastore-certfile", &["cert"]),
    ("datastore-keyfile", &["key"]),
    ("etcd-snapshot-name", &["name"]),
    ("etcd-snapshot-dir", &["dir"]),
    ("etcd-snapshot-retention", &["retention", "snapshot-retention"]),
    ("etcd-snapshot-compress", &["compress", "snapshot-compress"]),
];
const DATASTORE: &str = "datastore-";

fn short_spellings(flag: &Flag) -> Option<Vec<&'static str>> {
    match flag.name.strip_prefix("etcd-").filter(|rest| rest.starts_with("s3")) {
        Some(short) => Some(vec![short]),
        None => SHORT.iter().find(|(name, _)| *name == flag.name).map(|(_, short)| short.to_vec()),
    }
}

/// What a server has from its command line and its environment, which no other process could otherwise know.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Remembered {
    pub flags: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
}

impl Remembered {
    pub(crate) fn of(resolved: &Resolved) -> Self {
        let mut remembered = Self::default();
        let uses_s3 = resolved.text("etcd-s3") == Some("true");
        for setting in resolved.settings() {
            let (flag, Some(item)) = (setting.flag, setting.items.last()) else { continue };
            let is_needed = match flag.name {
                "data-dir" | "debug" | "etcd-snapshot-name" => false,
                "server" | "cluster-init" | "etcd-s3" => true,
                // Credentials in the environment may be meant for another program.
                name if name.starts_with("etcd-s3") => uses_s3,
                _ => short_spellings(flag).is_some(),
            };
            // The command may run in another directory.
            let is_path = match flag.name {
                "etcd-s3-endpoint-ca" => std::path::Path::new(&item.text).exists(),
                _ => matches!(flag.placeholder, "FILE" | "DIR"),
            };
            let absolute = std::path::absolute(&item.text).ok().filter(|_| is_path);
            let text = absolute.map_or_else(|| item.text.clone(), |path| path.display().to_string());
            match &item.source {
                Source::CommandLine if is_needed => remembered.flags.insert(flag.name.into(), text),
                // The commands do not take --rootless, which chose this file.
                Source::Default if flag.name == "config" && resolved.is_rootless() && is_there(&text) => {
                    remembered.flags.insert(flag.name.into(), text)
                }
                Source::Environment(name) if is_needed => remembered.variables.insert(name.clone(), text),
                _ => None,
            };
        }
        remembered
    }

    /// The server's settings, as it would have them if it started now.
    pub fn resolve(&self) -> Result<Resolved, clap::Error> {
        load(&self.flags, &self.variables.iter().collect())
    }
}

impl fmt::Debug for Remembered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<hidden>")
    }
}

fn is_there(config: &str) -> bool {
    ["", ".d"].iter().any(|ending| std::path::Path::new(&format!("{config}{ending}")).exists())
}

fn load(given: &BTreeMap<String, String>, env: &Env) -> Result<Resolved, clap::Error> {
    let words = given.iter().map(|(name, text)| format!("--{name}={text}"));
    let matches = command(Role::Server).no_binary_name(true).try_get_matches_from(words)?;
    Ok(Resolved::load(Role::Server, &matches, env, Program::current()))
}

/// For use in a derived clap parser.
#[derive(Clone)]
pub struct SnapshotFlags(BTreeMap<String, String>);

impl SnapshotFlags {
    /// The flag's value on this command line.
    pub fn given(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn set(&mut self, name: &str, text: &str) {
        self.0.insert(name.into(), text.into());
    }

    /// Strongest first: this command line, the server's, the settings files, this environment, the server's.
    pub fn resolve(&self, server: &Remembered) -> Result<Resolved, clap::Error> {
        let Remembered { mut flags, mut variables } = server.clone();
        if self.given("datastore-endpoint").is_some() {
            // Another datastore has no use for this one's certificates.
            flags.retain(|name, _| !name.starts_with(DATASTORE));
            variables.retain(|name, _| !name.contains("_DATASTORE_"));
        }
        if std::env::var_os("AWS_ACCESS_KEY_ID").is_some() || self.given("etcd-s3-access-key").is_some() {
            // A session token belongs to one key.
            variables.remove("AWS_SESSION_TOKEN");
        }
        if self.given("etcd-s3-bucket").or(self.given("etcd-s3-config-secret")).is_some() {
            flags.insert("etcd-s3".into(), "true".into());
        }
        flags.extend(self.0.clone());
        let theirs = variables.into_iter().map(|(name, text)| (name.into(), text.into()));
        load(&flags, &theirs.chain(std::env::vars_os()).collect())
    }

    /// The token on this command line or in this environment.
    pub fn token(&self) -> Result<Option<Secret>, Problems> {
        let mut flags = self.0.clone();
        flags.insert("config".into(), "/dev/null".into());
        let is_wanted = |name: &std::ffi::OsStr| {
            self.given("token").is_none() && name.to_str().is_some_and(|name| name.contains("_TOKEN"))
        };
        let env = std::env::vars_os().filter(|(name, _)| is_wanted(name)).collect();
        load(&flags, &env).map_or(Ok(None), |resolved| crate::configured_token(&resolved))
    }
}

impl clap::FromArgMatches for SnapshotFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let last = |flag: &Flag| matches.try_get_many::<String>(flag.name).ok()??.next_back().cloned();
        Ok(Self(flags(Role::Server).filter_map(|flag| Some((flag.name.into(), last(flag)?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl clap::Args for SnapshotFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags(Role::Server).filter_map(|flag| {
            let arg = arg(flag, Program::current()).visible_aliases(short_spellings(flag)?);
            Some(match flag.name {
                "etcd-snapshot-name" => arg.help("Start of each snapshot's name [default: on-demand]"),
                "data-dir" => arg.help("The server's data directory [default: that of the running server]"),
                "token" => arg.help("The token that the cluster had when the snapshot was taken [env: CORACLE_TOKEN]"),
                name if name.starts_with("etcd-s3") => arg.help_heading("S3"),
                _ => arg,
            })
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}
