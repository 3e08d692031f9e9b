//! Our configuration for containerd 1.7, in version 2 of its format.

use coracle_config::Snapshotter;
use coracle_host::machine::Machine;
use toml::{Table, Value, toml};

use super::Containerd;
use super::handlers::Handler;
use crate::error::Error;
use crate::files::path_text;
use crate::images::pause;
use crate::{CONTAINERD_SOCKET, CONTAINERD_STATE, STREAM_PORT};

pub const CRI: &str = "io.containerd.grpc.v1.cri";

/// Each would probe the machine at start or wake on a timer, and Kubernetes uses none.
/// The old `runtime.v1.linux` is unused too, but the tasks service does not load without it.
const UNUSED_PLUGINS: [&str; 9] = [
    "io.containerd.internal.v1.opt",
    "io.containerd.internal.v1.restart",
    "io.containerd.internal.v1.tracing",
    "io.containerd.snapshotter.v1.aufs",
    "io.containerd.snapshotter.v1.blockfile",
    "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.devmapper",
    "io.containerd.snapshotter.v1.zfs",
    "io.containerd.tracing.processor.v1.otlp",
];

pub fn in_cri<'a>(config: &'a Table, key: &[&str]) -> Option<&'a Value> {
    key.iter().try_fold(config.get("plugins")?.get(CRI)?, |value, name| value.get(*name))
}

pub fn generate(settings: &Containerd, machine: &Machine, handlers: &[Handler]) -> Result<Table, Error> {
    let Containerd { layout, runtime, .. } = settings;
    let root = path_text(layout.agent_containerd())?;
    let registries = path_text(layout.agent_etc_containerd().join("certs.d"))?;
    let (cni_conf, cni_bin) = crate::cni_dirs(layout, settings.own_cni)?;
    let pause_image = runtime.pause_image.as_deref().unwrap_or(pause::name());
    let systemd = machine.uses_systemd_cgroups();
    let mut runtimes = toml! {
        [runc]
        runtime_type = "io.containerd.runc.v2"

        [runc.options]
        SystemdCgroup = systemd
    };
    runtimes.extend(handlers.iter().map(|it| (it.name.to_owned(), Value::Table(it.section(systemd)))));

    let mut config = toml! {
        version = 2
        root = root
        state = CONTAINERD_STATE
        disabled_plugins = (UNUSED_PLUGINS.to_vec())
        required_plugins = ["io.containerd.grpc.v1.cri"]

        [grpc]
        address = CONTAINERD_SOCKET

        [debug]
        level = (if settings.debug { "debug" } else { "info" })

        [plugins."io.containerd.grpc.v1.cri"]
        stream_server_address = "127.0.0.1"
        stream_server_port = (STREAM_PORT.to_string())
        sandbox_image = pause_image
        enable_selinux = (runtime.selinux)
        enable_unprivileged_ports = true
        enable_unprivileged_icmp = (!machine.user_namespace)
        device_ownership_from_security_context = (runtime.nonroot_devices)
        restrict_oom_score_adj = (!machine.can_exceed_limits())
        disable_hugetlb_controller = (!machine.has_controller("hugetlb"))
        disable_apparmor = (!machine.apparmor || machine.user_namespace)

        [plugins."io.containerd.grpc.v1.cri".cni]
        conf_dir = cni_conf
        bin_dir = cni_bin

        [plugins."io.containerd.grpc.v1.cri".registry]
        config_path = registries
        configs = (settings.registries.containerd_credentials())

        [plugins."io.containerd.grpc.v1.cri".containerd]
        snapshotter = (runtime.snapshotter.unwrap_or_default().to_string())
        default_runtime_name = (runtime.default_runtime.as_deref().unwrap_or("runc"))
        runtimes = runtimes
    };
    if runtime.snapshotter == Some(Snapshotter::FuseOverlayfs) {
        config.insert("proxy_plugins".into(), super::fuse::proxy_plugins().into());
    }
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::containerd::tests::containerd;
    use crate::testing::full_machine;

    fn cri(settings: &Containerd, machine: &Machine) -> toml::Value {
        generate(settings, machine, &[]).unwrap()["plugins"]["io.containerd.grpc.v1.cri"].clone()
    }

    #[test]
    fn nothing_is_asked_of_a_machine_that_it_cannot_do() {
        for (machine, lacking) in [(full_machine(), false), (Machine::default(), true)] {
            let cri = cri(&containerd("/data"), &machine);
            for key in ["restrict_oom_score_adj", "disable_hugetlb_controller", "disable_apparmor"] {
                assert_eq!(cri[key].as_bool(), Some(lacking), "{key}");
            }
            assert_eq!(cri["containerd"]["runtimes"]["runc"]["options"]["SystemdCgroup"].as_bool(), Some(!lacking));
        }
    }

    #[test]
    fn a_users_own_cni_and_pause_image_replace_ours() {
        let mut settings = containerd("/data");
        let ours = cri(&settings, &full_machine());
        assert_eq!(ours["cni"]["bin_dir"].as_str(), Some("/data/data/cni"));
        assert_eq!(ours["sandbox_image"].as_str(), Some(pause::name()));

        settings.own_cni = true;
        settings.runtime.pause_image = Some("example.org/pause:1".into());
        let theirs = cri(&settings, &full_machine());
        assert_eq!(theirs["cni"]["bin_dir"].as_str(), Some("/opt/cni/bin"));
        assert_eq!(theirs["cni"]["conf_dir"].as_str(), Some("/etc/cni/net.d"));
        assert_eq!(theirs["sandbox_image"].as_str(), Some("example.org/pause:1"));
    }
}
