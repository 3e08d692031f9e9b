//! From a claim to its new volume, or to the reason why it gets none.

use std::path::{Path, PathBuf};

use coracle_watch::{MANAGED_BY, MANAGER};
use serde_json::{Value, json};

use super::config::{Config, blame};
use super::objects::{Claim, Class, FINALIZER, HOSTNAME, MADE_FOR, PROVISIONED_BY, PROVISIONER, VOLUME_NODE};

const NAME_BYTES: usize = 255;
const PATTERN_BYTES: usize = 1024;
const UNSAFE_PATTERN: &str = "allowUnsafePathPattern";

/// What no node could give this claim.
pub fn check(claim: &Claim, class: &Class) -> Result<(), String> {
    let (spec, name) = (&claim.spec, &class.meta.name);
    let mut modes = spec["accessModes"].as_array().into_iter().flatten().filter_map(Value::as_str);
    if let Some(mode) = modes.find(|mode| !matches!(*mode, "ReadWriteOnce" | "ReadWriteOncePod")) {
        return Err(format!("a local volume is on one node, so it cannot be {mode}; ask for ReadWriteOnce"));
    }
    if spec["volumeMode"] == "Block" {
        return Err("a local volume is a directory, so its volumeMode cannot be Block; ask for Filesystem".into());
    }
    let fields = ["selector", "dataSource", "dataSourceRef", "volumeAttributesClassName"];
    if let Some(field) = fields.into_iter().find(|field| !spec[field].is_null() && spec[field] != "") {
        return Err(format!("a new local volume cannot honour the claim's {field}; make the claim without it"));
    }
    let is_known = |parameter: &&String| ["nodePath", "pathPattern", UNSAFE_PATTERN].contains(&parameter.as_str());
    if let Some(parameter) = class.parameters.keys().find(|parameter| !is_known(parameter)) {
        return Err(format!("the parameter {parameter} is not supported; make class {name} without it"));
    }
    if class.has_mount_options {
        return Err(format!("mountOptions are not supported; make class {name} without them"));
    }
    if class.binds_at_once && claim.node.is_none() {
        return Err(format!(
            "class {name} has the volumeBindingMode Immediate, which names no node; make it with WaitForFirstConsumer"
        ));
    }
    Ok(())
}

/// The volume as it is first created: no claim can take it, since none can have the name that it is reserved for.
pub fn volume(claim: &Claim, class: &Class, config: &Config, node: &str, hostname: &str) -> Result<Value, String> {
    let path = root(claim, class, config, node)?.join(directory(claim, class)?);
    let (path, reference) = (path.to_string_lossy(), claim.reference());
    let mut spec = json!({
        "storageClassName": class.meta.name,
        "persistentVolumeReclaimPolicy": if class.retains { "Retain" } else { "Delete" },
        "accessModes": claim.spec["accessModes"],
        "volumeMode": "Filesystem",
        "capacity": {"storage": claim.spec["resources"]["requests"]["storage"]},
        "claimRef": {"namespace": reference.namespace, "name": format!("{} (being made)", reference.name)},
        // The scheduler matches a volume against a node's labels, and not its name.
        "nodeAffinity": {"required": {"nodeSelectorTerms": [
            {"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": [hostname]}]},
        ]}},
    });
    let kind = claim.volume_type.as_ref().or(class.annotations.get("defaultVolumeType"));
    match kind.map_or("hostPath", String::as_str) {
        kind if kind.eq_ignore_ascii_case("local") => spec["local"] = json!({"path": path}),
        // With DirectoryOrCreate a disk that is not mounted would look like an empty volume.
        kind if kind.eq_ignore_ascii_case("hostPath") => spec["hostPath"] = json!({"path": path, "type": "Directory"}),
        kind => return Err(format!("the volumeType or defaultVolumeType is {kind:?}; give local or hostPath")),
    }
    let annotations = json!({PROVISIONED_BY: PROVISIONER, VOLUME_NODE: node, MADE_FOR: json!(reference).to_string()});
    let metadata = json!({
        "name": claim.volume_name(), "labels": {MANAGED_BY: MANAGER}, "annotations": annotations, "finalizers": [FINALIZER],
    });
    Ok(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec}))
}

fn root<'a>(claim: &Claim, class: &Class, config: &'a Config, node: &str) -> Result<&'a PathBuf, String> {
    let choices = config.choices(&class.meta.name, node)?;
    match class.parameters.get("nodePath") {
        Some(wanted) => choices.iter().find(|path| *path == Path::new(wanted)).ok_or_else(|| {
            blame(&format!("nodePathMap does not list the class's nodePath {wanted} for node {node}; add it"))
        }),
        // The same on every try, so that a claim finds its directory again after a snapshot is restored.
        None => Ok(&choices[claim.meta.uid.bytes().map(usize::from).sum::<usize>() % choices.len()]),
    }
}

/// Relative to the storage directory.
fn directory(claim: &Claim, class: &Class) -> Result<PathBuf, String> {
    let (volume, reference) = (claim.volume_name(), claim.reference());
    let Some(pattern) = class.parameters.get("pathPattern") else {
        let name = format!("{volume}_{}_{}", reference.namespace, reference.name);
        return Ok(name[..name.floor_char_boundary(NAME_BYTES)].into());
    };
    let refuse = |cause: &str| format!("the pathPattern of class {} {cause}", class.meta.name);
    let fields = [(".PVName", &volume), (".PVC.Namespace", &reference.namespace), (".PVC.Name", &reference.name)];
    let mut pieces = pattern.split("{{");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (action, rest) = piece.split_once("}}").ok_or_else(|| refuse("lacks a }}"))?;
        let name = action.trim().replace(".ObjectMeta.", ".");
        let (_, value) = fields.iter().find(|(field, _)| *field == name).ok_or_else(|| {
            refuse(&format!("has {{{{{action}}}}}; only .PVName, .PVC.Namespace and .PVC.Name are supported"))
        })?;
        text.extend([value.as_str(), rest]);
    }
    let is_name = |name: &str| !matches!(name, "" | "." | "..") && name.len() <= NAME_BYTES && !name.contains('\0');
    if text.len() > PATTERN_BYTES || !text.trim_end_matches('/').split('/').all(is_name) {
        return Err(refuse("must give a relative path without . or .., of at most 1024 bytes and 255 a name"));
    }
    let path: PathBuf = Path::new(&text).components().collect();
    let allows_any = [&class.parameters, &class.annotations]
        .iter()
        .any(|settings| settings.get(UNSAFE_PATTERN).is_some_and(|value| value == "true"));
    if text.contains(&volume) {
        Ok(path)
    } else if !class.retains {
        Err(refuse(
            "lacks {{ .PVName }}, so deleting one volume could delete a later one's data; add it, or use Retain",
        ))
    } else if allows_any || path.starts_with(Path::new(&reference.namespace).join(&reference.name)) {
        Ok(path)
    } else {
        Err(refuse(
            "could give two claims one directory; add {{ .PVName }}, or start it with \
             {{ .PVC.Namespace }}/{{ .PVC.Name }}, or set allowUnsafePathPattern",
        ))
    }
}
