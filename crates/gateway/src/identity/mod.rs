//! Who a client certificate says is calling.

mod chain;
pub mod signature;
pub mod subject;

use std::ops::Range;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use http::{HeaderMap, HeaderValue};
use rustls::pki_types::CertificateDer;
use x509_parser::certificate::X509Certificate;

use crate::Policy;
use crate::policy::Uid;
use subject::Unfit;

/// Certificates past this many in what a caller presents are not looked at.
const LONGEST_CHAIN: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub user: String,
    /// The certificate's organizations. kube-apiserver adds `system:authenticated`.
    pub groups: Vec<String>,
    pub uid: Option<String>,
    pub credential_id: String,
}

impl Identity {
    /// The node whose kubelet this is.
    pub fn node(&self) -> Option<&str> {
        let is_node = self.groups.iter().any(|group| group == "system:nodes");
        self.user.strip_prefix("system:node:").filter(|name| is_node && !name.is_empty())
    }
}

#[derive(Clone, Debug)]
pub enum Verdict {
    /// No certificate, or one that does not verify.
    Absent,
    Unfit(Unfit),
    Verified(Arc<Verified>),
}

#[derive(Debug)]
pub struct Verified {
    pub identity: Arc<Identity>,
    /// The identity as kube-apiserver reads it from a front proxy.
    pub headers: HeaderMap,
    /// When the first certificate of the chain expires, in Unix seconds.
    pub expires: i64,
}

#[derive(Debug)]
pub struct Judgement {
    pub verdict: Verdict,
    /// No certificate involved starts or ends within these Unix seconds, so the verdict cannot change.
    pub stands: Range<i64>,
}

pub fn judge(presented: &[CertificateDer<'_>], cas: &[CertificateDer<'_>], policy: &Policy, now: i64) -> Judgement {
    let chain: Option<Vec<_>> = presented.iter().take(LONGEST_CHAIN).map(|der| parse(der)).collect();
    let Some(chain) = chain.filter(|chain| !chain.is_empty()) else {
        return Judgement { verdict: Verdict::Absent, stands: i64::MIN..i64::MAX };
    };
    let roots: Vec<_> = cas.iter().filter_map(|der| parse(der)).collect();
    let verdict = match chain::verify(&chain, &roots, now).map(|expires| verified(&chain[0], expires, policy)) {
        None => Verdict::Absent,
        Some(Err(unfit)) => Verdict::Unfit(unfit),
        Some(Ok(verified)) => Verdict::Verified(Arc::new(verified)),
    };
    let validities = chain.iter().chain(&roots).map(|certificate| certificate.validity());
    let edges = validities.flat_map(|validity| [validity.not_before.timestamp(), validity.not_after.timestamp()]);
    let from = edges.clone().filter(|&edge| edge <= now).max().unwrap_or(i64::MIN);
    let until = edges.filter(|&edge| edge > now).min().unwrap_or(i64::MAX);
    Judgement { verdict, stands: from..until }
}

pub fn parse(der: &[u8]) -> Option<X509Certificate<'_>> {
    match x509_parser::parse_x509_certificate(der) {
        Ok(([], certificate)) => Some(certificate),
        _ => None,
    }
}

fn verified(leaf: &X509Certificate<'_>, expires: i64, policy: &Policy) -> Result<Verified, Unfit> {
    let subject::Subject { user, groups, uid } = subject::read(leaf.subject(), &policy.uid)?;
    let credential_id = format!("X509SHA256={}", hex::encode(digest(&SHA256, leaf.as_raw())));

    let mut fields = vec![(&policy.user_header, &user), (&policy.credential_id_header, &credential_id)];
    fields.extend(groups.iter().map(|group| (&policy.group_header, group)));
    if let (Uid::SentIn(header), Some(uid)) = (&policy.uid, &uid) {
        fields.push((header, uid));
    }
    let mut headers = HeaderMap::new();
    for (name, text) in fields {
        headers.append(name, HeaderValue::from_bytes(text.as_bytes()).or(Err(Unfit::BadName))?);
    }
    Ok(Verified { identity: Arc::new(Identity { user, groups, uid, credential_id }), headers, expires })
}
