//! Applies the settings file and its drop-ins.

use std::path::{Path, PathBuf};

use super::{Resolved, Source, about};
use crate::file::{self, Content, Entry, Node};
use crate::flags::{self, Flag, Kind, Role};

impl Resolved {
    pub(super) fn apply_files(&mut self, skipped: Option<&str>) {
        let Some(config) = self.get("config") else { return };
        let Some(item) = config.items.last().cloned() else { return };
        let directory = PathBuf::from(format!("{}.d", item.text));
        let drop_ins = file::drop_ins(&directory).unwrap_or_else(|error| {
            self.problems.push(format_args!("cannot read {}: {error}", directory.display()));
            Vec::new()
        });
        let main = Path::new(&item.text);
        match file::read_text(main) {
            Err(error) if file::is_missing(&error) => {
                if item.source != Source::Default && drop_ins.is_empty() {
                    let message = format_args!("{} does not exist; create it or correct the path", main.display());
                    self.problems.push(about("config", &item.source, message));
                }
            }
            text => self.apply_file(main, text),
        }
        for path in drop_ins.into_iter().filter(|path| skipped.is_none_or(|name| !path.ends_with(name))) {
            self.apply_file(&path, file::read_text(&path));
        }
    }

    fn apply_file(&mut self, path: &Path, text: std::io::Result<String>) {
        match text.map(|text| file::parse(&text)) {
            Ok(Ok(entries)) => entries.iter().for_each(|entry| self.apply_entry(path, entry)),
            Ok(Err(fault)) => self.problems.push(format_args!("{}:{}: {}", path.display(), fault.line, fault.message)),
            Err(error) => self.problems.push(format_args!("cannot read {}: {error}", path.display())),
        }
    }

    fn apply_entry(&mut self, path: &Path, entry: &Entry) {
        let at = |line| Source::File { path: path.to_owned(), line };
        let source = at(entry.line);
        let appends = entry.key.ends_with('+');
        let key = entry.key.trim_end_matches('+').trim_end();
        let Some(flag) = flags::find(self.role, key).filter(|flag| flag.name != "config") else {
            self.warnings.push(format!("{source}: {}", why_skipped(self.role, key)));
            return;
        };
        let values = match values_of(&entry.value, flag) {
            Ok(values) => values,
            Err((line, fix)) => return self.problems.push(about(flag.name, &at(line), fix)),
        };
        let is_empty_list = matches!(&entry.value.content, Content::List(items) if items.is_empty());
        if values.is_empty() && !is_empty_list {
            return; // A blank that a template left means "not set".
        }
        if values.iter().any(|(_, text)| text.starts_with(['“', '‘', '„'])) {
            self.warnings.push(format!("{source}: the curly quotes are part of the value of {key}; use straight ones"));
        }
        if matches!(flag.kind, Kind::Switch | Kind::Text) && values.len() > 1 {
            self.warnings.push(format!("{source}: {key} takes one value, so only the last is used"));
        }

        let Some(setting) = self.settings.iter_mut().find(|setting| setting.name() == flag.name) else { return };
        if !appends {
            // A list key that one file repeats gathers its values, as on a command line.
            let in_this_file = |source: &Source| matches!(source, Source::File { path: from, .. } if from == path);
            setting.items.retain(|item| flag.kind.is_repeatable() && in_this_file(&item.source));
        }
        let joined;
        let values = if flag.kind == Kind::CommaText {
            joined =
                setting.texts().into_iter().chain(values.iter().map(|(_, text)| *text)).collect::<Vec<_>>().join(",");
            vec![(entry.line, joined.as_str())]
        } else {
            values
        };
        for (line, text) in values {
            if let Err(problem) = setting.add(text, &at(line)) {
                self.problems.push(problem);
            }
        }
    }
}

/// The values that are not blank, each with its line; or the line and the fix of a wrong shape.
fn values_of<'a>(value: &'a Node, flag: &Flag) -> Result<Vec<(usize, &'a str)>, (usize, String)> {
    let nodes = match &value.content {
        Content::List(items) => items.iter().map(|item| &**item).collect(),
        _ => vec![value],
    };
    let mut values = Vec::new();
    for node in nodes {
        match &node.content {
            Content::Text(text) if text.trim().is_empty() => {}
            Content::Text(text) => values.push((node.line, text.trim())),
            _ => {
                let wanted = if flag.kind.is_repeatable() { "a flat list of" } else { "one" };
                let fix = format!(
                    "takes {wanted} {}; check the indentation, and quote text that has ': ', ends in ':' or starts with '[' or '{{'",
                    flag.placeholder
                );
                return Err((node.line, fix));
            }
        }
    }
    Ok(values)
}

fn why_skipped(role: Role, key: &str) -> String {
    let other_role = if role == Role::Server { Role::Agent } else { Role::Server };
    // A key of any other shape may be a mistyped line that holds a secret.
    let is_name = key.len() <= 60 && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_. ".contains(c));
    if !is_name {
        "skipped a key that is not a flag's name; write `flag-name: value`".to_owned()
    } else if flags::find(role, key).is_some() {
        format!("skipped {key}, since one settings file cannot name another; use a drop-in")
    } else if flags::find(other_role, key).is_some() {
        format!("skipped {key}, which is for {other_role}s only")
    } else if let Some(name) = flags::nearest(key, flags::flags(role).map(|flag| flag.name)) {
        format!("skipped the unknown key {key:?}; did you mean {name}?")
    } else {
        format!("skipped the unknown key {key:?}; `coracle config show {role}` lists every key")
    }
}
