//! The user's template and drop-ins.
//!
//! We merge them ourselves, key by key: with containerd's own `imports`, a drop-in that names one key of a
//! plugin discards all of that plugin's other settings.

use std::path::{Path, PathBuf};

use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::config::{CRI, in_cri};
use super::dialects::{Place, in_version_2};
use super::template::{self, Rendered};
use crate::error::Error;
use crate::files::UserFile;

/// The first that exists is used, as by k3s.
pub const TEMPLATES: [&str; 2] = ["config-v3.toml.tmpl", "config.toml.tmpl"];
pub const DROP_INS: [&str; 2] = ["config.toml.d", "config-v3.toml.d"];

/// One of the user's values, under its key in version 2.
struct Setting {
    key: Vec<String>,
    value: Value,
    file: PathBuf,
    line: usize,
}

pub fn apply(
    ours: Table,
    template: Option<&UserFile>,
    fields: &serde_json::Value,
    drop_ins: &[UserFile],
) -> Result<Table, Error> {
    let (mut config, mut settings) = (ours, Vec::new());
    if let Some(file) = template {
        let text = template::render(&file.text, fields).map_err(|(line, why)| refusal(&file.path, line, &why))?;
        if !text.includes_base {
            // Its socket and directories stay. k3s gives those as arguments, so templates leave them out.
            config.retain(|key, _| key != "plugins" && key != "disabled_plugins");
        }
        settings.extend(read(&file.path, &text)?);
    }
    for file in drop_ins {
        settings.extend(read(&file.path, &Rendered::verbatim(&file.text))?);
    }
    if let Some(Value::Array(disabled)) = config.get_mut("disabled_plugins") {
        disabled.retain(|plugin| !settings.iter().any(|setting| setting.needs(plugin.as_str().unwrap_or_default())));
    }
    for setting in &settings {
        set(&mut config, &setting.key, setting.value.clone());
    }
    let has_hosts = in_cri(&config, &["registry", "config_path"]).is_some_and(|path| path.as_str() != Some(""));
    match settings.iter().find_map(|setting| Some((setting, setting.obstacle(has_hosts)?))) {
        Some((setting, why)) => Err(refusal(&setting.file, setting.line, why)),
        None => Ok(config),
    }
}

impl Setting {
    fn needs(&self, plugin: &str) -> bool {
        let chosen = self.value.as_str().filter(|_| self.key.last().is_some_and(|name| name == "snapshotter"));
        self.key.get(1).is_some_and(|name| name == plugin)
            || chosen.is_some_and(|name| plugin.strip_prefix("io.containerd.snapshotter.v1.") == Some(name))
    }

    fn obstacle(&self, has_hosts: bool) -> Option<&'static str> {
        match self.key.iter().map(String::as_str).collect::<Vec<_>>()[..] {
            ["grpc", "address"] if self.value.as_str() != Some(crate::CONTAINERD_SOCKET) => {
                Some("the managed containerd's socket cannot be moved; remove the line")
            }
            ["plugins", CRI, "registry", "mirrors", _, "rewrite", ..] => {
                Some("only k3s's containerd reads a rewrite here; move it to registries.yaml")
            }
            ["plugins", CRI, "registry", "mirrors", ..] | ["plugins", CRI, "registry", "configs", _, "tls", ..]
                if has_hosts =>
            {
                Some("containerd takes no mirror or TLS setting beside its config_path; move it to registries.yaml")
            }
            _ => None,
        }
    }
}

fn refusal(file: &Path, line: usize, why: &str) -> Error {
    Error::BadFile { path: file.to_owned(), reason: format!("line {line}: {why}") }
}

fn read(file: &Path, source: &Rendered) -> Result<Vec<Setting>, Error> {
    // Without the quoted line, which may hold a registry's password.
    let malformed = |error: toml::de::Error| {
        refusal(file, source.line_at(error.span().map_or(0, |span| span.start)), error.message())
    };
    let table: Table = source.text.parse().map_err(malformed)?;
    let places = DeValue::Table(DeTable::parse(&source.text).map_err(malformed)?.into_inner());
    let is_version_3 = match table.get("version") {
        Some(version) => version.as_integer() == Some(3),
        None => file.iter().any(|part| part == TEMPLATES[0] || part == DROP_INS[1]),
    };
    let mut settings = Vec::new();
    for (key, value) in leaves(&table) {
        let found = key.iter().try_fold((&places, 0), |(outer, _), name| {
            outer.get(*name).map(|inner| (inner.get_ref(), inner.span().start))
        });
        let line = source.line_at(found.map_or(0, |(_, offset)| offset));
        let place = match key[..] {
            ["version"] if matches!(value.as_integer(), Some(1..=3)) => Place::Needless,
            ["version"] => return Err(refusal(file, line, "write the file in version 2 or 3 of the format")),
            ["imports"] if value.as_array().is_some_and(|all| all.iter().all(names_drop_ins)) => Place::Needless,
            ["imports"] if is_version_3 => return Err(refusal(file, line, "move these files to config-v3.toml.d")),
            _ => in_version_2(&key, value, is_version_3),
        };
        match place {
            Place::At(key, value) => settings.push(Setting { key, value, file: file.to_owned(), line }),
            Place::Needless => {}
            Place::Nowhere => {
                let why = format!("containerd 1.7 has nothing that is exactly this {}; remove it", key.join("."));
                return Err(refusal(file, line, &why));
            }
        }
    }
    Ok(settings)
}

fn names_drop_ins(pattern: &Value) -> bool {
    let pattern = Path::new(pattern.as_str().unwrap_or_default());
    DROP_INS.iter().any(|dir| pattern.ends_with(format!("agent/etc/containerd/{dir}/*.toml")))
}

fn leaves(table: &Table) -> Vec<(Vec<&str>, &Value)> {
    let mut found = Vec::new();
    for (name, value) in table {
        let inner = value.as_table().map_or_else(|| vec![(Vec::new(), value)], leaves);
        found.extend(inner.into_iter().map(|(key, value)| ([vec![name.as_str()], key].concat(), value)));
    }
    found
}

fn set(table: &mut Table, key: &[impl AsRef<str>], value: Value) {
    match key {
        [] => {}
        [name] => drop(table.insert(name.as_ref().to_owned(), value)),
        [name, rest @ ..] => {
            let mut inner = match table.remove(name.as_ref()) {
                Some(Value::Table(inner)) => inner,
                _ => Table::new(),
            };
            set(&mut inner, rest, value);
            table.insert(name.as_ref().to_owned(), inner.into());
        }
    }
}
