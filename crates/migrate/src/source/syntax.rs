//! The syntax of systemd's units, command lines and environment files. No error quotes its input, which holds secrets.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

pub type Variables = BTreeMap<String, String>;

/// The assignments of a unit's `[Service]` section, in order, with continued lines joined.
pub fn service_entries(text: &str) -> Vec<(String, String)> {
    let (mut entries, mut whole, mut in_service) = (Vec::new(), String::new(), false);
    for line in text
        .lines()
        .flat_map(|line| line.split('\r'))
        .chain([""])
        .filter(|line| !line.trim_start().starts_with(['#', ';']))
    {
        whole += line;
        if line.chars().rev().take_while(|c| *c == '\\').count() % 2 == 1 {
            whole.pop();
            whole.push(' ');
            continue;
        }
        let line = std::mem::take(&mut whole);
        if line.trim_start().starts_with('[') {
            in_service = line.trim() == "[Service]";
        } else if let Some((key, value)) = line.split_once('=').filter(|_| in_service) {
            entries.push((key.trim().to_owned(), value.trim().to_owned()));
        }
    }
    entries
}

/// Splits at white space. Quotes may start anywhere, and C's escapes hold inside both kinds.
pub fn words(line: &str) -> Result<Vec<String>> {
    let (mut words, mut word, mut quote, mut chars) = (Vec::new(), None::<Vec<u8>>, None, line.chars());
    while let Some(c) = chars.next() {
        match c {
            '\\' => word.get_or_insert_default().extend(escaped(&mut chars)),
            _ if Some(c) == quote => quote = None,
            '"' | '\'' if quote.is_none() => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            _ if c.is_ascii_whitespace() && quote.is_none() => words.extend(word.take()),
            _ => word.get_or_insert_default().extend(c.to_string().bytes()),
        }
    }
    if quote.is_some() {
        bail!("a quote is not closed");
    }
    words.into_iter().chain(word).map(|word| String::from_utf8(word).ok().context("a word is not UTF-8")).collect()
}

/// What follows a backslash. One that starts no escape stands for itself.
fn escaped(chars: &mut std::str::Chars) -> Vec<u8> {
    let rest = chars.as_str();
    let number = |from: usize, to: usize, radix: u32| {
        let digits = rest.get(from..to)?;
        digits.chars().all(|c| c.is_digit(radix)).then(|| u32::from_str_radix(digits, radix).ok())?
    };
    let byte = |number: Option<u32>| Some(vec![u8::try_from(number?).ok()?]);
    let scalar = |number: Option<u32>| Some(char::from_u32(number?)?.to_string().into_bytes());
    let Some(first) = rest.chars().next() else { return b"\\".into() };
    let (bytes, length) = match first {
        'x' => (byte(number(1, 3, 16)), 3),
        'u' => (scalar(number(1, 5, 16)), 5),
        'U' => (scalar(number(1, 9, 16)), 9),
        '0'..='7' => (byte(number(0, 3, 8)), 3),
        _ => ("abfnrtvs\\\"'".find(first).map(|at| vec![b"\x07\x08\x0c\n\r\t\x0b \\\"'"[at]]), 1),
    };
    let (bytes, length) =
        bytes.map_or_else(|| (format!("\\{first}").into_bytes(), first.len_utf8()), |it| (it, length));
    *chars = rest[length..].chars();
    bytes
}

/// Fills in `%n`, `%N`, `%p` and `%%`.
pub fn with_specifiers(text: &str, unit: &str) -> Result<String> {
    let (mut filled, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        match (c == '%').then(|| chars.next()).flatten() {
            None | Some('%') => filled.push(c),
            Some('n') => filled += unit,
            Some('N' | 'p') => filled += unit.trim_end_matches(".service"),
            Some('H') => filled += &coracle_host::hostname(),
            Some(other) if other.is_ascii_alphanumeric() => bail!("it has a % specifier that only systemd can fill in"),
            Some(other) => filled.extend([c, other]),
        }
    }
    Ok(filled)
}

/// `$NAME` as a whole word is split into words, `${NAME}` never is, and `$$` is a dollar sign.
pub fn with_variables(word: &str, variables: &Variables) -> Result<Vec<String>> {
    let value = |name: &str| variables.get(name).map_or("", String::as_str);
    if let Some(name) = word.strip_prefix('$').filter(|name| !name.starts_with(['{', '$'])) {
        return words(&value(name).replace('\\', "\\\\"));
    }
    let (mut filled, mut rest) = (String::new(), word);
    while let Some((before, after)) = rest.split_once('$') {
        let (text, after) = match after.strip_prefix('{').and_then(|inner| inner.split_once('}')) {
            Some((name, after)) => (value(name), after),
            None => ("$", after.strip_prefix('$').unwrap_or(after)),
        };
        filled.extend([before, text]);
        rest = after;
    }
    Ok(vec![filled + rest])
}

