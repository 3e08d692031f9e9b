//! Holds the flags against the list of k3s's.

use super::*;
use crate::flags::{Availability, Kind, find};

struct Fact {
    role: Role,
    name: &'static str,
    short: Option<&'static str>,
    marks: &'static str,
    default: Option<&'static str>,
    variable: Option<&'static str>,
}

fn split(text: &'static str, separator: &str) -> (&'static str, Option<&'static str>) {
    text.split_once(separator).map_or((text, None), |(first, rest)| (first, Some(rest)))
}

fn facts() -> Vec<Fact> {
    let (mut facts, mut roles) = (Vec::new(), Vec::<Role>::new());
    for line in include_str!("k3s-flags.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with('[') {
            roles = line.trim_matches(['[', ']']).split(' ').map(|role| role.parse().unwrap()).collect();
            continue;
        }
        let (rest, variable) = split(line, " $");
        let (rest, default) = split(rest, "=");
        let (names, marks) = rest.split_at(rest.trim_end_matches(['?', '*']).len());
        let (name, short) = split(names, "/");
        facts.extend(roles.iter().map(|&role| Fact { role, name, short, marks, default, variable }));
    }
    assert!(facts.len() > 170, "only {} were read", facts.len());
    facts
}

impl Fact {
    /// The flag's value in a process that is called `k3s`.
    fn value(&self, words: &[&str], env: &[(&str, &str)]) -> Value {
        let no_file = (self.name != "config").then_some("--config=/dev/null");
        let words = [self.role.as_str()].into_iter().chain(no_file).chain(words.iter().copied());
        let matches = command(self.role).try_get_matches_from(words).unwrap_or_else(|error| panic!("{error}"));
        let resolved = Resolved::load(self.role, &matches, &env.iter().copied().collect(), Program::K3s);
        resolved.get(find(self.role, self.name).unwrap().name).unwrap().exposed_value()
    }

    fn holding(&self, text: &str) -> Value {
        match self.marks {
            "?" => Value::Switch(text == "true"),
            "" => Value::Text(text.to_owned()),
            "*" => Value::List(text.lines().map(str::to_owned).collect()),
            _ => Value::List(text.split_terminator(',').map(str::to_owned).collect()),
        }
    }

    /// Never the default.
    fn sample(&self) -> &'static str {
        match (self.marks, self.default) {
            ("?", Some("true")) => "false",
            ("?", _) => "true",
            _ => "one,two",
        }
    }
}

#[test]
fn every_flag_of_k3s_is_read_by_its_name_its_short_name_and_its_variable() {
    for fact in facts() {
        let (name, sample) = (fact.name, fact.sample());
        let expected = fact.holding(sample);
        assert_eq!(fact.value(&[&format!("--{name}={sample}")], &[]), expected, "--{name}");
        if let Some(short) = fact.short {
            assert_eq!(fact.value(&[&format!("-{short}"), sample], &[]), expected, "-{short}");
        }
        if let Some(variable) = fact.variable {
            assert_eq!(fact.value(&[], &[(variable, sample)]), expected, "{variable}");
        }
        assert_eq!(find(fact.role, name).unwrap().kind == Kind::Switch, fact.marks == "?", "--{name}");
    }
}

#[test]
fn the_defaults_are_those_of_k3s_but_for_the_pause_image() {
    let differs = |fact: &Fact| fact.value(&[], &[]) != fact.holding(fact.default.unwrap_or_default());
    let different: Vec<_> = facts().into_iter().filter(differs).map(|fact| fact.name).collect();
    assert_eq!(different, ["pause-image", "pause-image"]);
}

#[test]
fn the_reference_says_of_each_flag_what_a_start_does_with_it() {
    let page = reference();
    let (exceptions, rest) = page.split_once("\n## General").unwrap();
    for fact in facts().into_iter().filter(|fact| fact.name != "config") {
        let (flag, written) = (find(fact.role, fact.name).unwrap(), format!("--{}", fact.name));
        assert!([' ', '`'].iter().any(|end| rest.contains(&format!("`{written}{end}"))), "{written} is not listed");
        let resolved = Machine::new("").load(fact.role, &format!("{written}={}", fact.sample()), &[]);
        let is_listed = |outcome: &str| exceptions.contains(&format!("| `{written}` | {outcome}"));
        assert_eq!(resolved.refusals().any(|text| text.starts_with(&written)), is_listed("refused"), "{written}");
        let is_warned_of = resolved.warnings().iter().any(|text| text.contains("is not needed, since"));
        assert_eq!(is_warned_of, is_listed("accepted"), "{written}");
        assert_eq!(is_warned_of, matches!(flag.availability, Availability::Needless(_)), "{written}");
    }
}

#[test]
fn a_default_registry_names_imported_images_and_a_chosen_pause_image_once() {
    let settings = server("--system-default-registry r.example:5000/ --pause-image rancher/pause:3").unwrap();
    let (mut runtime, registry) = (settings.runtime, settings.system_default_registry.unwrap());
    for registry in ["", &registry, &registry] {
        runtime.use_default_registry(registry);
    }
    assert_eq!(runtime.pause_image.unwrap(), "r.example:5000/rancher/pause:3");
    assert_eq!(runtime.extra_registries, ["r.example:5000"]);
}
