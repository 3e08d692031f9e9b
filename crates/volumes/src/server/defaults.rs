//! The class `local-path` and the ConfigMap. Like k3s, a server makes them only when it starts, which lets a user
//! replace them.

use std::path::Path;

use coracle_watch::{MANAGED_BY, MANAGER};
use serde_json::{Value, json};

use super::config::{self, text_for};
use super::objects::{Class, IS_DEFAULT, Kind, Object, PROVISIONER, Volume};
use super::write::{Write, get, list};

pub const CLASS: &str = "local-path";
/// On the class, while it is not the default only because another is.
const YIELDED: &str = "coracle.io/default-when-alone";
/// On the ConfigMap: the path that it was written for.
const WRITTEN_FOR: &str = "coracle.io/default-path";

fn default_marks(is_alone: bool) -> Value {
    json!({IS_DEFAULT: is_alone.then_some("true"), YIELDED: (!is_alone).then_some("true")})
}

/// Keeps our class the default while no other is, unless the user has said that it is not.
pub fn settle_default<'a>(classes: impl Iterator<Item = &'a Class> + Clone) -> Option<(&'a Class, Write)> {
    let own = classes.clone().find(|class| class.meta.name == CLASS && class.is_ours)?;
    let is_alone = !classes.filter(|class| class.meta.name != CLASS).any(Class::is_default);
    let marks = match (own.annotations.get(IS_DEFAULT).map(String::as_str), own.annotations.contains_key(YIELDED)) {
        (Some("true"), _) if !is_alone => default_marks(false),
        (None, true) if is_alone => default_marks(true),
        (Some(_), true) => json!({YIELDED: null}),
        _ => return None,
    };
    Some((own, Write::patch(&own.meta, json!({"metadata": {"annotations": marks}}))))
}

fn is_untouched(map: &Object) -> bool {
    let written = map.annotation(WRITTEN_FOR).map(|root| text_for(Path::new(root)));
    map.is_ours() && map.data.len() == 1 && map.data.get(config::KEY) == written.as_ref()
}

pub fn installation(classes: &[Class], map: Option<&Object>, root: &Path) -> Vec<Write> {
    let (mut writes, labels) = (Vec::new(), json!({MANAGED_BY: MANAGER}));
    if classes.iter().all(|class| class.meta.name != CLASS) {
        let mark = if classes.iter().any(Class::is_default) { YIELDED } else { IS_DEFAULT };
        let class = json!({
            "apiVersion": "storage.k8s.io/v1", "kind": "StorageClass",
            "metadata": {"name": CLASS, "labels": labels, "annotations": {"defaultVolumeType": "local", mark: "true"}},
            "provisioner": PROVISIONER, "volumeBindingMode": "WaitForFirstConsumer", "reclaimPolicy": "Delete",
        });
        writes.push(Write::create(Kind::Class, class));
    }
    let wanted = json!({
        "apiVersion": "v1", "kind": "ConfigMap",
        "metadata": {
            "namespace": config::NAMESPACE, "name": config::NAME,
            "labels": labels, "annotations": {WRITTEN_FOR: root.to_string_lossy()},
        },
        "data": {config::KEY: text_for(root)},
    });
    match map {
        None => writes.push(Write::create_by_name(Kind::ConfigMap, wanted)),
        Some(map) if is_untouched(map) && map.annotation(WRITTEN_FOR) != root.to_str() => {
            writes.push(Write::patch(&map.meta(Kind::ConfigMap), wanted));
        }
        Some(_) => {}
    }
    writes
}

/// Clears the way for another provisioner. It takes two rounds for a half-made volume.
pub fn withdrawal(classes: &[Class], map: Option<&Object>, volumes: &[Volume]) -> Vec<Write> {
    let class = classes.iter().filter(|class| class.meta.name == CLASS && class.is_ours);
    let map = map.filter(|map| is_untouched(map)).map(|map| Write::delete(&map.meta(Kind::ConfigMap)));
    let volumes = volumes.iter().filter(|volume| volume.is_held()).map(|volume| match volume {
        Volume { is_half_made: true, is_terminating: false, .. } => Write::delete(&volume.meta),
        _ => Write::let_go(volume),
    });
    class.map(|class| Write::delete(&class.meta)).chain(map).chain(volumes).collect()
}

async fn present(client: &kube::Client) -> kube::Result<(Vec<Class>, Option<Object>)> {
    let classes = list(client, Kind::Class).await?.into_iter().map(Class::of).collect();
    Ok((classes, get(client, &Kind::ConfigMap.path(Some(config::NAMESPACE), config::NAME)).await?))
}

pub async fn install(client: &kube::Client, root: &Path) -> kube::Result<()> {
    let (classes, map) = present(client).await?;
    for write in installation(&classes, map.as_ref(), root) {
        match write.send(client).await {
            // Another server was quicker.
            Err(error) if coracle_watch::has_code(&error, 409) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

pub async fn withdraw(client: &kube::Client) -> kube::Result<()> {
    // Not until nothing is left: a server that still has the part would put its finalizers back for ever.
    for _round in 0..2 {
        let (classes, map) = present(client).await?;
        let volumes: Vec<Volume> = list(client, Kind::Volume).await?.into_iter().map(Volume::of).collect();
        for write in withdrawal(&classes, map.as_ref(), &volumes) {
            write.send(client).await?;
        }
    }
    Ok(())
}
