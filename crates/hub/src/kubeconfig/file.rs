//! The kubeconfig format.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{Certificate, KubeconfigError, LARGEST, Login, Parts, unfit};

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct File {
    current_context: Option<String>,
    contexts: Option<Vec<Named<Context>>>,
    clusters: Option<Vec<Named<Cluster>>>,
    users: Option<Vec<Named<User>>>,
}

#[derive(Deserialize)]
struct Named<T> {
    name: Option<String>,
    #[serde(rename = "context", alias = "cluster", alias = "user")]
    content: Option<T>,
}

#[derive(Default, Deserialize)]
struct Context {
    cluster: Option<String>,
    user: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Cluster {
    server: Option<String>,
    certificate_authority: Option<String>,
    certificate_authority_data: Option<String>,
    insecure_skip_tls_verify: Option<bool>,
    tls_server_name: Option<String>,
    proxy_url: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct User {
    token: Option<String>,
    username: Option<String>,
    password: Option<String>,
    client_certificate_data: Option<String>,
    client_key_data: Option<String>,
    #[serde(rename = "tokenFile")]
    token_file: Option<String>,
    client_certificate: Option<String>,
    client_key: Option<String>,
    exec: Option<IgnoredAny>,
    auth_provider: Option<IgnoredAny>,
    r#as: Option<String>,
    as_uid: Option<String>,
    as_groups: Option<Vec<IgnoredAny>>,
    as_user_extra: Option<std::collections::BTreeMap<String, IgnoredAny>>,
}

pub fn parse(bytes: &[u8]) -> Result<Parts, KubeconfigError> {
    if bytes.len() > LARGEST {
        return Err(KubeconfigError::TooLarge);
    }
    let file = deserialize(&coracle_config::decode_text(bytes).or(Err(KubeconfigError::NotText))?)?;
    let contexts = file.contexts.unwrap_or_default();
    let current = match (given(file.current_context), contexts.as_slice()) {
        (Some(name), _) => name,
        (None, [only]) => only.name.clone().unwrap_or_default(),
        (None, all) => return Err(KubeconfigError::NoContext(all.len())),
    };
    let context = find(contexts, "context", current)?;
    let cluster = find(file.clusters.unwrap_or_default(), "cluster", context.cluster.unwrap_or_default())?;
    let user = given(context.user).map(|name| find(file.users.unwrap_or_default(), "user", name));
    let user = user.transpose()?.unwrap_or_default();
    refuse_powers(&cluster, &user)?;

    let chain = decode(user.client_certificate_data, "client-certificate-data")?;
    let certificate = match (chain, decode(user.client_key_data, "client-key-data")?) {
        (Some(chain), Some(key)) => Some(Certificate { chain, key }),
        (None, None) => None,
        _ => return Err(unfit("client-certificate-data", "and `client-key-data` must be given together")),
    };
    let login = match (given(user.token), given(user.username), given(user.password)) {
        (None, None, None) => None,
        (Some(token), None, None) => Some(Login::Token(token)),
        (Some(_), ..) => return Err(unfit("token", "cannot be used beside `username` and `password`")),
        (None, user, password) => {
            Some(Login::Password { user: user.unwrap_or_default(), password: password.unwrap_or_default() })
        }
    };
    Ok(Parts {
        server: cluster.server.unwrap_or_default(),
        ca: decode(cluster.certificate_authority_data, "certificate-authority-data")?,
        insecure: cluster.insecure_skip_tls_verify.unwrap_or_default(),
        server_name: given(cluster.tls_server_name),
        proxy_url: given(cluster.proxy_url),
        certificate,
        login,
    })
}

/// The parsers' own messages quote the text around a fault, so only its place is told.
fn deserialize(text: &str) -> Result<File, KubeconfigError> {
    serde_json::from_str(text).or_else(|_| serde_saphyr::from_str(text)).map_err(|error| {
        if let Some((line, cause)) = coracle_config::yaml::typing_mistake(text) {
            return KubeconfigError::Mistyped { line, cause };
        }
        let (line, column) = error.location().map_or((1, 1), |place| (place.line(), place.column()));
        KubeconfigError::Malformed { line, column }
    })
}

fn find<T: Default>(all: Vec<Named<T>>, kind: &'static str, name: String) -> Result<T, KubeconfigError> {
    let matching: Vec<_> = all.into_iter().filter(|entry| entry.name.as_deref().unwrap_or_default() == name).collect();
    match <[_; 1]>::try_from(matching) {
        Ok([only]) => Ok(only.content.unwrap_or_default()),
        Err(matching) => {
            Err(KubeconfigError::Undefined { kind, name: name.chars().take(253).collect(), found: matching.len() })
        }
    }
}

fn refuse_powers(cluster: &Cluster, user: &User) -> Result<(), KubeconfigError> {
    use KubeconfigError::{Impersonates, NamesFile, RunsProgram};
    let set = |field: &Option<String>| field.as_ref().is_some_and(|text| !text.is_empty());
    let powers = [
        (user.exec.is_some(), RunsProgram("exec")),
        (user.auth_provider.is_some(), RunsProgram("auth-provider")),
        (set(&cluster.certificate_authority), NamesFile("certificate-authority")),
        (set(&user.token_file), NamesFile("tokenFile")),
        (set(&user.client_certificate), NamesFile("client-certificate")),
        (set(&user.client_key), NamesFile("client-key")),
        (set(&user.r#as), Impersonates("as")),
        (set(&user.as_uid), Impersonates("as-uid")),
        (user.as_groups.as_ref().is_some_and(|groups| !groups.is_empty()), Impersonates("as-groups")),
        (user.as_user_extra.as_ref().is_some_and(|extra| !extra.is_empty()), Impersonates("as-user-extra")),
    ];
    powers.into_iter().find(|(used, _)| *used).map_or(Ok(()), |(_, refusal)| Err(refusal))
}

fn given(field: Option<String>) -> Option<String> {
    field.filter(|text| !text.is_empty())
}

fn decode(data: Option<String>, field: &'static str) -> Result<Option<Vec<u8>>, KubeconfigError> {
    let decoded = given(data).map(|data| STANDARD.decode(data.split_ascii_whitespace().collect::<String>()));
    decoded.transpose().or(Err(unfit(field, "is not base64; `kubectl config view` hides it unless given --raw")))
}

pub fn render(parts: &Parts) -> String {
    let data = |bytes: &[u8]| Value::from(STANDARD.encode(bytes));
    let cluster = [
        ("server", Some(parts.server.as_str().into())),
        ("certificate-authority-data", parts.ca.as_deref().map(data)),
        ("insecure-skip-tls-verify", parts.insecure.then_some(true.into())),
        ("tls-server-name", parts.server_name.as_deref().map(Value::from)),
        ("proxy-url", parts.proxy_url.as_deref().map(Value::from)),
    ];
    let cluster: Map<_, _> = cluster.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
    let certificate = match &parts.certificate {
        Some(Certificate { chain, key }) => {
            vec![("client-certificate-data", data(chain)), ("client-key-data", data(key))]
        }
        None => Vec::new(),
    };
    let login = match &parts.login {
        Some(Login::Token(token)) => vec![("token", json!(token))],
        Some(Login::Password { user, password }) => vec![("username", json!(user)), ("password", json!(password))],
        None => Vec::new(),
    };
    let user: Map<_, _> = certificate.into_iter().chain(login).map(|(key, value)| (key.to_owned(), value)).collect();
    let file = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "member", "cluster": cluster}],
        "users": [{"name": "hub", "user": user}],
        "contexts": [{"name": "member", "context": {"cluster": "member", "user": "hub"}}],
        "current-context": "member",
    });
    format!("{file:#}\n")
}
