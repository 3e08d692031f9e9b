//! Kubeconfigs with one cluster, one user and one context, which share a name.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use coracle_host::fs;

use crate::{Error, Pair};

const USUAL_NAME: &str = "default";

/// For a program on this machine. It names the files, so the program finds a renewed certificate there.
pub fn write_referring(path: &Path, server: &str, ca: &Path, identity: &Pair) -> Result<(), Error> {
    write_expecting(path, server, None, ca, identity)
}

/// The same, for a server that must prove `name` in place of the address that is dialled.
pub fn write_expecting(path: &Path, server: &str, name: Option<&str>, ca: &Path, identity: &Pair) -> Result<(), Error> {
    let server = &name.map_or(server.to_owned(), |name| format!("{server}\n    tls-server-name: {name}"));
    let quoted = |path: &Path| serde_json::Value::from(path.to_string_lossy()).to_string();
    let text = render(USUAL_NAME, server, "", [ca, &identity.certificate, &identity.key].map(quoted));
    fs::write_if_changed(path, text, 0o600)?;
    Ok(())
}

/// For a person, who may copy it to another machine.
pub fn embedding(server: &str, ca: &Path, identity: &Pair) -> Result<String, Error> {
    embedding_as(USUAL_NAME, server, ca, identity)
}

pub fn embedding_as(name: &str, server: &str, ca: &Path, identity: &Pair) -> Result<String, Error> {
    // Unquoted, YAML would read some names as a number, a boolean or more than a name.
    let name = if name == USUAL_NAME { name.to_owned() } else { serde_json::Value::from(name).to_string() };
    let encoded = |path: &Path| fs::read(path).map(|content| STANDARD.encode(content));
    Ok(render(&name, server, "-data", [encoded(ca)?, encoded(&identity.certificate)?, encoded(&identity.key)?]))
}

/// Laid out as kubectl writes it, since scripts edit these files with `sed`.
fn render(name: &str, server: &str, suffix: &str, [ca, certificate, key]: [String; 3]) -> String {
    format!(
        "\
apiVersion: v1
clusters:
- cluster:
    certificate-authority{suffix}: {ca}
    server: {server}
  name: {name}
contexts:
- context:
    cluster: {name}
    user: {name}
  name: {name}
current-context: {name}
kind: Config
users:
- name: {name}
  user:
    client-certificate{suffix}: {certificate}
    client-key{suffix}: {key}
"
    )
}
