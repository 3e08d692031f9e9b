//! Labels and taints that a node registers with.

use std::fmt;
use std::str::FromStr;

use super::Invalid;
use super::names::is_dns_name;

const PART_RULE: &str = "use up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end";

/// The labels under `kubernetes.io` and `k8s.io` that a kubelet may put on its own Node.
const KUBELET_LABELS: [&str; 10] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "kubernetes.io/os",
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/os",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];
const KUBELET_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];

fn is_name_part(part: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    part.len() <= 63
        && part.starts_with(alphanumeric)
        && part.ends_with(alphanumeric)
        && part.chars().all(|c| alphanumeric(c) || "-_.".contains(c))
}

fn check_pair(given: &str, key: &str, value: &str) -> Result<(), Invalid> {
    let key_is_valid = match key.split_once('/') {
        Some((domain, name)) => is_dns_name(domain) && is_name_part(name),
        None => is_name_part(key),
    };
    if !key_is_valid {
        return Err(Invalid::new(given, format_args!("has a bad key; after an optional domain and '/', {PART_RULE}")));
    }
    if !value.is_empty() && !is_name_part(value) {
        return Err(Invalid::new(given, format_args!("has a bad value; {PART_RULE}")));
    }
    Ok(())
}

/// `key=value`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub key: String,
    pub value: String,
}

impl Label {
    /// A kubelet that is given any other label refuses to start.
    pub fn kubelet_may_set(&self) -> bool {
        let Some((domain, _)) = self.key.split_once('/') else { return true };
        let within =
            |parent: &str| domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'));
        let reserved = within("kubernetes.io") || within("k8s.io");
        !reserved || KUBELET_LABELS.contains(&self.key.as_str()) || KUBELET_DOMAINS.into_iter().any(within)
    }
}

impl FromStr for Label {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let (key, value) =
            given.split_once('=').ok_or_else(|| Invalid::new(given, "is not a label; write key=value"))?;
        let (key, value) = (key.trim(), value.trim());
        check_pair(given, key, value)?;
        Ok(Self { key: key.to_owned(), value: value.to_owned() })
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

super::choices! {
    pub enum TaintEffect {
        NoSchedule = "NoSchedule",
        PreferNoSchedule = "PreferNoSchedule",
        NoExecute = "NoExecute",
    }
}

/// `key=value:Effect` or `key:Effect`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    /// Empty when the taint has none.
    pub value: String,
    pub effect: TaintEffect,
}

impl FromStr for Taint {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let shape =
            || Invalid::new(given, "is not a taint; write key=value:NoSchedule, :PreferNoSchedule or :NoExecute");
        let (pair, effect) = given.rsplit_once(':').ok_or_else(shape)?;
        let effect = effect.trim().parse().map_err(|_| shape())?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        check_pair(given, key, value)?;
        Ok(Self { key: key.to_owned(), value: value.to_owned(), effect })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let equals = if self.value.is_empty() { "" } else { "=" };
        write!(f, "{}{equals}{}:{}", self.key, self.value, self.effect)
    }
}
