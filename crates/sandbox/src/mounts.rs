//! The calling process's mount table.

use std::path::PathBuf;

use anyhow::{Context, Result};
use coracle_host::mountinfo::unescape;

#[derive(Debug, PartialEq, Eq)]
pub struct Mount {
    /// The directory of the file system that is seen at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
    pub options: String,
}

pub fn read() -> Result<Vec<Mount>> {
    let table = std::fs::read("/proc/self/mountinfo").context("cannot read the mount table")?;
    Ok(parse(&table))
}

pub fn parse(table: &[u8]) -> Vec<Mount> {
    table.split(|&byte| byte == b'\n').filter_map(parse_line).collect()
}

fn parse_line(line: &[u8]) -> Option<Mount> {
    let fields: Vec<&[u8]> = line.split(|&byte| byte == b' ').collect();
    let separator = fields.iter().position(|field| field == b"-")?;
    let text = |index: usize| fields.get(index).map(|field| String::from_utf8_lossy(field).into_owned());
    Some(Mount {
        root: unescape(fields.get(3)?),
        point: unescape(fields.get(4)?),
        kind: text(separator + 1)?,
        options: text(separator + 3)?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_mount_point_is_read_back(point in "/[a-z0-7 \\\\\n\té-]{0,20}") {
            let escape = |c: char| if " \\\n\t".contains(c) { format!("\\{:03o}", c as u8) } else { c.to_string() };
            let escaped: String = point.chars().map(escape).collect();
            let mounts = parse(format!("3 2 0:1 / {escaped} rw shared:1 - tmpfs none rw\n").as_bytes());
            prop_assert_eq!(mounts, [Mount { root: "/".into(), point: point.into(), kind: "tmpfs".into(), options: "rw".into() }]);
        }
    }
}
