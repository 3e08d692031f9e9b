//! The user's template and drop-ins.
//!
//! We merge them ourselves, key by key: with containerd's own `imports`, a drop-in that names one key of a
//! plugin discards all of that plugin's other settings.

use toml::{Table, Value};

use crate::error::Error;
use crate::files::UserFile;

pub fn apply(ours: Table, template: Option<&UserFile>, drop_ins: &[UserFile]) -> Result<Table, Error> {
    let mut config = ours;
    if let Some(template) = template {
        let (text, includes_base) = without_actions(&template.text).map_err(|reason| template.refuse(reason))?;
        if !includes_base {
            config.clear();
        }
        merge(&mut config, parse(template, &text)?);
    }
    for drop_in in drop_ins {
        merge(&mut config, parse(drop_in, &drop_in.text)?);
    }
    Ok(config)
}

fn parse(file: &UserFile, text: &str) -> Result<Table, Error> {
    // Without the quoted line, which may hold a registry's password.
    let table: Table = text.parse().map_err(|error: toml::de::Error| {
        let line = line_at(text, error.span().map_or(0, |span| span.start));
        file.refuse(format_args!("line {line}: {}", error.message()))
    })?;
    match table.get("version") {
        None | Some(Value::Integer(2)) => Ok(table),
        Some(other) => Err(file.refuse(format_args!("has version = {other}; write it in version 2 of the format"))),
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count()
}

/// The text with its lines in place, and whether it asked for our configuration.
fn without_actions(template: &str) -> Result<(String, bool), String> {
    let (mut text, mut rest, mut includes_base) = (String::new(), template, false);
    while let Some((before, opened)) = rest.split_once("{{") {
        text.push_str(before);
        let is_base = |action: &str| action.trim_matches('-').split_whitespace().eq(["template", "\"base\"", "."]);
        let Some((action, after)) = opened.split_once("}}").filter(|(action, _)| is_base(action)) else {
            return Err(format!(
                "line {}: the only supported action is {{{{ template \"base\" . }}}}; write the value itself, \
                 or move your settings to config.toml.d/*.toml",
                line_at(&text, text.len())
            ));
        };
        text.extend(action.matches('\n'));
        (rest, includes_base) = (after, true);
    }
    Ok((text + rest, includes_base))
}

fn merge(config: &mut Table, overrides: Table) {
    for (key, value) in overrides {
        match (config.get_mut(&key), value) {
            (Some(Value::Table(existing)), Value::Table(table)) => merge(existing, table),
            (_, value) => drop(config.insert(key, value)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use toml::toml;

    use super::*;

    fn applied(template: Option<&str>, drop_ins: &[&str]) -> Result<Table, String> {
        let file = |text: &str| UserFile { path: "mine".into(), text: text.into() };
        let drop_ins: Vec<_> = drop_ins.iter().copied().map(file).collect();
        apply(toml! { cri = { a = 1, b = 1 } }, template.map(file).as_ref(), &drop_ins)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn a_drop_in_keeps_the_keys_that_it_does_not_name() {
        assert_eq!(applied(None, &["cri.b = 2\ncri.c = 2", "cri.c = 3"]), Ok(toml! { cri = { a = 1, b = 2, c = 3 } }));
    }

    #[test]
    fn a_template_replaces_ours_unless_it_includes_the_base() {
        assert_eq!(applied(Some("[cri]\nb = 2"), &[]), Ok(toml! { cri = { b = 2 } }));
        for base in ["{{ template \"base\" . }}", "{{- template \"base\" . -}}", "{{template \"base\" .}}"] {
            assert_eq!(applied(Some(&format!("{base}\n[cri]\nb = 2")), &[]), Ok(toml! { cri = { a = 1, b = 2 } }));
        }
    }

    #[test]
    fn mistakes_are_refused_with_their_line_and_without_their_text() {
        for line in ["a = \"{{ .Secret }}\"", "{{ Secret", "password = Secret"] {
            let error = applied(Some(&format!("{{{{ template\n\"base\" . }}}}\n{line}\n")), &[]).unwrap_err();
            assert!(error.starts_with("mine: line 3: ") && !error.contains("Secret"), "{error}");
        }
        assert!(applied(None, &["version = 3"]).unwrap_err().contains("version 2"));
    }

    proptest! {
        #![proptest_config(crate::testing::proptest_config())]

        #[test]
        fn no_action_survives_and_no_line_moves(template in r#"(\{\{ template[ \n]"base" \. \}\}|\{\{|\}\}|\n|é|a){0,8}"#) {
            if let Ok((text, includes_base)) = without_actions(&template) {
                prop_assert!(!text.contains("{{"));
                prop_assert_eq!(text.matches('\n').count(), template.matches('\n').count());
                prop_assert_eq!(includes_base, template.contains("base"));
            }
        }
    }
}
