//! Where a chart comes from, and the job that fetches it. That job has no access to the cluster.

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::*;
use serde_json::{Value, json};
use url::Url;

use crate::jail::{Job, OUT};
use crate::spec::Spec;
use crate::values::Data;

const LIMIT: Duration = Duration::from_secs(300);
const STABLE: &str = "https://charts.helm.sh/stable";
const KINDS: &str = "give a name together with repo, an https:// or oci:// address, or chartContent";

#[derive(Debug, PartialEq)]
pub(crate) enum Source {
    Inline(Vec<u8>),
    Repository { url: Url, chart: String },
    Archive(Url),
    Registry(Url),
}

/// From the objects that a chart names.
#[derive(Default)]
pub(crate) struct Credentials {
    pub auth: Data,
    /// The `auths` of a Docker configuration. Its other fields name programs to run.
    pub registries: Value,
}

impl Source {
    /// `own` is what `%{KUBERNETES_API}%` stands for. Errors do not quote an address, which may hold a password.
    pub fn of(spec: &Spec, own: SocketAddr) -> Result<Self, String> {
        if !spec.chart_content.trim().is_empty() {
            let packed: String = spec.chart_content.split_whitespace().collect();
            let archive = BASE64_STANDARD.decode(packed).ok().filter(|archive| archive.starts_with(&[0x1f, 0x8b]));
            return archive.map(Self::Inline).ok_or("chartContent is not a chart's .tgz archive in base64".into());
        }
        let is_version = |letter: char| letter.is_ascii_alphanumeric() || " .+-_*^~<>=!|,".contains(letter);
        if spec.version.len() > 200 || spec.version.starts_with('-') || !spec.version.chars().all(is_version) {
            return Err(format!("version {:?} is not a version or a range of them", spec.version));
        }
        let address = |field: &str, text: &str| {
            let text = text.replace("%{KUBERNETES_API}%", &own.to_string());
            let url = Url::parse(&text).ok().filter(|_| !text.contains(|c: char| c.is_control() || c == ' '));
            let url = url.filter(|url| matches!(url.scheme(), "https" | "http" | "oci") && url.has_host());
            url.ok_or(format!("{field} is a local path or a malformed address, which is refused; {KINDS}"))
        };
        let (chart, repo) = match (spec.chart.trim(), spec.repo.trim()) {
            ("", _) => return Err(format!("there is no chart; {KINDS}")),
            (chart, "") => chart.strip_prefix("stable/").map_or((chart, ""), |chart| (chart, STABLE)),
            both => both,
        };
        let is_name = |text: &str| {
            text.starts_with(|first: char| first.is_ascii_alphanumeric())
                && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "._-".contains(letter))
        };
        if let Some((alias, bare)) = chart.split_once('/').filter(|(alias, bare)| is_name(alias) && is_name(bare)) {
            return Err(format!(
                "no repository is known as {alias}, and a local path is refused; give the repository's address as \
                 repo, and the bare name as chart: {bare}"
            ));
        }
        let url = match (is_name(chart), repo) {
            (true, "") => return Err(format!("chart {chart} has no repo, and a local path is refused; {KINDS}")),
            (true, repo) if repo.starts_with("oci://") => {
                address("repo", &format!("{}/{chart}", repo.trim_end_matches('/')))?
            }
            (true, repo) => return Ok(Self::Repository { url: address("repo", repo)?, chart: chart.to_owned() }),
            (false, _) => address("chart", chart)?,
        };
        match url.scheme() {
            "oci" if url.authority().contains('@') => Err("give a registry's password in a Secret".into()),
            "oci" => Ok(Self::Registry(url)),
            _ => Ok(Self::Archive(url)),
        }
    }

    pub fn url(&self) -> Option<&Url> {
        match self {
            Self::Inline(_) => None,
            Self::Repository { url, .. } | Self::Archive(url) | Self::Registry(url) => Some(url),
        }
    }

    /// Leaves the chart's archive. It has no steps if there is nothing to fetch.
    pub fn job(&self, spec: &Spec, credentials: &Credentials) -> Job {
        let mut job = Job { limit: LIMIT, ..Job::default() };
        let text = |key: &str| credentials.text(key);
        let mut file = |key: &str| credentials.auth.keys.get(key).map(|content| job.add(key, content.as_slice()));
        let (certificate, key) = (file("tls.crt"), file("tls.key"));
        let mut pull = vec!["pull".to_owned(), format!("--destination={OUT}")];
        pull.extend(certificate.iter().map(|path| format!("--cert-file={path}")));
        pull.extend(key.iter().map(|path| format!("--key-file={path}")));
        pull.extend(spec.insecure_skip_tls_verify.then(|| "--insecure-skip-tls-verify".to_owned()));
        let version = (!spec.version.is_empty()).then(|| format!("--version={}", spec.version));
        let repositories = |url: &str| {
            let entry = json!({
                "name": "repo", "url": url, "username": text("username"), "password": text("password"),
                "certFile": certificate, "keyFile": key, "pass_credentials_all": spec.auth_pass_credentials,
                "insecure_skip_tls_verify": spec.insecure_skip_tls_verify,
            });
            json!({"repositories": [entry]}).to_string()
        };
        match self {
            Self::Inline(_) => return job,
            Self::Repository { url, chart } => {
                job.add("config/repositories.yaml", repositories(url.as_str()));
                job.steps.push(vec!["repo".into(), "update".into()]);
                pull.extend(version.into_iter().chain([format!("repo/{chart}")]));
            }
            // As a repository of one chart, which keeps the address and its password off the command line.
            Self::Archive(url) => {
                let entry = json!({"apiVersion": "v2", "name": "chart", "version": "1.0.0", "urls": [url.as_str()]});
                let index = json!({"apiVersion": "v1", "entries": {"chart": [entry]}});
                job.add("config/repositories.yaml", repositories(&url.origin().ascii_serialization()));
                job.add("cache/repository/repo-index.yaml", index.to_string());
                pull.push("repo/chart".into());
            }
            Self::Registry(url) => {
                let mut auths = credentials.registries.as_object().cloned().unwrap_or_default();
                if credentials.auth.keys.contains_key("password") {
                    let auth = BASE64_STANDARD.encode(format!("{}:{}", text("username"), text("password")));
                    let is_hub = matches!(url.authority(), "docker.io" | "registry-1.docker.io");
                    let host = if is_hub { "https://index.docker.io/v1/" } else { url.authority() };
                    auths.insert(host.to_owned(), json!({"auth": auth}));
                }
                job.add("config/registry/config.json", json!({"auths": auths}).to_string());
                pull.extend(spec.plain_http.then(|| "--plain-http".to_owned()));
                pull.extend(version.into_iter().chain([url.to_string()]));
            }
        }
        job.steps.push(pull);
        job
    }
}

