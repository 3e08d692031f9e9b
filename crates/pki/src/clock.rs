//! Boards without a battery boot in 1970, and a CA made then would be expired once the time is set.

use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

pub fn now() -> OffsetDateTime {
    OffsetDateTime::now_utc()
}

pub fn build_day() -> OffsetDateTime {
    let seconds = env!("CORACLE_BUILD_DAY").parse().unwrap_or_default();
    OffsetDateTime::from_unix_timestamp(seconds).unwrap_or(OffsetDateTime::UNIX_EPOCH)
}

/// RFC 3339, to the second.
pub fn format(time: OffsetDateTime) -> String {
    time.replace_nanosecond(0).unwrap_or(time).format(&Rfc3339).unwrap_or_else(|_| time.to_string())
}

/// How long to sleep on the way to `time`. Timers do not follow a clock that is set or a machine
/// that was suspended, so the caller looks again at least every minute.
pub fn nap_until(time: OffsetDateTime) -> std::time::Duration {
    (time - now()).clamp(time::Duration::ZERO, time::Duration::MINUTE).unsigned_abs()
}
