//! Reads a user's kubeconfig as kubectl does. No error quotes the file, which holds keys.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use kube::config::{Cluster, Kubeconfig};
use serde_json::Value;

const LARGEST_FILE: u64 = 4 << 20;
const PATHS: [&str; 4] = ["certificate-authority", "client-certificate", "client-key", "tokenFile"];

pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    std::fs::File::open(path)?.take(LARGEST_FILE + 1).read_to_end(&mut content)?;
    if content.len() as u64 > LARGEST_FILE {
        return Err(io::Error::other("it is over the limit of 4 MiB"));
    }
    Ok(content)
}

/// Relative paths in it start beside `path`.
pub fn parse(content: &[u8], path: &Path) -> Result<Kubeconfig> {
    let text = coracle_config::decode_text(content)?;
    let kubeconfig = Kubeconfig::from_yaml(&text).map_err(|_| match coracle_config::yaml::typing_mistake(&text) {
        Some((line, cause)) => anyhow!("line {line}: {cause}"),
        None => anyhow!("`kubectl config view` says what is wrong with it"),
    })?;
    let mut whole = serde_json::to_value(kubeconfig)?;
    for (list, key) in [("clusters", "cluster"), ("users", "user")] {
        for named in whole.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            if let Some(Value::Object(fields)) = named.get_mut(key) {
                tidy(fields, path.parent().unwrap_or(path));
            }
        }
    }
    serde_json::from_value(whole).ok().context("`kubectl config view` says what is wrong with it")
}

/// To kubectl a blank is unset, and base64 may be wrapped. The client library takes both as they stand.
fn tidy(fields: &mut serde_json::Map<String, Value>, beside: &Path) {
    let locate = |text: &mut String| *text = beside.join(&text).to_string_lossy().into_owned();
    fields.retain(|_, value| value != "");
    for (name, value) in fields {
        match value {
            Value::String(text) if name.ends_with("-data") => text.retain(|c| !c.is_ascii_whitespace()),
            Value::String(text) if PATHS.contains(&name.as_str()) => locate(text),
            // A command with no slash is looked for on the PATH.
            Value::Object(exec) if name == "exec" => match exec.get_mut("command") {
                Some(Value::String(command)) if command.contains('/') => locate(command),
                _ => {}
            },
            _ => {}
        }
    }
}

/// The cluster of the context `chosen`, or of the current one, once all that the context names is found.
pub fn cluster_of<'a>(kubeconfig: &'a Kubeconfig, chosen: Option<&str>) -> Result<&'a Cluster> {
    let name = chosen.or(kubeconfig.current_context.as_deref()).filter(|name| !name.is_empty());
    let name = name.context("the kubeconfig has no current context; choose one with `kubectl config use-context`")?;
    let context = kubeconfig.contexts.iter().find(|it| it.name == name).and_then(|it| it.context.as_ref());
    let context = context
        .with_context(|| format!("the kubeconfig has no context {name:?}; see `kubectl config get-contexts`"))?;
    let lacks = |kind: &str, wanted: &str| {
        format!(
            "the context {name:?} names the {kind} {wanted:?}, which the kubeconfig lacks; see `kubectl config get-{kind}s`"
        )
    };
    // The client library would go on with no credential.
    if let Some(user) = context.user.as_ref().filter(|user| !user.is_empty())
        && kubeconfig.auth_infos.iter().all(|it| it.name != *user)
    {
        bail!(lacks("user", user));
    }
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == context.cluster);
    cluster.and_then(|it| it.cluster.as_ref()).with_context(|| lacks("cluster", &context.cluster))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const FILE: &str = "current-context: a\ncontexts:\n- {name: a, context: {cluster: b, user: c}}\nclusters:\n- name: b\n  \
        cluster:\n    server: https://b.test\n    certificate-authority-data: YWJjZGVm\nusers:\n- name: c\n  user:\n    \
        client-key-data: aHVudGVy\n";

    fn parsed(content: impl AsRef<[u8]>) -> Result<Value, String> {
        let kubeconfig = parse(content.as_ref(), Path::new("/home/config")).map_err(|error| format!("{error:#}"))?;
        cluster_of(&kubeconfig, None).map_err(|error| error.to_string())?;
        Ok(serde_json::to_value(kubeconfig).unwrap())
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let plain = parsed(FILE).unwrap();
        assert_eq!(plain["users"][0]["user"], json!({"client-key-data": "aHVudGVy"}));
        let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        for saved in [
            windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            windows.into_bytes(),
            FILE.replace("YWJj", "|\n      YWJj\n      ").replace("aHVu", "aHVu\n      ").into_bytes(),
            format!("{FILE}    token: ''\n").replace("    server", "    tls-server-name: ''\n    server").into_bytes(),
            format!("{plain:#}").into_bytes(),
        ] {
            assert_eq!(parsed(&saved).as_ref(), Ok(&plain), "{}", String::from_utf8_lossy(&saved));
        }
    }

    #[test]
    fn relative_paths_start_beside_the_file() {
        let user = |fields: &str| parsed(format!("{FILE}    {fields}\n")).unwrap()["users"][0]["user"].take();
        assert_eq!(user("client-certificate: c.crt")["client-certificate"], "/home/c.crt");
        assert_eq!(user("tokenFile: /token")["tokenFile"], "/token");
        assert_eq!(user("exec: {command: bin/login}")["exec"]["command"], "/home/bin/login");
        assert_eq!(user("exec: {command: aws}")["exec"]["command"], "aws");
    }

    #[test]
    fn a_mistake_is_named_and_no_key_is_shown() {
        for (text, cause) in [
            (format!("```yaml\n{FILE}```"), "line 1: this line is a Markdown code fence"),
            (FILE.replace("    client", "\tclient"), "line 12: this line is indented with a tab"),
            (FILE.replace(": ", ":\u{a0}"), "no-break space"),
            (FILE.replace("aHVudGVy", "[aHVudGVy]"), "kubectl config view"),
            (FILE.replace("user: c", "user: x"), "the user \"x\""),
            (FILE.replace("cluster: b", "cluster: x"), "the cluster \"x\""),
            (FILE.replace("context: a", "context: x"), "no context \"x\""),
            (String::new(), "no current context"),
        ] {
            let error = parsed(text).unwrap_err();
            assert!(error.contains(cause) && !error.contains("aHVu"), "{error}");
        }
        assert!(read(Path::new("/dev/zero")).unwrap_err().to_string().contains("4 MiB"));
    }
}
