//! What this machine's kernel and init system offer a container runtime.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

const CAP_NET_ADMIN: u32 = 12;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_SYS_RESOURCE: u32 = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CgroupVersion {
    /// Also with an unused v2 tree beside the v1 hierarchies.
    V1,
    #[default]
    V2,
}

/// The effective capabilities of this process that decide how a node can run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub net_admin: bool,
    pub sys_admin: bool,
    pub sys_resource: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Machine {
    pub cgroup_version: CgroupVersion,
    pub cgroup_controllers: BTreeSet<String>,
    /// systemd is process 1.
    pub systemd: bool,
    pub capabilities: Capabilities,
    /// Root here is not the kernel's root.
    pub user_namespace: bool,
    pub swap: bool,
    /// The kernel enforces AppArmor, and the program that loads profiles is installed.
    pub apparmor: bool,
    /// This process's own value, which children inherit.
    pub oom_score_adj: i32,
    /// The hard limit on open files.
    pub max_open_files: Option<u64>,
}

/// A reason why no pod could run here.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("running pods needs {0}; run as root, or in a privileged container")]
    MissingCapability(&'static str),

    #[error("no cgroups are mounted; run `mount -t cgroup2 cgroup2 /sys/fs/cgroup`")]
    NoCgroups,

    #[error(
        "the memory cgroup is off; add `cgroup_memory=1 cgroup_enable=memory` to the kernel's command line \
         (/boot/firmware/cmdline.txt on a Raspberry Pi) and reboot, or delegate it to this container"
    )]
    NoMemoryCgroup,

    #[error("the {0} cgroup controller is missing; enable it in the kernel, or delegate it to this container")]
    MissingController(&'static str),
}

impl Machine {
    pub fn detect() -> Self {
        Self::read(Path::new("/"))
    }

    /// What cannot be read counts as absent.
    fn read(root: &Path) -> Self {
        let text = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
        let exists = |path: &str| root.join(path).exists();

        let (cgroup_version, cgroup_controllers) = if exists("sys/fs/cgroup/cgroup.controllers") {
            let listed = text("sys/fs/cgroup/cgroup.controllers");
            (CgroupVersion::V2, listed.split_whitespace().map(str::to_owned).collect())
        } else {
            let memberships = text("proc/self/cgroup");
            let mounted = v1_controllers(&memberships).filter(|name| exists(&format!("sys/fs/cgroup/{name}")));
            (CgroupVersion::V1, mounted.map(str::to_owned).collect())
        };
        let uid_map = text("proc/self/uid_map");
        let limits = text("proc/self/limits");
        Self {
            cgroup_version,
            cgroup_controllers,
            systemd: exists("run/systemd/system"),
            capabilities: capabilities(&text("proc/self/status")),
            user_namespace: !uid_map.is_empty() && !uid_map.split_whitespace().eq(["0", "0", "4294967295"]),
            swap: text("proc/swaps").lines().count() > 1,
            apparmor: text("sys/module/apparmor/parameters/enabled").starts_with('Y')
                && exists("sys/kernel/security/apparmor")
                && exists("sbin/apparmor_parser"),
            oom_score_adj: text("proc/self/oom_score_adj").trim().parse().unwrap_or(0),
            max_open_files: field(&limits, "Max open files")
                .and_then(|row| row.split_whitespace().nth(1)?.parse().ok()),
        }
    }

    pub fn has_controller(&self, name: &str) -> bool {
        self.cgroup_controllers.contains(name)
    }

    /// Whether a process may raise a hard limit or lower its OOM score. The kernel asks for the
    /// capability in the first user namespace.
    pub fn can_exceed_limits(&self) -> bool {
        self.capabilities.sys_resource && !self.user_namespace
    }

    /// Where systemd owns the cgroup tree, the runtime and the kubelet must both go through it.
    pub fn uses_systemd_cgroups(&self) -> bool {
        self.systemd && !self.user_namespace
    }

