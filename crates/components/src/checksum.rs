//! SHA-256 of files, and the lists in which makers publish theirs.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use aws_lc_rs::digest::{Context, SHA256};

pub(crate) fn of_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut context = Context::new(&SHA256);
    let mut buffer = vec![0; 1 << 18];
    loop {
        match file.read(&mut buffer)? {
            0 => return Ok(hex::encode(context.finish())),
            length => context.update(&buffer[..length]),
        }
    }
}

/// The digest published for `file_name`, in lower case.
///
/// Kubernetes publishes a bare digest. The others publish `sha256sum` output, which runc wraps in a
/// PGP clear signature.
pub(crate) fn published(list: &str, file_name: &str) -> Option<String> {
    let list = list.trim_start_matches('\u{feff}').trim();
    if is_digest(list) {
        return Some(list.to_ascii_lowercase());
    }
    list.lines().find_map(|line| {
        let (digest, name) = line.trim().split_once([' ', '\t'])?;
        let name = name.trim_start().trim_start_matches('*').rsplit('/').next()?;
        (is_digest(digest) && name == file_name).then(|| digest.to_ascii_lowercase())
    })
}

fn is_digest(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::select, test_runner::RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn each_listed_file_gets_its_own_digest_and_no_other_file_gets_one(
            files in btree_map("[ab][ab.-]{0,4}", "[0-9a-fA-F]{64}", 1..6),
            gap in select(vec!["  ", " *", "\t", "  ./"]),
            end in select(vec!["\n", "\r\n"]),
            head in select(vec!["", "\u{feff}", "-----BEGIN PGP SIGNED MESSAGE-----\nHash: SHA256\n\n"]),
        ) {
            let lines: String = files.iter().map(|(name, digest)| [digest, gap, name, end].concat()).collect();
            let list = format!("{head}{lines}");
            for (name, digest) in &files {
                prop_assert_eq!(published(&list, name), Some(digest.to_ascii_lowercase()));
                prop_assert_eq!(published(&list, &format!("{name}.asc")), None);
            }
        }

        #[test]
        fn only_a_bare_digest_of_the_right_length_is_taken(text in "[0-9a-f]{62,66}", end in "\r?\n?") {
            let expected = (text.len() == 64).then(|| text.clone());
            prop_assert_eq!(published(&format!("{text}{end}"), "kubelet"), expected);
        }

        #[test]
        fn other_text_gives_no_digest(text in "(\\PC|\n){0,100}") {
            prop_assert_eq!(published(&text, "kubelet"), None);
        }
    }
}
