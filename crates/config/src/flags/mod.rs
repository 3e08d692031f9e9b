//! What a flag is. `table` declares each one once; the command line, the environment, the settings
//! files and the reference page all derive from it.

mod command;
mod reference;
mod snapshot;
mod table;

pub use command::{AgentFlags, ServerFlags, command};
pub use reference::reference;
pub use snapshot::{Remembered, SnapshotFlags};

use crate::value::choices;
use crate::{Program, Resolved};

choices! {
    pub enum Role {
        Server = "server",
        Agent = "agent",
    }
}

/// Flags that share a heading.
pub(crate) struct Group {
    pub title: &'static str,
    pub roles: &'static [Role],
    pub flags: &'static [Flag],
}

pub(crate) struct Flag {
    pub name: &'static str,
    pub short: Option<char>,
    pub aliases: &'static [&'static str],
    pub variable: Option<Variable>,
    pub kind: Kind,
    /// Stands for the value in help.
    pub placeholder: &'static str,
    pub default: DefaultValue,
    pub hidden: bool,
    pub secret: bool,
    pub help: &'static str,
    pub availability: Availability,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Switch,
    Text,
    /// One string that holds a comma-separated list; a file may write it as a list.
    CommaText,
    List,
    /// Repeatable, and each value is split at commas.
    CommaList,
}

impl Kind {
    pub fn is_repeatable(self) -> bool {
        matches!(self, Self::List | Self::CommaList)
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Variable {
    /// `CORACLE_NAME`, else `K3S_NAME`.
    Both(&'static str),
    /// `CORACLE_NAME` only.
    Ours(&'static str),
    /// Set on many machines for other programs, so it never counts as asking for a feature.
    Ambient(&'static str),
    /// A number of days, for a flag that takes a duration.
    Days(&'static str),
}

impl Variable {
    /// Strongest first.
    pub fn names(self) -> Vec<String> {
        match self {
            Self::Both(name) => vec![format!("CORACLE_{name}"), format!("K3S_{name}")],
            Self::Ours(name) => vec![format!("CORACLE_{name}")],
            Self::Ambient(name) | Self::Days(name) => vec![name.to_owned()],
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum DefaultValue {
    None,
    Text(&'static str),
    PerProgram(fn(Program) -> &'static str),
    /// Follows from other flags, in words and as a function.
    Derived(&'static str, fn(&Resolved) -> Option<String>),
}

/// Each text says what to do instead.
#[derive(Clone, Copy)]
pub(crate) enum Availability {
    Works,
    /// Any value but the default is refused.
    NotYet(&'static str),
    /// Any value but the default is refused, for good: the reason, and then the alternative.
    Refused(&'static str, &'static str),
    /// What the flag is for holds without it, for this reason. It is accepted with a warning.
    Needless(&'static str),
    /// k3s itself has dropped the flag.
    Gone(&'static str),
    /// Works, but for these values. One that ends in `://` stands for every URL with that scheme.
    Except(&'static [(&'static str, Availability)]),
}

impl Availability {
    /// The end of a sentence about a flag that has `value`, if that is refused.
    pub fn refusal(self, value: &str) -> Option<String> {
        match self {
            Self::Works | Self::Needless(_) => None,
            Self::Refused(why, instead) => Some(format!("is not supported, since {why}; {instead}")),
            Self::NotYet(instead) => Some(format!("is not available in this release; {instead}")),
            Self::Gone(instead) => Some(format!("no longer exists; {instead}")),
            Self::Except(values) => {
                let value = value.to_ascii_lowercase();
                let matches = |listed: &str| value == listed || (listed.ends_with("://") && value.starts_with(listed));
                let (listed, availability) = values.iter().find(|(listed, _)| matches(listed))?;
                Some(format!("with {listed} {}", availability.refusal(&value)?))
            }
        }
    }
}

impl Flag {
    const fn new(name: &'static str, kind: Kind, placeholder: &'static str, help: &'static str) -> Self {
        Self {
            name,
            short: None,
            aliases: &[],
            variable: None,
            kind,
            placeholder,
            default: if matches!(kind, Kind::Switch) { DefaultValue::Text("false") } else { DefaultValue::None },
            hidden: false,
            secret: false,
            help,
            availability: Availability::Works,
        }
    }

    const fn short(self, short: char) -> Self {
        Self { short: Some(short), ..self }
    }

    const fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    const fn env(self, name: &'static str) -> Self {
        self.variable(Variable::Both(name))
    }

    const fn variable(self, variable: Variable) -> Self {
        Self { variable: Some(variable), ..self }
    }

    const fn default(self, text: &'static str) -> Self {
        Self { default: DefaultValue::Text(text), ..self }
    }

    const fn default_path(self, path: fn(Program) -> &'static str) -> Self {
        Self { default: DefaultValue::PerProgram(path), ..self }
    }

    const fn derived(self, words: &'static str, derive: fn(&Resolved) -> Option<String>) -> Self {
        Self { default: DefaultValue::Derived(words, derive), ..self }
    }

    const fn hidden(self) -> Self {
        Self { hidden: true, ..self }
    }

    const fn secret(self) -> Self {
        Self { secret: true, ..self }
    }

    const fn refused(self, why: &'static str, instead: &'static str) -> Self {
        Self { availability: Availability::Refused(why, instead), ..self }
    }

    const fn needless(self, why: &'static str) -> Self {
        Self { availability: Availability::Needless(why), ..self }
    }

    const fn gone(self, instead: &'static str) -> Self {
        Self { availability: Availability::Gone(instead), hidden: true, ..self }
    }

    const fn except(self, values: &'static [(&'static str, Availability)]) -> Self {
        Self { availability: Availability::Except(values), ..self }
    }

    /// The default as help shows it.
    fn default_in_words(&self, program: Program) -> Option<&'static str> {
        match self.default {
            DefaultValue::None | DefaultValue::Text("false") => None,
            DefaultValue::Text(text) | DefaultValue::Derived(text, _) => Some(text),
            DefaultValue::PerProgram(path) => Some(path(program)),
        }
    }
}

fn groups(role: Role) -> impl Iterator<Item = &'static Group> {
    table::GROUPS.iter().filter(move |group| group.roles.contains(&role))
}

pub(crate) fn flags(role: Role) -> impl Iterator<Item = &'static Flag> {
    groups(role).flat_map(|group| group.flags)
}

/// By name, alias or short name, all of which a settings file may use.
pub(crate) fn find(role: Role, key: &str) -> Option<&'static Flag> {
    let is_short = |flag: &Flag| flag.short.is_some_and(|short| key.chars().eq([short]));
    flags(role).find(|flag| flag.name == key || flag.aliases.contains(&key) || is_short(flag))
}

/// The name that `given` is most likely a misspelling of.
pub(crate) fn nearest<'a>(given: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.trim_start_matches('-').to_ascii_lowercase().replace('_', "-");
    let scored = names.map(|name| (strsim::normalized_damerau_levenshtein(&given, name), name));
    scored.filter(|(score, _)| *score >= 0.5).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}