    pub fn problems(&self) -> Vec<Problem> {
        let capabilities =
            [("CAP_SYS_ADMIN", self.capabilities.sys_admin), ("CAP_NET_ADMIN", self.capabilities.net_admin)];
        let mut problems: Vec<_> =
            capabilities.iter().filter(|(_, held)| !held).map(|(name, _)| Problem::MissingCapability(name)).collect();
        let required: &[&'static str] = match self.cgroup_version {
            CgroupVersion::V1 if self.cgroup_controllers.is_empty() => {
                problems.push(Problem::NoCgroups);
                &[]
            }
            CgroupVersion::V1 => &["memory", "cpu", "cpuacct", "cpuset", "pids"],
            CgroupVersion::V2 => &["memory", "cpu", "cpuset", "pids"],
        };
        problems.extend(required.iter().filter(|name| !self.has_controller(name)).map(|&name| match name {
            "memory" => Problem::NoMemoryCgroup,
            other => Problem::MissingController(other),
        }));
        problems
    }
}

fn field<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(label)).map(str::trim)
}

fn v1_controllers(memberships: &str) -> impl Iterator<Item = &str> {
    let lists = memberships.lines().filter_map(|line| line.split(':').nth(1));
    lists.flat_map(|list| list.split(',')).filter(|name| !name.is_empty() && !name.starts_with("name="))
}

fn capabilities(status: &str) -> Capabilities {
    let mask = field(status, "CapEff:").and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0);
    let held = |bit: u32| mask & (1 << bit) != 0;
    Capabilities {
        net_admin: held(CAP_NET_ADMIN),
        sys_admin: held(CAP_SYS_ADMIN),
        sys_resource: held(CAP_SYS_RESOURCE),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ALL_CAPABILITIES: (&str, &str) = ("proc/self/status", "Name:\tx\nCapEff:\t000001ffffffffff\n");

    fn machine(files: &[(&str, &str)]) -> Machine {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        Machine::read(root.path())
    }

    #[test]
    fn an_ordinary_systemd_machine_has_no_problem() {
        let machine = machine(&[
            ALL_CAPABILITIES,
            ("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory hugetlb pids\n"),
            ("run/systemd/system/unit", ""),
            ("proc/self/uid_map", "         0          0 4294967295\n"),
            ("proc/swaps", "Filename Type Size Used Priority\n/swap file 1 0 -2\n"),
            ("proc/self/limits", "Max open files            1024                 524288               files\n"),
        ]);
        assert_eq!(machine.problems(), []);
        assert_eq!((machine.cgroup_version, machine.max_open_files), (CgroupVersion::V2, Some(524_288)));
        assert!(machine.uses_systemd_cgroups() && machine.can_exceed_limits() && machine.swap);
    }

    #[test]
    fn a_v1_controller_counts_only_when_mounted() {
        let machine = machine(&[
            ("proc/self/status", "CapEff:\t000001fffeffffff\n"),
            ("proc/self/cgroup", "5:name=systemd:/\n4:memory:/\n3:cpu,cpuacct:/\n2:cpuset:/\n1:pids:/\n0::/\n"),
            ("sys/fs/cgroup/cpu/tasks", ""),
            ("sys/fs/cgroup/cpuacct/tasks", ""),
            ("sys/fs/cgroup/cpuset/tasks", ""),
            ("sys/fs/cgroup/unified/cgroup.controllers", ""),
        ]);
        assert_eq!(machine.problems(), [Problem::NoMemoryCgroup, Problem::MissingController("pids")]);
        assert!(!machine.can_exceed_limits());
    }

    #[test]
    fn root_of_a_user_namespace_cannot_exceed_limits() {
        assert!(!machine(&[ALL_CAPABILITIES, ("proc/self/uid_map", "0 1000 1\n")]).can_exceed_limits());
    }

    #[test]
    fn every_problem_is_reported_at_once() {
        let expected = [
            Problem::MissingCapability("CAP_SYS_ADMIN"),
            Problem::MissingCapability("CAP_NET_ADMIN"),
            Problem::NoCgroups,
        ];
        assert_eq!(machine(&[]).problems(), expected);
    }
}
