//! An Ingress's annotations: ours, and those for other controllers, which are never passed over in silence.

use std::collections::BTreeMap;

use coracle_router::table::Options;

use crate::objects::CLASS_ANNOTATION;

const OURS: &str = "ingress.coracle.io";
const KNOWN: &str = "redirect-to-https, max-body-size, response-timeout, idle-timeout, share-hosts-with and ignore";
const LONGEST_TIMEOUT: u64 = 7 * 24 * 3600;
/// Events for one Ingress's annotations. Those that close it come first.
const MOST_REMARKS: usize = 32;

/// Each also stands for its subdomains.
const NO_CONTROLLERS: &[&str] = &[
    "cert-manager.io",
    "certmanager.k8s.io",
    "external-dns.alpha.kubernetes.io",
    "external-dns.kubernetes.io",
    "kubectl.kubernetes.io",
    "helm.sh",
    "argoproj.io",
    "fluxcd.io",
    "cattle.io",
];
/// A domain with one of these in it, or such a name with no domain, is a controller's.
const CONTROLLERS: &[&str] = &[
    "ingress",
    "higress",
    "nginx",
    "traefik",
    "haproxy",
    "konghq",
    "contour",
    "zalando.org",
    "apisix",
    "ambassador",
    "cilium",
    "istio",
    "envoy",
    "caddy",
    "pomerium",
    "bunkerweb",
    "tailscale",
    "ngrok",
    "cloudflare-tunnel",
    "appscode",
    "citrix",
    "netscaler",
    "f5.com",
    "route.openshift.io",
    "router.openshift.io",
    "networking.gke.io",
    "cloud.google.com",
];
/// In any annotation's name or domain, these speak of access.
const ACCESS_WORDS: &[&str] = &[
    "auth",
    "authn",
    "authz",
    "authentication",
    "authorization",
    "basicauth",
    "forwardauth",
    "oauth",
    "oauth2",
    "oidc",
    "jwt",
    "sso",
    "mtls",
    "acl",
    "waf",
    "allow",
    "allowed",
    "allowlist",
    "whitelist",
    "deny",
    "denylist",
    "blacklist",
    "snippet",
    "snippets",
    "middlewares",
];
/// A controller's annotation with one of these in its name tunes, and restricts nothing. Any other may restrict.
const TUNING_WORDS: &[&str] = &[
    "timeout",
    "size",
    "buffer",
    "buffers",
    "buffering",
    "redirect",
    "rewrite",
    "rewrites",
    "strip",
    "regex",
    "root",
    "cors",
    "affinity",
    "sticky",
    "cookie",
    "hsts",
    "priority",
    "log",
    "gzip",
    "compression",
    "websocket",
    "keepalive",
    "retries",
    "balance",
    "upstream",
    "healthcheck",
];
const TUNING_NAMES: &[&str] = &["backend-protocol", "proxy-http-version", "preserve-host", "custom-http-errors"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    pub options: Options,
    /// Namespaces, or `*`.
    pub shares_with: Vec<String>,
    /// It asks for a protection that we do not give.
    pub is_closed: bool,
    /// Each one's reason and message.
    pub remarks: Vec<(&'static str, String)>,
}

#[derive(Debug, PartialEq, Eq)]
enum Weight {
    None,
    Tuning,
    Restricting,
}

impl Wishes {
    pub fn read(annotations: &BTreeMap<String, String>) -> Self {
        let ignored = annotations.get(&format!("{OURS}/ignore")).map(|names| list(names)).unwrap_or_default();
        let (mut wishes, mut others) = (Self::default(), Vec::new());
        for (key, value) in annotations.iter().filter(|(key, _)| !ignored.contains(key)) {
            match key.strip_prefix(OURS).and_then(|rest| rest.strip_prefix('/')) {
                Some(name) => match wishes.take(name, value.trim()) {
                    Some(Ok(())) => {}
                    Some(Err(form)) => {
                        wishes.remarks.push(("BadAnnotation", format!("{key} is not used; write {form}")));
                    }
                    None if speaks_of_access(name) => others.push((key, value)),
                    None => wishes.remarks.push(("BadAnnotation", format!("{key} is unknown; there are {KNOWN}"))),
                },
                None => others.push((key, value)),
            }
        }
        let to_ignore = format!("name it in {OURS}/ignore");
        let redirect = format!("{OURS}/redirect-to-https");
        let has_own_say =
            !ignored.contains(&redirect) && annotations.get(&redirect).and_then(|it| switch(it)).is_some();
        wishes.options.redirect_to_https |=
            !has_own_say && others.iter().any(|(key, value)| asks_for_https(key, value));
        for (key, value) in others {
            if wishes.options.redirect_to_https && asks_for_https(key, value) {
                let message = format!("{key} is for another controller, and is followed; replace it with {redirect}");
                wishes.remarks.push(("ForeignAnnotation", message));
                continue;
            }
            match weigh(key, value, wishes.options.redirect_to_https) {
                Weight::None => {}
                Weight::Tuning => {
                    let fix = counterpart(key).map_or("remove it".to_owned(), |own| format!("replace it with {own}"));
                    let message = format!("{key} is for another controller and has no effect; {fix}, or {to_ignore}");
                    wishes.remarks.push(("ForeignAnnotation", message));
                }
                Weight::Restricting => {
                    wishes.is_closed = true;
                    let message = format!(
                        "{key} may restrict access and Coracle does not follow it, so this Ingress answers 503; \
                         install the controller that it is for, or to serve without it {to_ignore}"
                    );
                    wishes.remarks.push(("NotServed", message));
                }
            }
        }
        wishes.remarks.sort_by_key(|(reason, _)| *reason != "NotServed");
        wishes.remarks.truncate(MOST_REMARKS);
        wishes
    }

    /// `None` for a name that is unknown. The error is the form that the value must have.
    fn take(&mut self, name: &str, value: &str) -> Option<Result<(), &'static str>> {
        let options = &mut self.options;
        Some(match name {
            "redirect-to-https" => switch(value).map(|on| options.redirect_to_https = on).ok_or("true or false"),
            "max-body-size" => size(value).map(|limit| options.body_limit = limit).ok_or("a size such as 10Mi, or 0"),
            "response-timeout" => seconds(value).map(|time| options.answer_timeout = Some(time)),
            "idle-timeout" => seconds(value).map(|time| options.silence_timeout = Some(time)),
            "share-hosts-with" => {
                self.shares_with = list(value);
                Ok(())
            }
            "ignore" => Ok(()),
            _ => return None,
        })
    }
}

