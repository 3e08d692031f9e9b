//! When the next snapshot is due. Nothing here reads the clock.

use std::str::FromStr;
use std::time::Duration;

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use crate::Error;

/// A clock that is set back by less has only been corrected.
pub(crate) const CORRECTION: SignedDuration = SignedDuration::from_mins(1);

#[derive(Clone, Debug)]
pub struct Schedule(Rule);

#[derive(Clone, Debug)]
enum Rule {
    Every(Duration),
    /// Without a zone, in the machine's.
    Cron(Box<Cron>, Option<TimeZone>),
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(given: &str) -> Result<Self, Error> {
        let refuse = |cause: &dyn std::fmt::Display| {
            let fix = "write five fields as in \"0 */12 * * *\", or @daily, or @every 6h";
            Error::Settings(format!("--etcd-snapshot-schedule-cron: {given:?} is not a schedule ({cause}); {fix}"))
        };
        // An environment file or a unit often leaves its quotes in.
        let text = given.trim().trim_matches(['"', '\'']);
        let zoned = text.strip_prefix("CRON_TZ=").or(text.strip_prefix("TZ=")).and_then(|rest| rest.split_once(' '));
        let (zone, text) = match zoned {
            Some((zone, rest)) => (Some(TimeZone::get(zone).map_err(|error| refuse(&error))?), rest.trim()),
            None => (None, text),
        };
        if let Some(period) = text.strip_prefix("@every ") {
            let period = coracle_config::parse_duration(period.trim()).map_err(|error| refuse(&error))?;
            let is_sane = (Duration::from_secs(1)..=Duration::from_hours(24 * 366)).contains(&period);
            return if is_sane { Ok(Self(Rule::Every(period))) } else { Err(refuse(&"use 1s to a year")) };
        }
        let parser = CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true);
        let cron = Box::new(parser.build().parse(text).map_err(|error| refuse(&error))?);
        // In a zone of its own, so that checking the settings loads no zone files.
        match Self(Rule::Cron(cron.clone(), Some(TimeZone::UTC))).after(Timestamp::UNIX_EPOCH) {
            Some(_) => Ok(Self(Rule::Cron(cron, zone))),
            None => Err(refuse(&"that day never comes")),
        }
    }
}

impl Schedule {
    pub(crate) fn after(&self, time: Timestamp) -> Option<Timestamp> {
        match &self.0 {
            Rule::Every(period) => time.checked_add(*period).ok(),
            Rule::Cron(cron, zone) => {
                let time = Timestamp::from_second(time.as_second()).ok()?;
                let local = jiff::ZonedDateTime::new(time, zone.clone().unwrap_or_else(TimeZone::system));
                cron.find_next_occurrence(&local, false).ok().map(|next| next.timestamp())
            }
        }
    }

    /// Zero if a time was missed, or if the clock has gone back and nothing can be told from `last`.
    pub(crate) fn wait(&self, last: Timestamp, now: Timestamp) -> Duration {
        if last.duration_since(now) > CORRECTION {
            return Duration::ZERO;
        }
        self.after(last).map_or(Duration::MAX, |due| due.duration_since(now).try_into().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn minutes(schedule: &str, last: &str, now: &str) -> u64 {
        let time = |text: &str| format!("2026-03-{text}:00Z").parse().unwrap();
        format!("TZ=UTC {schedule}").parse::<Schedule>().unwrap().wait(time(last), time(now)).as_secs() / 60
    }

    #[test]
    fn k3s_spellings_are_understood() {
        assert_eq!(minutes("0 */12 * * *", "01T00:00", "01T11:00"), 60);
        assert_eq!(minutes("0/15 * ? * MON-SUN", "01T00:00", "01T00:01"), 14);
        assert_eq!(minutes("@daily", "01T09:00", "01T23:30"), 30);
        assert_eq!(minutes("@every 1h30m", "01T09:00", "01T09:10"), 80);
    }

    #[test]
    fn a_missed_time_or_a_clock_set_back_makes_a_snapshot_due() {
        assert_eq!(minutes("0 3 * * *", "01T03:00", "05T09:00"), 0);
        assert_eq!(minutes("0 3 * * *", "20T03:00", "05T09:00"), 0);
        assert_eq!(minutes("0 3 * * *", "05T03:00", "05T02:59"), 24 * 60 + 1);
    }

    #[test]
    fn what_is_no_schedule_is_refused() {
        for given in ["daily", "* * * *", "0 0 0 * * *", "0 0 30 2 *", "@every 0s", "@every x", "TZ=No/Where @daily"] {
            assert!(given.parse::<Schedule>().unwrap_err().to_string().contains("five fields"), "{given}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 200, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn nothing_is_due_right_after_a_snapshot(
            text in "TZ=UTC ([0-9*]|[0-9]/[0-9]|[0-3]-[0-9]) ([0-9*]|\\*/[0-9]) [1-9*?] [1-9*] [0-7*]",
            second in 0..4_000_000_000_i64,
        ) {
            let now = Timestamp::new(second, 500).unwrap();
            prop_assert!(text.parse::<Schedule>().map_or(true, |schedule| !schedule.wait(now, now).is_zero()));
        }
    }
}
