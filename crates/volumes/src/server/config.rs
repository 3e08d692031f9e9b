//! The ConfigMap `kube-system/local-path-config`, in the format of k3s's provisioner.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::objects::{Kind, Meta, Object};
use crate::job::is_plain;

pub const NAMESPACE: &str = "kube-system";
/// Where Rancher's provisioner, installed from its own manifest, has a ConfigMap of the same name.
pub const RANCHERS_NAMESPACE: &str = "local-path-storage";
pub const NAME: &str = "local-path-config";
pub const KEY: &str = "config.json";
const OTHER_NODES: &str = "DEFAULT_PATH_FOR_NON_LISTED_NODES";
const K3S_ROOT: &str = "/var/lib/rancher/k3s/storage";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    /// `None` if there is no ConfigMap.
    pub meta: Option<Meta>,
    /// The ConfigMap of Rancher's provisioner. While it exists, what Coracle did not make is left to that.
    pub ranchers: Option<Meta>,
    general: Placement,
    classes: BTreeMap<String, Placement>,
    /// Why no directory may be made.
    pub bars_making: Option<String>,
    /// Why none may be removed: a script might have saved the data first.
    pub bars_removing: Option<String>,
    /// What else cannot be honoured.
    remarks: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
struct Placement {
    nodes: BTreeMap<String, Vec<PathBuf>>,
    is_shared: bool,
}

const NOT_SHARED: &str =
    "sharedFileSystemPath is not supported; use nodePathMap, or a provisioner for that file system";

/// The `config.json` that puts every volume in `root`.
pub fn text_for(root: &Path) -> String {
    format!("{:#}\n", json!({"nodePathMap": [{"node": OTHER_NODES, "paths": [root.to_string_lossy()]}]}))
}

impl Config {
    /// What holds without the ConfigMap.
    pub fn only(root: &Path) -> Self {
        let nodes = BTreeMap::from([(OTHER_NODES.to_owned(), vec![root.to_owned()])]);
        Self { general: Placement { nodes, is_shared: false }, ..Self::default() }
    }

    pub fn of(object: Object) -> Self {
        let mut config = Self { meta: Some(object.meta(Kind::ConfigMap)), ..Self::default() };
        if let Err(mistake) = config.read(object.data.get(KEY)) {
            config.bars_making = Some(format!("{KEY} {mistake}"));
            config.bars_removing = config.bars_making.clone();
        }
        for (key, script) in &object.data {
            match key.as_str() {
                "setup" if !is_stock(script, STOCK_SETUP) => config.bars_making = Some(not_run("the script setup")),
                "teardown" if !is_stock(script, STOCK_TEARDOWN) => {
                    config.bars_removing = Some(not_run("the script teardown"));
                }
                // The helper pod does nothing but run those two.
                KEY | "setup" | "teardown" | "helperPod.yaml" => {}
                _ => config.remarks.push(format!("the key {key} has no effect; remove it")),
            }
        }
        config
    }

    /// Of a ConfigMap with this name in any namespace. Only our own is read.
    pub fn slim(object: Object) -> Self {
        match object.metadata.namespace.as_deref() {
            Some(NAMESPACE) => Self::of(object),
            _ => Self { meta: Some(object.meta(Kind::ConfigMap)), ..Self::default() },
        }
    }

    /// Whether a class or a volume is left to Rancher's provisioner.
    pub fn cedes(&self, is_ours: bool) -> bool {
        self.ranchers.is_some() && !is_ours
    }

    fn read(&mut self, text: Option<&String>) -> Result<(), String> {
        let text = text.ok_or("is missing; add it, or delete the ConfigMap")?.trim_start_matches('\u{feff}');
        let mut json: Value = serde_json::from_str(text).map_err(|error| format!("is not JSON: {error}"))?;
        let fields = json.as_object_mut().ok_or("must be an object with a nodePathMap")?;
        let mut take = |name: &str| fields.remove(name).filter(|value| !value.is_null() && value != "");
        self.bars_making = take("setupCommand").map(|_| not_run("setupCommand"));
        self.bars_removing = take("teardownCommand").map(|_| not_run("teardownCommand"));
        self.remarks.extend(take("cmdTimeoutSeconds").map(|_| "cmdTimeoutSeconds has no effect; remove it".into()));
        if let Some(classes) = take("storageClassConfigs") {
            for (class, placement) in classes.as_object().ok_or("needs an object as storageClassConfigs")? {
                self.classes.insert(class.clone(), Placement::read(placement)?);
            }
        }
        self.general = Placement::read(&json)?;
        Ok(())
    }

    fn placements(&self) -> impl Iterator<Item = &Placement> {
        self.classes.values().chain([&self.general])
    }