impl Credentials {
    /// Without the line's end that `echo` and editors leave.
    pub fn text(&self, key: &str) -> String {
        let bytes = self.auth.keys.get(key).map(Vec::as_slice).unwrap_or_default();
        String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).to_owned()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::spec::tests::{fixed, wanted};

    fn source(chart: &str, repo: &str) -> Result<Source, String> {
        Source::of(&wanted(json!({"chart": chart, "repo": repo})).chart, "[::1]:6443".parse().unwrap())
    }

    #[test]
    fn local_paths_are_refused() {
        let repo = "https://charts.example";
        for path in ["./x", "../x", "/x", "file:///x", "FILE://host/x", "x/../../y", ".", "~/x", "--help", "x\n--y"] {
            for (chart, repo) in [(path, ""), (path, repo), ("x", path)] {
                assert!(source(chart, repo).unwrap_err().contains("local path"), "{chart} {repo}");
            }
        }
        assert!(source("kubeconfig", "").unwrap_err().contains("local path"));
    }

    #[test]
    fn a_chart_after_a_repositorys_alias_is_told_how_to_name_both() {
        for repo in ["", "https://charts.example"] {
            assert!(source("bitnami/nginx", repo).unwrap_err().ends_with("as repo, and the bare name as chart: nginx"));
        }
    }

    #[test]
    fn each_way_to_name_a_chart_is_understood() {
        let url = |text: &str| Url::parse(text).unwrap();
        let own = source("https://%{KUBERNETES_API}%/static/a.tgz", "https://unused.example");
        assert_eq!(own, Ok(Source::Archive(url("https://[::1]:6443/static/a.tgz"))));
        assert_eq!(source("stable/a", ""), Ok(Source::Repository { url: url(STABLE), chart: "a".into() }));
        assert_eq!(source("a", "oci://r.example:5000/b/"), Ok(Source::Registry(url("oci://r.example:5000/b/a"))));
    }

    #[test]
    fn no_password_is_on_the_command_line() {
        let auth = Data { keys: [("password".to_owned(), b"hunter2".to_vec())].into(), ..Data::default() };
        let credentials = Credentials { auth, registries: Value::Null };
        for (chart, repo) in
            [("a", "https://u:hunter2@r.example"), ("https://r.example/a?key=hunter2", ""), ("oci://r.example/a", "")]
        {
            let job = source(chart, repo).unwrap().job(&Spec::default(), &credentials);
            assert!(!job.steps.is_empty() && !format!("{:?}", job.steps).contains("hunter2"), "{:?}", job.steps);
        }
    }

    proptest! {
        #![proptest_config(fixed())]

        #[test]
        fn what_helm_pulls_is_never_a_flag_or_a_path(
            chart in "(oci://|https://|file://|stable/)?[-a./ \n]{0,4}",
            repo in "(oci://a|https://a|file://)?[-a./]{0,2}",
        ) {
            if let Ok(source) = source(&chart, &repo) {
                let pull = source.job(&Spec::default(), &Credentials::default()).steps.pop().unwrap();
                prop_assert!(pull.len() == 3 && (pull[2].starts_with("repo/") || pull[2].starts_with("oci://")));
            }
        }
    }
}
