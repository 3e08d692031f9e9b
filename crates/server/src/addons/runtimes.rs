//! A RuntimeClass for each runtime that a node finds by itself.

use anyhow::Result;
use coracle_addon::send;
use coracle_config::Packaged;
use coracle_watch::{MANAGED_BY, MANAGER, describe, has_code};
use http::Method;
use serde_json::{Value, json};

use super::{Context, Started};

const CLASSES: &str = "/apis/node.k8s.io/v1/runtimeclasses";
/// k3s's.
const NAMES: [&str; 10] =
    ["crun", "lunatic", "nvidia", "nvidia-experimental", "slight", "spin", "wasmedge", "wasmer", "wasmtime", "wws"];

pub(super) fn start(context: &Context<'_>, _: &mut Started) -> Result<()> {
    let (cluster, are_wanted) =
        (context.cluster.clone(), !context.settings.disabled.packaged.contains(&Packaged::Runtimes));
    context.cluster.supervisor.task("settling the RuntimeClasses", move || {
        let mut cluster = cluster.clone();
        async move {
            if cluster.ready.wait_for(|ready| *ready).await.is_err() {
                return Ok(());
            }
            settle(&cluster.admin, are_wanted).await.map_err(describe)
        }
    });
    Ok(())
}

/// A class that is there stays as it is, whoever made it.
async fn settle(client: &kube::Client, are_wanted: bool) -> Result<(), kube::Error> {
    let list = send(client, Method::GET, CLASSES, None).await?;
    for name in NAMES {
        let present = list["items"].as_array().into_iter().flatten().find(|class| class["metadata"]["name"] == name);
        let outcome = match present {
            None if are_wanted => {
                let metadata = json!({"name": name, "labels": {MANAGED_BY: MANAGER}});
                let class = json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": metadata, "handler": name});
                send(client, Method::POST, CLASSES, Some(&class)).await
            }
            Some(class) if !are_wanted && is_ours(&class["metadata"]) => {
                send(client, Method::DELETE, &format!("{CLASSES}/{name}"), None).await
            }
            _ => continue,
        };
        match outcome {
            // Another server was quicker.
            Err(error) if !has_code(&error, 409) && !has_code(&error, 404) => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

/// Made by Coracle, and written by nobody else since.
fn is_ours(metadata: &Value) -> bool {
    metadata["labels"][MANAGED_BY] == MANAGER && metadata["managedFields"].as_array().is_none_or(|all| all.len() <= 1)
}