    /// Everything in it that is not honoured.
    pub fn complaints(&self) -> impl Iterator<Item = &str> {
        let shared = self.placements().any(|placement| placement.is_shared).then_some(NOT_SHARED);
        self.bars_making.iter().chain(&self.bars_removing).chain(&self.remarks).map(String::as_str).chain(shared)
    }

    pub fn lists(&self, root: &Path) -> bool {
        self.placements().flat_map(|placement| placement.nodes.values().flatten()).any(|path| path == root)
    }

    /// Where a class's new volumes may go on a node. Never empty.
    pub fn choices(&self, class: &str, node: &str) -> Result<&[PathBuf], String> {
        let placement = self.classes.get(class).unwrap_or(&self.general);
        let paths = placement.nodes.get(node).or(placement.nodes.get(OTHER_NODES)).filter(|paths| !paths.is_empty());
        match (&self.bars_making, paths) {
            (Some(cause), _) => Err(blame(cause)),
            _ if placement.is_shared => Err(blame(NOT_SHARED)),
            (None, Some(paths)) => Ok(paths),
            (None, None) => Err(blame(&format!("nodePathMap has no path for node {node}; add one"))),
        }
    }

    /// Every directory that counts as a storage directory on a node.
    pub fn roots(&self, node: &str, default: &Path) -> Vec<PathBuf> {
        let entries = self.placements().flat_map(|placement| [node, OTHER_NODES].map(|name| placement.nodes.get(name)));
        let listed = entries.flatten().flatten().map(PathBuf::as_path);
        listed.chain([default, Path::new(K3S_ROOT)]).map(Path::to_owned).collect::<BTreeSet<_>>().into_iter().collect()
    }
}

/// For an Event on another object.
pub fn blame(cause: &str) -> String {
    format!("ConfigMap {NAMESPACE}/{NAME}: {cause}")
}

fn not_run(what: &str) -> String {
    format!("{what} cannot be run, since there is no helper pod; remove it, or use --disable local-storage")
}

impl Placement {
    fn read(json: &Value) -> Result<Self, String> {
        only_fields(json, &["nodePathMap", "sharedFileSystemPath"])?;
        let mut nodes = BTreeMap::new();
        for entry in list(json, "nodePathMap")? {
            only_fields(entry, &["node", "paths"])?;
            let node = entry["node"].as_str().ok_or("has an entry without a node; name one")?;
            let path = |path: &Value| {
                let plain = path.as_str().map(Path::new).filter(|path| is_plain(path));
                plain
                    .map(|path| path.components().collect())
                    .ok_or(format!("has the path {path}; give a full path below /"))
            };
            let paths = list(entry, "paths")?.iter().map(path).collect::<Result<_, _>>()?;
            if nodes.insert(node.to_owned(), paths).is_some() {
                return Err(format!("lists node {node} twice; give it one entry"));
            }
        }
        let shared = &json["sharedFileSystemPath"];
        Ok(Self { nodes, is_shared: !shared.is_null() && shared != "" })
    }
}

fn only_fields(json: &Value, known: &[&str]) -> Result<(), String> {
    let fields = json.as_object().ok_or_else(|| format!("needs an object with {} in place of {json}", known[0]))?;
    let unknown = fields.keys().find(|name| !known.contains(&name.as_str()));
    unknown.map_or(Ok(()), |name| Err(format!("has the unknown field {name}; remove it")))
}

fn list<'a>(json: &'a Value, name: &str) -> Result<&'a [Value], String> {
    match &json[name] {
        Value::Null => Ok(&[]),
        Value::Array(items) => Ok(items),
        _ => Err(format!("needs a list as {name}")),
    }
}

const STOCK_SETUP: &[&str] = &["mkdir -m 0777 -p $VOL_DIR", "chmod 700 $VOL_DIR/..", "chmod 701 $VOL_DIR/.."];
const STOCK_TEARDOWN: &[&str] = &["rm -rf $VOL_DIR"];

/// Whether a script does only what the nodes do anyway, as the ones that k3s leaves behind.
fn is_stock(script: &str, commands: &[&str]) -> bool {
    let script = script.replace(['"', '{', '}'], "").replace("absolutePath", "VOL_DIR");
    // Old versions took the directory as an option.
    let reads_options = |line: &str| {
        line.starts_with("while getopts ")
            || line.strip_suffix("=$OPTARG").is_some_and(|name| !name.contains(' '))
            || ["do", "case $opt in", "p)", "s)", "m)", ";;", "esac", "done"].contains(&line)
    };
    let is_idle = |line: &str| line.is_empty() || line.starts_with('#') || line == "set -eu" || reads_options(line);
    let lines: Vec<&str> = script.lines().map(str::trim).filter(|line| !is_idle(line)).collect();
    lines.first() == commands.first() && lines.iter().all(|line| commands.contains(line))
}
