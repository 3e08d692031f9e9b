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
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(["CREATED", "REVISION", "SIZE", "LOCATION"]);
    for Entry { location, size, header, .. } in entries {
        let size = indicatif::BinaryBytes(*size).to_string();
        table.add_row([format!("{:.0}", header.time), header.revision.to_string(), size, location.clone()]);
    }
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.trim_fmt() + "\n"
}
