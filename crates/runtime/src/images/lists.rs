//! Text files in the images directory, which name an image to pull on each line.

use std::collections::BTreeSet;
use std::path::Path;

use crate::containerd::client::Client;

pub fn is_list(path: &Path) -> bool {
    path.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("txt"))
}

/// The ids of the images that are there now, and why the others are not.
pub async fn pull(path: &Path) -> (BTreeSet<String>, Vec<String>) {
    let text = match coracle_config::read_text(path) {
        Ok(text) => text,
        Err(cause) => return (BTreeSet::new(), vec![cause.to_string()]),
    };
    let (mut ids, mut failures) = (BTreeSet::new(), Vec::new());
    for (line, name) in names(&text) {
        match Client::pull(name).await {
            Ok(id) => _ = ids.insert(id),
            Err(reason) => failures.push(format!("line {line}: {reason}")),
        }
    }
    (ids, failures)
}

fn names(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let lines = text.lines().map(|line| line.split('#').next().unwrap_or_default().trim());
    (1..).zip(lines).filter(|(_, name)| !name.is_empty())
}

/// The same repository and tag at each of these registries.
pub fn at_registries<'a>(name: &'a str, registries: &'a [String]) -> impl Iterator<Item = String> + 'a {
    let rest = name.split_once('/').map(|(_, rest)| rest);
    registries.iter().filter_map(move |registry| Some(format!("{registry}/{}", rest?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blank_lines_and_comments_name_no_image() {
        assert_eq!(
            Vec::from_iter(names("# ours\r\n a:1 \r\n\r\nb.test/c@sha256:01 # why")),
            [(2, "a:1"), (4, "b.test/c@sha256:01")]
        );
    }
}
