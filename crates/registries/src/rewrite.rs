//! A mirror's own names for repositories.

use regex_lite::{Regex, RegexBuilder};
use serde::Serialize;

const LARGEST_PROGRAM: usize = 256 << 10;

#[derive(Clone, Debug, Serialize)]
pub struct Rewrite {
    pub pattern: String,
    pub replacement: String,
    #[serde(skip)]
    compiled: Regex,
}

impl Rewrite {
    pub(crate) fn new(pattern: &str, replacement: &str) -> Result<Self, String> {
        let compiled = RegexBuilder::new(pattern).size_limit(LARGEST_PROGRAM).build();
        let compiled = compiled.map_err(|error| format!("is not a regular expression ({error}); correct it"))?;
        Ok(Self { pattern: pattern.to_owned(), replacement: replacement.to_owned(), compiled })
    }

    /// A `$name` in the replacement that the pattern lacks. It stands for nothing, as the `$1_x` meant as `${1}_x`.
    pub(crate) fn unknown_group(&self) -> Option<&str> {
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let references = self.replacement.split("$$").flat_map(|part| part.split('$').skip(1));
        let mut names = references.filter_map(|rest| rest.trim_start_matches('{').split(|c| !is_word(c)).next());
        names.find(|name| match name.parse::<usize>() {
            Ok(number) => number >= self.compiled.captures_len(),
            Err(_) => !name.is_empty() && self.compiled.capture_names().all(|known| known != Some(name)),
        })
    }
}

/// Takes `REPOSITORY/manifests/TAG` or `REPOSITORY/blobs/DIGEST`. The first rule that changes the name counts.
pub(crate) fn rewritten(rules: &[Rewrite], path: &str) -> Option<String> {
    let (rest, reference) = path.rsplit_once('/')?;
    let (repository, kind) = rest.rsplit_once('/').filter(|(_, kind)| matches!(*kind, "manifests" | "blobs"))?;
    let mut names = rules.iter().map(|rule| rule.compiled.replace_all(repository, rule.replacement.as_str()));
    let name = names.find(|name| name != repository).unwrap_or(repository.into());
    let is_part = |part: &str| {
        !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-:+".contains(c))
    };
    let path = format!("{name}/{kind}/{reference}");
    path.split('/').all(is_part).then_some(path)
}
