//! Booleans, numbers, durations and fixed choices, all read from text as it was written.

use std::net::IpAddr;
use std::time::Duration;

use super::Invalid;

/// Declares an enum with one fixed spelling for each variant.
macro_rules! choices {
    ($(#[$meta:meta])* pub enum $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)*
        }

        impl $name {
            pub const NAMES: &[&str] = &[$($text),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)*
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::value::Invalid;

            fn from_str(given: &str) -> Result<Self, Self::Err> {
                match given {
                    $($text => Ok(Self::$variant),)*
                    _ => Err($crate::value::not_one_of(given, Self::NAMES)),
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
pub(crate) use choices;

pub(crate) fn not_one_of(given: &str, names: &[&str]) -> Invalid {
    Invalid::new(given, format_args!("is not known; use one of {}", names.join(", ")))
}

/// Takes Go's spellings and YAML 1.1's, since k3s reads its file with one and its flags with the other.
pub fn parse_bool(given: &str) -> Result<bool, Invalid> {
    match given.to_ascii_lowercase().as_str() {
        "true" | "t" | "1" | "yes" | "y" | "on" => Ok(true),
        "false" | "f" | "0" | "no" | "n" | "off" => Ok(false),
        _ => Err(Invalid::new(given, "is not a boolean; write true or false")),
    }
}

pub(crate) fn parse_number(given: &str) -> Result<u32, Invalid> {
    given.parse().map_err(|_| Invalid::new(given, "is not a whole number; write digits only"))
}

pub(crate) fn parse_port(given: &str) -> Result<u16, Invalid> {
    let port = given.parse().ok().filter(|port| *port != 0);
    port.ok_or_else(|| Invalid::new(given, "is not a port; give a number from 1 to 65535"))
}

pub(crate) fn parse_address(given: &str) -> Result<IpAddr, Invalid> {
    let bare = given.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(given);
    let address = bare.parse::<IpAddr>().map(|address| address.to_canonical());
    address.map_err(|_| Invalid::new(given, "is not an IP address; write it like 192.0.2.10, with no port or prefix"))
}

/// Always octal: `644`, `0644` and `0o644` are one mode.
pub(crate) fn parse_mode(given: &str) -> Result<u32, Invalid> {
    let mode = u32::from_str_radix(given.strip_prefix("0o").unwrap_or(given), 8).ok().filter(|mode| *mode <= 0o777);
    mode.ok_or_else(|| Invalid::new(given, "is not a file mode; write it in octal, such as 0640"))
}

/// Reads a duration as Go writes it: `90s`, `1h30m`, `1.5h`. As in Go, the longest is about 292 years.
pub fn parse_duration(given: &str) -> Result<Duration, Invalid> {
    let nanos = if given == "0" { Some(0) } else { duration_nanos(given) };
    nanos.map(Duration::from_nanos).ok_or_else(|| {
        Invalid::new(
            given,
            "is not a duration; write it like 90s, 15m or 8760h (the largest unit is h, up to 2562047h)",
        )
    })
}

fn duration_nanos(text: &str) -> Option<u64> {
    const SECOND: u128 = 1_000_000_000;
    let numeric = |c: char| c.is_ascii_digit() || c == '.';
    let mut rest = text;
    let mut total = 0u128;
    loop {
        let (number, tail) = rest.split_at(rest.find(|c| !numeric(c))?);
        let (unit, tail) = tail.split_at(tail.find(numeric).unwrap_or(tail.len()));
        let unit = match unit {
            "ns" => 1,
            "us" | "µs" | "μs" => 1_000,
            "ms" => 1_000_000,
            "s" => SECOND,
            "m" => 60 * SECOND,
            "h" => 3600 * SECOND,
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        total = total.checked_add(digits.checked_mul(unit)? / scale)?;
        if tail.is_empty() {
            return i64::try_from(total).ok().map(i64::unsigned_abs);
        }
        rest = tail;
    }
}
