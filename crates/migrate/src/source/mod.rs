//! Finds how k3s was started on this machine.

mod shell;
mod syntax;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::ContextKind;
use coracle_config::{Layout, Program, Resolved, Role, read_text};
use serde::{Deserialize, Serialize};
pub(crate) use syntax::Variables;

/// Strongest first.
const UNIT_DIRS: [&str; 5] = [
    "etc/systemd/system",
    "run/systemd/system",
    "usr/local/lib/systemd/system",
    "usr/lib/systemd/system",
    "lib/systemd/system",
];
const BY_HAND: &str = "give k3s's command line by hand, as in `coracle migrate -- server --disable traefik`";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Service {
    /// With `.service`.
    Systemd(String),
    OpenRc(String),
}

impl Service {
    pub fn name(&self) -> &str {
        let (Self::Systemd(name) | Self::OpenRc(name)) = self;
        name
    }
}

/// k3s as it was started.
pub struct Source {
    pub(crate) service: Option<Service>,
    pub(crate) program: Option<PathBuf>,
    pub(crate) variables: Variables,
    pub(crate) is_by_hand: bool,
    pub(crate) resolved: Resolved,
    pub(crate) layout: Layout,
}

#[derive(Debug, Default)]
struct Start {
    /// The program, and then its arguments.
    words: Vec<String>,
    variables: Variables,
}

impl Source {
    /// `by_hand` is what followed `k3s` on its command line. It stands in for the service's, if there is any.
    pub fn find(unit: Option<&str>, by_hand: &[String]) -> Result<Self> {
        let root = Path::new("/");
        let service = choose(services(root), unit)?;
        if by_hand.is_empty() {
            let service = service.with_context(|| format!("found no service of k3s; give --unit, or {BY_HAND}"))?;
            let read = || Self::of(start_of(root, &service)?, Some(service.clone()), false);
            return read().map_err(|error| anyhow!("cannot read {}: {error:#}; {BY_HAND}", service.name()));
        }
        let text = |word: std::ffi::OsString| word.into_string().ok();
        let variables = std::env::vars_os().filter_map(|(name, value)| Some((text(name)?, text(value)?))).collect();
        Self::of(Start { words: [&["k3s".to_owned()], by_hand].concat(), variables }, service, true)
    }

    fn of(Start { words, variables }: Start, service: Option<Service>, is_by_hand: bool) -> Result<Self> {
        let resolved = resolve(words.get(1..).unwrap_or_default(), &variables)?;
        let base = if is_by_hand { std::env::current_dir()? } else { "/".into() };
        let data_dir = crate::settings::text(&resolved, "data-dir").context("--data-dir is blank")?;
        let program = words.first().map(PathBuf::from);
        Ok(Self { service, program, variables, is_by_hand, layout: Layout::new(base.join(data_dir))?, resolved })
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Where k3s keeps iptables and nft, for machines that have none.
    pub fn tools(&self) -> PathBuf {
        self.layout.root().join("data/current/bin/aux")
    }
}

pub(crate) fn resolve(words: &[String], variables: &Variables) -> Result<Resolved> {
    let at = words.iter().position(|word| word == "server" || word == "agent");
    let at = at.context("the command line has neither `server` nor `agent`")?;
    let role = if words[at] == "server" { Role::Server } else { Role::Agent };
    let command = coracle_config::command(role).no_binary_name(true);
    // Go takes one dash or two before any name.
    let respell = |word: &String| {
        let name = word.trim_start_matches('-').split('=').next().unwrap_or_default();
        let is_long = command.get_arguments().any(|arg| arg.get_long() == Some(name));
        if is_long && word.starts_with('-') && !word.starts_with("--") { format!("-{word}") } else { word.clone() }
    };
    let flags: Vec<_> = words[..at].iter().chain(&words[at + 1..]).map(respell).collect();
    let matches = command.try_get_matches_from(flags).map_err(|error| {
        // Anything but a flag's name may be a secret.
        let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).filter(|word| word.starts_with("--"));
        match word.as_deref().and_then(|word| word.split(['=', ' ']).next()) {
            Some(name) => anyhow!("{name} is no flag of a {role}, or lacks its value"),
            None => anyhow!("the command line has a word that belongs to no flag; write a switch as --name=true"),
        }
    })?;
    Ok(Resolved::load(role, &matches, &variables.iter().collect(), Program::K3s))
}

fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    std::fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok())
}

/// Every service, of whatever program.
fn services(root: &Path) -> Vec<Service> {
    let units: BTreeSet<_> = UNIT_DIRS.iter().flat_map(|dir| names_in(&root.join(dir))).collect();
    let is_unit = |name: &String| name.ends_with(".service") && unit_file(root, name).is_some_and(|it| it.is_file());
    let is_script = |name: &String| {
        name.starts_with("k3s")
            && read_text(&root.join("etc/init.d").join(name)).is_ok_and(|it| it.contains("openrc-run"))
    };
    let scripts = names_in(&root.join("etc/init.d")).filter(is_script).map(Service::OpenRc);
    units.into_iter().filter(is_unit).map(Service::Systemd).chain(scripts).collect()
}

fn choose(mut services: Vec<Service>, wanted: Option<&str>) -> Result<Option<Service>> {
    let stem = |name: &str| name.trim_end_matches(".service").to_owned();
    services.retain(|service| match (wanted, stem(service.name())) {
        (Some(wanted), name) => name == stem(wanted),
        (None, name) => name == "k3s" || name.starts_with("k3s-"),
    });
    if let Some(wanted) = wanted {
        ensure!(!services.is_empty(), "there is no service named {wanted}; check --unit");
    }
    if services.len() > 1 {
        let names: Vec<_> = services.iter().map(Service::name).collect();
        bail!("k3s has several services here: {}; name the one in use with --unit", names.join(", "));
    }
    Ok(services.pop())
}

fn unit_file(root: &Path, name: &str) -> Option<PathBuf> {
    UNIT_DIRS.iter().map(|dir| root.join(dir).join(name)).find(|path| path.exists())
}

fn read(path: &Path) -> Result<String> {
    read_text(path).with_context(|| path.display().to_string())
}

fn start_of(root: &Path, service: &Service) -> Result<Start> {
    match service {
        Service::Systemd(name) => start_of_unit(root, name),
        Service::OpenRc(name) => start_of_script(root, name),
    }
}

fn start_of_unit(root: &Path, unit: &str) -> Result<Start> {
    let mut drop_ins = BTreeMap::new();
    for dir in UNIT_DIRS.iter().rev().map(|dir| root.join(dir).join(format!("{unit}.d"))) {
        drop_ins
            .extend(names_in(&dir).filter(|name| name.ends_with(".conf")).map(|name| (name.clone(), dir.join(name))));
    }
    let mut entries = BTreeMap::<String, Vec<String>>::new();
    for path in unit_file(root, unit).into_iter().chain(drop_ins.into_values()) {
        for (key, value) in syntax::service_entries(&read(&path)?) {
            let list = entries.entry(key).or_default();
            if value.is_empty() { list.clear() } else { list.push(value) }
        }
    }
    let mut values = |key: &str| -> Result<Vec<String>> {
        entries.remove(key).unwrap_or_default().iter().map(|text| syntax::with_specifiers(text, unit)).collect()
    };
    let mut start = Start::default();
    for line in values("Environment")? {
        let words = syntax::words(&line)?;
        start.variables.extend(words.iter().filter_map(|it| it.split_once('=')).map(|(a, b)| (a.into(), b.into())));
    }
    for file in values("EnvironmentFile")? {
        let path = root.join(file.trim_start_matches(['-', '/']));
        if path.exists() || !file.starts_with('-') {
            start.variables.extend(syntax::assignments(&read(&path)?));
        }
    }
    let line = values("ExecStart")?.pop().context("it has no ExecStart")?;
    let command = line.trim_start_matches(['-', '@', ':', '+', '!']);
    let prefixes = &line[..line.len() - command.len()];
    for (place, word) in syntax::words(command)?.into_iter().enumerate() {
        match place {
            1 if prefixes.contains('@') => {}
            _ if place == 0 || prefixes.contains(':') => start.words.push(word),
            _ => start.words.extend(syntax::with_variables(&word, &start.variables)?),
        }
    }
    Ok(start)
}

