//! What a runtime tells of itself.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use coracle_config::Layout;
use prost::Message;
use serde_json::Value;

use crate::containerd::client::Client;
use crate::error::Error;
use crate::files;

#[derive(Clone, PartialEq, Message)]
struct StatusRequest {
    #[prost(bool, tag = "1")]
    verbose: bool,
}

#[derive(Clone, PartialEq, Message)]
struct StatusReply {
    #[prost(message, optional, tag = "1")]
    status: Option<Status>,
    #[prost(btree_map = "string, string", tag = "2")]
    info: BTreeMap<String, String>,
}

#[derive(Clone, PartialEq, Message)]
struct Status {
    #[prost(message, repeated, tag = "1")]
    conditions: Vec<Condition>,
}

#[derive(Clone, PartialEq, Message)]
struct Condition {
    #[prost(string, tag = "1")]
    kind: String,
    #[prost(bool, tag = "2")]
    holds: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Description {
    /// containerd 1.7 tells it only here. Newer runtimes tell the kubelet, which then goes by their word.
    pub systemd_cgroups: Option<bool>,
    /// Where it looks for a CNI configuration, and for plugins. Only containerd tells.
    cni: Option<(PathBuf, Vec<PathBuf>)>,
    has_network: bool,
}

impl Description {
    pub(super) async fn ask(client: &mut Client) -> Result<Self, Error> {
        let reply: StatusReply =
            client.call("/runtime.v1.RuntimeService/Status", StatusRequest { verbose: true }).await?;
        let conditions = reply.status.unwrap_or_default().conditions;
        let config = reply.info.get("config").and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
        Ok(Self::of(&config, conditions.iter().any(|it| it.kind == "NetworkReady" && it.holds)))
    }

    fn of(config: &Value, has_network: bool) -> Self {
        let (containerd, cni) = (&config["containerd"], &config["cni"]);
        let handler = containerd["defaultRuntimeName"].as_str().and_then(|name| containerd["runtimes"].get(name));
        let bins = cni["binDirs"].as_array().into_iter().flatten().chain([&cni["binDir"]]).filter_map(Value::as_str);
        let bins = bins.filter(|dir| !dir.is_empty()).map(PathBuf::from).collect();
        Self {
            systemd_cgroups: handler
                .map(|it| it["options"]["SystemdCgroup"] == true || config["systemdCgroup"] == true),
            cni: cni["confDir"].as_str().map(|dir| (dir.into(), bins)),
            has_network,
        }
    }

    /// `None` until our CNI configuration is written. Then whether the runtime uses it, or else the fix.
    pub fn network_verdict(&self, layout: &Layout) -> Option<Result<(), String>> {
        let ours = first_network(&layout.agent_etc_cni())?;
        let fault = match &self.cni {
            Some((dir, _)) if first_network(dir).as_ref() != Some(&ours) => {
                format!("takes its CNI configuration from {}", dir.display())
            }
            Some((_, bins)) => {
                let plugins = ours["plugins"].as_array().into_iter().flatten().filter_map(|it| it["type"].as_str());
                match plugins.chain(["loopback"]).find(|name| !bins.iter().any(|dir| dir.join(name).exists())) {
                    Some(name) => format!("does not find the CNI plugin {name}"),
                    None => return Some(Ok(())),
                }
            }
            None if self.has_network => return Some(Ok(())),
            None => "has no pod network".to_owned(),
        };
        Some(Err(format!(
            "the container runtime {fault}; set its CNI conf_dir to {} and its bin_dir to {}, and restart it",
            layout.agent_etc_cni().display(),
            layout.cni_bin().display()
        )))
    }
}

/// A runtime uses the first by name.
fn first_network(dir: &Path) -> Option<Value> {
    let is_network =
        |path: &&PathBuf| path.extension().is_some_and(|it| it == "conf" || it == "conflist" || it == "json");
    serde_json::from_slice(&fs::read(files::list(dir).ok()?.iter().find(is_network)?).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::testing::write;

    #[test]
    fn the_cgroup_driver_is_that_of_the_default_handler() {
        let runtimes = json!({"a": {"options": {"SystemdCgroup": true}}, "b": {"options": null}});
        let driver = |name| {
            Description::of(&json!({"containerd": {"defaultRuntimeName": name, "runtimes": runtimes}}), true)
                .systemd_cgroups
        };
        assert_eq!([driver("a"), driver("b")], [Some(true), Some(false)]);
        assert_eq!(Description::of(&Value::Null, true).systemd_cgroups, None);
    }

    #[test]
    fn a_runtime_that_uses_another_network_or_lacks_a_plugin_is_told_of() {
        let dir = tempfile::tempdir().unwrap();
        let (layout, theirs) = (Layout::new(dir.path()).unwrap(), dir.path().join("theirs"));
        let told = Description::of(&json!({"cni": {"confDir": theirs, "binDir": "", "binDirs": [theirs]}}), true);
        let fault = |runtime: &Description| runtime.network_verdict(&layout).unwrap().err().unwrap_or_default();
        assert_eq!(told.network_verdict(&layout), None);

        let list = r#"{"plugins": [{"type": "bridge"}]}"#;
        write(&layout.agent_etc_cni().join("10-ours.conflist"), list);
        write(&theirs.join("10-ours.conflist"), list);
        assert!(fault(&told).contains("plugin bridge"));
        ["bridge", "loopback"].iter().for_each(|name| write(&theirs.join(name), ""));
        assert_eq!(fault(&told), "");
        write(&theirs.join("05-other.conf"), "{}");
        assert!(fault(&told).contains("takes its CNI configuration"));
        assert!(fault(&Description::default()).contains("no pod network"));
    }
}
