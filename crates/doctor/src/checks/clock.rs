//! This machine's clock against the servers', by the date on their answers.

use coracle_config::ServerUrl;
use coracle_pki::clock;
use futures::future::join_all;
use time::format_description::well_known::Rfc2822;
use time::{Duration, OffsetDateTime};

use crate::examine::{Case, Notes, block_on};
use crate::{Id, cluster};

/// Leases between servers last 15 s.
const MOST_SKEW: Duration = Duration::seconds(5);
/// The date is cut to the second, and kept for up to another.
const COARSENESS: Duration = Duration::seconds(2);
const FIX: &str = "keep time with NTP on every node, as with `timedatectl set-ntp true`; certificates, tokens and \
                   leases depend on it";

pub(super) fn check(case: &Case, notes: &Notes) {
    if clock::now() < clock::build_day() {
        let evidence = format!("the clock reads {}, before this program was built", clock::format(clock::now()));
        notes.found(Id::ClockSkew.problem(evidence, FIX));
    }
    let servers = case.view().other_servers(case);
    let skews = block_on(join_all(servers.iter().map(measure)));
    for (server, skew) in servers.iter().zip(skews) {
        match skew {
            Err(cause) => notes.skipped(format!("{server} does not tell its time: {cause}")),
            Ok(skew) if skew.abs() <= MOST_SKEW => {}
            Ok(skew) => {
                let (seconds, way) =
                    (skew.whole_seconds().abs(), if skew.is_positive() { "ahead of" } else { "behind" });
                let evidence = format!("this clock is at least {seconds} s {way} that of {}", server.authority());
                notes.found(Id::ClockSkew.problem(evidence, FIX));
            }
        }
    }
}

/// Without verifying the server, since that is the first thing which a wrong clock breaks.
async fn measure(server: &ServerUrl) -> Result<Duration, String> {
    let client = cluster::anonymous_client(server)?;
    let asked = clock::now();
    let answer = cluster::get(&client, "/ping").await?;
    let date = answer.headers().get(http::header::DATE).and_then(|date| date.to_str().ok());
    let date = date.and_then(|date| OffsetDateTime::parse(date, &Rfc2822).ok()).ok_or("its answer has no date")?;
    Ok(least_skew(asked, clock::now(), date))
}

/// However slow the answer, it was dated between the question and its arrival.
fn least_skew(asked: OffsetDateTime, answered: OffsetDateTime, date: OffsetDateTime) -> Duration {
    (asked - date - COARSENESS).max(Duration::ZERO) + (answered - date).min(Duration::ZERO)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_answer_is_no_skew() {
        let date = OffsetDateTime::parse("Fri, 25 Dec 2026 22:09:14 GMT", &Rfc2822).unwrap();
        let skew = |asked, answered| {
            least_skew(date + Duration::seconds(asked), date + Duration::seconds(answered), date).whole_seconds()
        };
        assert_eq!([skew(-30, 30), skew(1, 40), skew(62, 63), skew(-61, -60)], [0, 0, 60, -60]);
    }
}
