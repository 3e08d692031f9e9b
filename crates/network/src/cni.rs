//! The CNI plugins and their configuration. The names are flannel's, as on a k3s node.

use std::fs;
use std::io;
use std::path::Path;

use coracle_host::fs::{context, remove, replace_symlink};
use ipnet::IpNet;
use serde_json::{Value, json};

use crate::{Error, Pods, user_file};

pub const CONFLIST: &str = "10-flannel.conflist";
pub const BRIDGE: &str = "cni0";
/// Our links lead through this one, which tells them from the user's own and moves them all at once.
const BUNDLED: &str = ".bundled";

/// What the user and other features add to the configuration.
#[derive(Clone, Debug, Default)]
pub struct CniOptions {
    users: Option<Value>,
    chained: Option<Value>,
}

impl CniOptions {
    /// `file` is `--flannel-cni-conf`, and `chained` a plugin to run right after the pod has its link.
    pub fn new(file: Option<&Path>, chained: Option<Value>) -> Result<Self, Error> {
        let read = |path| user_file::read("--flannel-cni-conf", path, |list| check(&list).map(|()| list));
        Ok(Self { users: file.map(read).transpose()?, chained })
    }

    /// Whether pods get their addresses from the node's ranges alone, and not from an IPAM of the user's.
    pub fn uses_node_ranges(&self) -> bool {
        let is_ours =
            |ipam: &Value| (ipam["type"].is_null() || ipam["type"] == "host-local") && ipam["subnet"].is_null();
        self.users.as_ref().is_none_or(|list| {
            let mut plugins = list["plugins"].as_array().into_iter().flatten();
            plugins.any(|plugin| plugin["type"] == "flannel" && is_ours(&plugin["ipam"]))
        })
    }

    pub(crate) fn conflist(&self, pods: &Pods, cluster_ranges: &[IpNet]) -> Value {
        let mut list = self.users.clone().unwrap_or_else(|| {
            json!({
                "cniVersion": "1.0.0",
                "name": "cbr0",
                "plugins": [
                    {"type": "flannel", "delegate": {"isDefaultGateway": true, "hairpinMode": true}},
                    {"type": "portmap", "capabilities": {"portMappings": true}},
                    {"type": "bandwidth", "capabilities": {"bandwidth": true}},
                ],
            })
        });
        let Some(plugins) = list["plugins"].as_array_mut() else { return list };
        for plugin in plugins.iter_mut() {
            if plugin["type"] == "flannel" {
                *plugin = delegate(plugin, pods, cluster_ranges);
            } else if plugin["type"] == "portmap" {
                // Before 1.6 the plugin has no choice of backend, and runs iptables.
                default(plugin, "backend", "nftables");
            }
        }
        if let Some(chained) = &self.chained {
            let bridge = plugins.iter().position(|plugin| plugin["type"] == "bridge");
            plugins.insert(bridge.unwrap_or(0) + 1, chained.clone());
        }
        list
    }
}

fn check(list: &Value) -> Result<(), String> {
    if let Some(key) = ["name", "cniVersion"].into_iter().find(|key| !list[key].is_string()) {
        return Err(format!("it needs a {key:?} in quotes"));
    }
    let plugins = list["plugins"].as_array().filter(|plugins| !plugins.is_empty());
    for plugin in plugins.ok_or("it needs a list of \"plugins\", as in a .conflist file")? {
        if plugin["type"].as_str().ok_or("each plugin needs a \"type\"")? != "flannel" {
            continue;
        }
        for (key, value) in plugin.as_object().into_iter().flatten().filter(|(key, _)| *key != "type") {
            match key.as_str() {
                "delegate" | "ipam" | "capabilities" if value.is_object() => {}
                "delegate" | "ipam" | "capabilities" => return Err(format!("flannel's {key:?} must be an object")),
                "name" => {}
                _ => {
                    return Err(format!(
                        "flannel's {key:?} is not supported, since its delegate runs directly; remove it"
                    ));
                }
            }
        }
        if !plugin["delegate"]["ipam"].is_null() {
            return Err("\"ipam\" belongs beside flannel's \"delegate\", not in it".to_owned());
        }
        if !(plugin["ipam"]["routes"].is_null() || plugin["ipam"]["routes"].is_array()) {
            return Err("flannel's \"routes\" must be a list".to_owned());
        }
    }
    Ok(())
}

