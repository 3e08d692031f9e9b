//! What a leaf should say, and when it has to be issued again.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, KeyUsagePurpose};
use time::{Duration, OffsetDateTime};

use crate::{Certificate, Error, PublicKey};

/// `STEM.crt` and `STEM.key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pair {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

impl Pair {
    pub fn new(dir: &Path, stem: &str) -> Self {
        Self { certificate: dir.join(format!("{stem}.crt")), key: dir.join(format!("{stem}.key")) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lifetime(Duration);

impl Lifetime {
    pub const DEFAULT: Self = Self(Duration::days(365));

    /// Kept between a minute and a century.
    pub fn from_seconds(seconds: u64) -> Self {
        Self(Duration::seconds(seconds.clamp(60, 100 * 365 * 86_400).cast_signed()))
    }

    pub fn seconds(self) -> u64 {
        self.0.whole_seconds().unsigned_abs()
    }

    pub(crate) fn end(self, now: OffsetDateTime) -> OffsetDateTime {
        now + self.0
    }

    /// When a third of the lifetime is left, or 120 days if that is less.
    pub fn renewal_time(self, leaf: &Certificate) -> OffsetDateTime {
        leaf.not_after - (self.0 / 3_u32).min(Duration::days(120))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    Client,
    Server,
    Both,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub common_name: String,
    pub organization: Option<&'static str>,
    pub usage: Usage,
    /// DNS names and addresses.
    pub names: BTreeSet<String>,
}

/// Why a leaf is issued.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Reason {
    #[error("it is missing or damaged")]
    Missing,
    #[error("its subject, key or issuer changed")]
    Changed,
    #[error("it lacks the name {0}")]
    LacksName(String),
    #[error("it is not valid yet")]
    NotYetValid,
    #[error("it is due")]
    Due,
    #[error("it outlasts the configured lifetime")]
    TooLong,
}

impl Subject {
    pub fn client(common_name: impl Into<String>, organization: Option<&'static str>) -> Self {
        Self { common_name: common_name.into(), organization, usage: Usage::Client, names: BTreeSet::new() }
    }

    pub fn server(common_name: impl Into<String>, names: impl IntoIterator<Item = impl ToString>) -> Self {
        // Addresses are compared as text, so each gets its one spelling.
        let spell = |name: String| name.parse::<std::net::IpAddr>().map_or(name.to_lowercase(), |ip| ip.to_string());
        let names = names.into_iter().map(|name| spell(name.to_string())).collect();
        Self { common_name: common_name.into(), organization: None, usage: Usage::Server, names }
    }

    pub fn kubelet_client(node: &str) -> Self {
        Self::client(format!("system:node:{node}"), Some("system:nodes"))
    }

    pub fn kubelet_server(node: &str, addresses: &[std::net::IpAddr]) -> Self {
        let fixed = [node, "localhost", "127.0.0.1", "::1"].map(String::from);
        Self::server(node, fixed.into_iter().chain(addresses.iter().map(ToString::to_string)))
    }

    /// `None` while `leaf` will do.
    pub fn reason_to_issue(
        &self,
        leaf: &Certificate,
        key: &PublicKey,
        issuers: &[Certificate],
        lifetime: Lifetime,
        now: OffsetDateTime,
    ) -> Option<Reason> {
        let same_subject =
            leaf.common_name == self.common_name && leaf.organizations.iter().eq(self.organization.iter());
        if !same_subject || leaf.key != *key || !issuers.iter().any(|issuer| leaf.is_signed_by(issuer)) {
            Some(Reason::Changed)
        } else if let Some(name) = self.names.difference(&leaf.names).next() {
            Some(Reason::LacksName(name.clone()))
        } else if now < leaf.not_before {
            Some(Reason::NotYetValid)
        } else if now >= lifetime.renewal_time(leaf) {
            Some(Reason::Due)
        } else if leaf.not_after > lifetime.end(now) + Duration::hours(1) {
            // The hour allows for a signer whose clock is ahead of ours.
            Some(Reason::TooLong)
        } else {
            None
        }
    }

    pub(crate) fn params(&self) -> Result<CertificateParams, Error> {
        let mut params = CertificateParams::new(self.names.iter().cloned().collect::<Vec<_>>())?;
        params.distinguished_name = DistinguishedName::new();
        if let Some(organization) = self.organization {
            params.distinguished_name.push(DnType::OrganizationName, organization);
        }
        params.distinguished_name.push(DnType::CommonName, self.common_name.as_str());
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = match self.usage {
            Usage::Client => vec![ExtendedKeyUsagePurpose::ClientAuth],
            Usage::Server => vec![ExtendedKeyUsagePurpose::ServerAuth],
            Usage::Both => vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth],
        };
        Ok(params)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Authority, Chain, Key};

    #[test]
    fn a_leaf_is_kept_until_there_is_a_reason() {
        let now = OffsetDateTime::now_utc();
        let authority = || Authority::create("test", Key::generate().unwrap(), now).unwrap();
        let (ca, other_ca, key) = (authority(), authority(), Key::generate().unwrap().public());
        let subject = Subject::server("web", ["Web.Example", "FD00:0::1"]);
        let chain = Chain::parse(ca.sign(&subject, &key, Lifetime::DEFAULT, now).unwrap().as_bytes()).unwrap();
        let reason = |subject: &Subject, ca: &Authority, lifetime, days| {
            let issuers = [ca.certificate().clone()];
            subject.reason_to_issue(chain.first(), &key, &issuers, lifetime, now + Duration::days(days))
        };
        let year = Lifetime::DEFAULT;
        assert_eq!(reason(&subject, &ca, year, 244), None);
        assert_eq!(reason(&subject, &ca, year, 246), Some(Reason::Due));
        assert_eq!(reason(&subject, &ca, year, 400), Some(Reason::Due));
        assert_eq!(reason(&subject, &ca, year, -1), Some(Reason::NotYetValid));
        assert_eq!(reason(&subject, &ca, Lifetime::from_seconds(120), 0), Some(Reason::TooLong));
        assert_eq!(reason(&subject, &other_ca, year, 0), Some(Reason::Changed));
        assert_eq!(reason(&Subject::server("db", ["web.example"]), &ca, year, 0), Some(Reason::Changed));
        assert_eq!(reason(&Subject::server("web", ["new"]), &ca, year, 0), Some(Reason::LacksName("new".into())));
    }
}