/// The assignments of an `EnvironmentFile`. systemd skips a line with `export`, and has no comments after a value.
pub fn assignments(text: &str) -> Variables {
    let (mut variables, mut rest) = (Variables::new(), text.trim_start());
    while !rest.is_empty() {
        let (line, after) = rest.split_once(['\n', '\r']).unwrap_or((rest, ""));
        rest = match line.split_once('=').filter(|_| !line.starts_with(['#', ';'])) {
            Some((name, _)) => {
                let mut chars = rest[name.len() + 1..].chars();
                let value = value(&mut chars);
                variables.extend(is_name(name.trim()).then(|| (name.trim().to_owned(), value)));
                chars.as_str()
            }
            None => after,
        }
        .trim_start();
    }
    variables
}

pub fn is_name(name: &str) -> bool {
    !name.is_empty() && name.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'_')
}

/// Quotes count only at the start, or right after others.
fn value(chars: &mut std::str::Chars) -> String {
    let (mut value, mut quote, mut is_bare, mut kept) = (String::new(), None, false, 0);
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None, '\n' | '\r') => break,
            (None, ' ' | '\t') => {
                value.extend(is_bare.then_some(c));
                continue;
            }
            (None, '"' | '\'') if !is_bare => quote = Some(c),
            (Some(open), _) if open == c => quote = None,
            (None | Some('"'), '\\') => {
                is_bare |= quote.is_none();
                match chars.next() {
                    None | Some('\n') => {}
                    Some('\r') if quote.is_none() => {}
                    Some(next) if quote.is_none() || "\"\\`$".contains(next) => value.push(next),
                    Some(next) => value.extend([c, next]),
                }
            }
            _ => {
                is_bare |= quote.is_none();
                value.push(c);
            }
        }
        kept = value.len();
    }
    value.truncate(kept);
    value
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_command_line_is_split_as_systemd_splits_it() {
        let line = r#"a  "b c" --d='e f'g 'it'\''s' "" \x41\101\u00e9\s '\d'"#;
        assert_eq!(words(line).unwrap(), ["a", "b c", "--d=e fg", "it's", "", "AAé ", "\\d"]);
        assert_eq!(words("--token 'secret").unwrap_err().to_string(), "a quote is not closed");
    }

    #[test]
    fn variables_and_specifiers_are_filled_in() {
        let variables = Variables::from([("A".into(), "x 'y z'".into())]);
        let filled = ["$A", "-${A}-", "a$A", "$$A", "$NONE"].map(|word| with_variables(word, &variables).unwrap());
        assert_eq!(filled.concat(), ["x", "y z", "-x 'y z'-", "a$A", "$A"]);
        assert_eq!(
            with_specifiers("/etc/default/%N 5%% <5%, 7%", "k3s.service").unwrap(),
            "/etc/default/k3s 5% <5%, 7%"
        );
        assert!(with_specifiers("%m", "k3s.service").is_err());
    }

    #[test]
    fn an_environment_file_is_read_in_each_style() {
        let text =
            "# A=no\r\nA = b c \r\nB='x\ny'\nC=\"q\\\"\\n\"\nD=a\\ b\\\nc\nexport G=no\nE=it's\nif [ a=b ]\nF=\n";
        let wanted = [("A", "b c"), ("B", "x\ny"), ("C", "q\"\\n"), ("D", "a bc"), ("E", "it's"), ("F", "")];
        assert_eq!(assignments(text), wanted.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
    }

    /// The values are those that systemd 252 reads.
    #[test]
    fn a_carriage_return_ends_a_line_and_a_comment_needs_its_own() {
        let text = "# c\rA='x y' # checked\rB=2 # c\r\nexport C=3\nD=a\\\r\nE=5\nF='a\rb'\n";
        let wanted = [("A", "x y# checked"), ("B", "2 # c"), ("D", "a"), ("E", "5"), ("F", "a\rb")];
        assert_eq!(assignments(text), wanted.map(|(name, value)| (name.to_owned(), value.to_owned())).into());
        assert_eq!(service_entries("[Service]\r# c\rA=b \\\r c\r"), [("A".to_owned(), "b   c".to_owned())]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn arguments_survive_the_install_scripts_quoting(given in prop::collection::vec(r"[ -\[\]-~é]{0,12}", 0..6)) {
            let quoted: String = given.iter().map(|word| format!("\t'{}' \\\n", word.replace('\'', r"'\''"))).collect();
            let unit = format!("[Unit]\nExecStart=no\n[Service]\nExecStart=/k3s \\\n# why\n    server \\\n{quoted}\nA=b");
            let entries = service_entries(&unit);
            prop_assert_eq!(entries.len(), 2);
            prop_assert_eq!(&words(&entries[0].1).unwrap()[2..], &given[..]);
        }

        #[test]
        fn any_value_survives_double_quotes(text in "[ -~\né]{0,20}") {
            let escape = |c: char| if "\"\\`$".contains(c) { format!("\\{c}") } else { c.to_string() };
            let file = format!("A=\"{}\"\nB=1\n", text.chars().map(escape).collect::<String>());
            prop_assert_eq!(assignments(&file), [("A".to_owned(), text), ("B".to_owned(), "1".to_owned())].into());
        }

        #[test]
        fn no_text_causes_a_panic(text in r#"([\\'"$%{}=xuU0-9é \n]|\[Service\]\n){0,30}"#) {
            let _ = (service_entries(&text), words(&text), with_specifiers(&text, "a"));
            let _ = with_variables(&text, &assignments(&text));
        }
    }
}