/// What the `flannel` plugin, which we do not ship, would hand to its delegate.
fn delegate(flannel: &Value, pods: &Pods, cluster_ranges: &[IpNet]) -> Value {
    let object = |key: &str| flannel.get(key).cloned().unwrap_or_else(|| json!({}));
    let (mut plugin, mut ipam) = (object("delegate"), object("ipam"));
    default(&mut plugin, "type", "bridge");
    default(&mut plugin, "mtu", pods.mtu);
    default(&mut plugin, "ipMasq", false);
    if plugin["type"] == "bridge" {
        default(&mut plugin, "bridge", BRIDGE);
        default(&mut plugin, "isGateway", true);
    }
    if let Some(capabilities) = flannel.get("capabilities") {
        default(&mut plugin, "capabilities", capabilities.clone());
    }
    default(&mut ipam, "type", "host-local");
    ipam["ranges"] = pods.ranges.iter().map(|range| json!([{"subnet": range.trunc()}])).collect();
    if plugin["isDefaultGateway"] != true {
        let users = ipam["routes"].as_array().into_iter().flatten().cloned();
        ipam["routes"] = users.chain(cluster_ranges.iter().map(|range| json!({"dst": range.trunc()}))).collect();
    }
    plugin["ipam"] = ipam;
    plugin
}

fn default(object: &mut Value, key: &str, value: impl Into<Value>) {
    if object[key].is_null() {
        object[key] = value.into();
    }
}

/// The MTU that the configuration gives to pods on [`BRIDGE`].
pub fn bridge_mtu(list: &Value) -> Option<u32> {
    bridge(list)?["mtu"].as_u64()?.try_into().ok()
}

/// The plugin that puts pods on [`BRIDGE`], which is also its default.
pub fn bridge(list: &Value) -> Option<&Value> {
    let is_ours = |plugin: &&Value| plugin["type"] == "bridge" && plugin["bridge"].as_str().unwrap_or(BRIDGE) == BRIDGE;
    list["plugins"].as_array()?.iter().find(is_ours)
}

