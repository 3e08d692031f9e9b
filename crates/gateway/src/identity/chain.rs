//! Whether a client's certificate leads to a trusted CA, by the rules of Go's `crypto/x509`.
//!
//! rustls's verifier would not give kube-apiserver's answers. It refuses version 1 certificates (what
//! `openssl x509 -req` long made), a leaf marked as a CA and the "any" usage, and it accepts a root that
//! has expired or may not sign for clients. Where a rule of Go's is not followed here, the chain is refused.

use x509_parser::certificate::X509Certificate as Certificate;
use x509_parser::extensions::{GeneralName, GeneralSubtree, NameConstraints, ParsedExtension};
use x509_parser::x509::X509Version;

use super::signature::is_signed_by;

/// Bounds the work that a made-up chain can cause.
const SIGNATURE_CHECKS: usize = 32;

/// The time at which the chain that was found expires.
pub fn verify<'a>(presented: &'a [Certificate<'a>], roots: &'a [Certificate<'a>], now: i64) -> Option<i64> {
    let (leaf, intermediates) = presented.split_first()?;
    if !is_usable(leaf, now) {
        return None;
    }
    let mut search = Search { roots, intermediates, now, path: vec![leaf], checks_left: SIGNATURE_CHECKS };
    if !roots.iter().any(|root| root.as_raw() == leaf.as_raw()) && !search.reaches_root() {
        return None;
    }
    search.path.iter().map(|certificate| certificate.validity().not_after.timestamp()).min()
}

struct Search<'a> {
    roots: &'a [Certificate<'a>],
    intermediates: &'a [Certificate<'a>],
    now: i64,
    /// From the leaf upwards.
    path: Vec<&'a Certificate<'a>>,
    checks_left: usize,
}

impl<'a> Search<'a> {
    fn reaches_root(&mut self) -> bool {
        for root in self.roots {
            // A root of version 1 has no way to say that it is a CA.
            if (root.is_ca() || root.version() == X509Version::V1) && self.extend(root) {
                return true;
            }
        }
        for intermediate in self.intermediates {
            if intermediate.is_ca() && self.extend(intermediate) {
                if self.reaches_root() {
                    return true;
                }
                self.path.pop();
            }
        }
        false
    }

    fn extend(&mut self, issuer: &'a Certificate<'a>) -> bool {
        let Some(&child) = self.path.last() else { return false };
        let is_repeat =
            |seen: &&Certificate<'_>| seen.subject() == issuer.subject() && seen.public_key() == issuer.public_key();
        if self.checks_left == 0
            || child.issuer().as_raw() != issuer.subject().as_raw()
            || self.path.iter().any(is_repeat)
        {
            return false;
        }
        self.checks_left -= 1;
        let extends = is_signed_by(child, issuer) && is_usable(issuer, self.now) && may_issue(issuer, &self.path);
        if extends {
            self.path.push(issuer);
        }
        extends
    }
}

/// What is asked of every certificate in a chain.
fn is_usable(certificate: &Certificate<'_>, now: i64) -> bool {
    let validity = certificate.validity();
    let well_formed = certificate.raw_serial().first().is_some_and(|byte| byte & 0x80 == 0)
        && (certificate.version() == X509Version::V3 || certificate.extensions().is_empty())
        && certificate.extensions_map().is_ok();
    well_formed
        && (validity.not_before.timestamp()..validity.not_after.timestamp()).contains(&now)
        && certificate.extensions().iter().all(|extension| match extension.parsed_extension() {
            ParsedExtension::ExtendedKeyUsage(usage) => usage.any || usage.client_auth,
            ParsedExtension::PolicyConstraints(policy) => policy.require_explicit_policy.is_none(),
            ParsedExtension::SubjectAlternativeName(names) => {
                !extension.critical || names.general_names.iter().any(is_known_kind)
            }
            ParsedExtension::NameConstraints(constraints) => {
                let subtrees = [&constraints.permitted_subtrees, &constraints.excluded_subtrees];
                !extension.critical || subtrees.into_iter().flatten().flatten().all(|tree| is_known_kind(&tree.base))
            }
            ParsedExtension::BasicConstraints(_)
            | ParsedExtension::KeyUsage(_)
            | ParsedExtension::CertificatePolicies(_)
            | ParsedExtension::CRLDistributionPoints(_)
            | ParsedExtension::InhibitAnyPolicy(_) => true,
            ParsedExtension::ParseError { .. } => false,
            _ => !extension.critical,
        })
}

fn is_known_kind(name: &GeneralName<'_>) -> bool {
    use GeneralName::{DNSName, IPAddress, RFC822Name, URI};
    matches!(name, DNSName(_) | IPAddress(_) | RFC822Name(_) | URI(_))
}

fn may_issue(issuer: &Certificate<'_>, below: &[&Certificate<'_>]) -> bool {
    issuer.extensions().iter().all(|extension| match extension.parsed_extension() {
        ParsedExtension::KeyUsage(usage) => usage.flags == 0 || usage.key_cert_sign(),
        ParsedExtension::BasicConstraints(basic) => {
            basic.path_len_constraint.is_none_or(|intermediates| below.len() - 1 <= intermediates as usize)
        }
        ParsedExtension::NameConstraints(constraints) => below
            .iter()
            .filter_map(|certificate| certificate.subject_alternative_name().ok().flatten())
            .flat_map(|names| &names.value.general_names)
            .all(|name| !is_known_kind(name) || is_permitted(name, constraints)),
        _ => true,
    })
}

fn is_permitted(name: &GeneralName<'_>, constraints: &NameConstraints<'_>) -> bool {
    let matches = |subtrees: &Option<Vec<GeneralSubtree<'_>>>| -> Vec<Option<bool>> {
        let bases = subtrees.iter().flatten().map(|tree| &tree.base);
        let same_kind = bases.filter(|base| std::mem::discriminant(*base) == std::mem::discriminant(name));
        same_kind.map(|base| is_within(name, base)).collect()
    };
    let permitted = matches(&constraints.permitted_subtrees);
    (permitted.is_empty() || permitted.contains(&Some(true)))
        && matches(&constraints.excluded_subtrees).iter().all(|&within| within == Some(false))
}

/// `None` for wildcards, mail addresses and URIs, which are not judged.
fn is_within(name: &GeneralName<'_>, base: &GeneralName<'_>) -> Option<bool> {
    match (name, base) {
        (GeneralName::DNSName(name), GeneralName::DNSName(base)) if !name.contains('*') && !name.ends_with('.') => {
            let (name, base) = (name.to_ascii_lowercase(), base.to_ascii_lowercase());
            let at_label =
                |rest: &str| base.is_empty() || base.starts_with('.') || rest.is_empty() || rest.ends_with('.');
            Some(name.strip_suffix(&base).is_some_and(at_label))
        }
        (GeneralName::IPAddress(address), GeneralName::IPAddress(base)) => {
            let (network, mask) = base.split_at(base.len() / 2);
            let same_bits = address.iter().zip(network).zip(mask).all(|((a, b), mask)| a & mask == b & mask);
            Some(address.len() == network.len() && same_bits)
        }
        _ => None,
    }
}
