//! What pods and their network need of the kernel. No module is loaded to find out.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use coracle_config::Snapshotter;

use crate::examine::{Case, Notes};
use crate::{Finding, Id, Settings};

const LARGEST_CONFIG: u64 = 4 << 20;

/// The option without `CONFIG_`, its module if it can be one, and what needs it.
type Feature = (&'static str, Option<&'static str>, &'static str);

const FOR_PODS: &[Feature] = &[
    ("NET_NS", None, "pods"),
    ("PID_NS", None, "pods"),
    ("IPC_NS", None, "pods"),
    ("UTS_NS", None, "pods"),
    ("KEYS", None, "containers"),
    ("POSIX_MQUEUE", None, "containers"),
    ("SECCOMP", None, "containers"),
    ("INOTIFY_USER", None, "the kubelet"),
    ("VETH", Some("veth"), "pods' links"),
    ("NF_TABLES", Some("nf_tables"), "Services"),
    ("NF_TABLES_INET", None, "Services"),
    ("NF_CONNTRACK", Some("nf_conntrack"), "Services"),
    ("NF_NAT", Some("nf_nat"), "Services"),
    ("NFT_CT", Some("nft_ct"), "Services"),
    ("NFT_NAT", Some("nft_nat"), "Services"),
    ("NFT_MASQ", Some("nft_masq"), "Services"),
    ("NFT_NUMGEN", Some("nft_numgen"), "Services"),
    ("NFT_REJECT", Some("nft_reject"), "Services"),
    ("NFT_FIB_INET", Some("nft_fib_inet"), "node ports"),
];
const FOR_THE_BRIDGE: &[Feature] = &[
    ("BRIDGE", Some("bridge"), "the pod network"),
    ("BRIDGE_NETFILTER", Some("br_netfilter"), "Services and network policy"),
];
const VXLAN: Feature = ("VXLAN", Some("vxlan"), "--flannel-backend vxlan");
const OVERLAYFS: Feature = ("OVERLAY_FS", Some("overlay"), "--snapshotter overlayfs");

struct Kernel {
    release: String,
    config: Option<String>,
    /// The lists of built-in and installed modules. `None` in a container, whose host loads them.
    modules: Option<String>,
}

pub(super) fn check(case: &Case, notes: &Notes) {
    if !case.subject.runs_pods() {
        return;
    }
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let config = match &case.options.kernel_config {
        Some(path) => match read_config(path) {
            Ok(config) => Some(config),
            Err(error) => {
                let evidence = format!("cannot read the kernel's configuration {}: {error}", path.display());
                return notes.found(Id::KernelFeature.problem(evidence, "name the right file, or none"));
            }
        },
        None => config_places(&release).iter().find_map(|path| read_config(path).ok()),
    };
    let kernel = Kernel { modules: installed_modules(&release), config, release };
    if kernel.config.is_none() {
        notes.skipped("no configuration of this kernel is in /proc or /boot, so only its modules were looked for");
    }
    let is_loaded = |module: &str| Path::new("/sys/module").join(module).exists();
    notes.all(needed(case).into_iter().filter_map(|feature| kernel.lacks(feature, is_loaded)));
}

fn needed(case: &Case) -> Vec<Feature> {
    let mut features = FOR_PODS.to_vec();
    if case.config.as_ref().is_none_or(|config| config.flannel_backend != "none") {
        features.extend(FOR_THE_BRIDGE);
    }
    let is_vxlan = |(name, _): &(String, u16)| !name.starts_with("flannel-wg");
    if case.config.is_none() || case.overlay_devices().iter().any(is_vxlan) {
        features.push(VXLAN);
    }
    let snapshotter = match &case.subject.settings {
        Settings::Server(server) => server.runtime.snapshotter,
        Settings::Agent(agent) => agent.runtime.snapshotter,
    };
    if snapshotter.unwrap_or_default() == Snapshotter::Overlayfs {
        features.push(OVERLAYFS);
    }
    features
}

fn config_places(release: &str) -> [PathBuf; 4] {
    let modules = Path::new("/lib/modules").join(release);
    [
        "/proc/config.gz".into(),
        format!("/boot/config-{release}").into(),
        modules.join("config"),
        modules.join("build/.config"),
    ]
}

fn read_config(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST_CONFIG).read_to_end(&mut bytes)?;
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let packed = std::mem::take(&mut bytes);
        flate2::read::GzDecoder::new(&packed[..]).take(LARGEST_CONFIG).read_to_end(&mut bytes)?;
    }
    let text = String::from_utf8_lossy(&bytes).into_owned();
    if text.contains("CONFIG_") { Ok(text) } else { Err(io::Error::other("it holds no CONFIG_ line")) }
}

/// Other kernels' directories without this one's mean that an upgrade has removed its modules.
fn installed_modules(release: &str) -> Option<String> {
    let root = Path::new("/lib/modules");
    root.read_dir().ok()?.next()?.ok()?;
    let read = |name: &str| std::fs::read_to_string(root.join(release).join(name)).unwrap_or_default();
    Some(read("modules.builtin") + &read("modules.dep"))
}

impl Kernel {
    fn lacks(&self, (option, module, user): Feature, is_loaded: impl Fn(&str) -> bool) -> Option<Finding> {
        let (release, assignment) = (&self.release, format!("CONFIG_{option}="));
        let value = |config: &str| config.lines().find_map(|line| line.strip_prefix(&assignment)?.chars().next());
        match self.config.as_deref().map(value) {
            Some(Some('y')) => None,
            Some(None | Some('n')) => Some(Id::KernelFeature.problem(
                format!("the kernel was built without CONFIG_{option}, which is needed for {user}"),
                "boot a kernel that has it, such as the distribution's own",
            )),
            _ => {
                let (module, installed) = (module?, self.modules.as_ref()?);
                (!is_loaded(module) && !installed.contains(&format!("/{module}.ko"))).then(|| {
                    Id::KernelFeature.problem(
                        format!("the module {module}, which is needed for {user}, is not in /lib/modules/{release}"),
                        format!(
                            "reboot if the kernel was upgraded; else install its extra modules, as with \
                             `apt install linux-modules-extra-{release}` on Ubuntu"
                        ),
                    )
                })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lacks_vxlan(config: Option<&str>, modules: Option<&str>, loaded: bool) -> bool {
        let kernel = Kernel { release: "6.1".into(), config: config.map(Into::into), modules: modules.map(Into::into) };
        kernel.lacks(VXLAN, |_| loaded).is_some()
    }

    #[test]
    fn a_module_counts_when_it_is_loaded_or_could_be() {
        let (as_module, installed) = (Some("CONFIG_VXLAN=m\r\n"), Some("kernel/drivers/net/vxlan/vxlan.ko.zst:\n"));
        assert!(!lacks_vxlan(as_module, installed, false) && !lacks_vxlan(as_module, Some(""), true));
        assert!(lacks_vxlan(as_module, Some("kernel/net/vport-vxlan.ko:\n"), false));
        assert!(lacks_vxlan(None, Some(""), false) && !lacks_vxlan(None, installed, false));
        assert!(!lacks_vxlan(as_module, None, false));
        assert!(lacks_vxlan(Some("# CONFIG_VXLAN is not set\nCONFIG_VXLAN_X=y\n"), installed, false));
    }
}
