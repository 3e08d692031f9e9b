//! Turns flags and variables into a drop-in of the settings file and a file of variables.
//!
//! Both are read back by the next installation, which changes only what it is given. So an upgrade needs no flags.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use coracle_config::{Env, Program, Resolved, Role, Value, quote};

/// Late in the alphabet, since flags win over files.
pub const DROP_IN: &str = "zz-install.yaml";
/// Each does its work once, and a service would do it at every start.
const ONCE_ONLY: [&str; 2] = ["cluster-reset", "cluster-reset-restore-path"];
/// What the service keeps of its environment besides Coracle's own variables, in either case.
pub const CARRIED_VARIABLES: [&str; 6] =
    ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"];

type Flags = BTreeMap<String, Vec<String>>;

/// What to install.
#[derive(Clone)]
pub struct Request {
    pub role: Role,
    /// By long name, each with its values; `true` turns a switch on. A blank takes back what was installed before.
    pub flags: Flags,
    /// An environment, of which only what concerns Coracle is taken.
    pub variables: BTreeMap<String, String>,
}

impl Request {
    /// This process's environment, and `matches` of [`coracle_config::command`].
    pub fn from_command_line(role: Role, matches: &ArgMatches) -> Self {
        let given = |arg: &clap::Arg| {
            let name = arg.get_id().as_str();
            Some((name.to_owned(), matches.try_get_many::<String>(name).ok()??.cloned().collect()))
        };
        let text = |word: OsString| word.into_string().ok();
        Self {
            role,
            flags: coracle_config::command(role).get_arguments().filter_map(given).collect(),
            variables: std::env::vars_os().filter_map(|(name, value)| Some((text(name)?, text(value)?))).collect(),
        }
    }
}

pub struct Settings {
    pub config: PathBuf,
    /// As the service will find them.
    pub resolved: Resolved,
    pub drop_in: String,
    pub variables: String,
}

impl Settings {
    /// `config` and `variables` are what an earlier installation has left.
    pub fn merge(request: &Request, config: &Path, variables: &str) -> Result<Self> {
        let role = request.role;
        let mut given = request.flags.clone();
        if config != Path::new(Program::Coracle.config_file()) {
            given.entry("config".into()).or_insert_with(|| vec![config.to_string_lossy().into_owned()]);
        }
        let now = resolve(role, &given, &request.variables.iter().collect())?;
        let mut flags = read_back(role, &drop_in_of(config))?;
        let config = now.get("config").and_then(|config| config.exposed_texts().pop()).unwrap_or_default();
        let config = std::path::absolute(config).context("--config is blank")?;

        let uses_s3 = |flags: &Flags| flags.get("etcd-s3").is_some_and(|on| *on == ["true"]);
        let uses_s3 = uses_s3(&flags) || now.get("etcd-s3").is_some_and(|on| on.exposed_value() == Value::Switch(true));
        for setting in now.settings() {
            let (name, source) = (setting.name(), setting.source());
            // Other programs' keys are often in the environment.
            let from_variable = source.starts_with("environment") && (uses_s3 || !source.contains(" AWS_"));
            let Some(texts) = given.remove(name).or_else(|| from_variable.then(|| setting.exposed_texts())) else {
                continue;
            };
            let mut texts: Vec<_> = texts.into_iter().filter(|text| !text.trim().is_empty()).collect();
            if !matches!(setting.exposed_value(), Value::List(_)) {
                texts = texts.pop().into_iter().collect();
            }
            if setting.is_path() {
                texts = texts.iter().map(|text| absolute(text.trim())).collect::<Result<_>>()?;
            }
            flags.insert(name.into(), texts);
        }
        flags.retain(|name, texts| name != "config" && !texts.is_empty());

        let mut all = flags.clone();
        // Were it given, the default would have to exist.
        if config != Path::new(Program::Coracle.config_file()) {
            all.insert("config".into(), vec![config.to_string_lossy().into_owned()]);
        }
        let resolved = resolve(role, &all, &Env::default())?;
        // A mistake in a variable shows only here.
        now.problems().clone().into_result(())?;
        for name in ONCE_ONLY {
            if resolved.get(name).is_some_and(|it| it.is_set() && it.exposed_value() != Value::Switch(false)) {
                bail!("--{name} is for one run; leave it out here, and run `coracle {role} --{name}` by hand");
            }
        }
        let is_flags = |name: &str| resolved.settings().iter().any(|it| it.variables().iter().any(|it| it == name));
        let others = request.variables.iter().filter(|(name, _)| is_carried(name) && !is_flags(name));
        Ok(Self {
            variables: merge_variables(variables, others)?,
            drop_in: render(&flags, &resolved),
            config,
            resolved,
        })
    }
}

