//! How much memory a node has, which in a container is less than the kernel's total.

use std::ffi::OsString;
use std::fs;
use std::path::Path;

const GIB: u64 = 1 << 30;

/// Sizes in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Memory {
    /// The kernel's total, which is all that the kubelet sees.
    pub machine: u64,
    /// What the node and its pods have together: less if the root of the cgroups that it sees has a limit.
    pub node: u64,
    /// What this process and its children have: less again if their own cgroup has a limit.
    pub own: u64,
    /// Whether the machine has set any aside.
    pub has_huge_pages: bool,
}

impl Memory {
    pub fn detect() -> Self {
        Self::read(Path::new("/"))
    }

    /// What cannot be read counts as no limit.
    fn read(root: &Path) -> Self {
        let text = |path: &Path| fs::read_to_string(root.join(path)).unwrap_or_default();
        let number = |path: &Path, label: &str| {
            text(path).lines().find_map(|line| line.strip_prefix(label)?.split_whitespace().next()?.parse::<u64>().ok())
        };
        let machine = number("proc/meminfo".as_ref(), "MemTotal:").map_or(u64::MAX, |kib| kib.saturating_mul(1024));
        let (tree, controller, file, label) = match root.join("sys/fs/cgroup/cgroup.controllers").exists() {
            true => ("sys/fs/cgroup", "", "memory.max", ""),
            false => ("sys/fs/cgroup/memory", "memory", "memory.stat", "hierarchical_memory_limit "),
        };
        let limit = |group: &Path| number(&Path::new(tree).join(group).join(file), label);
        let node = limit(Path::new("")).map_or(machine, |limit| limit.min(machine));
        let memberships = text("proc/self/cgroup".as_ref());
        let group = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then(|| path.trim_start_matches('/'))
        });
        let own = Path::new(group.unwrap_or_default()).ancestors().filter_map(limit).fold(node, u64::min);
        let has_huge_pages = number("proc/meminfo".as_ref(), "Hugetlb:").is_some_and(|kib| kib > 0);
        Self { machine, node, own, has_huge_pages }
    }

    /// For a Go program, whose heap by default grows to twice what is alive before it is collected. All but a large
    /// node spend processor time to keep it lower, unless the user has set the variable.
    pub fn go_variables(&self) -> Option<(String, OsString)> {
        let percent = self.heap_growth().filter(|_| std::env::var_os("GOGC").is_none())?;
        Some(("GOGC".to_owned(), percent.to_string().into()))
    }

    /// containerd's heap is small, and every run of runc or of a CNI plugin would inherit the cost.
    pub fn go_variables_for_containerd(&self) -> Option<(String, OsString)> {
        self.go_variables().filter(|_| self.own <= GIB)
    }

    fn heap_growth(&self) -> Option<u32> {
        [(GIB, 25), (32 * GIB, 40)].into_iter().find_map(|(size, percent)| (self.own <= size).then_some(percent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn mebibytes(files: &[(&str, &str)]) -> [u64; 3] {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [("proc/meminfo", "MemTotal:        8388608 kB\nMemFree: 1 kB\n")].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let memory = Memory::read(root.path());
        [memory.machine, memory.node, memory.own].map(|bytes| bytes / MIB)
    }

    #[test]
    fn a_containers_limit_holds_for_pods_too_and_a_services_does_not() {
        let v2 = ("sys/fs/cgroup/cgroup.controllers", "memory");
        let in_service = ("proc/self/cgroup", "0::/system.slice/coracle.service\n");
        let unlimited = ("sys/fs/cgroup/system.slice/coracle.service/memory.max", "max\n");
        assert_eq!(mebibytes(&[v2, in_service, unlimited]), [8192; 3]);
        let slice = ("sys/fs/cgroup/system.slice/memory.max", "1073741824\n");
        assert_eq!(mebibytes(&[v2, in_service, unlimited, slice]), [8192, 8192, 1024]);
        assert_eq!(mebibytes(&[v2, in_service, slice, ("sys/fs/cgroup/memory.max", "536870912\n")]), [8192, 512, 512]);
    }

    #[test]
    fn v1_has_a_huge_number_for_no_limit() {
        let with = |limit: u64| {
            let stat = format!("cache 1\nhierarchical_memory_limit {limit}\nhierarchical_memsw_limit 1\n");
            mebibytes(&[
                ("proc/self/cgroup", "4:memory:/docker/a\n0::/\n"),
                ("sys/fs/cgroup/memory/memory.stat", &stat),
            ])
        };
        assert_eq!(with(9_223_372_036_854_771_712), [8192; 3]);
        assert_eq!(with(192 * MIB), [8192, 192, 192]);
    }

    #[test]
    fn smaller_nodes_collect_garbage_more_often() {
        let growth = |mib: u64| {
            Memory { machine: u64::MAX, node: u64::MAX, own: mib * MIB, has_huge_pages: false }.heap_growth()
        };
        assert_eq!([512, 1024, 3800, 31_000, 63_000].map(growth), [Some(25), Some(25), Some(40), Some(40), None]);
    }
}
