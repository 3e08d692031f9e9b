//! What a rootless server needs of its machine, most of which only root can provide.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coracle_config::{Problems, Rootless, ServerSettings, parse_bool};
use coracle_host::{fs, ports};
use rustix::fs::{Access, access};

use crate::cgroup::Cgroup;
use crate::ids::{Map, NEEDED, User};
use crate::{mounts, slirp};

const PROGRAMS: [(&str, &str); 3] = [
    ("newuidmap", "uidmap (shadow-utils on Fedora)"),
    ("newgidmap", "uidmap (shadow-utils on Fedora)"),
    ("slirp4netns", "slirp4netns"),
];
const CONTROLLERS: [&str; 4] = ["cpu", "cpuset", "memory", "pids"];
const IN_A_UNIT: &str = "`systemd-run --user --pty -p Delegate=yes -p KillMode=mixed coracle server --rootless`";

/// Changes nothing. `is_running` is for a server that has its ports already.
pub fn check(settings: &ServerSettings, is_running: bool, problems: &mut Problems) {
    let Some(network) = &settings.rootless else { return };
    let machine = Machine::read();
    machine.problems().into_iter().for_each(|problem| problems.push(problem));
    if machine.user.uid == 0 {
        return;
    }
    unheeded(|name| std::env::var_os(name)).for_each(|problem| problems.push(problem));
    let in_data_dir = settings.layout.rootless().join("file");
    let written = [
        ("data-dir", Some(&in_data_dir)),
        ("write-kubeconfig", Some(&settings.kubeconfig.path)),
        ("log", settings.logging.file.as_ref()),
    ];
    for (flag, path) in written.into_iter().filter_map(|(flag, path)| Some((flag, path?))) {
        if let Some(dir) = mounts::covering(path) {
            problems
                .push(format!("--{flag}: a rootless node has a {} of its own; choose another place", dir.display()));
        } else if let Err(error) = fs::check_writable(path) {
            problems.push(format!("--{flag}: {error}; choose a place of this user's"));
        }
    }
    if !is_running {
        check_ports(network, problems);
    }
}

fn check_ports(network: &Rootless, problems: &mut Problems) {
    if UdpSocket::bind((network.bind_address, 0)).is_err() {
        let address = network.bind_address;
        return problems.push(format!("--bind-address {address} is not an address of this machine; give one that is"));
    }
    for forward in slirp::gateway_forwards(network) {
        let port = forward.host_port;
        let why = match std::net::TcpListener::bind(SocketAddr::from((forward.host_addr, port))) {
            Ok(_) => continue,
            Err(error) if error.kind() == ErrorKind::PermissionDenied => "is closed to ordinary users".to_owned(),
            Err(_) => ports::holder(port).map_or("is in use by another program".to_owned(), |holder| {
                format!("is in use by {} (process {})", holder.name(), holder.pid)
            }),
        };
        let flag = if network.gateway_ports.first() == Some(&port) { "https-listen-port" } else { "supervisor-port" };
        problems.push(format!("port {port} of this machine {why}; choose another with --{flag}"));
    }
}

/// Those of k3s's variables that ask for what is not done here.
fn unheeded(variable: impl Fn(&str) -> Option<OsString>) -> impl Iterator<Item = String> {
    type IsMet = fn(&str) -> bool;
    let rules: [(&str, IsMet, &str); 3] = [
        ("K3S_ROOTLESS_ENABLE_IPV6", |value| matches!(parse_bool(value), Ok(false)), "the node's network has no IPv6"),
        (
            "K3S_ROOTLESS_PORT_DRIVER",
            |value| value.eq_ignore_ascii_case("slirp4netns"),
            "slirp4netns forwards the ports",
        ),
        ("K3S_ROOTLESS_COPYUPDIRS", |_| false, "only /etc, /run, /var/lib and /var/log are the node's own"),
    ];
    rules.into_iter().filter_map(move |(name, is_met, why)| {
        let value = variable(name).filter(|value| !value.is_empty())?;
        (!is_met(&value.to_string_lossy())).then(|| format!("{name} is not supported, since {why}; unset it"))
    })
}

pub(crate) fn find(program: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let dirs = std::env::split_paths(&path).filter(|dir| dir.is_absolute());
    let mut files = dirs.map(|dir| dir.join(program));
    let found = files.find(|file| file.is_file() && access(file, Access::EXEC_OK).is_ok());
    found.with_context(|| format!("{program} is not on the PATH; install it"))
}

#[derive(Clone)]
struct Machine {
    user: User,
    /// Of users, and of groups.
    lent_ids: [u64; 2],
    missing_programs: Vec<(&'static str, &'static str)>,
    cgroup: Option<Cgroup>,
    /// A sysctl that keeps user namespaces from this process, and the value that would not.
    barrier: Option<(&'static str, &'static str)>,
    filters_bridges: bool,
    has_tun: bool,
}

impl Machine {
    fn read() -> Self {
        let holds = |path: &str, value: &str| std::fs::read_to_string(path).is_ok_and(|text| text.trim() == value);
        let is = |sysctl: &str, value| holds(&format!("/proc/sys/{}", sysctl.replace('.', "/")), value);
        // A profile, even one that confines nothing, may allow them.
        let has_no_profile = holds("/proc/self/attr/current", "unconfined");
        let barriers = [
            ("user.max_user_namespaces", "0", "15000", true),
            ("kernel.unprivileged_userns_clone", "0", "1", true),
            ("kernel.apparmor_restrict_unprivileged_userns", "1", "0", has_no_profile),
        ];
        let barrier = barriers.into_iter().find(|(sysctl, closed, _, applies)| *applies && is(sysctl, closed));
        let user = User::current();
        Self {
            lent_ids: Map::both_of(&user).map(|map| map.lent()),
            missing_programs: PROGRAMS.into_iter().filter(|(program, _)| find(program).is_err()).collect(),
            cgroup: Cgroup::own(),
            barrier: barrier.map(|(sysctl, _, open, _)| (sysctl, open)),
            // The kernel loads the other modules when they are first used, also for a user.
            filters_bridges: Path::new("/proc/sys/net/bridge").exists(),
            has_tun: std::fs::File::options().read(true).write(true).open("/dev/net/tun").is_ok(),
            user,
        }
    }

