//! Every limit, well above real use: the largest bundles of CRDs have some 5 MiB, 100,000 values and 50 levels.

pub(crate) const LARGEST_FILE: usize = 16 << 20;
pub(crate) const MOST_OBJECTS: usize = 2_000;
pub(crate) const MOST_VALUES: usize = 1_000_000;
pub(crate) const DEEPEST: usize = 120;
/// Of a list's kind or apiVersion. A group has up to 253 bytes, a version and a kind 63.
pub(crate) const LONGEST_TYPE: usize = 512;

pub(crate) const MOST_FILES: usize = 1_000;
/// Files of any name, and directories.
pub(crate) const MOST_ENTRIES: usize = 20_000;
pub(crate) const DEEPEST_DIRECTORY: usize = 16;
