//! Turns one node's counters into rates.
//!
//! A kubelet renews its counters only every 10 to 20 seconds. Until two are known, the rate that the kubelet has worked
//! out for itself stands in. All times are the node's, in Unix milliseconds.

use std::collections::BTreeMap;

/// Over less, a rate is mostly noise.
const SHORTEST_WINDOW: i64 = 5_000;
/// Over more, it is not the present.
const LONGEST_WINDOW: i64 = 90_000;
/// Up to this age a container is measured from its start.
const YOUNG: i64 = 30_000;
/// The period at which a kubelet means to sample; its summary does not say.
const KUBELETS_WINDOW: i64 = 10_000;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Series {
    /// `NAMESPACE/NAME`.
    pod: String,
    container: String,
}

impl Series {
    pub(crate) const NODE: Self = Self { pod: String::new(), container: String::new() };

    pub(crate) fn of(namespace: &str, pod: &str, container: &str) -> Self {
        Self { pod: format!("{namespace}/{pod}"), container: container.to_owned() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Sample {
    pub(crate) at: i64,
    pub(crate) cpu_seconds: f64,
    pub(crate) memory: u64,
    pub(crate) started: Option<i64>,
}

/// `None` for a container that runs, but whose sample is not whole.
pub(crate) type Samples = BTreeMap<Series, Option<Sample>>;
/// In nanocores.
pub(crate) type Rates = BTreeMap<Series, u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Figure {
    pub(crate) at: i64,
    pub(crate) window: i64,
    pub(crate) nanocores: u64,
    pub(crate) memory: u64,
}

#[derive(Clone, Copy)]
struct Track {
    /// What `last` is measured against.
    base: Sample,
    last: Sample,
    kubelets_rate: Option<u64>,
}

#[derive(Default)]
pub(crate) struct Figures(BTreeMap<Series, Option<Track>>);

impl Track {
    fn next(old: Option<Self>, last: Sample) -> Self {
        let is_same_run = |old: &Self| {
            old.last.started == last.started && old.last.at <= last.at && old.last.cpu_seconds <= last.cpu_seconds
        };
        let birth = last.started.filter(|at| last.at - at <= YOUNG).map(|at| Sample { at, cpu_seconds: 0.0, ..last });
        let earlier = old.filter(is_same_run).into_iter().flat_map(|old| [old.last, old.base]).chain(birth);
        let mut usable = earlier.filter(|base| (0..=LONGEST_WINDOW).contains(&(last.at - base.at)));
        let base = usable.clone().find(|base| last.at - base.at >= SHORTEST_WINDOW).or(usable.next_back());
        Self { base: base.unwrap_or(last), last, kubelets_rate: None }
    }

    fn measured(&self) -> Option<(i64, u64)> {
        let window = self.last.at - self.base.at;
        let nanocores = (self.last.cpu_seconds - self.base.cpu_seconds) * 1e12 / window as f64;
        (window >= SHORTEST_WINDOW).then_some((window, nanocores.round() as u64))
    }

    /// The kubelet knows no more about a container that has only just started.
    fn needs_rate(&self) -> bool {
        self.measured().is_none() && self.last.started.is_none_or(|at| self.last.at - at > YOUNG)
    }

    fn figure(&self) -> Option<Figure> {
        let (window, nanocores) = self.measured().or(self.kubelets_rate.map(|rate| (KUBELETS_WINDOW, rate)))?;
        Some(Figure { at: self.last.at, window, nanocores, memory: self.last.memory })
    }
}

impl Figures {
    pub(crate) fn next(&self, samples: Samples) -> Self {
        let follow = |(series, sample): (Series, Option<Sample>)| {
            let track = sample.map(|sample| Track::next(self.0.get(&series).copied().flatten(), sample));
            (series, track)
        };
        Self(samples.into_iter().map(follow).collect())
    }

    /// Those for which the kubelet's own rate would help, in order.
    pub(crate) fn lacking(&self) -> Vec<Series> {
        let lacking = self.0.iter().filter(|(_, track)| track.is_some_and(|track| track.needs_rate()));
        lacking.map(|(series, _)| series.clone()).collect()
    }

    pub(crate) fn fill(&mut self, rates: Rates) {
        for (series, rate) in rates {
            if let Some(Some(track)) = self.0.get_mut(&series) {
                track.kubelets_rate = Some(rate);
            }
        }
    }

    pub(crate) fn node(&self) -> Option<Figure> {
        self.0.get(&Series::NODE)?.as_ref()?.figure()
    }

    /// All of a pod's running containers or none: a part would be taken for the whole.
    pub(crate) fn pod<'a>(
        &self,
        namespace: &str,
        name: &str,
        containers: impl Iterator<Item = &'a str>,
    ) -> Option<Vec<(&'a str, Figure)>> {
        let running = containers.filter_map(|own| Some((own, self.0.get(&Series::of(namespace, name, own))?)));
        let all: Option<Vec<_>> = running.map(|(own, track)| Some((own, track.as_ref()?.figure()?))).collect();
        all.filter(|all| !all.is_empty())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn series() -> Series {
        Series::of("shop", "web", "app")
    }

    /// Each sample is its second, its counter, and the second at which its container started.
    fn after(samples: &[(i64, f64, i64)]) -> Figures {
        samples.iter().fold(Figures::default(), |figures, &(at, cpu_seconds, started)| {
            let sample = Sample { at: at * 1000, cpu_seconds, memory: 1, started: Some(started * 1000) };
            figures.next(Samples::from([(series(), Some(sample))]))
        })
    }

    /// The window in seconds, and millicores.
    fn rate(figures: &Figures) -> Option<(i64, u64)> {
        let figure = figures.pod("shop", "web", ["app", "finished"].into_iter())?[0].1;
        Some((figure.window / 1000, figure.nanocores / 1_000_000))
    }

    #[test]
    fn the_kubelets_rate_stands_in_until_there_are_two_samples() {
        let mut first = after(&[(100, 7.0, 0), (100, 7.0, 0)]);
        assert_eq!((rate(&first), first.lacking()), (None, vec![series()]));
        first.fill(Rates::from([(series(), 250_000_000)]));
        assert_eq!(rate(&first), Some((10, 250)));
        let second = after(&[(100, 7.0, 0), (112, 13.0, 0), (112, 13.0, 0)]);
        assert_eq!((rate(&second), second.lacking()), (Some((12, 500)), vec![]));
    }

    #[test]
    fn a_new_or_restarted_container_is_measured_from_its_start() {
        assert_eq!(rate(&after(&[(100, 7.0, 0), (120, 9.0, 110)])), Some((10, 900)));
        let newborn = after(&[(101, 0.1, 100)]);
        assert_eq!((rate(&newborn), newborn.lacking()), (None, vec![]));
    }

    #[test]
    fn a_long_pause_or_a_step_back_starts_afresh() {
        for second in [(1000, 9.0, 0), (90, 9.0, 0), (115, 1.0, 0)] {
            assert_eq!(after(&[(100, 7.0, 0), second]).lacking(), [series()]);
        }
    }

    #[test]
    fn a_pod_is_reported_whole_or_not_at_all() {
        let mut figures = after(&[(10, 1.0, 0)]);
        assert!(rate(&figures).is_some());
        figures.0.insert(Series::of("shop", "web", "finished"), None);
        assert_eq!(rate(&figures), None);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_steady_load_is_measured_right_however_it_is_sampled(
            quarters in 0..64_u32,
            gaps in prop::collection::vec(0..40_i64, 1..30),
        ) {
            let times = gaps.iter().scan(1000, |at, gap| { *at += gap; Some(*at) });
            let samples: Vec<_> = times.map(|at| (at, at as f64 * f64::from(quarters) / 4.0, 0)).collect();
            let found = rate(&after(&samples));
            prop_assert!(found.is_some() || gaps.len() == 1 || gaps[gaps.len() - 1] < 5);
            if let Some((window, millicores)) = found {
                prop_assert!((5..=90).contains(&window));
                prop_assert_eq!(millicores, u64::from(quarters) * 250);
            }
        }
    }
}
