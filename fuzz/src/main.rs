//! libFuzzer, on the target that `CORACLE_FUZZ_TARGET` names.

#![no_main]

use std::sync::LazyLock;

use coracle_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("CORACLE_FUZZ_TARGET").unwrap_or_default();
    let found = TARGETS.iter().find(|(name, _)| *name == wanted);
    found.expect("CORACLE_FUZZ_TARGET must name a directory of fuzz/seeds").1
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| TARGET(bytes));
