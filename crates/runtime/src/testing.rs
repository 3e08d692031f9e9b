use std::fs;
use std::path::Path;

use coracle_host::machine::{Capabilities, Machine};
use proptest::test_runner::{Config, RngSeed};

pub fn proptest_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A machine with systemd on which root may do everything.
pub fn full_machine() -> Machine {
    Machine {
        cgroup_controllers: ["cpu", "cpuset", "hugetlb", "memory", "pids"].map(String::from).into(),
        systemd: true,
        capabilities: Capabilities { net_admin: true, sys_admin: true, sys_resource: true },
        apparmor: true,
        ..Machine::default()
    }
}

pub fn write(path: &Path, text: &str) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}
