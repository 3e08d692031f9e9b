//! The kubelet.
//!
//! Its settings are layered by the kubelet itself: our defaults, then every other file of its drop-in
//! directory in order, then its arguments.

mod defaults;
mod eviction;
mod listeners;

use std::ffi::OsString;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use coracle_config::{Args, ImageCredentialProvider, Layout, Logging, Node, NodeName};
use coracle_host::machine::Machine;
use coracle_host::memory::Memory;
use coracle_supervise::Process;

pub use self::listeners::KubeletListeners;
use crate::error::{Error, io_error};
use crate::files::{self, UserFile};
use crate::{KUBELET_ROOT, mounts, resolver};

const DEFAULTS_FILE: &str = "00-coracle-defaults.conf";
/// The kubelet reads `--config` before any drop-in, where our defaults would override it. So what the user
/// names with `config` and `config-dir` is copied here.
const COPIES_DIR: &str = "10-from-arguments";

#[derive(Clone, Debug)]
pub struct Kubelet {
    pub program: PathBuf,
    /// Its whole `PATH`.
    pub search_path: OsString,
    pub layout: Layout,
    pub logging: Logging,
    pub node: Node,
    /// The name in the node's certificates, with the suffix of `--with-node-id`.
    pub name: NodeName,
    /// At least one, the primary family first.
    pub node_ips: Vec<IpAddr>,
    pub kubeconfig: PathBuf,
    /// Certificate and key. Without them the kubelet signs its own, or asks the cluster if its arguments say so.
    pub serving: Option<(PathBuf, PathBuf)>,
    pub client_ca: PathBuf,
    pub cluster_dns: Vec<IpAddr>,
    pub cluster_domain: String,
    pub built_in_dns: bool,
    /// The servers run one, which then keeps the Node's addresses.
    pub has_cloud_controller: bool,
    pub credential_provider: Option<ImageCredentialProvider>,
    pub runtime_socket: PathBuf,
    pub image_socket: Option<PathBuf>,
    /// What the runtime uses, where that is known.
    pub systemd_cgroups: Option<bool>,
}

#[derive(Clone, Debug)]
pub struct PreparedKubelet {
    pub process: Process,
    pub listeners: KubeletListeners,
}

impl Kubelet {
    /// Writes the configuration and makes the kubelet's root a shared mount.
    pub fn prepare(&self, machine: &Machine) -> Result<PreparedKubelet, Error> {
        let prepared = self.configure(machine)?;
        files::create_dir(Path::new(KUBELET_ROOT))?;
        mounts::ensure_shared(Path::new(KUBELET_ROOT))?;
        Ok(prepared)
    }

    fn configure(&self, machine: &Machine) -> Result<PreparedKubelet, Error> {
        let dir = self.layout.agent_etc().join("kubelet.conf.d");
        let fallback = self.layout.agent_etc().join("resolv.conf");
        let relay = self.cluster_dns.first().copied().filter(|_| self.built_in_dns);
        let resolv_conf = resolver::pod_resolv_conf(self.node.resolv_conf.as_deref(), relay, &fallback)?;
        files::create_dir(&self.layout.agent_pod_manifests())?;

        let mut args = self.node.kubelet_args.merge(defaults::arguments(self)?);
        replace_copies(&dir.join(COPIES_DIR), &named_files(&args)?)?;
        args.remove("config").set("config-dir", files::path_text(&dir)?);

        let (mut config, memory) = (defaults::configuration(self, machine, &resolv_conf)?, Memory::detect());
        let present = UserFile::read_all(&dir, "conf")?;
        if !eviction::is_left_to_user(present.iter().filter(|file| !file.path.ends_with(DEFAULTS_FILE)), &args) {
            eviction::add_memory_threshold(&mut config, memory, machine.swap);
        }
        files::write(&dir.join(DEFAULTS_FILE), format!("{config:#}\n").as_bytes())?;

        let listeners = KubeletListeners::after(&UserFile::read_all(&dir, "conf")?, &args)?;
        let process =
            Process::new("kubelet", &self.program).args(args.to_command_line()).env("PATH", &self.search_path);
        Ok(PreparedKubelet { process: process.envs(memory.go_variables()), listeners })
    }
}

fn named_files(args: &Args) -> Result<Vec<UserFile>, Error> {
    let given = |key| args.get(key).filter(|path| !path.is_empty()).map(Path::new);
    let mut named = Vec::from_iter(given("config").map(UserFile::read).transpose()?);
    if let Some(dir) = given("config-dir") {
        fs::read_dir(dir).map_err(io_error("read the kubelet's config-dir", dir))?;
        named.extend(UserFile::read_all(dir, "conf")?.into_iter().filter(|file| !is_generated(&file.path)));
    }
    // Here, so that a mistake is reported under the original's name.
    KubeletListeners::after(&named, &Args::new())?;
    Ok(named)
}

/// The user may name our own drop-in directory.
fn is_generated(path: &Path) -> bool {
    path.iter().any(|part| part == DEFAULTS_FILE || part == COPIES_DIR)
}

