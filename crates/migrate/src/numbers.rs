//! What k3s makes of an unquoted value in its settings file: it reads YAML 1.1, and prints the result as Go does.

/// `None` if `plain` stays as it is written.
pub fn misread(plain: &str) -> Option<String> {
    let cased = |words: &[&str]| {
        let title = |word: &str| word[..1].to_uppercase() + &word[1..];
        words.iter().any(|word| plain == *word || plain == word.to_uppercase() || plain == title(word))
    };
    let digits = plain.replace('_', "");
    let read = match plain {
        _ if cased(&["y", "yes", "on", "true"]) => "true".into(),
        _ if cased(&["n", "no", "off", "false"]) => "false".into(),
        ".nan" | ".NaN" | ".NAN" => "NaN".into(),
        ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => "+Inf".into(),
        "-.inf" | "-.Inf" | "-.INF" => "-Inf".into(),
        _ if plain.starts_with('.') => float(plain)?,
        _ if plain.starts_with(|c: char| c.is_ascii_digit() || "+-".contains(c)) => {
            integer(&digits).or_else(|| float(&digits))?
        }
        _ => return None,
    };
    (read != plain).then_some(read)
}

fn integer(text: &str) -> Option<String> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text).to_ascii_lowercase();
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x', ..] => (16, &unsigned[2..]),
        [b'0', b'o', ..] => (8, &unsigned[2..]),
        [b'0', b'b', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, &unsigned[..]),
        _ => (10, &unsigned[..]),
    };
    let size = i128::from(u64::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))?);
    let value = if text.starts_with('-') { -size } else { size };
    (i64::try_from(value).is_ok() || !text.starts_with(['+', '-'])).then(|| value.to_string())
}

fn float(text: &str) -> Option<String> {
    let value = text.parse::<f64>().ok().filter(|value| value.is_finite())?;
    let scientific = format!("{value:e}");
    let (digits, exponent) = scientific.split_once('e')?;
    let exponent: i32 = exponent.parse().ok()?;
    Some(if (-4..6).contains(&exponent) { value.to_string() } else { format!("{digits}e{exponent:+03}") })
}

/// Whether this line of a settings file has `value` with no quotes or tag.
pub fn is_plain(line: &str, value: &str) -> bool {
    let before = line.split(" #").next().unwrap_or(line).trim_end().strip_suffix(value);
    before.is_some_and(|before| before.trim_end().ends_with([':', '-']))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn numbers_and_switches_come_back_in_gos_spelling() {
        let cases = [
            ("0123", "83"),
            ("0189", "189"),
            ("01234589", "1.234589e+06"),
            ("1e3", "1000"),
            ("12e34", "1.2e+35"),
            ("0x1f", "31"),
            ("0b11", "3"),
            ("1_000", "1000"),
            ("+7", "7"),
            ("1.10", "1.1"),
            (".00001", "1e-05"),
            ("123456789012345678901234567890", "1.2345678901234568e+29"),
            ("Yes", "true"),
            ("OFF", "false"),
            ("n", "false"),
        ];
        for (written, read) in cases {
            assert_eq!(misread(written).as_deref(), Some(read), "{written}");
        }
        for same in ["", "0", "12345", "18446744073709551615", "1e999", "12ab", "0x", "yEs", "-inf", "1.2.3", "true"] {
            assert_eq!(misread(same), None, "{same}");
        }
    }

    #[test]
    fn quotes_and_tags_keep_a_value_as_it_is() {
        assert!(is_plain("token: 0123  # pin\r", "0123"));
        assert!(!is_plain("token: '0123'", "0123") && !is_plain("token: !!str 0123", "0123"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_leading_zero_means_octal(number in 1..u64::MAX) {
            prop_assert_eq!(misread(&format!("0{number:o}")), Some(number.to_string()));
            prop_assert_eq!(misread(&number.to_string()), None);
        }

        #[test]
        fn no_text_causes_a_panic(text in "[-+0-9xobeE._é]{0,12}") {
            misread(&text);
        }
    }
}
