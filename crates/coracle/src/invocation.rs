//! What the program's name, and the flags that k3s takes before a command, make of the command line.

use std::ffi::OsString;
use std::path::Path;

const CLIENTS: [&str; 3] = ["kubectl", "crictl", "ctr"];

#[derive(Default)]
pub struct Invocation {
    /// The command and its arguments.
    pub words: Vec<OsString>,
    /// What leading flags stand for.
    pub variables: Vec<(&'static str, OsString)>,
    pub wants_k3s_version: bool,
}

impl Invocation {
    pub fn of(mut given: impl Iterator<Item = OsString>) -> Self {
        let program = given.next().unwrap_or_default();
        let (name, mut words) = (Path::new(&program).file_name().unwrap_or_default(), Vec::from_iter(given));
        if CLIENTS.iter().any(|client| name == *client) {
            words.insert(0, name.to_owned());
        }
        let mut invocation = Self { words, ..Self::default() };
        if name == "k3s" {
            invocation.take_leading_flags();
        }
        invocation
    }

    fn take_leading_flags(&mut self) {
        let mut for_the_role = Vec::new();
        let as_flag = |word: &OsString| word.to_str().filter(|word| word.starts_with('-')).map(str::to_owned);
        while let Some(word) = self.words.first().and_then(as_flag) {
            let flag = word.trim_start_matches('-');
            let (flag, value) = flag.split_once('=').map_or((flag, None), |(flag, value)| (flag, Some(value)));
            match (flag, value) {
                ("v" | "version", None) => self.wants_k3s_version = true,
                ("debug", _) => self.variables.push(("CORACLE_DEBUG", value.unwrap_or("true").into())),
                ("d" | "data-dir", Some(dir)) => self.variables.push(("CORACLE_DATA_DIR", dir.into())),
                ("d" | "data-dir", None) if self.words.len() > 1 => {
                    self.variables.push(("CORACLE_DATA_DIR", self.words.remove(1)));
                }
                ("prefer-bundled-bin", _) => for_the_role.push(OsString::from(&word)),
                _ => break,
            }
            self.words.remove(0);
        }
        if self.words.first().is_some_and(|command| command == "server" || command == "agent") {
            self.words.extend(for_the_role);
        }
    }
}

/// Scripts take the third word, or match `v1.N.N+k3sN`. k3s numbers its own releases from 1.
pub fn k3s_version() -> String {
    let (kubernetes, own) = (coracle_components::KUBERNETES_VERSION, env!("CARGO_PKG_VERSION"));
    format!("k3s version v{kubernetes}+k3s0 (coracle)\ncoracle version {own}\n")
}
