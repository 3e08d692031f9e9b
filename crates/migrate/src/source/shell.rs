//! The plain assignments of a shell script, such as OpenRC's and the files that it sources.

use std::collections::BTreeMap;
use std::str::Chars;

use super::syntax::is_name;

/// A value is `None` where only running the script would tell.
pub fn assignments(text: &str) -> BTreeMap<String, Option<String>> {
    let (mut variables, mut rest) = (BTreeMap::new(), text.trim_start());
    while !rest.is_empty() {
        let word = rest.strip_prefix("export ").unwrap_or(rest).trim_start();
        let end = word.find(|c: char| c == '=' || c.is_whitespace()).unwrap_or(0);
        rest = match word.split_at(end) {
            (name, after) if is_name(name) && after.starts_with('=') => {
                let mut chars = after[1..].chars();
                variables.insert(name.to_owned(), value(&mut chars));
                chars.as_str()
            }
            _ => rest.split_once('\n').map_or("", |(_, after)| after),
        }
        .trim_start();
    }
    variables
}

/// One word.
fn value(chars: &mut Chars) -> Option<String> {
    let (mut value, mut quote, mut is_known) = (String::new(), None, true);
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, ' ' | '\t' | '\r' | '\n' | ';') => break,
            (None, '"' | '\'') => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None | Some('"'), '$' | '`') => is_known = false,
            (None | Some('"'), '\\') => match chars.next() {
                None | Some('\n') => {}
                Some(next) if quote.is_none() || "\"\\`$".contains(next) => value.push(next),
                Some(next) => value.extend([c, next]),
            },
            _ => value.push(c),
        }
    }
    (is_known && quote.is_none()).then_some(value)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn values_are_those_that_a_shell_gives() {
        let text = "# A=no\nA='x y' # B=no\nexport B=a#b'c $d'\"\\$\" C=\nif [ D=no ]\nE=1; F=\"$(cat f)\"\nG = no\n";
        let wanted = [("A", Some("x y")), ("B", Some("a#bc $d$")), ("C", Some("")), ("E", Some("1")), ("F", None)];
        assert_eq!(assignments(text), wanted.map(|(name, value)| (name.to_owned(), value.map(str::to_owned))).into());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_value_survives_single_quotes(text in "[ -~\né]{0,20}", after in r#"(export |[A=\\'"$;#é \n]){0,20}"#) {
            let script = format!("B='{}'\n{after}", text.replace('\'', r"'\''"));
            prop_assert_eq!(&assignments(&script)["B"], &Some(text));
        }
    }
}
