//! What an unquoted word means in YAML 1.1, as kubectl reads it: no base 60, and a date stays text.

use serde_json::{Number, Value};

/// `None` for infinity and not-a-number, which JSON lacks.
pub(crate) fn resolve(word: &str) -> Option<Value> {
    Some(match word {
        "" | "~" | "null" | "Null" | "NULL" => Value::Null,
        "y" | "Y" | "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "n" | "N" | "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        ".nan" | ".NaN" | ".NAN" => return None,
        _ if matches!(unsigned(word), ".inf" | ".Inf" | ".INF") => return None,
        _ => number(word).map_or_else(|| word.into(), Value::Number),
    })
}

fn unsigned(word: &str) -> &str {
    word.strip_prefix(['+', '-']).unwrap_or(word)
}

fn number(word: &str) -> Option<Number> {
    if !word.starts_with(|first: char| first.is_ascii_digit() || "+-.".contains(first)) {
        return None;
    }
    let word = word.replace('_', "");
    integer(&word).or_else(|| float(&word))
}

fn integer(word: &str) -> Option<Number> {
    let (radix, digits) = match unsigned(word).as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned(word)[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned(word)[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned(word)[2..]),
        [b'0', ..] => (8, unsigned(word)),
        _ => (10, unsigned(word)),
    };
    let size = u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?;
    if word.starts_with('-') { 0i64.checked_sub_unsigned(size).map(Number::from) } else { Some(size.into()) }
}

fn float(word: &str) -> Option<Number> {
    /// Every whole number below this is exact.
    const EXACT: f64 = (1u64 << 53) as f64;
    let value: f64 = word.parse().ok()?;
    // `replicas: 2.0` reaches the API as 2.
    if value.fract() == 0.0 && value.abs() < EXACT { Some((value as i64).into()) } else { Number::from_f64(value) }
}
