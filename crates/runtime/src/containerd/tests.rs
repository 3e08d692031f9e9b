use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use super::*;
use crate::testing::{full_machine, write};

const REGISTRIES: &str = r#"
mirrors: {docker.io: {endpoint: ["https://mirror.test"]}}
configs: {mirror.test: {auth: {username: me, password: 'Se"cret'}}}
"#;
const BASE: &str = "{{ template \"base\" . }}\n";

pub fn containerd(data_dir: impl AsRef<Path>) -> Containerd {
    Containerd {
        program: "/bin/containerd".into(),
        search_path: data_dir.as_ref().join("bin").into(),
        layout: Layout::new(data_dir).unwrap(),
        runtime: Runtime::default(),
        own_cni: false,
        debug: false,
        registries: Registries::default(),
    }
}

/// With these files in containerd's directory, and crun and a shim on the path.
fn planned(files: &[(&str, &str)], change: impl FnOnce(&mut Runtime)) -> Result<Plan, String> {
    let dir = tempfile::tempdir().unwrap();
    let mut containerd = containerd(dir.path());
    containerd.registries = Registries::parse(Path::new("registries.yaml"), REGISTRIES, true).unwrap();
    change(&mut containerd.runtime);
    for (program, mode) in [("crun", 0o755), ("containerd-shim-spin-v2", 0o755), ("containerd-shim-wws-v1", 0o644)] {
        write(&dir.path().join("bin").join(program), "");
        fs::set_permissions(dir.path().join("bin").join(program), fs::Permissions::from_mode(mode)).unwrap();
    }
    files.iter().for_each(|(name, text)| write(&containerd.layout.agent_etc_containerd().join(name), text));
    containerd.plan(&full_machine()).map_err(|error| error.to_string())
}

fn value(plan: &Plan, key: &str) -> String {
    let found = in_cri(&plan.config, &key.split('/').collect::<Vec<_>>());
    found.map(|value| value.as_str().map_or_else(|| value.to_string(), str::to_owned)).unwrap_or_default()
}

#[test]
fn the_file_changes_only_when_its_inputs_do() {
    let dir = tempfile::tempdir().unwrap();
    let containerd = containerd(dir.path().join("my \"data\""));
    let written = || containerd.write_config(&containerd.plan(&full_machine()).unwrap()).unwrap();
    let path = written();
    let inode = fs::metadata(&path).unwrap().ino();
    assert_eq!(fs::metadata(written()).unwrap().ino(), inode);

    write(&path.with_file_name("config.toml.d/a.toml"), "\u{feff}[debug]\r\nlevel = 'trace'\r\n");
    let config: toml::Table = fs::read_to_string(written()).unwrap().parse().unwrap();
    assert_eq!(config["debug"]["level"].as_str(), Some("trace"));
    assert_eq!(config["root"].as_str(), containerd.layout.agent_containerd().to_str());
}

#[test]
fn runtimes_on_the_path_become_handlers_and_one_may_be_the_default() {
    let with_default = |name: &str, files| planned(files, |runtime| runtime.default_runtime = Some(name.into()));
    let plan = with_default("crun", &[]).unwrap();
    assert!(value(&plan, "containerd/runtimes/crun/options/BinaryName").ends_with("/bin/crun"));
    assert_eq!(value(&plan, "containerd/runtimes/crun/options/SystemdCgroup"), "true");
    assert_eq!(value(&plan, "containerd/runtimes/spin/runtime_type"), "io.containerd.spin.v2");
    assert_eq!(value(&plan, "containerd/default_runtime_name"), "crun");
    assert!(with_default("wws", &[]).unwrap_err().contains("containerd-shim-wws-v1"));
    assert!(with_default("kata", &[]).unwrap_err().contains("crun, runc, spin"));
    with_default("kata", &[("config.toml.d/a.toml", "plugins.cri.containerd.runtimes.kata.runtime_type = 'k'")])
        .unwrap();
}

