//! The secrets that a node has, so that they can be taken out of whatever quotes them.

use std::io::Read;
use std::path::{Path, PathBuf};

use coracle_config::Value as Setting;
use coracle_join::NodeIdentity;
use coracle_pki::server::Files;
use serde_json::Value;

use crate::Subject;

const LARGEST_FILE: u64 = 1 << 20;
/// Parts of the names of variables, and of keys in files, whose values are secret.
const TELLING: [&str; 7] = ["token", "secret", "password", "auth", "psk", "access_key", "endpoint"];

fn read(path: &Path) -> String {
    let mut bytes = Vec::new();
    // A pipe would be emptied, or never end.
    if path.is_file() {
        let _ = std::fs::File::open(path).and_then(|file| file.take(LARGEST_FILE).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned()
}

pub(crate) fn secrets_of(subject: &Subject) -> Vec<String> {
    let mut secrets = Vec::new();
    let mut word_files = vec![PathBuf::from(NodeIdentity::PASSWORD_FILE)];
    let files = Files::new(&subject.layout().server());
    let mut documents = vec![files.encryption_config(), subject.layout().server().join("snapshot-settings.json")];
    for setting in subject.resolved.settings() {
        let Setting::Text(text) = setting.exposed_value() else { continue };
        match setting.name() {
            name if name.ends_with("token-file") => word_files.push(text.into()),
            "private-registry" | "flannel-conf" => documents.push(text.into()),
            // A value that another source overrules is as secret.
            "config" => {
                let drop_ins = std::fs::read_dir(format!("{text}.d")).into_iter().flatten().flatten();
                documents.extend(drop_ins.map(|entry| entry.path()).chain([text.into()]));
            }
            _ if setting.value() != setting.exposed_value() => secrets.push(text),
            _ => {}
        }
    }
    word_files.extend([files.token(), files.agent_token(), files.ipsec_key()]);
    secrets.extend(word_files.iter().map(|path| read(path).trim().to_owned()));
    secrets.extend(read(&files.passwd()).lines().filter_map(|row| Some(row.split(',').next()?.to_owned())));
    for document in documents.iter().map(|path| read(path)) {
        gather(&serde_saphyr::from_str(&document).unwrap_or_default(), &mut secrets);
    }
    let parts: Vec<_> = secrets.iter().flat_map(|secret| parts(secret)).collect();
    [secrets, parts].concat()
}

fn gather(value: &Value, secrets: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| gather(item, secrets)),
        Value::Object(fields) => {
            for (key, field) in fields {
                let key = key.to_ascii_lowercase().replace('-', "_");
                let names_a_thing = key.ends_with("_file") || key.ends_with("_provider") || key.contains("s3_endpoint");
                match field {
                    Value::String(_) | Value::Number(_)
                        if !names_a_thing && TELLING.iter().any(|word| key.contains(word)) =>
                    {
                        secrets.push(field.as_str().map_or_else(|| field.to_string(), str::to_owned));
                    }
                    _ => gather(field, secrets),
                }
            }
        }
        _ => {}
    }
}

/// The password alone, out of a token or a URL.
fn parts(secret: &str) -> Vec<String> {
    let mut parts = Vec::new();
    if let Some((_, credential)) = secret.split_once("::").filter(|_| secret.starts_with("K10")) {
        parts.push(credential.split_once(':').map_or(credential, |(_, password)| password));
    }
    if let Some((_, rest)) = secret.split_once("://") {
        parts.extend(rest.rsplit_once('@').and_then(|(login, _)| Some(login.split_once(':')?.1)));
        parts.extend(rest.split(['?', '&']).filter_map(|pair| Some(pair.split_once("password=")?.1)));
    }
    let decoded = |part: &str| percent_encoding::percent_decode_str(part).decode_utf8_lossy().into_owned();
    parts.into_iter().flat_map(|part| [part.to_owned(), decoded(part)]).collect()
}
