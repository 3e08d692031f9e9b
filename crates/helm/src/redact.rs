//! Makes helm's output fit for an Event, which more people may read than a Secret.

use base64::prelude::*;
use serde_json::Value;
use url::Url;

const HIDDEN: &str = "***";
/// Shorter values are hidden only where they stand as a word.
const SHORT: usize = 6;
const SHOWN_BYTES: usize = 800;
const SEARCHED_BYTES: usize = 16 << 10;
const SENSITIVE: [&str; 5] = ["pass", "secret", "token", "key", "credential"];

#[derive(Clone, Default)]
pub(crate) struct Redactor(Vec<String>);

impl Redactor {
    pub fn text(&mut self, secret: &str) {
        for line in secret.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let quoted = Value::from(line).to_string();
            self.0.extend([line.to_owned(), quoted[1..quoted.len() - 1].to_owned()]);
        }
    }

    pub fn url(&mut self, url: &Url) {
        // A name without a password is a token.
        self.text(url.password().unwrap_or(url.username()));
        self.text(url.query().unwrap_or_default());
    }

    /// Every value if `is_secret`, and otherwise those below a key that sounds secret.
    pub fn tree(&mut self, tree: &Value, is_secret: bool) {
        match tree {
            Value::String(text) if is_secret => self.text(text),
            Value::Number(number) if is_secret => self.text(&number.to_string()),
            Value::Array(items) => items.iter().for_each(|item| self.tree(item, is_secret)),
            Value::Object(fields) => fields.iter().for_each(|(key, value)| {
                let key = key.to_ascii_lowercase();
                self.tree(value, is_secret || SENSITIVE.iter().any(|word| key.contains(word)));
            }),
            _ => {}
        }
    }

    pub fn yaml(&mut self, file: &[u8], is_secret: bool) {
        let text = String::from_utf8_lossy(file);
        match serde_saphyr::from_str::<Value>(&text) {
            Ok(tree) => self.tree(&tree, is_secret),
            // helm may still accept it, or quote it in its complaint.
            Err(_) if is_secret => {
                text.split(|c: char| c.is_whitespace() || ":,'\"[]{}".contains(c)).for_each(|word| self.text(word));
            }
            Err(_) => {}
        }
    }

    /// The end of `output`, from helm's own error on, as one line.
    pub fn tail(&self, output: &str) -> String {
        let last_lines = output.trim_end().rmatch_indices('\n').nth(4).map_or(0, |(place, _)| place);
        let error = output.rfind("\nError: ").or(output.starts_with("Error: ").then_some(0));
        let rest = &output[error.unwrap_or(last_lines)..];
        // A failed update of a repository has its cause further up.
        let cause = output.split_once("Unable to get an update").and_then(|(_, after)| after.lines().nth(1));
        let text = cause.map_or(rest.to_owned(), |cause| format!("cannot read the repository: {}", cause.trim()));
        let line = self.hide(&text).split_whitespace().collect::<Vec<_>>().join(" ").replace(char::is_control, "");
        let line = line.trim_start_matches("Error: ");
        line[..line.floor_char_boundary(SHOWN_BYTES)].to_owned()
    }

    fn hide(&self, text: &str) -> String {
        let searched = text.floor_char_boundary(SEARCHED_BYTES);
        let mut is_hidden = vec![false; text.len()];
        let is_word = |letter: char| letter.is_alphanumeric();
        for secret in &self.0 {
            // Far enough for one that starts just before the cut.
            let reach = &text[..text.ceil_char_boundary((searched + secret.len()).min(text.len()))];
            for (start, _) in reach.match_indices(secret.as_str()) {
                let end = start + secret.len();
                if secret.len() >= SHORT || !(text[..start].ends_with(is_word) || text[end..].starts_with(is_word)) {
                    is_hidden[start..end].fill(true);
                }
            }
        }
        // A Secret that a chart renders holds its values in base64, often inside a longer text.
        let mut start = 0;
        for run in text.as_bytes().split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte)) {
            if start < searched
                && let Ok(decoded) = BASE64_STANDARD_NO_PAD.decode(run)
            {
                let decoded = String::from_utf8_lossy(&decoded);
                let holds = |secret: &String| decoded == *secret || (secret.len() >= SHORT && decoded.contains(secret));
                if self.0.iter().any(holds) {
                    is_hidden[start..start + run.len()].fill(true);
                }
            }
            start += run.len() + 1;
        }
        let mut shown = String::new();
        for (place, letter) in text[..searched].char_indices() {
            match is_hidden[place] {
                false => shown.push(letter),
                true if place == 0 || !is_hidden[place - 1] => shown.push_str(HIDDEN),
                true => {}
            }
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::spec::tests::fixed;

    #[test]
    fn the_error_is_kept_and_secret_values_are_not() {
        let mut redactor = Redactor::default();
        redactor.yaml(b"db: {pin: 4711, word: 'a\"b', on: true}", true);
        redactor.yaml(b"image: nginx\nadminPassword: hunter2", false);
        redactor.yaml(b"broken: [swordfish", true);
        let output = "noise\nError: nginx 4711 47110 \"a\\\"b\" true\n\thunter2 swordfish\n";
        assert_eq!(redactor.tail(output), "nginx *** 47110 \"***\" true *** ***");
    }

    proptest! {
        #![proptest_config(fixed())]

        #[test]
        fn a_secret_shows_neither_plainly_nor_in_base64(secret in "[A-Z]{6,20}", around in "[a-zé :\n]{0,900}") {
            let mut redactor = Redactor::default();
            redactor.text(&secret);
            let plain = redactor.tail(&format!("Error: {around}{secret}{around}"));
            prop_assert!(!plain.contains(char::is_uppercase));
            let encoded = BASE64_STANDARD.encode(format!("{around}{secret}"));
            let tail = redactor.tail(&format!("Error: \"{encoded}\""));
            prop_assert_eq!(tail.replace('=', ""), "\"***\"");
        }
    }
}
