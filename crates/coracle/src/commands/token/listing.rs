//! Prints bootstrap tokens in k3s's columns and field names.

use anyhow::Result;
use comfy_table::{Table, presets};
use coracle_join::tokens::Listed;
use coracle_pki::clock;
use serde::Serialize;
use time::OffsetDateTime;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Yaml,
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Public<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    description: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<String>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    usages: &'a [String],
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    groups: &'a [String],
}

#[derive(Serialize)]
struct Public<'a> {
    id: &'a str,
}

pub fn render(tokens: &[Listed], format: Format, now: OffsetDateTime) -> Result<String> {
    let entries: Vec<Entry> = tokens.iter().map(entry).collect();
    Ok(match format {
        Format::Text => table(tokens, now),
        Format::Json => serde_json::to_string(&entries)? + "\n",
        Format::Yaml => serde_saphyr::to_string(&entries)?,
    })
}

fn entry(token: &Listed) -> Entry<'_> {
    let Listed { id, description, expires, usages, groups } = token;
    Entry { token: Public { id }, description, expires: expires.map(clock::format), usages, groups }
}

fn table(tokens: &[Listed], now: OffsetDateTime) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["TOKEN", "TTL", "EXPIRES", "USAGES", "DESCRIPTION", "EXTRA GROUPS"]);
    for token in tokens {
        table.add_row([
            token.id.clone(),
            token.expires.map_or("<forever>".to_owned(), |expires| time_left((expires - now).whole_seconds())),
            token.expires.map_or("<never>".to_owned(), clock::format),
            cell(&token.usages.join(",")),
            cell(&token.description),
            cell(&token.groups.join(",")),
        ]);
    }
    for column in table.column_iter_mut() {
        column.set_padding((0, 3));
    }
    table.trim_fmt() + "\n"
}

/// One line that cannot steer the terminal.
fn cell(text: &str) -> String {
    if text.is_empty() { "<none>".to_owned() } else { text.replace(char::is_control, " ") }
}

fn time_left(seconds: i64) -> String {
    let units = [(365 * 86400, 'y'), (86400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, 's'));
    if seconds < 0 { "<expired>".to_owned() } else { format!("{}{unit}", seconds / length) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_left_is_shown_in_its_largest_whole_unit() {
        let shown = [-5, 0, 59, 60, 86399, 86400, 400 * 86400].map(time_left);
        assert_eq!(shown, ["<expired>", "0s", "59s", "1m", "23h", "1d", "1y"]);
    }
}
