//! What a template can read, under k3s's names.

use std::collections::BTreeMap;

use coracle_config::Secret;
use coracle_host::machine::Machine;
use coracle_registries::{Registries, Registry};
use serde_json::{Value, json};

use crate::containerd::handlers::Handler;
use crate::containerd::{Containerd, config};
use crate::error::Error;
use crate::files::path_text;

/// Values come from `ours`, the generated configuration, wherever it has them.
pub fn of(settings: &Containerd, machine: &Machine, handlers: &[Handler], ours: &toml::Table) -> Result<Value, Error> {
    let (ours, etc) = (json!(ours), settings.layout.agent_etc_containerd());
    let cri = &ours["plugins"][config::CRI];
    let extra = handlers.iter().map(|it| (it.name, json!({"RuntimeType": it.kind, "BinaryName": it.program})));
    let extra: BTreeMap<_, _> = extra.collect();
    Ok(json!({
        "Program": "coracle",
        "DisableCgroup": false,
        "SystemdCgroup": machine.uses_systemd_cgroups(),
        "IsRunningInUserNS": machine.user_namespace,
        "EnableUnprivileged": cri["enable_unprivileged_icmp"],
        "NonrootDevices": settings.runtime.nonroot_devices,
        "NoDefaultEndpoint": settings.runtime.disable_default_registry_endpoint,
        "ExtraRuntimes": extra,
        "PrivateRegistryConfig": registries(&settings.registries),
        "NodeConfig": {
            "SELinux": settings.runtime.selinux,
            "NoFlannel": settings.own_cni,
            "DefaultRuntime": settings.runtime.default_runtime.as_deref().unwrap_or_default(),
            "Containerd": {
                "Address": ours["grpc"]["address"],
                "Root": ours["root"],
                "State": ours["state"],
                "Opt": path_text(settings.layout.agent_containerd())?,
                "Config": path_text(etc.join("config.toml"))?,
                "Template": path_text(&etc)?,
                "Registry": cri["registry"]["config_path"],
                "SELinux": settings.runtime.selinux,
                "BlockIOConfig": "",
                "RDTConfig": "",
            },
            "AgentConfig": {
                "PauseImage": cri["sandbox_image"],
                "Snapshotter": cri["containerd"]["snapshotter"],
                "CNIBinDir": cri["cni"]["bin_dir"],
                "CNIConfDir": cri["cni"]["conf_dir"],
                "ImageServiceSocket": path_text(settings.runtime.image_endpoint.clone().unwrap_or_default())?,
                "Systemd": machine.uses_systemd_cgroups(),
            },
        },
    }))
}

fn registries(registries: &Registries) -> Value {
    let mut configs = BTreeMap::new();
    let empty = || json!({"Auth": null, "TLS": null});
    let text = |secret: &Option<Secret>| json!(secret.as_ref().map_or("", |secret| secret.expose()));
    for (host, given) in &registries.credentials {
        configs.entry(host.as_str()).or_insert_with(empty)["Auth"] = json!({
            "Username": text(&given.username),
            "Password": text(&given.password),
            "Auth": text(&given.auth),
            "IdentityToken": text(&given.identity_token),
        });
    }
    let file = |path: &Option<std::path::PathBuf>| json!(path.clone().unwrap_or_default().to_string_lossy());
    for endpoint in registries.by_name.values().flat_map(|registry| &registry.endpoints) {
        let (tls, host) = (&endpoint.tls, endpoint.url.as_deref().and_then(|url| url.split('/').nth(2)));
        if let Some(host) = host.filter(|_| *tls != coracle_registries::Tls::default()) {
            configs.entry(host).or_insert_with(empty)["TLS"] = json!({
                "CAFile": file(&tls.ca_file),
                "CertFile": file(&tls.cert_file),
                "KeyFile": file(&tls.key_file),
                "InsecureSkipVerify": tls.insecure_skip_verify,
            });
        }
    }
    let mirrors: BTreeMap<_, _> =
        registries.by_name.iter().filter_map(|(name, it)| Some((name, mirror(it)?))).collect();
    json!({"Mirrors": mirrors, "Configs": configs})
}

fn mirror(registry: &Registry) -> Option<Value> {
    let mirrors = registry.endpoints.iter().filter(|endpoint| !endpoint.is_origin);
    let urls: Vec<_> = mirrors.filter_map(|endpoint| endpoint.url.as_deref()).collect();
    // Stock containerd cannot rewrite, so a template that asks for rewrites is refused where there are some.
    let rewrites = registry.endpoints.iter().any(|endpoint| !endpoint.rewrites.is_empty());
    (!urls.is_empty())
        .then(|| if rewrites { json!({"Endpoints": urls}) } else { json!({"Endpoints": urls, "Rewrites": {}}) })
}
