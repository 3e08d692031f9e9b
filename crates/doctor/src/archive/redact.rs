//! Takes secrets out of text: those that are known, in any encoding, and whatever has the shape of one.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use regex_lite::{Captures, Regex};
use serde_json::Value;

const HIDDEN: &str = "<hidden>";
/// Shorter ones would hide ordinary words, and are only found by where they stand.
const SHORTEST: usize = 6;

/// Each with what replaces it, and a word in lower case without which it cannot match.
const SHAPES: &[(&str, &str, &[&str])] = &[
    (r"K10[0-9a-f]{64}::\S+", HIDDEN, &["k10"]),
    (r"\b[a-z0-9]{6}\.[a-z0-9]{16}\b", HIDDEN, &["token"]),
    (r"eyJ[\w-]{8,}\.[\w-]+\.[\w-]*", HIDDEN, &["eyj"]),
    (r"://[^/\s]*@", "://<hidden>@", &["@"]),
    (r"(?i)\b(bearer|basic) +[\w+/=.~-]{8,}", "$1 <hidden>", &["bearer ", "basic "]),
    (
        r#"(?i)((?:password|passwd|pwd|token|secret|secret[-_]?key|access[-_]?key|api[-_]?key|psk|auth|credential|signature)\\*"?(?:=|:"|": *"|\\": *\\"))\\*"?[^\s"]+"#,
        "$1<hidden>",
        &["passw", "pwd", "token", "secret", "key", "psk", "auth", "credential", "signature"],
    ),
    (r"(?i)(passw(?:or)?d: +)\S+", "$1<hidden>", &["passw"]),
    // Kubernetes's programs print whole containers when one fails, and whole objects when they are verbose.
    (
        r#"(&Container\{|EnvVar\{|\\*"env\\*": *\[|(?:Request|Response) Body).*"#,
        "$1 <hidden>",
        &["container{", "env", " body"],
    ),
    (r"^\s*[0-9a-f]{8}  [0-9a-f]{2} .*", HIDDEN, &["|"]),
];

pub(crate) struct Redactor {
    /// Longest first, so that no part of one is left.
    known: Vec<String>,
}

impl Redactor {
    pub(crate) fn new(secrets: impl IntoIterator<Item = String>) -> Self {
        let mut known = BTreeSet::new();
        for secret in secrets {
            // Logs are read by the line.
            for part in secret.lines().map(str::trim).filter(|part| part.len() >= SHORTEST) {
                known.extend(spellings(part));
            }
        }
        let mut known = Vec::from_iter(known);
        known.sort_by_key(|spelling| std::cmp::Reverse(spelling.len()));
        Self { known }
    }

    /// For our own words, which quote nothing else that is secret.
    pub(crate) fn hide_known(&self, text: &str) -> String {
        let hide =
            |text: String, secret: &String| if text.contains(secret) { text.replace(secret, HIDDEN) } else { text };
        self.known.iter().fold(text.to_owned(), hide)
    }

    pub(crate) fn hide(&self, text: &str) -> String {
        static COMPILED: LazyLock<Vec<Regex>> =
            LazyLock::new(|| SHAPES.iter().map(|(shape, ..)| Regex::new(shape).expect("a valid pattern")).collect());
        let mut clean = String::with_capacity(text.len());
        for line in self.hide_known(&without_private_keys(text)).split_inclusive('\n') {
            let (lower, mut line) = (line.to_ascii_lowercase(), without_blobs(line));
            for ((_, replacement, words), shape) in SHAPES.iter().zip(&*COMPILED) {
                if words.iter().any(|word| lower.contains(word)) {
                    let replace =
                        |found: &Captures| replacement.replace("$1", found.get(1).map_or("", |kept| kept.as_str()));
                    line = shape.replace_all(&line, replace).into_owned();
                }
            }
            clean.push_str(&line);
        }
        clean
    }

    pub(crate) fn hide_in_json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.hide(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.hide_in_json(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.hide_in_json(field)),
            _ => {}
        }
    }
}

