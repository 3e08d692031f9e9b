//! Merges the sources of settings. Weakest first: defaults, environment, files, command line.

mod files;
mod home;
mod setting;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use clap::ArgMatches;
pub use home::Home;
pub use setting::{Setting, Source, Value};
pub(crate) use setting::{about, label};

use crate::flags::{self, Availability, DefaultValue, Flag, Variable};
use crate::value::{parse_number, quote};
use crate::{Packaged, Problems, Program, Role};

/// The part that does what `given` says, or else one that is spelled much like it.
fn part_meant_by(given: &str) -> Option<&'static str> {
    match given.to_ascii_lowercase().as_str() {
        "ingress" => Some("traefik"),
        "loadbalancer" | "load-balancer" => Some("servicelb"),
        "metrics" => Some("metrics-server"),
        "local-path" => Some("local-storage"),
        "dns" => Some("coredns"),
        _ => flags::nearest(given, Packaged::NAMES.iter().copied()),
    }
}

/// Environment variables.
#[derive(Clone, Default)]
pub struct Env(BTreeMap<OsString, OsString>);

impl Env {
    pub fn current() -> Self {
        std::env::vars_os().collect()
    }
}

impl<K: Into<OsString>, V: Into<OsString>> FromIterator<(K, V)> for Env {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        Self(pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
    }
}

/// Every flag of a role with its value as text. Nothing is checked yet but the files' syntax and the switches.
#[derive(Clone, Debug)]
pub struct Resolved {
    role: Role,
    program: Program,
    home: Option<Home>,
    settings: Vec<Setting>,
    warnings: Vec<String>,
    problems: Problems,
}

impl Resolved {
    /// `matches` come from [`crate::command`]. What could not be read is kept in [`Self::problems`],
    /// so that it is reported together with the mistakes that later checks find.
    pub fn load(role: Role, matches: &ArgMatches, env: &Env, program: Program) -> Self {
        Self::load_without(role, matches, env, program, None)
    }

    /// As if no drop-in had the name `skipped`.
    pub fn load_without(role: Role, matches: &ArgMatches, env: &Env, program: Program, skipped: Option<&str>) -> Self {
        let settings = flags::flags(role).map(|flag| Setting { flag, items: Vec::new() }).collect();
        let home = Home::of(env);
        let mut resolved = Self { role, program, home, settings, warnings: Vec::new(), problems: Problems::new() };
        let is_config = |flag: &Flag| flag.name == "config";

        // As in k3s, this one variable beats the command line.
        resolved.each(is_config, |setting| apply_command_line(setting, matches, role));
        resolved.each(|_| true, |setting| apply_variable(setting, env));
        // Early as well, since it chooses the settings file.
        resolved.each(|flag| flag.name == "rootless", |setting| apply_command_line(setting, matches, role));
        resolved.apply_defaults(is_config);
        resolved.apply_files(skipped);
        resolved.each(|flag| !is_config(flag), |setting| apply_command_line(setting, matches, role));
        resolved.apply_defaults(|flag| !matches!(flag.default, DefaultValue::Derived(..)));
        // Twice, since the DNS address follows from a range that is itself derived.
        resolved.apply_defaults(|_| true);
        resolved.apply_defaults(|_| true);
        resolved.warn_of_what_has_no_effect();
        if resolved.is_rootless() && resolved.home.is_none() {
            resolved.problems.push("--rootless keeps its files under HOME, which is not set to a full path; set it");
        }
        resolved
    }

    pub fn role(&self) -> Role {
        self.role
    }

    pub fn program(&self) -> Program {
        self.program
    }

    pub fn is_rootless(&self) -> bool {
        self.text("rootless") == Some("true")
    }

    /// The default of a flag that has another one with `--rootless`, if that is on.
    pub(crate) fn rootless_default(&self, name: &str) -> Option<String> {
        self.home.as_ref().filter(|_| self.is_rootless())?.default_of(name, self.program)
    }

    /// In the order of the help.
    pub fn settings(&self) -> &[Setting] {
        &self.settings
    }

    pub fn get(&self, name: &str) -> Option<&Setting> {
        self.settings.iter().find(|setting| setting.name() == name)
    }

