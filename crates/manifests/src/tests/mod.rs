mod directory;
mod planning;
mod reading;
mod serving;

use proptest::prelude::ProptestConfig;
use proptest::test_runner::RngSeed;

fn quick() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() }
}
