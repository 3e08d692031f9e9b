//! The decisions, after any history of lists and answers.

use proptest::prelude::*;
use proptest::sample::subsequence;
use proptest::test_runner::RngSeed;

use super::servers;
use crate::choice::{Choice, Names, Verdicts};

const ALL: &[&str] = &["a", "b", "c", "d", "e"];

#[derive(Clone, Debug)]
struct Step {
    preferred: Vec<&'static str>,
    fallback: Vec<&'static str>,
    healthy: Vec<&'static str>,
    /// Those that have answered at the round's first judgement.
    quick: Vec<&'static str>,
    busy: Vec<&'static str>,
}

fn step() -> impl Strategy<Value = Step> {
    let some = |most| subsequence(ALL, 0..=most);
    (some(3), some(2), some(5), some(5), some(5)).prop_map(|(preferred, fallback, healthy, quick, busy)| Step {
        preferred,
        fallback,
        healthy,
        quick,
        busy,
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn it_ends_on_the_best_healthy_server_and_cuts_no_more_than_it_must(
        seed: u64,
        steps in prop::collection::vec(step(), 1..20),
    ) {
        let mut choice = Choice::new(fastrand::Rng::with_seed(seed));
        let (mut preferred, mut fallback) = (Vec::new(), Vec::new());
        for step in steps {
            choice.list(&servers(&step.preferred, &step.fallback));
            preferred = if step.preferred.is_empty() { preferred } else { step.preferred };
            fallback = if step.fallback.is_empty() { fallback } else { step.fallback };
            let order = choice.dial_order();
            prop_assert!(preferred.iter().chain(&fallback).all(|server| order.contains(&server.to_string())));
            prop_assert_eq!(order.len(), choice.known().len());
            let Some(before) = choice.current().cloned() else { continue };

            let healthy = |server: &str| step.healthy.contains(&server);
            let verdict = |server: String| (server.clone(), healthy(&server).then_some(()).ok_or("down".to_owned()));
            let all: Verdicts = choice.known().into_iter().map(verdict).collect();
            let mut early = all.clone();
            early.retain(|server, _| step.quick.contains(&server.as_str()));
            let busy: Names = step.busy.iter().map(ToString::to_string).collect();
            let mut closed = choice.judge(&early, &busy);
            closed.extend(choice.judge(&all, &busy));

            let now = choice.current().unwrap().as_str();
            let best = if preferred.iter().any(|server| healthy(server)) { &preferred } else { &fallback };
            let usable = |server: &str| best.contains(&server) && healthy(server);
            if best.iter().any(|server| usable(server)) {
                prop_assert!(usable(now));
                prop_assert!(now == before || !usable(&before));
                prop_assert_eq!(&choice.dial_order()[0], now);
                prop_assert_eq!(closed, busy.iter().filter(|server| !usable(server)).cloned().collect::<Names>());
            } else {
                prop_assert_eq!(now, &before);
                prop_assert!(!closed.contains(now) && (closed.is_empty() || healthy(now)));
            }
            prop_assert_eq!(choice.outage(&all).is_some(), !choice.known().iter().any(|server| healthy(server)));
        }
    }
}

#[test]
fn agents_spread_over_the_healthy_servers() {
    let verdicts = Verdicts::from([("a".into(), Ok(())), ("b".into(), Err(String::new())), ("c".into(), Ok(()))]);
    let takes_a = |seed: &u64| {
        let mut choice = Choice::new(fastrand::Rng::with_seed(*seed));
        choice.list(&servers(&["a", "b", "c"], &[]));
        choice.judge(&verdicts, &Names::new());
        choice.current().unwrap() == "a"
    };
    assert!((440..560).contains(&(0..1000).filter(takes_a).count()));
}