fn weigh(key: &str, value: &str, redirects: bool) -> Weight {
    let lower = key.to_ascii_lowercase();
    let (domain, name) = lower.split_once('/').unwrap_or(("", &lower));
    let is_under =
        |parent: &&str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
    if key == CLASS_ANNOTATION || key == "kubernetes.io/tls-acme" || NO_CONTROLLERS.iter().any(is_under) {
        return Weight::None;
    }
    let values = list(value);
    let has = |wanted: &str| values.iter().any(|value| value == wanted);
    let unless = |is_met: bool| if is_met { Weight::Tuning } else { Weight::Restricting };
    let is_controllers = is_a_controllers(domain, name);
    match name {
        // cert-manager puts this on the Ingresses that answer its challenges.
        "whitelist-source-range" | "allowlist-source-range" if has("0.0.0.0/0") && has("::/0") => Weight::None,
        "router.entrypoints" => unless(has("websecure") && (has("web") || redirects)),
        "router.tls" => unless(switch(value) == Some(false) || redirects),
        "ingress.allow-http" => unless(switch(value) == Some(true) || redirects),
        // With these, no request reaches the backend.
        "permanent-redirect" | "temporal-redirect" | "request-redirect" | "redirect-to" if is_controllers => {
            Weight::Restricting
        }
        _ if is_controllers && name.starts_with("cors-") => Weight::Tuning,
        _ if speaks_of_access(key) => Weight::Restricting,
        _ if is_controllers => unless(has_word(name, TUNING_WORDS) || TUNING_NAMES.contains(&name)),
        _ => Weight::None,
    }
}