#[test]
fn files_of_every_version_are_merged_key_by_key_in_order() {
    let template = format!(
        "{BASE}[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'custom']
        runtime_type = 'io.containerd.runc.v2'
        sandboxer = 'podsandbox'
        [plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.'custom'.options]
        BinaryName = '/usr/bin/custom'
        SystemdCgroup = {{{{ .SystemdCgroup }}}}"
    );
    let images =
        "version = 3\n[plugins.'io.containerd.cri.v1.images']\nsnapshotter = 'zfs'\npinned_images.sandbox = 'p:3'";
    let files = [
        ("config-v3.toml.tmpl", template.as_str()),
        ("config.toml.d/z.toml", "[plugins.cri]\nsandbox_image = 'p:1'\nenable_cdi = true"),
        ("config-v3.toml.d/a.toml", images),
    ];
    let plan = planned(&files, |_| {}).unwrap();
    assert_eq!(value(&plan, "containerd/runtimes/custom/options/SystemdCgroup"), "true");
    assert_eq!([value(&plan, "sandbox_image"), value(&plan, "enable_cdi")], ["p:3", "true"]);
    assert_eq!(value(&plan, "stream_server_port"), "10010");
    assert_eq!((plan.snapshotter.as_str(), plan.warnings.len()), ("zfs", 0));
    let disabled = plan.config["disabled_plugins"].to_string();
    assert!(disabled.contains("btrfs") && !disabled.contains("zfs"), "{disabled}");
}

#[test]
fn a_whole_template_reads_k3ss_fields_and_keeps_our_socket() {
    let template = r#"{{- /* ours */ -}}
version = 3
imports = [{{ filepathjoin .NodeConfig.Containerd.Template "config-v3.toml.d" "*.toml" | printf "%q" }}]
{{- with .NodeConfig.AgentConfig }}
[plugins.'io.containerd.cri.v1.runtime'.cni]
bin_dirs = ["{{ .CNIBinDir }}"]
conf_dir = "{{ .CNIConfDir }}"
{{ end }}
{{- range $name, $it := .ExtraRuntimes }}
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.{{ $name }}]
runtime_type = "{{ $it.RuntimeType }}"
{{- end }}
[plugins.'io.containerd.cri.v1.images'.registry]
config_path = "{{ .NodeConfig.Containerd.Registry }}"
{{- range $host, $it := .PrivateRegistryConfig.Configs }}{{ with $it.Auth }}
configs."{{ $host }}".auth = { username = "{{ .Username }}", password = {{ printf "%q" .Password }} }
{{- end }}{{ end }}
"#;
    let plan = planned(&[("config-v3.toml.tmpl", template)], |_| {}).unwrap();
    assert_eq!(value(&plan, "registry/configs/mirror.test/auth/password"), "Se\"cret");
    assert_eq!(value(&plan, "containerd/runtimes/spin/runtime_type"), "io.containerd.spin.v2");
    assert_eq!(value(&plan, "stream_server_port"), "");
    assert_eq!(plan.config["grpc"]["address"].as_str(), Some(crate::CONTAINERD_SOCKET));
    assert!(plan.warnings.is_empty() && !plan.moves_cni && !plan.config.contains_key("imports"), "{plan:?}");
    assert!(!plan.systemd_cgroups, "the kubelet follows the template");
}

#[test]
fn what_the_users_files_undo_is_warned_of() {
    let files = [("config-v3.toml.tmpl", "version = 3"), ("config.toml.tmpl", BASE)];
    let plan = planned(&files, |runtime| runtime.nonroot_devices = true).unwrap();
    for word in ["registries.yaml", "--nonroot-devices", "config.toml.tmpl is not used"] {
        assert!(plan.warnings.concat().contains(word), "{word}: {:?}", plan.warnings);
    }
    assert!(plan.moves_cni);
}

#[test]
fn mistakes_are_refused_with_their_line_and_without_their_text() {
    for line in [
        "a = \"{{ .NodeConfig.Unheard }}\"",
        "{{ Secret",
        "password = Secret",
        "version = 4",
        "imports = ['/etc/Secret/*.toml']",
        "grpc.address = '/run/Secret'",
        "plugins.'io.containerd.cri.v1.runtime'.cni.bin_dirs = ['/Secret', '/b']",
        "plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc.cgroup_writable = true",
        "plugins.'io.containerd.snapshotter.v1.erofs'.root_path = 'Secret'",
        "plugins.cri.registry.mirrors.'docker.io'.endpoint = ['Secret']",
    ] {
        let template = format!("{BASE}{{{{ if .DisableCgroup }}}}\n\n{{{{ end -}}}}\n{line}\n");
        let error = planned(&[("config-v3.toml.tmpl", &template)], |_| {}).unwrap_err();
        assert!(error.contains("config-v3.toml.tmpl: line 5: ") && !error.contains("Secret"), "{line}: {error}");
    }
}
