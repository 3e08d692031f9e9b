//! Our configuration and arguments for the kubelet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;

use coracle_config::{Args, KUBELET_PORT};
use coracle_host::machine::Machine;
use serde_json::{Value, json};

use super::Kubelet;
use super::listeners::HEALTHZ_PORT;
use crate::KUBELET_ROOT;
use crate::error::Error;
use crate::files::path_text;

/// What the kubelet asks for by itself.
const OPEN_FILES: u64 = 1_000_000;

const CIPHER_SUITES: [&str; 6] = [
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305",
    "TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305",
];

pub fn configuration(kubelet: &Kubelet, machine: &Machine, resolv_conf: &Path) -> Result<Value, Error> {
    let (any, loopback): (IpAddr, IpAddr) = match kubelet.node_ips.first() {
        Some(IpAddr::V6(_)) => (Ipv6Addr::UNSPECIFIED.into(), Ipv6Addr::LOCALHOST.into()),
        _ => (Ipv4Addr::UNSPECIFIED.into(), Ipv4Addr::LOCALHOST.into()),
    };
    let mut config = json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",

        "address": kubelet.node.bind_address.unwrap_or(any),
        "port": KUBELET_PORT,
        "readOnlyPort": 0,
        "healthzBindAddress": loopback,
        "healthzPort": HEALTHZ_PORT,
        "authentication": {
            "anonymous": {"enabled": false},
            "webhook": {"enabled": true},
            "x509": {"clientCAFile": path_text(&kubelet.client_ca)?},
        },
        "authorization": {"mode": "Webhook"},
        "tlsMinVersion": "VersionTLS12",
        "tlsCipherSuites": CIPHER_SUITES,
        // Coracle renews the files.
        "rotateCertificates": false,

        "containerRuntimeEndpoint": format!("unix://{}", path_text(&kubelet.runtime_socket)?),
        "cgroupDriver": if kubelet.systemd_cgroups.unwrap_or(machine.uses_systemd_cgroups()) { "systemd" } else { "cgroupfs" },
        "staticPodPath": path_text(kubelet.layout.agent_pod_manifests())?,
        // The default is under /usr, which may be read-only.
        "volumePluginDir": format!("{KUBELET_ROOT}/volumeplugins"),
        "clusterDNS": kubelet.cluster_dns,
        "clusterDomain": kubelet.cluster_domain,
        "resolvConf": path_text(resolv_conf)?,

        "failSwapOn": false,
        "protectKernelDefaults": kubelet.node.protect_kernel_defaults,
        "serializeImagePulls": false,
        "evictionHard": {"imagefs.available": "5%", "nodefs.available": "5%"},
        "evictionMinimumReclaim": {"imagefs.available": "10%", "nodefs.available": "10%"},
    });
    if let Some((certificate, key)) = &kubelet.serving {
        config["tlsCertFile"] = json!(path_text(certificate)?);
        config["tlsPrivateKeyFile"] = json!(path_text(key)?);
    }
    if let Some(socket) = &kubelet.image_socket {
        config["imageServiceEndpoint"] = json!(format!("unix://{}", path_text(socket)?));
    }
    if !machine.can_exceed_limits() {
        config["oomScoreAdj"] = machine.oom_score_adj.into();
        config["maxOpenFiles"] = machine.max_open_files.map_or(OPEN_FILES, |limit| limit.min(OPEN_FILES)).into();
    }
    if machine.user_namespace {
        config["featureGates"] = json!({"KubeletInUserNamespace": true});
    }
    Ok(config)
}

pub fn arguments(kubelet: &Kubelet) -> Result<Args, Error> {
    let mut args = Args::new();
    args.set("kubeconfig", path_text(&kubelet.kubeconfig)?)
        .set("root-dir", KUBELET_ROOT)
        .set("hostname-override", &kubelet.name)
        // Without it the kubelet looks up its own name, and waits when no resolver answers.
        .set("node-ip", joined(&kubelet.node_ips))
        .set("v", kubelet.logging.verbosity);
    if kubelet.has_cloud_controller {
        args.set("cloud-provider", "external");
    }
    if let Some(vmodule) = &kubelet.logging.vmodule {
        args.set("vmodule", vmodule);
    }
    if !kubelet.node.labels.is_empty() {
        args.set("node-labels", joined(&kubelet.node.labels));
    }
    if !kubelet.node.taints.is_empty() {
        args.set("register-with-taints", joined(&kubelet.node.taints));
    }
    if let Some(provider) = &kubelet.credential_provider {
        args.set("image-credential-provider-bin-dir", path_text(&provider.bin_dir)?)
            .set("image-credential-provider-config", path_text(&provider.config)?);
    }
    Ok(args)
}

fn joined(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubelet::tests::kubelet;
    use crate::testing::full_machine;

    fn config(machine: &Machine) -> Value {
        configuration(&kubelet(Path::new("/data"), &[]), machine, Path::new("/etc/resolv.conf")).unwrap()
    }

    #[test]
    fn every_caller_is_authenticated_and_authorized() {
        let config = config(&full_machine());
        assert_eq!(config["authentication"]["anonymous"]["enabled"], false);
        assert_eq!(config["authorization"]["mode"], "Webhook");
        assert_eq!(config["readOnlyPort"], 0);
    }

    #[test]
    fn limits_stay_as_they_are_where_they_cannot_be_exceeded() {
        let limited = config(&Machine { oom_score_adj: 5, max_open_files: Some(4096), ..Machine::default() });
        assert_eq!([&limited["oomScoreAdj"], &limited["maxOpenFiles"]], [5, 4096]);
        assert_eq!(config(&full_machine()).get("oomScoreAdj"), None);
    }

    #[test]
    fn the_cgroup_driver_follows_the_init_system() {
        assert_eq!(config(&full_machine())["cgroupDriver"], "systemd");
        assert_eq!(config(&Machine::default())["cgroupDriver"], "cgroupfs");
    }

    #[test]
    fn the_runtimes_word_on_cgroups_beats_the_init_systems() {
        let kubelet = Kubelet { systemd_cgroups: Some(false), ..kubelet(Path::new("/data"), &[]) };
        assert_eq!(configuration(&kubelet, &full_machine(), Path::new("/r")).unwrap()["cgroupDriver"], "cgroupfs");
    }
}
