//! `coracle certificate check`, in k3s's words, columns and field names.

use std::process::ExitCode;

use anyhow::Result;
use coracle_pki::{Certificate, Chain, Pair, clock};
use serde::Serialize;
use time::{Duration, OffsetDateTime};

use crate::commands::print;

const WARNING_DAYS: i64 = 120;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Table,
    Json,
    Yaml,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Row {
    filename: String,
    subject: String,
    issuer: String,
    usages: Vec<&'static str>,
    expiry_time: String,
    /// Nanoseconds, as Go writes a duration.
    residual_time: i64,
    status: &'static str,
    #[serde(skip)]
    expiry: OffsetDateTime,
}

/// A file that cannot be read is named, and fails the command. An expired certificate does not, as in k3s.
pub fn run(leaves: &[Pair], format: Format) -> Result<ExitCode> {
    let (now, mut rows, mut code) = (clock::now(), Vec::new(), ExitCode::SUCCESS);
    for Pair { certificate: path, .. } in leaves {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        match Chain::load(path) {
            Ok(chain) => rows.extend(chain.certificates().iter().map(|certificate| Row::new(&name, certificate, now))),
            Err(error) => {
                eprintln!("error: {error}, or run `coracle certificate rotate`");
                code = ExitCode::FAILURE;
            }
        }
    }
    print(render(&rows, format)?)?;
    Ok(code)
}

fn render(rows: &[Row], format: Format) -> Result<String> {
    Ok(match format {
        Format::Text => rows.iter().map(Row::sentence).collect(),
        Format::Table => {
            let head = ["FILENAME", "SUBJECT", "USAGES", "EXPIRES", "RESIDUAL TIME", "STATUS"];
            let lines = [head.map(String::from), head.map(|title| "-".repeat(title.len()))];
            format!("\n{}", super::table(lines.into_iter().chain(rows.iter().map(Row::cells))))
        }
        Format::Json => serde_json::json!({"Certificates": rows}).to_string() + "\n",
        Format::Yaml => {
            let rows: Vec<_> = rows.iter().map(Row::for_yaml).collect();
            serde_saphyr::to_string(&serde_json::json!({"certificates": rows}))?
        }
    })
}

impl Row {
    fn new(filename: &str, certificate: &Certificate, now: OffsetDateTime) -> Self {
        let (left, usages) = (certificate.not_after - now, certificate.usages());
        let (status, expiry) = match left {
            _ if now < certificate.not_before => ("NOT YET VALID", certificate.not_before),
            _ if left.is_negative() => ("EXPIRED", certificate.not_after),
            _ if left < Duration::days(WARNING_DAYS) => ("WARNING", certificate.not_after),
            _ => ("OK", certificate.not_after),
        };
        Self {
            filename: filename.to_owned(),
            subject: certificate.common_name.clone(),
            issuer: certificate.issuer_name(),
            usages: if usages.is_empty() { vec!["Unknown"] } else { usages },
            expiry_time: clock::format(expiry),
            residual_time: left.whole_seconds().saturating_mul(1_000_000_000),
            status,
            expiry,
        }
    }

    fn seconds_left(&self) -> i64 {
        self.residual_time / 1_000_000_000
    }

    fn sentence(&self) -> String {
        let verdict = match self.status {
            "NOT YET VALID" => "is not valid before".to_owned(),
            "EXPIRED" => "expired at".to_owned(),
            "WARNING" => format!("will expire within {WARNING_DAYS} days at"),
            _ => "is ok, expires at".to_owned(),
        };
        let (subject, usages) = (self.subject.replace(char::is_control, " "), self.usages.join(","));
        format!("{}: certificate {subject} ({usages}) {verdict} {}\n", self.filename, self.expiry_time)
    }

    fn cells(&self) -> [String; 6] {
        let (at, month) = (self.expiry, self.expiry.month().to_string());
        let expires = format!("{month:.3} {:02}, {} {:02}:{:02} UTC", at.day(), at.year(), at.hour(), at.minute());
        let left = roughly(self.seconds_left().abs());
        [self.filename.clone(), self.subject.clone(), self.usages.join(","), expires, left, self.status.to_owned()]
    }

    fn for_yaml(&self) -> serde_json::Value {
        let (sign, left) = (if self.residual_time < 0 { "-" } else { "" }, self.seconds_left().abs());
        serde_json::json!({
            "filename": self.filename, "subject": self.subject, "issuer": self.issuer, "usages": self.usages,
            "expirytime": self.expiry_time, "status": self.status,
            "residualtime": format!("{sign}{}h{}m{}s", left / 3600, left / 60 % 60, left % 60),
        })
    }
}

fn roughly(seconds: i64) -> String {
    const DAY: i64 = 86_400;
    let units =
        [(360 * DAY, "year"), (30 * DAY, "month"), (7 * DAY, "week"), (DAY, "day"), (3600, "hour"), (60, "minute")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, "second"));
    format!("{} {unit}{}", seconds / length, if seconds / length == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use coracle_pki::{Authority, Key};

    use super::*;

    #[test]
    fn each_stage_of_a_life_is_named_as_in_k3s() {
        let made = OffsetDateTime::from_unix_timestamp(1_700_000_000).unwrap();
        let authority = Authority::create("test", Key::generate().unwrap(), made).unwrap();
        let rows =
            [-1, 0, 3600, 3651].map(|days| Row::new("a.crt", authority.certificate(), made + Duration::days(days)));
        assert_eq!(rows.each_ref().map(|row| row.status), ["NOT YET VALID", "OK", "WARNING", "EXPIRED"]);
        let shown = |format| render(&rows, format).unwrap();
        assert!(
            shown(Format::Text)
                .starts_with("a.crt: certificate test-ca@1700000000 (CertSign) is not valid before 2023")
        );
        assert!(shown(Format::Table).contains("Nov 11, 2033 22:13 UTC   10 years"));
        assert!(shown(Format::Json).contains(r#""ResidualTime":-86400000000000"#));
        assert!(shown(Format::Yaml).contains("-24h0m0s"));
    }
}
