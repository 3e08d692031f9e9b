//! Prints snapshots.

use anyhow::Result;
use comfy_table::{Table, presets};
use coracle_backup::Entry;
use serde_json::{Value, json};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    #[value(alias = "text")]
    Table,
    Json,
    Yaml,
}

pub fn render(entries: &[Entry], format: Format) -> Result<String> {
    let objects: Vec<Value> = entries.iter().map(object).collect();
    Ok(match format {
        Format::Table => table(entries),
        Format::Json => serde_json::to_string(&objects)? + "\n",
        Format::Yaml => serde_saphyr::to_string(&objects)?,
    })
}

/// `list` is what [`file_list`](coracle_server::snapshots::file_list) makes, here or on another server.
pub fn render_as_k3s(list: &Value, format: Format) -> Result<String> {
    let row = |item: &Value| {
        let fields = ["/spec/snapshotName", "/spec/location", "/status/size", "/status/creationTime"];
        fields
            .map(|field| item.pointer(field).and_then(Value::as_str).unwrap_or_default().replace(char::is_control, ""))
    };
    let rows = list["items"].as_array().into_iter().flatten().map(row);
    Ok(match format {
        Format::Table => columns(["Name", "Location", "Size", "Created"], rows),
        Format::Json => serde_json::to_string(list)? + "\n",
        Format::Yaml => serde_saphyr::to_string(list)?,
    })
}

fn object(Entry { file_name, location, size, header }: &Entry) -> Value {
    json!({
        "name": file_name,
        "location": location,
        "sizeBytes": size,
        "created": format!("{:.0}", header.time),
        "revision": header.revision,
        "node": header.node,
        "coracle": header.coracle,
        "kubernetes": header.kubernetes,
    })
}

fn table(entries: &[Entry]) -> String {
    let row = |Entry { location, size, header, .. }: &Entry| {
        let size = indicatif::BinaryBytes(*size).to_string();
        [format!("{:.0}", header.time), header.revision.to_string(), size, location.clone()]
    };
    columns(["CREATED", "REVISION", "SIZE", "LOCATION"], entries.iter().map(row))
}

fn columns(header: [&str; 4], rows: impl Iterator<Item = [String; 4]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}