    fn problems(&self) -> Vec<String> {
        if self.user.uid == 0 {
            return vec!["--rootless is for an ordinary user; run this without sudo, or leave the flag out".to_owned()];
        }
        let (name, mut problems) = (&self.user.name, Vec::new());
        for (kind, lent) in ["subuid", "subgid"].into_iter().zip(self.lent_ids).filter(|(_, lent)| *lent < NEEDED) {
            problems.push(format!(
                "/etc/{kind} lends {name} {lent} ids, and pods need {NEEDED}; run `sudo usermod --add-{kind}s \
                 FIRST-LAST {name}` with a range that nobody has, such as 1000000-1065535"
            ));
        }
        for (program, package) in &self.missing_programs {
            problems.push(format!("{program} is not on the PATH; install the package {package}"));
        }
        problems.extend(self.cgroup_problem());
        problems.extend(self.barrier.map(|(sysctl, open)| {
            format!(
                "{sysctl} keeps user namespaces from ordinary users; put {sysctl}={open} in \
                 /etc/sysctl.d/90-coracle.conf and run `sudo sysctl --system`"
            )
        }));
        if !self.filters_bridges {
            problems.push(
                "Services need the module br_netfilter, which only root can load; run `sudo modprobe br_netfilter`, \
                 and name it in /etc/modules-load.d/coracle.conf"
                    .to_owned(),
            );
        }
        if !self.has_tun {
            let fix = "run `sudo modprobe tun`, and give the file mode 0666";
            problems.push(format!("this user cannot open /dev/net/tun, which the node's network needs; {fix}"));
        }
        problems
    }

    fn cgroup_problem(&self) -> Option<String> {
        let Some(Cgroup { dir, controllers, is_writable }) = &self.cgroup else {
            let fix = "add systemd.unified_cgroup_hierarchy=1 to the kernel's command line and reboot";
            return Some(format!("--rootless needs cgroup v2 at /sys/fs/cgroup, since v1 cannot be delegated; {fix}"));
        };
        let dir = dir.display();
        if !is_writable {
            return Some(format!("the cgroup {dir} is not delegated to this user; start the server with {IN_A_UNIT}"));
        }
        let missing: Vec<_> = CONTROLLERS.into_iter().filter(|name| !controllers.iter().any(|it| it == name)).collect();
        (!missing.is_empty()).then(|| {
            format!(
                "the cgroup {dir} lacks the controllers {}; put `Delegate=cpu cpuset io memory pids` under [Service] in \
                 /etc/systemd/system/user@.service.d/delegate.conf, reboot, and start the server with {IN_A_UNIT}",
                missing.join(", ")
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cgroup(controllers: &str, is_writable: bool) -> Option<Cgroup> {
        Some(Cgroup { dir: "/c".into(), controllers: controllers.split(' ').map(Into::into).collect(), is_writable })
    }

    #[test]
    fn each_lack_is_refused_alone_with_its_fix() {
        let ready = || Machine {
            user: User { name: "ann".into(), uid: 1000, gid: 1000 },
            lent_ids: [NEEDED; 2],
            missing_programs: Vec::new(),
            cgroup: cgroup("cpuset cpu memory pids", true),
            barrier: None,
            filters_bridges: true,
            has_tun: true,
        };
        assert_eq!(ready().problems(), [""; 0]);
        let root = User { name: "root".into(), uid: 0, gid: 0 };
        let cases = [
            (Machine { user: root, lent_ids: [0; 2], ..ready() }, "without sudo"),
            (Machine { lent_ids: [NEEDED, NEEDED - 1], ..ready() }, "usermod --add-subgids FIRST-LAST ann"),
            (Machine { missing_programs: vec![PROGRAMS[0]], ..ready() }, "install the package uidmap"),
            (Machine { cgroup: None, ..ready() }, "systemd.unified_cgroup_hierarchy=1"),
            (Machine { cgroup: cgroup("memory pids", false), ..ready() }, "not delegated to this user; start"),
            (Machine { cgroup: cgroup("cpuset memory pids", true), ..ready() }, "lacks the controllers cpu; put"),
            (Machine { barrier: Some(("user.max_user_namespaces", "9")), ..ready() }, "user.max_user_namespaces=9"),
            (Machine { filters_bridges: false, ..ready() }, "sudo modprobe br_netfilter"),
            (Machine { has_tun: false, ..ready() }, "sudo modprobe tun"),
        ];
        for (machine, fix) in cases {
            let problems = machine.problems();
            assert!(matches!(&problems[..], [only] if only.contains(fix)), "{fix}: {problems:?}");
        }
    }

    #[test]
    fn a_variable_of_k3s_is_refused_unless_it_asks_for_what_is_done() {
        let refusals = |name: &str, value: &str| unheeded(|asked| (asked == name).then(|| value.into())).count();
        assert_eq!(["true", "false", ""].map(|value| refusals("K3S_ROOTLESS_ENABLE_IPV6", value)), [1, 0, 0]);
        assert_eq!(["builtin", "slirp4netns"].map(|value| refusals("K3S_ROOTLESS_PORT_DRIVER", value)), [1, 0]);
        assert_eq!(refusals("K3S_ROOTLESS_COPYUPDIRS", "/opt"), 1);
    }
}
