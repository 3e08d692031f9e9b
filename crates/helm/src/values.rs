//! A release's values, as files for helm. No text of the user's but the keys of `set` reaches its command line.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::jail::{Job, WORK};
use crate::spec::Wanted;

const MOST_SET: usize = 1000;

/// The data of a Secret or ConfigMap.
#[derive(Debug, Default)]
pub(crate) struct Data {
    pub uid: String,
    pub keys: BTreeMap<String, Vec<u8>>,
}

#[derive(Debug)]
pub(crate) struct Values {
    /// Weakest first, each after where it came from.
    files: Vec<(String, Vec<u8>)>,
    set: Vec<(String, Setting)>,
    /// Changes when the release must be upgraded, and only then.
    pub digest: String,
}

#[derive(Debug, PartialEq)]
enum Setting {
    /// A number, a boolean or null.
    Typed(String),
    Text(String),
    /// k3s escapes every comma, so its lists have one item.
    Listed(String),
}

impl Values {
    /// `secrets` has those of `wanted` that exist. The error names one that is needed.
    pub fn gather(wanted: &Wanted, secrets: &BTreeMap<String, Data>) -> Result<Self, String> {
        let (mut files, mut followed) = (Vec::new(), wanted.fingerprint.clone());
        for (owner, spec) in [("", &wanted.chart), ("the HelmChartConfig's ", &wanted.config)] {
            files.push((format!("{owner}spec.valuesContent"), spec.values_content.clone().into_bytes()));
            files.extend(
                (!spec.values.is_null()).then(|| (format!("{owner}spec.values"), spec.values.to_string().into_bytes())),
            );
            for (secret, key) in spec.values_secrets.iter().flat_map(|one| one.keys.iter().map(move |key| (one, key))) {
                let found = secrets.get(&secret.name).and_then(|data| Some((&data.uid, data.keys.get(key)?)));
                let origin = format!("the key {key} of the Secret {}", secret.name);
                files.extend(found.map(|(_, content)| (origin, content.clone())));
                if !secret.ignore_updates {
                    let (name, fix) = (&secret.name, "make it, or set ignoreUpdates if it is optional");
                    let (uid, content) = found.ok_or(format!("there is no Secret {name} with the key {key}; {fix}"))?;
                    // The digest is in the status. With the uid in it, its readers cannot test guesses at a password.
                    followed += &format!("\n{uid} {}", coracle_pki::sha256_hex(content));
                }
            }
        }
        files.retain(|(_, file)| !file.is_empty());
        let set = wanted.chart.set.iter().map(|(key, value)| (key.clone(), setting(value))).collect();
        Ok(Self { files, set, digest: coracle_pki::sha256_hex(followed.as_bytes())[..32].to_owned() })
    }

    /// Adds the files to `job`, and returns the arguments that name them.
    pub fn arguments(&self, job: &mut Job) -> Vec<String> {
        let mut arguments = Vec::new();
        for (place, (_, file)) in self.files.iter().enumerate() {
            let content = file.strip_prefix("\u{feff}".as_bytes()).unwrap_or(file);
            arguments.push(format!("--values={}", job.add(&file_name(place), content)));
        }
        for (place, (key, setting)) in self.set.iter().enumerate() {
            let mut file = |text: &str| job.add(&format!("set/{place}"), text);
            arguments.push(match setting {
                Setting::Typed(word) => format!("--set={key}={word}"),
                Setting::Text(text) => format!("--set-file={key}={}", file(text)),
                Setting::Listed(text) => format!("--set-file={key}={{{}}}", file(text)),
            });
        }
        arguments
    }

    /// helm's output, with each file's origin in place of its path.
    pub fn name_origins(&self, output: String) -> String {
        let origins = self.files.iter().map(|(origin, _)| origin).enumerate();
        origins.fold(output, |text, (place, origin)| text.replace(&format!("{WORK}/{}", file_name(place)), origin))
    }
}

fn file_name(place: usize) -> String {
    format!("values-{}.yaml", place + 1)
}

/// Refuses a key that helm would read as more than one key.
pub(crate) fn check_keys(set: &BTreeMap<String, Value>) -> Result<(), String> {
    if set.len() > MOST_SET {
        return Err(format!("set may have at most {MOST_SET} keys; use valuesContent"));
    }
    let is_one = |key: &str| {
        let ends_key = |&(letter, is_escaped): &(char, bool)| !is_escaped && matches!(letter, ',' | '=' | '\\');
        (1..=1000).contains(&key.len()) && !key.contains(char::is_control) && !letters(key).iter().any(ends_key)
    };
    match set.keys().find(|key| !is_one(key)) {
        Some(key) => Err(format!("{key:?} in set is not one key; put a backslash before a comma or an equals sign")),
        None => Ok(()),
    }
}

