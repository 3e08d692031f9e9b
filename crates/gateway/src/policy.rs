//! What kube-apiserver's arguments ask of whoever ends TLS in its place.

use std::path::{Path, PathBuf};

use http::HeaderName;
use rustls::{CipherSuite, SupportedCipherSuite};

/// The common name of the certificate under which the gateway vouches for callers.
pub const FRONT_PROXY_NAME: &str = "system:auth-proxy";

/// Escaped, since a header's name cannot hold a slash.
const CREDENTIAL_ID_KEY: &str = "authentication.kubernetes.io%2fcredential-id";

const TLS12_SUITES: [(&str, CipherSuite); 6] = [
    ("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256", CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256),
    ("TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384", CipherSuite::TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384),
    ("TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256", CipherSuite::TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    client_ca_file: Option<PathBuf>,
    pub(crate) user_header: HeaderName,
    pub(crate) group_header: HeaderName,
    pub(crate) credential_id_header: HeaderName,
    pub(crate) uid: Uid,
    /// Every name and prefix that kube-apiserver reads an identity from.
    pub(crate) identity_headers: Vec<HeaderName>,
    pub(crate) identity_prefixes: Vec<HeaderName>,
    /// Empty when only TLS 1.3 is spoken.
    tls12_suites: Vec<CipherSuite>,
    pub(crate) streams_per_connection: u32,
    pub(crate) goaway_chance: f64,
}

/// What becomes of the uid in a certificate.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Uid {
    /// kube-apiserver would not read it either.
    Ignored,
    SentIn(HeaderName),
    /// kube-apiserver would read it from a certificate, but takes none from a header.
    Unsendable,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            client_ca_file: None,
            user_header: HeaderName::from_static("x-remote-user"),
            group_header: HeaderName::from_static("x-remote-group"),
            credential_id_header: HeaderName::from_static(
                "x-remote-extra-authentication.kubernetes.io%2fcredential-id",
            ),
            uid: Uid::SentIn(HeaderName::from_static("x-remote-uid")),
            identity_headers: Vec::new(),
            identity_prefixes: Vec::new(),
            tls12_suites: TLS12_SUITES.map(|(_, suite)| suite).to_vec(),
            streams_per_connection: 1000,
            goaway_chance: 0.0,
        }
    }
}

impl Policy {
    /// `get_all` takes a flag's name without dashes and returns each value given for it, in order.
    /// The error lists every argument that the gateway cannot follow, each with its fix.
    pub fn from_apiserver_args(get_all: impl Fn(&str) -> Vec<String>) -> Result<Self, Vec<String>> {
        let mut args = Args { get_all: &get_all, refusals: Vec::new() };
        args.check_serving();
        args.check_front_proxy_is_trusted();
        let users = args.required_headers("requestheader-username-headers", "X-Remote-User");
        let groups = args.required_headers("requestheader-group-headers", "X-Remote-Group");
        let prefixes = args.required_headers("requestheader-extra-headers-prefix", "X-Remote-Extra-");
        let uids = args.headers("requestheader-uid-headers");
        let tls12_suites = args.tls12_suites();
        let streams = args.number::<u32>("http2-max-streams-per-connection").filter(|&streams| streams > 0);
        let goaway_chance = args.number("goaway-chance").unwrap_or(0.0);
        let credential_id = prefixes.first().and_then(|prefix| format!("{prefix}{CREDENTIAL_ID_KEY}").parse().ok());

        match (users.first(), groups.first(), credential_id) {
            (Some(user), Some(group), Some(credential_id_header)) if args.refusals.is_empty() => Ok(Self {
                client_ca_file: args.last("client-ca-file").map(PathBuf::from),
                user_header: user.clone(),
                group_header: group.clone(),
                credential_id_header,
                uid: match uids.first() {
                    _ if !args.beta_gate("AllowParsingUserUIDFromCertAuth") => Uid::Ignored,
                    Some(header) => Uid::SentIn(header.clone()),
                    None => Uid::Unsendable,
                },
                identity_headers: [users, groups, uids].concat(),
                identity_prefixes: prefixes,
                tls12_suites,
                streams_per_connection: streams.unwrap_or(Self::default().streams_per_connection),
                goaway_chance,
            }),
            _ => Err(args.refusals),
        }
    }

    /// Refusals that the final arguments cannot show, because only the user's value for these flags is wrong.
    pub fn check_overrides(user_gave: impl Fn(&str) -> bool) -> Vec<String> {
        let own_certificate = "callers see the gateway's certificate, not this one; remove it and use --tls-san";
        let own_address = "kube-apiserver listens only behind the gateway; use --bind-address or --https-listen-port";
        let flags = [
            ("tls-cert-file", own_certificate),
            ("tls-private-key-file", own_certificate),
            ("bind-address", own_address),
            ("secure-port", own_address),
        ];
        flags.into_iter().filter(|(flag, _)| user_gave(flag)).map(|(flag, fix)| refusal(flag, fix)).collect()
    }

    /// The file that [`Pem::client_cas`](crate::Pem::client_cas) must come from.
    pub fn client_ca_file(&self) -> Option<&Path> {
        self.client_ca_file.as_deref()
    }

