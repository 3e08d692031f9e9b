//! The one back-off for every retry.

use std::time::Duration;

/// Delays that grow by half from `first` up to `longest`, each shortened by up to a quarter at
/// random, so that many nodes do not retry in step.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
    next: Duration,
}

impl Backoff {
    /// For something on this machine that is about to be ready and cannot notify.
    pub const LOCAL: Self = Self::new(Duration::from_millis(5), Duration::from_millis(50));
    /// For another machine or the API: never more than 5 s apart.
    pub const REMOTE: Self = Self::new(Duration::from_millis(50), Duration::from_secs(5));

    pub const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, next: first }
    }

    pub fn next_delay(&mut self) -> Duration {
        let delay = self.next.min(self.longest);
        self.next = delay.saturating_add(delay / 2);
        delay - (delay / 4).mul_f64(fastrand::f64())
    }

    pub async fn sleep(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn reset(&mut self) {
        self.next = self.first;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn delays_reach_the_limit_and_never_pass_it(first in 1..10_000u64, longest in 1..100_000u64) {
            let longest = Duration::from_millis(longest);
            let mut backoff = Backoff::new(Duration::from_millis(first), longest);
            let delays: Vec<_> = (0..50).map(|_| backoff.next_delay()).collect();
            prop_assert!(delays.iter().all(|delay| *delay <= longest));
            prop_assert!(delays[49] >= longest * 3 / 4);
            backoff.reset();
            prop_assert!(backoff.next_delay() <= Duration::from_millis(first));
        }
    }
}
