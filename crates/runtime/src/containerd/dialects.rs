//! Finds the place in version 2 of containerd's format for a key of version 1 or 3.

use toml::Value;

use super::config::CRI;

const IMAGES: &str = "io.containerd.cri.v1.images";
const RUNTIME: &str = "io.containerd.cri.v1.runtime";

const VERSION_1: [(&str, &str); 8] = [
    ("cri", CRI),
    ("opt", "io.containerd.internal.v1.opt"),
    ("linux", "io.containerd.runtime.v1.linux"),
    ("cgroups", "io.containerd.monitor.v1.cgroups"),
    ("scheduler", "io.containerd.gc.v1.scheduler"),
    ("restart", "io.containerd.internal.v1.restart"),
    ("devmapper", "io.containerd.snapshotter.v1.devmapper"),
    ("diff-service", "io.containerd.service.v1.diff-service"),
];

// Each of these has one name and one meaning in containerd 1.7 and 2.
const PLUGINS: &str = "grpc.v1.cri gc.v1.scheduler internal.v1.opt internal.v1.tracing metadata.v1.bolt nri.v1.nri \
    runtime.v2.task service.v1.diff-service service.v1.tasks-service snapshotter.v1.blockfile snapshotter.v1.btrfs \
    snapshotter.v1.devmapper snapshotter.v1.native snapshotter.v1.overlayfs snapshotter.v1.zfs \
    tracing.processor.v1.otlp transfer.v1.local";
const OF_IMAGES: &str = "registry image_decryption max_concurrent_downloads image_pull_progress_timeout \
    image_pull_with_sync_fs stats_collect_period";
const OF_RUNTIME: &str = "enable_selinux selinux_category_range max_container_log_line_size disable_cgroup \
    disable_apparmor restrict_oom_score_adj disable_proc_mount unset_seccomp_profile \
    tolerate_missing_hugetlb_controller disable_hugetlb_controller device_ownership_from_security_context \
    ignore_image_defined_volumes netns_mounts_under_state_dir enable_unprivileged_ports enable_unprivileged_icmp \
    enable_cdi cdi_spec_dirs drain_exec_sync_io_timeout ignore_deprecation_warnings";
const OF_CNI: &str = "bin_dir conf_dir max_conf_num setup_serially conf_template ip_pref";
const OF_HANDLERS: &str = "default_runtime_name ignore_blockio_not_enabled_errors ignore_rdt_not_enabled_errors";
const OF_A_HANDLER: &str = "runtime_type runtime_path pod_annotations container_annotations options snapshotter \
    privileged_without_host_devices privileged_without_host_devices_all_devices_allowed base_runtime_spec \
    cni_conf_dir cni_max_conf_num";

#[derive(Debug, PartialEq)]
pub enum Place {
    At(Vec<String>, Value),
    /// It asks for what containerd 1.7 does anyway.
    Needless,
    Nowhere,
}

/// Version 2 passes over a plugin that it does not know, so a file of version 3 may name only those it does.
pub fn in_version_2(key: &[&str], value: &Value, is_version_3: bool) -> Place {
    let among = |names: &str, name: &str| names.split(' ').any(|known| known == name);
    let at = |key: &[&str], value: &Value| Place::At(key.iter().map(ToString::to_string).collect(), value.clone());
    let in_cri = |rest: &[&str], value: &Value| at(&[&["plugins", CRI], rest].concat(), value);
    let ["plugins", plugin, rest @ ..] = key else { return at(key, value) };
    let (flag, word) = (value.as_bool(), value.as_str());
    match (*plugin, rest) {
        (IMAGES, [name @ ("snapshotter" | "disable_snapshot_annotations" | "discard_unpacked_layers")]) => {
            in_cri(&["containerd", name], value)
        }
        (IMAGES, ["pinned_images", "sandbox"]) => in_cri(&["sandbox_image"], value),
        (IMAGES, ["use_local_image_pull"]) if flag == Some(true) => Place::Needless,
        (IMAGES, [name, ..]) if among(OF_IMAGES, name) => in_cri(rest, value),
        (RUNTIME, [name]) if among(OF_RUNTIME, name) => in_cri(rest, value),
        (RUNTIME, ["cni", name]) if among(OF_CNI, name) => in_cri(rest, value),
        (RUNTIME, ["cni", "bin_dirs"]) => match value.as_array().map(Vec::as_slice) {
            Some([only]) => in_cri(&["cni", "bin_dir"], only),
            _ => Place::Nowhere,
        },
        (RUNTIME, ["cni", "use_internal_loopback"] | ["containerd", "runtimes", _, "cgroup_writable"])
            if flag == Some(false) =>
        {
            Place::Needless
        }
        (RUNTIME, ["containerd", name]) if among(OF_HANDLERS, name) => in_cri(rest, value),
        (RUNTIME, ["containerd", "runtimes", _, name, ..]) if among(OF_A_HANDLER, name) => in_cri(rest, value),
        (RUNTIME, ["containerd", "runtimes", _, "sandboxer"]) if word == Some("podsandbox") => Place::Needless,
        (RUNTIME, ["containerd", "runtimes", _, "io_type"]) if matches!(word, Some("" | "fifo")) => Place::Needless,
        (IMAGES | RUNTIME, _) => Place::Nowhere,
        (short, _) if !short.contains('.') => match VERSION_1.iter().find(|(old, _)| *old == short) {
            Some((_, long)) => at(&[&["plugins", long], rest].concat(), value),
            None => Place::Nowhere,
        },
        (other, _) if is_version_3 && !among(PLUGINS, other.trim_start_matches("io.containerd.")) => Place::Nowhere,
        _ => at(key, value),
    }
}
