//! The CNI plugins and their configuration. The names are flannel's, as on a k3s node.

use std::fs;
use std::io;
use std::path::Path;

use coracle_host::fs::{context, remove, replace_symlink};
use ipnet::IpNet;
use serde_json::{Value, json};

pub const CONFLIST: &str = "10-flannel.conflist";
pub const BRIDGE: &str = "cni0";
/// Our links lead through this one, which tells them from the user's own and moves them all at once.
const BUNDLED: &str = ".bundled";

pub fn conflist(pod_ranges: &[IpNet], mtu: u32) -> Value {
    let ranges: Vec<_> = pod_ranges.iter().map(|range| json!([{"subnet": range.trunc()}])).collect();
    json!({
        "cniVersion": "1.0.0",
        "name": "cbr0",
        "plugins": [
            {
                "type": "bridge",
                "bridge": BRIDGE,
                "mtu": mtu,
                "isDefaultGateway": true,
                "hairpinMode": true,
                "ipMasq": false,
                "ipam": {"type": "host-local", "ranges": ranges},
            },
            // Before 1.6 the plugin has no choice of backend, and runs iptables.
            {"type": "portmap", "backend": "nftables", "capabilities": {"portMappings": true}},
            {"type": "bandwidth", "capabilities": {"bandwidth": true}},
        ],
    })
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
    for name in plugins.iter().filter(|name| !existing.contains(name)) {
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

    #[test]
    fn a_pod_gets_one_address_from_each_range() {
        let bridge = &conflist(&crate::ranges("fd00:42::/64,10.42.0.0/24"), 1400)["plugins"][0];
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
        link_plugins(&fill("old", &["bridge", "portmap", "dropped"]), &bin).unwrap();
        link_plugins(&fill("new", &["bridge", "portmap"]), &bin).unwrap();

        let origins = ["bridge", "portmap", "multus"].map(|name| fs::read_to_string(bin.join(name)).unwrap());
        assert_eq!(origins, ["new", "the user's", "the user's"]);
        assert!(!bin.join("dropped").is_symlink());
    }
}
