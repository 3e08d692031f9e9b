//! An image's name, completed as containerd completes it.

use std::{fmt, str::FromStr};

const DOCKER_HUB: &str = "docker.io";

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub(crate) registry: String,
    pub(crate) repository: String,
    /// A digest if it has a colon, otherwise a tag.
    pub(crate) version: String,
}

impl Reference {
    /// Only a registry on this machine is spoken to without TLS.
    pub(crate) fn url(&self, kind: &str, name: &str) -> String {
        let host = self.registry.split(':').next().unwrap_or_default();
        let is_local = host == "localhost" || host.parse::<std::net::Ipv4Addr>().is_ok_and(|ip| ip.is_loopback());
        let registry = if self.registry == DOCKER_HUB { "registry-1.docker.io" } else { &self.registry };
        format!("{}://{registry}/v2/{}/{kind}/{name}", if is_local { "http" } else { "https" }, self.repository)
    }
}

pub(crate) fn is_digest(text: &str) -> bool {
    text.strip_prefix("sha256:").is_some_and(|hex| hex.len() == 64 && hex.bytes().all(|b| b.is_ascii_hexdigit()))
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let (name, digest) = given.split_once('@').map_or((given, None), |(name, digest)| (name, Some(digest)));
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host = |first: &str| first.contains(['.', ':']) || first == "localhost";
        let (registry, path) = name.split_once('/').filter(|(first, _)| is_host(first)).unwrap_or((DOCKER_HUB, name));
        let registry = if registry == "index.docker.io" { DOCKER_HUB } else { registry };
        let is_word = |word: &str, marks: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
        };
        let is_valid = is_word(registry, ".-:")
            && path.split('/').all(|part| is_word(part, "._-") && part == part.to_ascii_lowercase())
            && is_word(tag, "._-")
            && digest.is_none_or(is_digest);
        if !is_valid {
            return Err("write it like registry.example/team/app:1.2; an archive goes with --image".into());
        }
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        Ok(Self {
            registry: registry.into(),
            repository: [prefix, path].concat(),
            version: digest.unwrap_or(tag).into(),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = if is_digest(&self.version) { '@' } else { ':' };
        write!(f, "{}/{}{mark}{}", self.registry, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn names_are_completed_as_the_kubelet_will_ask_for_them() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (given, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("team/app:1", "docker.io/team/app:1"),
            ("localhost:5000/app", "localhost:5000/app:latest"),
            (&*format!("a.test/app:1@{digest}"), &*format!("a.test/app@{digest}")),
        ] {
            assert_eq!(given.parse::<Reference>().unwrap().to_string(), full);
        }
        for bad in ["", "./app.tar", "App", "https://a.test/app", "a.test/../b", "app@sha256:1", "app:1?x"] {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
    }

    #[test]
    fn only_a_registry_on_this_machine_goes_without_tls() {
        let url = |name: &str| name.parse::<Reference>().unwrap().url("manifests", "1");
        assert_eq!(url("busybox"), "https://registry-1.docker.io/v2/library/busybox/manifests/1");
        assert!(url("127.0.0.1:5000/a").starts_with("http:") && url("localhost.a.test/a").starts_with("https:"));
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn a_completed_name_completes_to_itself(given in "[ab1]{1,2}([./:@é][ab1]{0,2}){0,4}") {
            if let Ok(reference) = given.parse::<Reference>() {
                prop_assert_eq!(reference.to_string().parse(), Ok(reference));
            }
        }
    }
}