    /// As in Go, the suites of TLS 1.3 cannot be chosen.
    pub(crate) fn allows(&self, suite: &SupportedCipherSuite) -> bool {
        suite.tls13().is_some() || self.tls12_suites.contains(&suite.suite())
    }

    pub(crate) fn allows_tls12(&self) -> bool {
        !self.tls12_suites.is_empty()
    }
}

struct Args<'a> {
    get_all: &'a dyn Fn(&str) -> Vec<String>,
    refusals: Vec<String>,
}

impl Args<'_> {
    fn refuse(&mut self, flag: &str, cause_and_fix: &str) {
        self.refusals.push(refusal(flag, cause_and_fix));
    }

    fn last(&self, flag: &str) -> Option<String> {
        (self.get_all)(flag).pop().filter(|value| !value.is_empty())
    }

    fn list(&self, flag: &str) -> Vec<String> {
        let values = (self.get_all)(flag);
        values.iter().filter(|value| !value.is_empty()).flat_map(|value| value.split(',')).map(String::from).collect()
    }

    fn number<T: std::str::FromStr>(&mut self, flag: &str) -> Option<T> {
        let given = self.last(flag)?;
        given.parse().inspect_err(|_| self.refuse(flag, &format!("{given:?} is not a number; correct it"))).ok()
    }

    fn beta_gate(&self, name: &str) -> bool {
        let gates = self.list("feature-gates");
        let setting = |wanted: &str| {
            let pairs = gates.iter().filter_map(|gate| gate.split_once('='));
            pairs.rev().find(|(gate, _)| gate.trim().trim_start_matches("kube:") == wanted).map(|(_, on)| is_true(on))
        };
        setting(name).or_else(|| setting("AllBeta")).unwrap_or(true)
    }

    fn check_serving(&mut self) {
        if !self.list("tls-sni-cert-key").is_empty() {
            self.refuse(
                "tls-sni-cert-key",
                "the gateway ends TLS and serves one certificate; remove it and add the names with --tls-san",
            );
        }
        // A boolean flag with no value is true.
        if (self.get_all)("disable-http2-serving").last().is_some_and(|value| value.is_empty() || is_true(value)) {
            self.refuse("disable-http2-serving", "the gateway reaches kube-apiserver over HTTP/2; remove it");
        }
    }

    fn check_front_proxy_is_trusted(&mut self) {
        if self.last("requestheader-client-ca-file").is_none() {
            self.refuse(
                "requestheader-client-ca-file",
                "without it kube-apiserver cannot trust the gateway; remove the override",
            );
        }
        let allowed = self.list("requestheader-allowed-names");
        if !allowed.is_empty() && !allowed.iter().any(|name| name == FRONT_PROXY_NAME) {
            self.refuse(
                "requestheader-allowed-names",
                &format!("the list leaves out the gateway; add {FRONT_PROXY_NAME} to it"),
            );
        }
    }

    fn required_headers(&mut self, flag: &str, usual: &str) -> Vec<HeaderName> {
        if self.list(flag).is_empty() {
            self.refuse(flag, &format!("the gateway needs it to pass on who is calling; set it to {usual}"));
        }
        self.headers(flag)
    }

    fn headers(&mut self, flag: &str) -> Vec<HeaderName> {
        let mut names = Vec::new();
        for given in self.list(flag) {
            match given.trim().parse::<HeaderName>() {
                Ok(name) if given.len() <= 256 && !crate::headers::has_another_meaning(&name) => names.push(name),
                _ => self.refuse(flag, &format!("{given:?} cannot carry an identity; use a name like X-Remote-…")),
            }
        }
        names
    }

    fn tls12_suites(&mut self) -> Vec<CipherSuite> {
        match self.last("tls-min-version").as_deref() {
            None | Some("VersionTLS12") => {}
            Some("VersionTLS13") => return Vec::new(),
            Some(other) => self.refuse(
                "tls-min-version",
                &format!("the gateway does not speak {other}; use VersionTLS12 or VersionTLS13"),
            ),
        }
        let listed = self.list("tls-cipher-suites");
        // Go also knows the ChaCha20 suites by names without their hash.
        let is_listed = |name: &str| listed.iter().any(|given| name == given || name == format!("{given}_SHA256"));
        let usable = TLS12_SUITES.iter().filter(|(name, _)| listed.is_empty() || is_listed(name));
        let suites: Vec<_> = usable.map(|&(_, suite)| suite).collect();
        if suites.is_empty() {
            self.refuse(
                "tls-cipher-suites",
                &format!(
                    "the gateway has none of these for TLS 1.2; add {}, or set tls-min-version=VersionTLS13",
                    TLS12_SUITES[0].0
                ),
            );
        }
        suites
    }
}

fn refusal(flag: &str, cause_and_fix: &str) -> String {
    format!("--kube-apiserver-arg {flag}: {cause_and_fix}")
}

fn is_true(value: &str) -> bool {
    matches!(value.trim(), "1" | "t" | "T" | "true" | "True" | "TRUE")
}