pub fn drop_in_of(config: &Path) -> PathBuf {
    let mut dir = config.as_os_str().to_owned();
    dir.push(".d");
    Path::new(&dir).join(DROP_IN)
}

fn matches(role: Role, flags: &Flags) -> Result<ArgMatches> {
    let words = flags.iter().flat_map(|(name, texts)| texts.iter().map(move |text| format!("--{name}={text}")));
    Ok(coracle_config::command(role).no_binary_name(true).try_get_matches_from(words)?)
}

fn resolve(role: Role, flags: &Flags, env: &Env) -> Result<Resolved> {
    Ok(Resolved::load_without(role, &matches(role, flags)?, env, Program::Coracle, Some(DROP_IN)))
}

/// The settings in `config` and its drop-ins, mistakes and all.
pub fn load(role: Role, config: &Path) -> Result<Resolved> {
    let flags = [("config".into(), vec![config.to_string_lossy().into_owned()])].into();
    Ok(Resolved::load(role, &matches(role, &flags)?, &Env::default(), Program::Coracle))
}

fn read_back(role: Role, drop_in: &Path) -> Result<Flags> {
    if !drop_in.exists() {
        return Ok(Flags::new());
    }
    let resolved = load(role, drop_in)?;
    resolved.problems().clone().into_result(())?;
    Ok(resolved
        .settings()
        .iter()
        .filter(|it| it.is_set())
        .map(|it| (it.name().to_owned(), it.exposed_texts()))
        .collect())
}

/// The service starts in another directory. A '~' is left for the check of the settings to refuse.
fn absolute(path: &str) -> Result<String> {
    Ok(if path.starts_with('~') { path.into() } else { std::path::absolute(path)?.to_string_lossy().into_owned() })
}

fn render(flags: &Flags, resolved: &Resolved) -> String {
    let mut text = "# The flags given to `coracle install`. They win over the other settings files.\n".to_owned();
    for (name, texts) in flags {
        let quoted = texts.iter().map(|text| quote(text)).collect::<Vec<_>>().join(", ");
        // With '+' a list adds to the other files', as on a command line.
        let is_list = resolved.get(name).is_some_and(|setting| matches!(setting.exposed_value(), Value::List(_)));
        text += &if is_list { format!("{name}+: [{quoted}]\n") } else { format!("{name}: {quoted}\n") };
    }
    text
}

fn is_carried(name: &str) -> bool {
    let is_ours = name.starts_with("CORACLE_") || name.starts_with("K3S_");
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    is_plain && (is_ours || CARRIED_VARIABLES.iter().any(|carried| carried.eq_ignore_ascii_case(name)))
}

/// In the syntax of systemd's `EnvironmentFile`. A blank value takes a variable away.
fn merge_variables<'a>(before: &str, given: impl Iterator<Item = (&'a String, &'a String)>) -> Result<String> {
    let mut lines: Vec<String> = before.lines().map(Into::into).collect();
    for (name, value) in given {
        ensure!(!value.contains(char::is_control), "the variable {name} holds a control character; set it again");
        let escape = |c: char| if "\"\\`$".contains(c) { format!("\\{c}") } else { c.to_string() };
        let line = format!("{name}=\"{}\"", value.chars().map(escape).collect::<String>());
        if !lines.contains(&line) {
            lines.retain(|line| line.split_once('=').is_none_or(|(before, _)| before.trim() != name));
            lines.extend((!value.is_empty()).then_some(line));
        }
    }
    Ok(lines.into_iter().map(|line| line + "\n").collect())
}

#[cfg(test)]
mod tests {
    use coracle_config::Setting;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    struct Machine(tempfile::TempDir);

