//! What would keep this machine from running pods.

use std::net::UdpSocket;

use coracle_config::{AgentSettings, Layout, Node, Problems, Runtime};
use coracle_host::machine::Machine;
use coracle_network::{CniOptions, Overlay};

/// For an agent on its own. Changes nothing.
pub fn check_agent(settings: &AgentSettings, problems: &mut Problems) {
    check_node(&settings.node, problems);
    check_runtime(&settings.runtime, problems);
    check_containerd(&settings.layout, &settings.runtime, problems);
    let failures = [crate::joining::token(settings).err(), crate::joining::given_roots(settings).err()];
    failures.into_iter().flatten().for_each(|failure| problems.push(format_args!("{failure:#}")));
}

/// Changes nothing.
pub fn check_runtime(runtime: &Runtime, problems: &mut Problems) {
    if let Err(found) = coracle_registries::Registries::load(runtime) {
        found.iter().for_each(|problem| problems.push(problem));
    }
}

/// The user's template, drop-ins and default runtime. Changes nothing.
pub fn check_containerd(layout: &Layout, runtime: &Runtime, problems: &mut Problems) {
    let mut search_path = std::env::var_os("PATH").unwrap_or_default();
    crate::SYSTEM_DIRS.iter().for_each(|dir| search_path.push(format!(":{dir}")));
    if let Some(Err(problem)) = runtime.docker.as_ref().map(|_| coracle_runtime::Docker::find_shim(&search_path)) {
        problems.push(problem);
    }
    if runtime.endpoint.is_some() || !coracle_host::users::is_root() {
        return;
    }
    let containerd = coracle_runtime::Containerd {
        program: Default::default(),
        search_path,
        layout: layout.clone(),
        runtime: runtime.clone(),
        own_cni: false,
        debug: false,
        registries: coracle_registries::Registries::load(runtime).unwrap_or_default(),
    };
    if let Err(problem) = containerd.plan(&Machine::detect()) {
        problems.push(problem);
    }
}

/// Changes nothing.
pub fn check_node(node: &Node, problems: &mut Problems) {
    if !coracle_host::users::is_root() {
        return problems.push("a node has to run as root; use sudo, or run a server with --rootless");
    }
    Machine::detect().problems().into_iter().for_each(|problem| problems.push(problem));
    if node.protect_kernel_defaults && node.kubelet_args.keys().all(|key| key != "protect-kernel-defaults") {
        check_kernel_defaults(problems);
    }
    let overlay = node.flannel_conf.as_deref().and_then(|path| Overlay::check_conf(path).err());
    let cni = CniOptions::new(node.flannel_cni_conf.as_deref(), None).err();
    overlay.into_iter().chain(cni).for_each(|problem| problems.push(problem));
    for address in node.ips.iter().filter(|address| UdpSocket::bind((**address, 0)).is_err()) {
        problems.push(format!(
            "--node-ip {address} is not an address of this machine; give one that is, or leave it out to follow the \
             machine's. For one behind NAT use --node-external-ip"
        ));
    }
}

/// The kubelet would exit over these, again and again, once all else has started.
fn check_kernel_defaults(problems: &mut Problems) {
    const WANTED: [(&str, &str); 6] = [
        ("vm.panic_on_oom", "0"),
        ("vm.overcommit_memory", "1"),
        ("kernel.panic", "10"),
        ("kernel.panic_on_oops", "1"),
        ("kernel.keys.root_maxkeys", "1000000"),
        ("kernel.keys.root_maxbytes", "25000000"),
    ];
    for (name, wanted) in WANTED {
        let Ok(found) = std::fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))) else { continue };
        if found.trim() != wanted {
            problems.push(format!(
                "--protect-kernel-defaults: {name} is {}; put {name}={wanted} in /etc/sysctl.d/90-kubelet.conf and run \
                 `sysctl --system`",
                found.trim()
            ));
        }
    }
}