fn replace_copies(dir: &Path, originals: &[UserFile]) -> Result<(), Error> {
    let copies: Vec<_> = (0..originals.len()).map(|place| dir.join(format!("{place:04}.conf"))).collect();
    for (copy, original) in copies.iter().zip(originals) {
        files::write(copy, original.text.as_bytes())?;
    }
    for stale in files::list(dir)?.iter().filter(|path| !copies.contains(path)) {
        coracle_host::fs::remove(stale)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use coracle_config::ExtraArgs;

    use super::*;
    use crate::testing::{full_machine, write};

    pub fn kubelet(data_dir: &Path, extra_args: &[&str]) -> Kubelet {
        let name: NodeName = "node-1".parse().unwrap();
        Kubelet {
            program: "/bin/kubelet".into(),
            search_path: "/bin".into(),
            layout: Layout::new(data_dir).unwrap(),
            logging: Logging::default(),
            node: Node {
                name: name.clone(),
                with_node_id: false,
                labels: vec!["a=1".parse().unwrap(), "b=2".parse().unwrap()],
                taints: vec!["c=3:NoSchedule".parse().unwrap()],
                ips: Vec::new(),
                external_ips: Vec::new(),
                internal_dns: Vec::new(),
                external_dns: Vec::new(),
                bind_address: None,
                resolv_conf: Some("/dev/null".into()),
                service_proxy: Default::default(),
                flannel_iface: None,
                flannel_conf: None,
                flannel_cni_conf: None,
                protect_kernel_defaults: false,
                kubelet_args: ExtraArgs::parse(extra_args).unwrap(),
                kube_proxy_args: ExtraArgs::default(),
            },
            name,
            node_ips: vec!["192.0.2.1".parse().unwrap(), "2001:db8::1".parse().unwrap()],
            kubeconfig: "/k".into(),
            serving: Some(("/c".into(), "/key".into())),
            client_ca: "/ca".into(),
            cluster_dns: vec!["10.43.0.10".parse().unwrap()],
            cluster_domain: "cluster.local".into(),
            built_in_dns: true,
            has_cloud_controller: true,
            credential_provider: None,
            runtime_socket: "/cri.sock".into(),
            image_socket: None,
            systemd_cgroups: None,
        }
    }

    #[test]
    fn listeners_follow_our_defaults_then_the_users_files_then_the_arguments() {
        let dir = tempfile::tempdir().unwrap();
        let (file, drop_ins) = (dir.path().join("mine.yaml"), dir.path().join("mine.d"));
        write(&file, "port: 1\nhealthzPort: 2\naddress: 192.0.2.1\nmaxPods: 9\n");
        write(&drop_ins.join("a.conf"), "{\"port\": 3}");
        let (config, config_dir) = (format!("config={}", file.display()), format!("config-dir={}", drop_ins.display()));
        let listeners = |args: &[&str]| {
            let listeners = kubelet(dir.path(), args).configure(&full_machine()).unwrap().listeners;
            format!("{} {:?}", listeners.api, listeners.healthz)
        };
        assert_eq!(listeners(&[&config]), "192.0.2.1:1 Some(127.0.0.1:2)");
        assert_eq!(listeners(&[&config, &config_dir]), "192.0.2.1:3 Some(127.0.0.1:2)");
        assert_eq!(listeners(&[&config, &config_dir, "port=4", "healthz-port=0"]), "192.0.2.1:4 None");
        assert_eq!(listeners(&[]), "0.0.0.0:10250 Some(127.0.0.1:10248)", "the copies go with their arguments");
    }

    #[test]
    fn extra_arguments_override_ours() {
        let dir = tempfile::tempdir().unwrap();
        let args = kubelet(dir.path(), &["v=4"]).configure(&full_machine()).unwrap().process.args;
        let has = |arg: &str| args.iter().any(|given| given == arg);
        assert!(has("--v=4") && !has("--v=0"), "{args:?}");
        assert!(has("--cloud-provider=external"), "{args:?}");
        assert!(has("--node-ip=192.0.2.1,2001:db8::1") && has("--node-labels=a=1,b=2"), "{args:?}");
    }

    #[test]
    fn a_mistake_is_reported_under_the_users_name_for_it() {
        let dir = tempfile::tempdir().unwrap();
        write(&dir.path().join("mine.yaml"), "port: many\n");
        for (key, name) in
            [("config", "mine.yaml"), ("config", "absent.yaml"), ("config-dir", "absent.d"), ("port", "x")]
        {
            let arg = format!("{key}={}", dir.path().join(name).display());
            let error = kubelet(dir.path(), &[&arg]).configure(&full_machine()).unwrap_err().to_string();
            assert!(error.contains(&format!("/{name}")), "{error}");
        }
    }

    #[test]
    fn the_users_own_thresholds_and_reservations_stand_alone() {
        let dir = tempfile::tempdir().unwrap();
        let drop_ins = dir.path().join("agent/etc/kubelet.conf.d");
        let has_ours = |args: &[&str]| {
            kubelet(dir.path(), args).configure(&Machine { swap: false, ..full_machine() }).unwrap();
            fs::read_to_string(drop_ins.join(DEFAULTS_FILE)).unwrap().contains("memory.available")
        };
        assert!(has_ours(&[]) && has_ours(&["max-pods=5"]));
        assert!(!has_ours(&["system-reserved=memory=21Gi"]) && !has_ours(&["eviction-hard=memory.available<10Mi"]));
        fs::write(drop_ins.join("20-mine.conf"), "evictionSoft: {nodefs.available: 10%}").unwrap();
        assert!(!has_ours(&[]));
    }
}