/// Each letter, and whether a backslash stood before it. A backslash at the very end counts as a letter.
fn letters(text: &str) -> Vec<(char, bool)> {
    let mut rest = text.chars();
    let next = || match rest.next()? {
        '\\' => Some(rest.next().map_or(('\\', false), |letter| (letter, true))),
        letter => Some((letter, false)),
    };
    std::iter::from_fn(next).collect()
}

/// What helm makes of the `--set` or `--set-string` that k3s would give it.
fn setting(value: &Value) -> Setting {
    let Some(text) = value.as_str() else {
        return if value.is_i64() { Setting::Typed(value.to_string()) } else { Setting::Text(value.to_string()) };
    };
    if ["true", "false", "null"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Setting::Typed(text.to_owned());
    }
    let plain = |letters: &[(char, bool)]| letters.iter().map(|(letter, _)| letter).collect();
    match letters(text).as_slice() {
        [('{', false), item @ .., ('}', false)] if !item.contains(&('}', false)) => Setting::Listed(plain(item)),
        all => Setting::Text(plain(all)),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::spec::tests::{fixed, wanted};

    fn secrets(all: &[(&str, &str)]) -> BTreeMap<String, Data> {
        let data = |text: &str| Data { uid: "1".into(), keys: [("k".to_owned(), text.into())].into() };
        all.iter().map(|(name, text)| ((*name).to_owned(), data(text))).collect()
    }

    #[test]
    fn only_a_followed_secret_is_needed_and_starts_an_upgrade() {
        let wanted = wanted(json!({"valuesSecrets": [
            {"name": "followed", "keys": ["k"]}, {"name": "ignored", "keys": ["k"], "ignoreUpdates": true}, {"name": "x"},
        ]}));
        let digest = |all| Values::gather(&wanted, &secrets(all)).map(|values| values.digest);
        assert!(digest(&[("ignored", "a")]).unwrap_err().contains("no Secret followed with the key k"));
        assert_eq!(digest(&[("followed", "a")]), digest(&[("followed", "a"), ("ignored", "b")]));
        assert_ne!(digest(&[("followed", "a")]), digest(&[("followed", "b")]));
    }

    #[test]
    fn an_error_names_the_field_or_secret_that_a_file_came_from() {
        let wanted = wanted(json!({"valuesContent": "a: [", "valuesSecrets": [{"name": "own", "keys": ["k"]}]}));
        let values = Values::gather(&wanted, &secrets(&[("own", "b: [")])).unwrap();
        assert_eq!(
            values.name_origins(values.arguments(&mut Job::default()).join(" ")),
            "--values=spec.valuesContent --values=the key k of the Secret own"
        );
    }

    #[test]
    fn set_is_typed_and_escaped_as_in_k3s() {
        let (typed, text) = (|word: &str| Setting::Typed(word.into()), |text: &str| Setting::Text(text.into()));
        for (value, expected) in [
            (json!(3), typed("3")),
            (json!("3"), text("3")),
            (json!("False"), typed("False")),
            (json!("null"), typed("null")),
            (json!(""), text("")),
            (json!("a,b=c"), text("a,b=c")),
            (json!(r"a\,b\\,c"), text(r"a,b\,c")),
            (json!("{a,b}"), Setting::Listed("a,b".into())),
            (json!(r"\{a}"), text("{a}")),
            (json!("{a}b={c}"), text("{a}b={c}")),
        ] {
            assert_eq!(setting(&value), expected);
        }
    }

    #[test]
    fn a_key_cannot_bring_another() {
        let check = |key: &str| check_keys(&[(key.to_owned(), Value::Null)].into()).is_ok();
        assert_eq!(["a=1,b", "a,b", "a\\", "a\nb", ""].map(check), [false; 5]);
        assert_eq!([r"a\.b/c", r"a\,b\=c", "a[0].b", "--debug"].map(check), [true; 4]);
    }

    proptest! {
        #![proptest_config(fixed())]

        #[test]
        fn any_text_is_one_argument_that_does_not_hold_it(text in "x[-a,=\n\\\\{} ]{0,12}") {
            let values = Values::gather(&wanted(json!({"set": {"key": text}})), &BTreeMap::new()).unwrap();
            prop_assert_eq!(values.arguments(&mut Job::default()), ["--set-file=key=/work/set/0"]);
        }
    }
}