/// Links each plugin of `source` into `bin`, except where the user has put one of that name.
pub fn link_plugins(source: &Path, bin: &Path) -> io::Result<()> {
    let names = |dir: &Path| {
        let entries = fs::read_dir(dir).and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect());
        entries.map_err(|error| context("list", dir, error))
    };
    let plugins: Vec<_> = names(source)?;
    fs::create_dir_all(bin).map_err(|error| context("create", bin, error))?;
    let bundled = Path::new(BUNDLED);
    if !fs::read_link(bin.join(bundled)).is_ok_and(|target| target == source) {
        replace_symlink(source, &bin.join(bundled))?;
    }
    let existing = names(bin)?;
    // k3s links its own to one program, which goes when k3s does.
    let is_from_k3s = |name| fs::read_link(bin.join(name)).is_ok_and(|target| target.ends_with("bin/cni"));
    for name in plugins.iter().filter(|&name| !existing.contains(name) || is_from_k3s(name)) {
        replace_symlink(&bundled.join(name), &bin.join(name))?;
    }
    for name in existing.iter().filter(|name| !plugins.contains(name)) {
        if fs::read_link(bin.join(name)).is_ok_and(|target| target == bundled.join(name)) {
            remove(&bin.join(name))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn conflist(users: Option<&str>, chained: Option<Value>) -> Result<Value, Error> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, users.unwrap_or_default()).unwrap();
        let pods = Pods { ranges: crate::ranges("fd00:42::/64,10.42.0.0/24"), mtu: 1400 };
        Ok(CniOptions::new(users.map(|_| file.path()), chained)?.conflist(&pods, &crate::ranges("10.42.0.0/16")))
    }

    #[test]
    fn the_users_flannel_entry_becomes_its_delegate_and_the_chained_plugin_follows_it() {
        let users = "\u{feff}{\"name\": \"mine\", \"cniVersion\": \"1.0.0\",\r\n\"plugins\": [\
                     {\"type\": \"flannel\", \"delegate\": {\"mtu\": 1300}}, {\"type\": \"tuning\"}]}\r\n";
        let list = conflist(Some(users), Some(json!({"type": "policy"}))).unwrap();
        let plugins = list["plugins"].as_array().unwrap();
        assert_eq!(plugins.iter().map(|plugin| &plugin["type"]).collect::<Vec<_>>(), ["bridge", "policy", "tuning"]);
        assert_eq!(bridge_mtu(&list), Some(1300));
        assert_eq!(plugins[0]["ipam"]["routes"], json!([{"dst": "10.42.0.0/16"}]));
    }

    #[test]
    fn a_list_that_cannot_work_is_refused_with_its_cause() {
        let list = |plugin: &str| format!(r#"{{"name": "a", "cniVersion": "1.0.0", "plugins": [{plugin}]}}"#);
        for (users, cause) in [
            ("[]".to_owned(), "name"),
            (list(""), "plugins"),
            (list("1"), "type"),
            (list(r#"{"type": "flannel", "delegate": 1}"#), "delegate"),
            (list(r#"{"type": "flannel", "subnetFile": "/a"}"#), "subnetFile"),
            (list("{,"), "line 1"),
        ] {
            let error = conflist(Some(&users), None).unwrap_err().to_string();
            assert!(error.starts_with("--flannel-cni-conf") && error.contains(cause), "{error}");
        }
    }

    #[test]
    fn the_users_own_ipam_is_not_held_to_the_nodes_ranges() {
        let uses = |plugin| CniOptions { users: Some(json!({"plugins": [plugin]})), chained: None }.uses_node_ranges();
        assert!(CniOptions::default().uses_node_ranges() && uses(json!({"type": "flannel", "ipam": {"routes": []}})));
        assert!(!uses(json!({"type": "flannel", "ipam": {"type": "dhcp"}})));
        assert!(!uses(json!({"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.9.0.0/24"}})));
    }

    #[test]
    fn a_pod_gets_one_address_from_each_range() {
        let bridge = &conflist(None, None).unwrap()["plugins"][0];
        assert_eq!(bridge["ipam"]["ranges"], json!([[{"subnet": "fd00:42::/64"}], [{"subnet": "10.42.0.0/24"}]]));
        assert_eq!(bridge["mtu"], 1400);
    }

    #[test]
    fn an_upgrade_moves_our_plugins_and_keeps_the_users() {
        let root = tempfile::tempdir().unwrap();
        let fill = |dir: &str, names: &[&str]| {
            let path = root.path().join(dir);
            fs::create_dir_all(&path).unwrap();
            names.iter().for_each(|name| fs::write(path.join(name), dir).unwrap());
            path
        };
        let bin = fill("the user's", &["portmap", "multus"]);
        std::os::unix::fs::symlink(fill("k3s/bin", &["cni"]).join("cni"), bin.join("bridge")).unwrap();
        link_plugins(&fill("old", &["bridge", "portmap", "dropped"]), &bin).unwrap();
        link_plugins(&fill("new", &["bridge", "portmap"]), &bin).unwrap();

        let origins = ["bridge", "portmap", "multus"].map(|name| fs::read_to_string(bin.join(name)).unwrap());
        assert_eq!(origins, ["new", "the user's", "the user's"]);
        assert!(!bin.join("dropped").is_symlink());
    }
}