fn is_a_controllers(domain: &str, name: &str) -> bool {
    let owner = if domain.is_empty() { name } else { domain };
    CONTROLLERS.iter().any(|word| owner.contains(word)) || name.starts_with("ingress.")
}

/// The one wish of another controller that is followed: it is common and plain, and without it port 80 serves in clear.
fn asks_for_https(key: &str, value: &str) -> bool {
    let lower = key.to_ascii_lowercase();
    let (domain, name) = lower.split_once('/').unwrap_or(("", &lower));
    let is_redirect = matches!(name, "ssl-redirect" | "force-ssl-redirect") || name.ends_with("redirect-to-https");
    is_redirect && is_a_controllers(domain, name) && switch(value) == Some(true)
}

/// Reads `key` both as it is, for `mTLS`, and with its camelCase taken apart, for `basicAuth` and `JWTIssuer`.
fn speaks_of_access(key: &str) -> bool {
    let (letters, mut apart) = (Vec::from_iter(key.chars()), String::new());
    for (index, letter) in letters.iter().enumerate() {
        let follows_capital = index > 0 && letters[index - 1].is_ascii_uppercase();
        let leads_word = letters.get(index + 1).is_some_and(char::is_ascii_lowercase);
        if letter.is_ascii_uppercase() && (leads_word || !follows_capital) {
            apart.push('-');
        }
        apart.push(*letter);
    }
    [key, apart.as_str()].iter().any(|text| has_word(&text.to_ascii_lowercase(), ACCESS_WORDS))
}

fn counterpart(key: &str) -> Option<String> {
    let own =
        [("ssl-redirect", "redirect-to-https"), ("body-size", "max-body-size"), ("read-timeout", "response-timeout")];
    match own.into_iter().find(|(theirs, _)| key.ends_with(theirs)) {
        Some((_, own)) => Some(format!("{OURS}/{own}")),
        None => key.ends_with("backend-protocol").then(|| "appProtocol on the Service's port".to_owned()),
    }
}

fn has_word(name: &str, words: &[&str]) -> bool {
    name.split(['-', '.', '_', '/']).any(|word| words.contains(&word))
}

fn list(text: &str) -> Vec<String> {
    let items = text.split(|letter: char| letter == ',' || letter.is_whitespace());
    items.filter(|item| !item.is_empty()).map(str::to_owned).collect()
}

fn switch(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

/// The inner `None` is no limit.
fn size(text: &str) -> Option<Option<u64>> {
    let (digits, unit) = text.split_at(text.find(|letter: char| !letter.is_ascii_digit()).unwrap_or(text.len()));
    let unit: u64 = match unit.trim().to_ascii_lowercase().trim_end_matches('b').trim_end_matches('i') {
        "" => 1,
        "k" => 1 << 10,
        "m" => 1 << 20,
        "g" => 1 << 30,
        _ => return None,
    };
    digits.parse::<u64>().ok()?.checked_mul(unit).map(|bytes| (bytes > 0).then_some(bytes))
}

fn seconds(text: &str) -> Result<u32, &'static str> {
    let given = text.parse().ok().or_else(|| Some(humantime::parse_duration(text).ok()?.as_secs()));
    let seconds = given.filter(|seconds| (1..=LONGEST_TIMEOUT).contains(seconds));
    seconds.and_then(|seconds| seconds.try_into().ok()).ok_or("a time from 1s to 7d, such as 90s or 5m")
}