    impl Machine {
        fn with(users: &str) -> Self {
            let machine = Self(tempfile::tempdir().unwrap());
            std::fs::write(machine.config(), users).unwrap();
            machine
        }

        fn config(&self) -> PathBuf {
            self.0.path().join("config.yaml")
        }

        /// Writes the drop-in, and sees that the service would find what was checked.
        fn install(&self, flags: &[(&str, &str)], variables: &[(&str, &str)]) -> Result<Settings> {
            let mut request = Request { role: Role::Server, flags: Flags::new(), variables: BTreeMap::new() };
            flags.iter().for_each(|&(name, text)| request.flags.entry(name.into()).or_default().push(text.into()));
            request.variables.extend(variables.iter().map(|&(name, text)| (name.into(), text.into())));
            let settings = Settings::merge(&request, &self.config(), "")?;
            coracle_host::fs::write_atomic(&drop_in_of(&settings.config), &settings.drop_in, 0o600)?;
            let all = |resolved: &Resolved| resolved.settings().iter().map(Setting::exposed_texts).collect::<Vec<_>>();
            assert_eq!(all(&load(Role::Server, &self.config())?), all(&settings.resolved));
            Ok(settings)
        }
    }

    fn value(settings: &Settings, name: &str) -> String {
        settings.resolved.get(name).unwrap().exposed_texts().join(" ")
    }

    #[test]
    fn a_later_installation_changes_only_what_it_is_given() {
        let machine = Machine::with("tls-san: [users]\nnode-name: users\n");
        let flags = [("tls-san", "a"), ("tls-san", "b"), ("node-name", "n"), ("debug", "true")];
        let first = machine.install(&flags, &[("K3S_TOKEN", "one")]).unwrap();
        assert_eq!(["tls-san", "node-name", "token"].map(|name| value(&first, name)), ["users a b", "n", "one"]);
        assert_eq!(machine.install(&[], &[]).unwrap().drop_in, first.drop_in);

        let third = machine.install(&[("tls-san", "c"), ("node-name", "")], &[("CORACLE_TOKEN", "two")]).unwrap();
        let found = ["tls-san", "node-name", "token", "debug"].map(|name| value(&third, name));
        assert_eq!(found, ["users c", "users", "two", "true"]);
    }

    #[test]
    fn only_variables_that_concern_coracle_are_carried() {
        let variables = [("https_proxy", "http://a:p$\"w@b"), ("AWS_ACCESS_KEY_ID", "key"), ("HOME", "/root")];
        let settings = Machine::with("").install(&[], &variables).unwrap();
        assert_eq!(settings.variables, "https_proxy=\"http://a:p\\$\\\"w@b\"\n");
        assert_eq!(value(&settings, "etcd-s3-access-key"), "");
        let with_s3 = Machine::with("etcd-s3: true").install(&[], &variables).unwrap();
        assert_eq!(value(&with_s3, "etcd-s3-access-key"), "key");

        let blank = BTreeMap::from([("https_proxy".to_owned(), String::new())]);
        assert_eq!(merge_variables(&format!("A=1\n{}", settings.variables), blank.iter()).unwrap(), "A=1\n");
    }

    #[test]
    fn a_relative_path_is_pinned_down() {
        let settings = Machine::with("").install(&[("data-dir", "here")], &[]).unwrap();
        assert_eq!(Path::new(&value(&settings, "data-dir")), std::env::current_dir().unwrap().join("here"));
    }

    #[test]
    fn a_reset_is_not_made_permanent() {
        let refusal = Machine::with("").install(&[("cluster-reset", "true")], &[]).err().unwrap();
        assert!(refusal.to_string().contains("for one run"), "{refusal}");
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 24, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default()
        })]

        #[test]
        fn any_text_stays_text(middle in r#"([ -~\n\t\u{85}\u{2028}\u{feff}é]|: | #|null){0,20}"#) {
            let text = format!("!{middle}*");
            let settings = Machine::with("").install(&[("token", &text), ("kubelet-arg", &text)], &[]).unwrap();
            prop_assert_eq!([value(&settings, "token"), value(&settings, "kubelet-arg")], [text.as_str(); 2]);
        }
    }
}