fn spellings(secret: &str) -> Vec<String> {
    let quoted = Value::from(secret).to_string();
    let in_url = percent_encoding::utf8_percent_encode(secret, percent_encoding::NON_ALPHANUMERIC).to_string();
    let mut all = vec![secret.to_owned(), quoted[1..quoted.len() - 1].to_owned(), in_url];
    // Inside a longer text it may begin at any of three places, and shares its first and last letters with others.
    for offset in 0..3 {
        let shifted = [&vec![0; offset][..], secret.as_bytes()].concat();
        let whole_letters = (offset * 8).div_ceil(6)..shifted.len() * 8 / 6;
        all.extend(
            [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|engine| engine.encode(&shifted)[whole_letters.clone()].to_owned()),
        );
    }
    all
}

fn without_private_keys(text: &str) -> String {
    const LABEL: &str = "PRIVATE KEY-----";
    let mut clean = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once(LABEL) {
        clean.extend([before, LABEL]);
        rest = after;
        if before.rsplit("-----").next().is_some_and(|label| label.starts_with("BEGIN")) {
            // One that was cut short takes the rest with it.
            clean.push_str(HIDDEN);
            rest = after.find("-----END").map_or("", |end| &after[end..]);
        }
    }
    clean + rest
}

/// Long runs of base64. Digests, paths and names lack its even mix of cases and digits.
fn without_blobs(line: &str) -> String {
    const SHORTEST_BLOB: usize = 32;
    let is_base64 = |letter: char| letter.is_ascii_alphanumeric() || "+/".contains(letter);
    let mut clean = String::with_capacity(line.len());
    for piece in line.split_inclusive(|letter| !is_base64(letter)) {
        let run = piece.trim_end_matches(|letter| !is_base64(letter));
        let count = |kind: fn(&u8) -> bool| run.bytes().filter(kind).count();
        let is_blob = run.len() >= SHORTEST_BLOB
            && count(u8::is_ascii_uppercase) * 5 >= run.len()
            && count(u8::is_ascii_lowercase) > 0;
        clean.extend([if is_blob { HIDDEN } else { run }, &piece[run.len()..]]);
    }
    clean
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn what_has_the_shape_of_a_secret_goes_though_nobody_named_it() {
        let lines = [
            "dial postgres://admin:hunter2@db.test/k",
            "join with token abcdef.hunter2hunter2xx",
            "Authorization: Bearer hunter2hunter2",
            "--oidc-client-secret=hunter2 --v=2",
            r#"{"password":"hunter2"} {\"token\":\"hunter2\"} password="hunter2""#,
            "container &Container{Name:a,Env:[]EnvVar{EnvVar{Name:B,Value:hunter2,ValueFrom:nil,},}",
            "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
            "-----BEGIN PRIVATE KEY-----\nhunter2",
            "\t00000010  68 75 6e 74 65 72 32 0a  |hunter2.|",
            "MHcCAQEEIOhunter2Xq0Zr9TkLmN3PqRsTuVwXyZ0123456789ABCDEFGHIJKLmno",
        ];
        for line in lines {
            let clean = Redactor::new([]).hide(line);
            assert!(!clean.contains("hunter2") && clean.contains(HIDDEN), "{clean}");
        }
    }

    #[test]
    fn what_a_reader_needs_stays() {
        let line = "E1225 22:09:14 failed to pull sha256:0f3c8e1d2b4a59687766554433221100ffeeddccbbaa99887766554433221100 \
                    for \"kube-system/web\": secret \"tls\" not found in /var/lib/coracle/agent/containerd/io\n";
        assert_eq!(Redactor::new(["abc".to_owned()]).hide(line), line);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() })]

        #[test]
        fn a_known_secret_cannot_be_decoded_from_anywhere(secret in "[!-~]{8,30}", before in "[ -~]{0,9}", after in "\\PC{0,9}") {
            let (redactor, text) = (Redactor::new([secret.clone()]), format!("{before}{secret}{after}"));
            prop_assert!(!redactor.hide(&text).contains(&secret));
            let clean = redactor.hide_known(&STANDARD_NO_PAD.encode(&text));
            prop_assert!(clean.replace(HIDDEN, "").len() <= (before.len() + after.len()) * 4 / 3 + 4, "{}", clean);
        }
    }
}