    /// Things to tell the user that do not stop a start.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    pub fn problems(&self) -> &Problems {
        &self.problems
    }

    pub(crate) fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.text()
    }

    /// One line for each flag that asks for something this release cannot do.
    pub(crate) fn refusals(&self) -> impl Iterator<Item = String> {
        self.settings.iter().filter_map(|setting| {
            let (flag, item) = (setting.flag, setting.items.last()?);
            let ambient = matches!((flag.variable, &item.source), (Some(Variable::Ambient(_)), Source::Environment(_)));
            if ambient || self.default_of(flag) == Some(setting.texts().join(",")) {
                return None;
            }
            Some(format!("{} {}", label(flag.name, &item.source), flag.availability.refusal(&item.text)?))
        })
    }

    fn each(&mut self, wanted: impl Fn(&Flag) -> bool, apply: impl Fn(&mut Setting) -> Result<(), String>) {
        for setting in self.settings.iter_mut().filter(|setting| wanted(setting.flag)) {
            if let Err(problem) = apply(setting) {
                self.problems.push(problem);
            }
        }
    }

    fn default_of(&self, flag: &Flag) -> Option<String> {
        match flag.default {
            DefaultValue::None => None,
            DefaultValue::Text(text) => Some(text.to_owned()),
            DefaultValue::PerProgram(path) => self.rootless_default(flag.name).or(Some(path(self.program).to_owned())),
            DefaultValue::Derived(_, derive) => derive(self),
        }
    }

    fn apply_defaults(&mut self, wanted: impl Fn(&Flag) -> bool) {
        let unset = self.settings.iter().filter(|setting| setting.items.is_empty());
        let defaults: BTreeMap<_, _> =
            unset.filter_map(|setting| Some((setting.name(), self.default_of(setting.flag)?))).collect();
        self.each(wanted, |setting| {
            defaults.get(setting.name()).map_or(Ok(()), |text| setting.add(text, &Source::Default))
        });
    }

    pub(crate) fn server_urls(&self) -> impl Iterator<Item = Result<crate::ServerUrl, crate::Invalid>> {
        let listed = self.get("server").and_then(Setting::text).unwrap_or_default().split(',').map(str::trim);
        listed.filter(|url| !url.is_empty()).map(str::parse)
    }

    fn warn_of_what_has_no_effect(&mut self) {
        let mut warnings = Vec::new();
        if self.server_urls().any(|url| url.is_ok()) {
            let skipped = self.server_urls().zip(1..).filter_map(|(url, place)| Some((url.err()?, place)));
            warnings.extend(skipped.map(|(error, place)| format!("--server: entry {place} is skipped: {error}")));
        }
        if let Some(path) = self.get("config").and_then(Setting::text).filter(|path| path.ends_with(".yaml"))
            && let misnamed = Path::new(path).with_extension("yml")
            && misnamed.exists()
        {
            warnings.push(format!("{} is not read; rename it to {path}", misnamed.display()));
        }
        for setting in &self.settings {
            if let (Availability::Needless(why), Some(item)) = (setting.flag.availability, setting.items.last())
                && self.default_of(setting.flag).as_ref() != Some(&item.text)
            {
                warnings.push(format!("{} is not needed, since {why}", label(setting.name(), &item.source)));
            }
        }
        // Any other name is a manifest's, as in k3s.
        for item in self.get("disable").iter().flat_map(|setting| &setting.items) {
            if item.text.parse::<Packaged>().is_err()
                && let Some(name) = part_meant_by(&item.text)
            {
                let given = quote(&item.text);
                let hint = format!("no part is named {given}, so it counts as a manifest's name; did you mean {name}?");
                warnings.push(about("disable", &item.source, hint));
            }
        }
        if let Some(path) = self.get("private-registry").and_then(Setting::text).map(Path::new)
            && !path.exists()
            && path.with_extension("yml").exists()
        {
            warnings.push(format!(
                "{} is not read; rename it to {}",
                path.with_extension("yml").display(),
                path.display()
            ));
        }
        self.warnings.extend(warnings);
    }
}

fn apply_variable(setting: &mut Setting, env: &Env) -> Result<(), String> {
    let Some(variable) = setting.flag.variable else { return Ok(()) };
    let value_of =
        |name: &str| env.0.get(&OsString::from(name)).filter(|value| !value.as_encoded_bytes().trim_ascii().is_empty());
    let Some((value, name)) = variable.names().into_iter().find_map(|name| Some((value_of(&name)?, name))) else {
        return Ok(());
    };
    let (flag, source) = (setting.name(), Source::Environment(name));
    let text = value.to_str().ok_or_else(|| about(flag, &source, "the value is not UTF-8 text; set it again"))?;
    match variable {
        Variable::Days(_) => {
            let days = parse_number(text.trim()).map_err(|error| about(flag, &source, error))?;
            setting.add(&format!("{}h", u64::from(days) * 24), &source)
        }
        _ => setting.add(text, &source),
    }
}

fn apply_command_line(setting: &mut Setting, matches: &ArgMatches, role: Role) -> Result<(), String> {
    let flag = setting.flag;
    for text in matches.try_get_many::<String>(flag.name).ok().flatten().into_iter().flatten() {
        // Go takes `-debug` for `--debug`. Here that reads as `-d ebug`, which must not become the data directory.
        let word = flag.short.map(|short| format!("{short}{}", text.split('=').next().unwrap_or_default()));
        if let Some(meant) = word.filter(|word| word.len() > 1).and_then(|word| flags::find(role, &word)) {
            return Err(format!("-{0} has one dash; write --{0}", meant.name));
        }
        if text.trim().is_empty() && !flag.kind.is_repeatable() {
            setting.items.clear(); // `--server=""` is the way to undo a file's value for one run.
        }
        setting.add(text, &Source::CommandLine)?;
    }
    Ok(())
}
