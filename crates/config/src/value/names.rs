//! Names of nodes, domains and certificate subjects.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use super::Invalid;

const LONGEST_NAME: usize = 253;
const LONGEST_LABEL: usize = 63;
const NAME_RULE: &str = "use letters, digits and '-' in parts of up to 63 characters, joined by dots";

fn is_dns_label(label: &str) -> bool {
    (1..=LONGEST_LABEL).contains(&label.len())
        && label.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'-')
        && !label.starts_with('-')
        && !label.ends_with('-')
}

pub(super) fn is_dns_name(name: &str) -> bool {
    name.len() <= LONGEST_NAME && name.split('.').all(is_dns_label)
}

macro_rules! text_accessors {
    ($name:ident) => {
        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }
    };
}

/// Lower case and valid in DNS, so safe in a certificate, a header or a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeName(pub(crate) String);

text_accessors!(NodeName);

impl NodeName {
    /// The name that `--with-node-id` asks for.
    pub fn with_id(&self, id: &str) -> Result<Self, Invalid> {
        format!("{self}-{id}").parse()
    }
}

impl FromStr for NodeName {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let name = given.to_ascii_lowercase();
        if !is_dns_name(&name) {
            return Err(Invalid::new(given, format_args!("is not a valid node name; {NAME_RULE}")));
        }
        Ok(Self(name))
    }
}

/// A lower-case domain name without a final dot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DnsName(pub(crate) String);

text_accessors!(DnsName);

impl FromStr for DnsName {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let name = given.strip_suffix('.').unwrap_or(given).to_ascii_lowercase();
        if !is_dns_name(&name) {
            return Err(Invalid::new(given, format_args!("is not a valid domain name; {NAME_RULE}")));
        }
        Ok(Self(name))
    }
}

/// A name or address for a serving certificate. A name may start with `*.`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum San {
    Dns(String),
    Ip(IpAddr),
}

impl FromStr for San {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        if let Ok(address) = super::parse_address(given) {
            return Ok(Self::Ip(address));
        }
        let name = given.strip_suffix('.').unwrap_or(given).to_ascii_lowercase();
        // Host names with '_' are common on private networks, and TLS clients match them.
        let host = name.strip_prefix("*.").unwrap_or(&name).replace('_', "x");
        let mistyped_address = host.bytes().all(|b| b.is_ascii_digit() || b == b'.');
        if mistyped_address || !is_dns_name(&host) {
            return Err(Invalid::new(
                given,
                "is neither an address nor a host name; give it with no scheme, port or path",
            ));
        }
        Ok(Self::Dns(name))
    }
}

impl fmt::Display for San {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(name) => name.fmt(f),
            Self::Ip(address) => address.fmt(f),
        }
    }
}
