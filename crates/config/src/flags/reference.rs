//! Renders `docs/flags.md`.

use super::table::GROUPS;
use super::{Availability, DefaultValue, Flag, Group, Kind};
use crate::Program;

const INTRODUCTION: &str = "\
# Flags

<!-- Generated from crates/config/src/flags/table.rs: UPDATE_DOCS=1 cargo test -p coracle-config reference -->

Every flag is also a key of `config.yaml`; [configuration.md](configuration.md) says how the sources combine.
`…` marks a flag that can be repeated, and `,…` one that also takes a comma-separated list. A switch takes `--flag`,
`--flag=true` or `--flag=false`. A flag that is not available is accepted only with its default value.
";

/// The reference page for every flag, in Markdown.
pub fn reference() -> String {
    [INTRODUCTION.to_owned()].into_iter().chain(GROUPS.iter().map(section)).collect()
}

fn section(group: &Group) -> String {
    let roles: Vec<_> = group.roles.iter().map(|role| format!("`{role}`")).collect();
    let rows: String = group.flags.iter().map(row).collect();
    format!(
        "\n## {}\n\nFor {}.\n\n| Flag | Meaning | Default | Variables |\n|---|---|---|---|\n{rows}",
        group.title,
        roles.join(" and ")
    )
}

fn row(flag: &Flag) -> String {
    let value = match flag.kind {
        Kind::Switch => String::new(),
        Kind::Text => format!(" {}", flag.placeholder),
        Kind::List => format!(" {}…", flag.placeholder),
        Kind::CommaText | Kind::CommaList => format!(" {},…", flag.placeholder),
    };
    let mut names = vec![format!("--{}{value}", flag.name)];
    names.extend(flag.short.map(|short| format!("-{short}")));
    names.extend(flag.aliases.iter().map(|alias| format!("--{alias}")));
    let default = match (flag.default, flag.default_in_words(Program::Coracle)) {
        (_, None) => String::new(),
        (DefaultValue::Derived(..), Some(words)) => words.to_owned(),
        (_, Some(text)) => format!("`{text}`"),
    };
    let variables = flag.variable.map(|variable| variable.names()).unwrap_or_default();
    format!("| {} | {}.{} | {default} | {} |\n", code(&names), flag.help, note(flag.availability), code(&variables))
}

fn note(availability: Availability) -> String {
    match availability {
        Availability::Works => String::new(),
        Availability::NotYet(instead) => format!(" **Not available**: {instead}."),
        Availability::Gone(instead) => format!(" **Removed**: {instead}."),
        Availability::Except(values) => {
            format!(" **Refused**: {}.", code(&values.iter().map(|(value, _)| *value).collect::<Vec<_>>()))
        }
    }
}

fn code(items: &[impl AsRef<str>]) -> String {
    items.iter().map(|item| format!("`{}`", item.as_ref())).collect::<Vec<_>>().join(", ")
}