fn start_of_script(root: &Path, name: &str) -> Result<Start> {
    let script = shell::assignments(&read(&root.join("etc/init.d").join(name))?);
    let field = |name: &str| {
        let value = script.get(name).with_context(|| format!("it sets no {name}"))?;
        value.as_ref().with_context(|| format!("its {name} needs a shell"))
    };
    let mut start = Start { words: vec![field("command")?.clone()], variables: Variables::new() };
    // OpenRC evaluates them once more.
    ensure!(!field("command_args")?.contains(['$', '`']), "its arguments need a shell");
    let arguments = syntax::words(field("command_args")?)?;
    start.words.extend(arguments.into_iter().take_while(|word| !word.starts_with('>')));
    for path in ["etc/environment".to_owned(), format!("etc/rancher/k3s/{name}.env")].map(|path| root.join(path)) {
        let text = if path.exists() { read(&path)? } else { continue };
        for (name, value) in shell::assignments(&text) {
            let matters = name.starts_with("K3S_") || name.to_ascii_uppercase().ends_with("_PROXY");
            ensure!(value.is_some() || !matters, "{name} in {} needs a shell; write its value there", path.display());
            start.variables.extend(value.map(|value| (name, value)));
        }
    }
    Ok(start)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(files: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            coracle_host::fs::write_atomic(&root.path().join(path), text, 0o600).unwrap();
        }
        root
    }

    fn start(root: &Path, unit: Option<&str>) -> Result<Start> {
        start_of(root, &choose(services(root), unit)?.unwrap())
    }

    #[test]
    fn drop_ins_and_environment_files_have_the_last_word() {
        let root = machine(&[
            ("lib/systemd/system/k3s-edge.service", "[Service]\nEnvironment=A=1 \"B=2 3\"\nExecStart=/k3s server\n"),
            ("lib/systemd/system/k3s-edge.service.d/a.conf", "[Service]\nEnvironment=HIDDEN=1\n"),
            (
                "etc/systemd/system/k3s-edge.service.d/a.conf",
                "[Service]\r\nEnvironmentFile=-/none\r\nEnvironmentFile=/etc/%N\r\nExecStart=\r\nExecStart=-/k3s agent $B ${A}",
            ),
            ("etc/k3s-edge", "A='from file'\n"),
            ("etc/systemd/system/other.service", ""),
        ]);
        let start = start(root.path(), None).unwrap();
        assert_eq!(start.words, ["/k3s", "agent", "2", "3", "from file"]);
        assert_eq!(start.variables.keys().collect::<Vec<_>>(), ["A", "B"]);
    }

    #[test]
    fn of_two_services_one_must_be_named() {
        let unit = "[Service]\nExecStart=/k3s agent\n";
        let root = machine(&[("etc/systemd/system/k3s.service", ""), ("etc/systemd/system/k3s-agent.service", unit)]);
        assert!(start(root.path(), None).unwrap_err().to_string().contains("k3s-agent.service, k3s.service"));
        assert_eq!(start(root.path(), Some("k3s-agent")).unwrap().words, ["/k3s", "agent"]);
    }

    #[test]
    fn an_openrc_script_is_read() {
        let script = "#!/sbin/openrc-run\ncommand=\"/k3s\"\ncommand_args=\"server \\\n\t'--node-label' \\\n\t'a=b c' \\\n\n    \
                      >>/var/log/k3s.log 2>&1\"\n";
        let root = machine(&[("etc/init.d/k3s", script), ("etc/rancher/k3s/k3s.env", "K3S_TOKEN='t' # ours\nA=$B")]);
        let unknown = machine(&[("etc/init.d/k3s", script), ("etc/rancher/k3s/k3s.env", "K3S_TOKEN=$(cat /t)")]);
        assert!(start(unknown.path(), None).unwrap_err().to_string().starts_with("K3S_TOKEN in "));
        let start = start(root.path(), None).unwrap();
        assert_eq!(start.words, ["/k3s", "server", "--node-label", "a=b c"]);
        assert_eq!(start.variables["K3S_TOKEN"], "t");
    }

    #[test]
    fn flags_are_taken_as_go_takes_them_and_no_mistake_shows_a_value() {
        let resolve = |line: &str| resolve(&syntax::words(line).unwrap(), &Variables::new());
        let resolved = resolve("--debug server -token=a -d /b -c /dev/null").unwrap();
        let found = ["debug", "token", "data-dir"].map(|name| crate::settings::text(&resolved, name).unwrap());
        assert_eq!(found, ["true", "a", "/b"]);
        for line in ["agent --tokn=hunter2", "agent --debug hunter2", "agent -hunter2", "-c 'k3s server hunter2'"] {
            assert!(!resolve(line).unwrap_err().to_string().contains("hunter2"), "{line}");
        }
    }
}
