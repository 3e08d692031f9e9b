//! Renders `docs/flags.md`.

use super::table::GROUPS;
use super::{Availability, DefaultValue, Flag, Group, Kind};
use crate::Program;

const INTRODUCTION: &str = "\
# Flags

<!-- Generated from crates/config/src/flags/table.rs: UPDATE_DOCS=1 cargo test -p coracle-config reference -->

Every flag is also a key of `config.yaml`; [configuration.md](configuration.md) says how the sources combine.
`…` marks a flag that can be repeated, and `,…` one that also takes a comma-separated list. A switch takes `--flag`,
`--flag=true` or `--flag=false`.

## k3s's flags

Every flag of `k3s server` and `k3s agent` is on this page, with its short name, aliases and variable, and works unless
this table says otherwise. One that is refused is still accepted with its default value. The flags of `token`,
`certificate`, `secrets-encrypt` and `etcd-snapshot` are taken as well; `--help` lists them.

| Flag | Outcome | Why, and what to do |
|---|---|---|
";

/// The reference page for every flag, in Markdown.
pub fn reference() -> String {
    let all = GROUPS.iter().flat_map(|group| group.flags);
    let exceptions = all.map(|flag| exception(&format!("--{}", flag.name), flag.availability));
    [INTRODUCTION.to_owned()].into_iter().chain(exceptions).chain(GROUPS.iter().map(section)).collect()
}

fn exception(written: &str, availability: Availability) -> String {
    let (outcome, text) = match availability {
        Availability::Works => return String::new(),
        Availability::NotYet(instead) => ("refused", instead.to_owned()),
        Availability::Refused(why, instead) => ("refused", format!("{why}; {instead}")),
        Availability::Needless(why) => ("accepted, with a warning", format!("not needed: {why}")),
        Availability::Gone(instead) => ("refused", format!("k3s has dropped it too; {instead}")),
        Availability::Except(values) => {
            return values.iter().map(|(value, outcome)| exception(&format!("{written} {value}"), *outcome)).collect();
        }
    };
    format!("| `{written}` | {outcome} | {text} |\n")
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
        Availability::Refused(..) => " **Refused**.".to_owned(),
        Availability::Needless(_) => " **Not needed**.".to_owned(),
        Availability::Gone(_) => " **Removed**.".to_owned(),
        Availability::Except(values) => {
            format!(" **Refused**: {}.", code(&values.iter().map(|(value, _)| *value).collect::<Vec<_>>()))
        }
    }
}

fn code(items: &[impl AsRef<str>]) -> String {
    items.iter().map(|item| format!("`{}`", item.as_ref())).collect::<Vec<_>>().join(", ")
}
