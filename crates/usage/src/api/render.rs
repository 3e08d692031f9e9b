//! Figures as objects, lists and tables.

use serde_json::{Value, json};

use super::objects::Metadata;
use super::query::{Query, Resource, Rows};
use crate::GROUP_VERSION;
use crate::figures::Figure;

/// Clients count in thousandths in 64 bits, and add pods up. No node may make that overflow.
const MOST_BYTES: u64 = 1 << 46;
const MOST_NANOCORES: u64 = 100_000_000_000_000;

pub(super) struct Item<'a> {
    pub(super) metadata: &'a Metadata,
    /// A pod's containers, or the node itself.
    pub(super) parts: Vec<(&'a str, Figure)>,
}

impl Item<'_> {
    /// The sum, at the time of its oldest part.
    fn whole(&self) -> Figure {
        let figures = || self.parts.iter().map(|(_, figure)| figure);
        let (at, window) = figures().map(|figure| (figure.at, figure.window)).min().unwrap_or_default();
        let sum = |of: fn(&Figure) -> u64| figures().map(of).fold(0, u64::saturating_add);
        Figure { at, window, nanocores: sum(|figure| figure.nanocores), memory: sum(|figure| figure.memory) }
    }

    fn metadata(&self, now: i64) -> Value {
        let Metadata { name, namespace, labels } = self.metadata;
        let mut metadata = json!({"name": name, "creationTimestamp": time(now)});
        if !namespace.is_empty() {
            metadata["namespace"] = json!(namespace);
        }
        if !labels.is_empty() {
            metadata["labels"] = json!(labels);
        }
        metadata
    }

    fn object(&self, resource: Resource, now: i64) -> Value {
        let whole = self.whole();
        let usage = |figure: &Figure| json!({"cpu": cores(figure.nanocores), "memory": bytes(figure.memory)});
        let mut object = json!({
            "kind": resource.kind(), "apiVersion": GROUP_VERSION, "metadata": self.metadata(now),
            "timestamp": time(whole.at), "window": seconds(whole.window),
        });
        match resource {
            Resource::Nodes => object["usage"] = usage(&whole),
            Resource::Pods => {
                let containers = self.parts.iter().map(|(name, figure)| json!({"name": name, "usage": usage(figure)}));
                object["containers"] = containers.collect();
            }
        }
        object
    }

    fn row(&self, resource: Resource, rows: Rows, now: i64) -> Value {
        let object = match rows {
            Rows::Bare => Value::Null,
            Rows::Objects => self.object(resource, now),
            Rows::Metadata => {
                json!({"kind": "PartialObjectMetadata", "apiVersion": "meta.k8s.io/v1", "metadata": self.metadata(now)})
            }
        };
        let Figure { window, nanocores, memory, .. } = self.whole();
        json!({"cells": [self.metadata.name, cores(nanocores), bytes(memory), seconds(window)], "object": object})
    }
}

pub(super) fn answer(query: &Query, items: &[Item<'_>], now: i64) -> String {
    let resource = query.resource;
    if let Some(rows) = query.table {
        let columns = [("Name", "name"), ("cpu", "quantity"), ("memory", "quantity"), ("Window", "duration")];
        let columns = columns.map(|(name, format)| json!({"name": name, "type": "string", "format": format}));
        let head =
            json!({"kind": "Table", "apiVersion": "meta.k8s.io/v1", "metadata": {}, "columnDefinitions": columns});
        return with_list(&head, "rows", &mut items.iter().map(|item| item.row(resource, rows, now)));
    }
    if let (Some(_), [item]) = (&query.name, items) {
        return item.object(resource, now).to_string();
    }
    let head = json!({"kind": format!("{}List", resource.kind()), "apiVersion": GROUP_VERSION, "metadata": {}});
    with_list(&head, "items", &mut items.iter().map(|item| item.object(resource, now)))
}

/// Writes one item at a time, since a tree of them all would take many times the room of its text.
fn with_list(head: &Value, name: &str, items: &mut dyn Iterator<Item = Value>) -> String {
    let mut text = head.to_string();
    text.pop();
    text.extend([",\"", name, "\":["]);
    for (index, item) in items.enumerate() {
        text.extend([if index == 0 { "" } else { "," }, &item.to_string()]);
    }
    text + "]}"
}

fn cores(nanocores: u64) -> String {
    quantity(nanocores.min(MOST_NANOCORES), 1000, &["n", "u", "m", ""])
}

fn bytes(count: u64) -> String {
    quantity(count.min(MOST_BYTES), 1024, &["", "Ki", "Mi", "Gi", "Ti"])
}

/// In the largest unit that loses nothing.
fn quantity(mut count: u64, step: u64, units: &[&str]) -> String {
    if count == 0 {
        return "0".to_owned();
    }
    let mut unit = 0;
    while count.is_multiple_of(step) && unit + 1 < units.len() {
        (count, unit) = (count / step, unit + 1);
    }
    format!("{count}{}", units[unit])
}

fn seconds(milliseconds: i64) -> String {
    let text = format!("{}.{:03}", milliseconds / 1000, milliseconds % 1000);
    format!("{}s", text.trim_end_matches('0').trim_end_matches('.'))
}

fn time(milliseconds: i64) -> String {
    jiff::Timestamp::from_second(milliseconds / 1000).unwrap_or_default().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_written_as_kubernetes_does() {
        assert_eq!([0, 7, 1_500_000, 250_000_000, 2_000_000_000].map(cores), ["0", "7n", "1500u", "250m", "2"]);
        assert_eq!([1000, 4096, 3 << 20, u64::MAX].map(bytes), ["1000", "4Ki", "3Mi", "64Ti"]);
        assert_eq!([10_000, 12_050].map(seconds), ["10s", "12.05s"]);
    }

    #[test]
    fn a_pod_has_the_time_of_its_oldest_container_and_a_row_their_sum() {
        let metadata = Metadata { name: "web".into(), namespace: "shop".into(), ..Default::default() };
        let app = Figure { at: 1_700_000_009_900, window: 12_000, nanocores: 2_000_000, memory: 4096 };
        let item =
            || Item { metadata: &metadata, parts: vec![("app", app), ("log", Figure { at: app.at - 5000, ..app })] };
        let ask = |table| -> Value {
            let (labels, fields) = Default::default();
            let query = Query { resource: Resource::Pods, namespace: None, name: None, labels, fields, table };
            serde_json::from_str(&answer(&query, &[item(), item()], 0)).unwrap()
        };
        let pod = &ask(None)["items"][1];
        assert_eq!((&pod["timestamp"], &pod["window"]), (&json!("2023-11-14T22:13:24Z"), &json!("12s")));
        assert_eq!(pod["containers"][1], json!({"name": "log", "usage": {"cpu": "2m", "memory": "4Ki"}}));
        assert_eq!(ask(Some(Rows::Metadata))["rows"][0]["cells"], json!(["web", "4m", "8Ki", "12s"]));
    }
}
