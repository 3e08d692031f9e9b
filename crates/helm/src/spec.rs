//! What a HelmChart and its HelmChartConfig ask for, checked.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
const LONGEST_TIMEOUT: Duration = Duration::from_secs(6 * 3600);
const MOST_SECRETS: usize = 32;
const POD_FIELDS: [&str; 3] = ["jobImage", "podSecurityContext", "securityContext"];
const CONFIG_FIELDS: [&str; 6] =
    ["valuesContent", "values", "valuesSecrets", "failurePolicy", "serverSide", "forceConflicts"];
/// A change to these alters no release.
const IDLE_FIELDS: [&str; 4] = ["failurePolicy", "backOffLimit", "bootstrap", "helmVersion"];

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Spec {
    pub chart: String,
    pub chart_content: String,
    pub repo: String,
    pub version: String,
    pub target_namespace: String,
    pub create_namespace: bool,
    pub set: BTreeMap<String, Value>,
    pub values_content: String,
    pub values: Value,
    pub values_secrets: Vec<ValuesSecret>,
    #[serde(rename = "repoCA")]
    pub repo_ca: String,
    #[serde(rename = "repoCAConfigMap")]
    pub repo_ca_config_map: Reference,
    pub auth_secret: Reference,
    pub docker_registry_secret: Reference,
    pub auth_pass_credentials: bool,
    #[serde(rename = "insecureSkipTLSVerify")]
    pub insecure_skip_tls_verify: bool,
    #[serde(rename = "plainHTTP")]
    pub plain_http: bool,
    pub take_ownership: bool,
    pub server_side: Option<String>,
    pub force_conflicts: Option<bool>,
    pub failure_policy: Option<Policy>,
    pub back_off_limit: Option<i64>,
    pub timeout: String,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct Reference {
    pub name: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct ValuesSecret {
    pub name: String,
    pub keys: Vec<String>,
    pub ignore_updates: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Policy {
    #[default]
    Reinstall,
    Retry,
    Abort,
}

#[derive(Debug)]
pub(crate) struct Wanted {
    pub release: String,
    pub namespace: String,
    pub timeout: Duration,
    pub chart: Spec,
    pub config: Spec,
    /// Fields that mean nothing here.
    pub unknown: Vec<String>,
    /// Fields for a pod that there is not.
    pub for_pod: Vec<&'static str>,
    /// Every field that bears on the release, as text that is the same for the same fields.
    pub fingerprint: String,
}

impl Wanted {
    pub fn new(namespace: &str, name: &str, chart: &Value, config: &Value) -> Result<Self, String> {
        let mut config = config.as_object().cloned().unwrap_or_default();
        let strange = config.keys().filter(|field| !CONFIG_FIELDS.contains(&field.as_str()));
        let mut unknown: Vec<String> = strange.map(|field| format!("the HelmChartConfig's spec.{field}")).collect();
        config.retain(|field, _| CONFIG_FIELDS.contains(&field.as_str()));
        let fields = [Value::Object(chart.as_object().cloned().unwrap_or_default()), Value::Object(config)];
        let parse = |fields: &Value| Spec::deserialize(fields).map_err(|error| format!("spec is malformed: {error}"));
        let (chart, config) = (parse(&fields[0])?, parse(&fields[1])?);

        for (field, value) in &chart.others {
            match (field.as_str(), value.as_str()) {
                ("bootstrap", _) | ("helmVersion", Some("" | "v3" | "v4")) | ("driver", Some("secret")) => {}
                ("driver", _) => return Err("releases are kept in Secrets only; remove spec.driver".into()),
                (field, _) if POD_FIELDS.contains(&field) => {}
                (field, _) => unknown.push(format!("spec.{field}")),
            }
        }
        let bears = |field: &String| !IDLE_FIELDS.contains(&field.as_str()) && !chart.others.contains_key(field);
        let bearing = fields.map(|mut fields| {
            fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|field, _| bears(field)));
            fields.sort_all_objects();
            fields.to_string()
        });
        if name.len() > 53 {
            return Err("helm takes a release's name of at most 53 characters; give the HelmChart a shorter one".into());
        }
        let wanted = Self {
            release: name.to_owned(),
            namespace: target(namespace, &chart.target_namespace)?,
            timeout: timeout(&chart.timeout)?,
            for_pod: POD_FIELDS.into_iter().filter(|field| chart.others.contains_key(*field)).collect(),
            fingerprint: bearing.join("\n"),
            chart,
            config,
            unknown,
        };
        wanted.check_references().map(|()| wanted)
    }

    fn check_references(&self) -> Result<(), String> {
        if self.secrets().count() > MOST_SECRETS {
            return Err(format!("valuesSecrets may name at most {MOST_SECRETS} Secrets"));
        }
        let optional = [&self.chart.auth_secret, &self.chart.docker_registry_secret, &self.chart.repo_ca_config_map];
        let optional = optional.into_iter().map(|reference| &reference.name).filter(|name| !name.is_empty());
        let mut names = optional.chain(self.secrets().map(|secret| &secret.name));
        match names.find(|name| name.len() > 253 || !name.split('.').all(is_label)) {
            Some(name) => Err(format!("{name:?} is not the name of a Secret or ConfigMap in this namespace")),
            None => Ok(()),
        }
    }

    /// As in k3s, one without keys is not used.
    pub fn secrets(&self) -> impl Iterator<Item = &ValuesSecret> {
        self.chart.values_secrets.iter().chain(&self.config.values_secrets).filter(|secret| !secret.keys.is_empty())
    }

    pub fn policy(&self) -> Policy {
        self.config.failure_policy.or(self.chart.failure_policy).unwrap_or_default()
    }

    pub fn retries(&self) -> u64 {
        self.chart.back_off_limit.map_or(1000, |limit| limit.max(0).unsigned_abs())
    }
}

fn is_label(text: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    !text.is_empty() && text.bytes().all(is_plain) && !text.starts_with('-') && !text.ends_with('-')
}

pub(crate) fn target(own: &str, given: &str) -> Result<String, String> {
    match given {
        "" => Ok(own.to_owned()),
        given if given.len() <= 63 && is_label(given) => Ok(given.to_owned()),
        given => Err(format!("targetNamespace {given:?} is not the name of a namespace")),
    }
}

/// A duration as Go writes it.
pub(crate) fn timeout(given: &str) -> Result<Duration, String> {
    let refusal = || format!("timeout {given:?} is not a time of at most 6h, such as 300s or 1h30m");
    let is_number = |letter: char| letter.is_ascii_digit() || letter == '.';
    let (mut rest, mut seconds) = (if given == "0" { "" } else { given }, 0.0);
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|letter| !is_number(letter)).ok_or_else(refusal)?);
        let (unit, after) = after.split_at(after.find(is_number).unwrap_or(after.len()));
        let units = [("h", 3600.0), ("m", 60.0), ("s", 1.0), ("ms", 0.001)];
        let (_, factor) = units.into_iter().find(|(name, _)| *name == unit).ok_or_else(refusal)?;
        seconds += number.parse::<f64>().map_err(|_| refusal())? * factor;
        rest = after;
    }
    match Duration::try_from_secs_f64(seconds.ceil()) {
        Ok(Duration::ZERO) => Ok(DEFAULT_TIMEOUT),
        Ok(time) if time <= LONGEST_TIMEOUT => Ok(time),
        _ => Err(refusal()),
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    pub fn wanted(chart: Value) -> Wanted {
        Wanted::new("home", "app", &chart, &Value::Null).unwrap()
    }

    pub fn fixed() -> ProptestConfig {
        let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
        ProptestConfig { rng_seed, failure_persistence: None, ..Default::default() }
    }

    #[test]
    fn names_that_would_be_arguments_or_paths_are_refused() {
        for chart in [
            json!({"targetNamespace": "--kubeconfig=/x"}),
            json!({"targetNamespace": "a\nb"}),
            json!({"timeout": "5m --debug"}),
            json!({"timeout": "-5m"}),
            json!({"timeout": "300"}),
            json!({"timeout": "7h"}),
            json!({"authSecret": {"name": "../../kube-system/secrets/x"}}),
            json!({"valuesSecrets": [{"name": "", "keys": ["a"]}]}),
            json!({"driver": "configmap"}),
        ] {
            assert!(Wanted::new("home", "app", &chart, &Value::Null).is_err(), "{chart}");
        }
    }

    #[test]
    fn fields_without_effect_are_named_and_start_no_upgrade() {
        let plain = wanted(json!({"chart": "a", "version": "1"}));
        let chart = json!({"version": "1", "chart": "a", "jobImage": "x", "helmVersion": "v2", "bootstrap": true,
            "valuesContnet": "", "backOffLimit": 3, "failurePolicy": "retry"});
        let full = Wanted::new("home", "app", &chart, &json!({"failurePolicy": "abort", "set": {}})).unwrap();
        assert_eq!(full.unknown, ["the HelmChartConfig's spec.set", "spec.helmVersion", "spec.valuesContnet"]);
        assert_eq!((full.policy(), full.retries(), full.for_pod), (Policy::Abort, 3, vec!["jobImage"]));
        assert_eq!(full.fingerprint, plain.fingerprint);
        assert_ne!(wanted(json!({"chart": "a", "version": "2"})).fingerprint, plain.fingerprint);
    }

    /// Another text would upgrade every chart of every cluster at its next start.
    #[test]
    fn the_fingerprint_stays_as_released() {
        let chart = json!({"set": {"b": 1, "a": "x"}, "chart": "a"});
        assert_eq!(wanted(chart).fingerprint, "{\"chart\":\"a\",\"set\":{\"a\":\"x\",\"b\":1}}\n{}");
    }

    proptest! {
        #![proptest_config(fixed())]

        #[test]
        fn times_are_read_as_go_writes_them(hours in 0..5u64, minutes in 0..60u64, seconds in 1..60u64) {
            let time = timeout(&format!("{hours}.5h{minutes}m{seconds}s"));
            let expected = Duration::from_secs(hours * 3600 + 1800 + minutes * 60 + seconds);
            prop_assert_eq!(time, Ok(expected));
        }

        #[test]
        fn any_other_text_is_refused_or_in_range(text in "[0-9.hmsé -]{0,12}") {
            prop_assert!(timeout(&text).ok().is_none_or(|time| !time.is_zero() && time <= LONGEST_TIMEOUT));
        }
    }
}
