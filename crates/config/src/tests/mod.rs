mod checks;
mod k3s;
mod rootless;
mod sources;
mod table;
mod values;

use std::fs;
use std::path::PathBuf;

use proptest::test_runner::{Config, RngSeed};
use tempfile::TempDir;

use crate::*;

fn fixed_seed() -> Config {
    Config { cases: 256, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn host() -> HostFacts {
    HostFacts { hostname: "Box".into(), ipv6_only: false }
}

/// A directory with a `config.yaml`, so that no test reads the machine's own.
struct Machine(TempDir);

impl Machine {
    fn new(config: impl AsRef<[u8]>) -> Self {
        let machine = Self(TempDir::new().unwrap());
        machine.write("config.yaml", config);
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, content).unwrap();
        path.to_str().unwrap().to_owned()
    }

    fn load(&self, role: Role, arguments: &str, env: &[(&str, &str)]) -> Resolved {
        let start = [role.to_string(), format!("--config={}", self.path("config.yaml").display())];
        let words = start.into_iter().chain(arguments.split_whitespace().map(str::to_owned));
        let matches = command(role).try_get_matches_from(words).unwrap();
        Resolved::load(role, &matches, &env.iter().copied().collect(), Program::Coracle)
    }

    fn server(&self, arguments: &str) -> Resolved {
        self.load(Role::Server, arguments, &[])
    }
}

fn server(arguments: &str) -> Result<ServerSettings, Problems> {
    ServerSettings::from(&Machine::new("").server(arguments), &host())
}

#[track_caller]
fn assert_mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}
