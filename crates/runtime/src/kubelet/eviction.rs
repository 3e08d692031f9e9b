//! When the kubelet evicts pods for lack of memory. With no threshold a node that runs short drops the code of its own
//! programs and reads it again, over and over, long before the kernel kills anything.

use coracle_config::Args;
use coracle_host::memory::Memory;
use serde_json::{Value, json};

use crate::files::UserFile;

const SIGNAL: &str = "memory.available";
/// Upstream's default, which would leave a small node no room for pods.
const WIDEST_MARGIN: u64 = 100 << 20;
/// As an argument and in a file. The kubelet adds ours to these or holds it against them, and may then refuse to start.
const RELATED: [(&str, &str); 6] = [
    ("eviction-hard", "evictionHard"),
    ("eviction-soft", "evictionSoft"),
    ("eviction-soft-grace-period", "evictionSoftGracePeriod"),
    ("kube-reserved", "kubeReserved"),
    ("system-reserved", "systemReserved"),
    ("reserved-memory", "reservedMemory"),
];

pub fn is_left_to_user<'a>(files: impl Iterator<Item = &'a UserFile>, args: &Args) -> bool {
    let layers: Vec<Value> = files.filter_map(|file| serde_saphyr::from_str(&file.text).ok()).collect();
    RELATED.iter().any(|(flag, key)| args.get(flag).is_some() || layers.iter().any(|layer| !layer[key].is_null()))
}

pub fn add_memory_threshold(config: &mut Value, memory: Memory, has_swap: bool) {
    let margin = (memory.node / 16).min(WIDEST_MARGIN);
    // The kubelet takes the machine's memory for its own, and what pods may ask for is that less a hard threshold
    // and less the machine's huge pages. With those, nothing might be left.
    if memory.node < memory.machine && !memory.has_huge_pages {
        config["evictionHard"][SIGNAL] = json!((memory.machine - memory.node + margin).to_string());
    } else if !has_swap {
        // As quick as a hard one, but pods whose requests fill the node are still admitted.
        config["evictionSoft"][SIGNAL] = json!(margin.to_string());
        config["evictionSoftGracePeriod"][SIGNAL] = json!("0s");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(machine: u64, node: u64, has_swap: bool) -> Value {
        let memory = Memory { machine: machine << 20, node: node << 20, own: 0, has_huge_pages: false };
        let mut config = json!({});
        add_memory_threshold(&mut config, memory, has_swap);
        config
    }

    #[test]
    fn the_threshold_follows_the_cgroup_or_else_the_machine() {
        let mebibytes = |count: u64| json!((count << 20).to_string());
        assert_eq!(config(8192, 512, true), json!({"evictionHard": {SIGNAL: mebibytes(8192 - 512 + 32)}}));
        assert_eq!(config(512, 512, false)["evictionSoft"][SIGNAL], mebibytes(32));
        assert_eq!(config(8192, 8192, false)["evictionSoft"][SIGNAL], mebibytes(100));
        assert_eq!(config(512, 512, true), json!({}));
    }

    #[test]
    fn huge_pages_leave_pods_their_room() {
        let mut config = json!({});
        add_memory_threshold(&mut config, Memory { machine: 8, node: 1, own: 1, has_huge_pages: true }, true);
        assert_eq!(config, json!({}));
    }
}
