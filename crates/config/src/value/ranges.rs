//! Address and port ranges.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;

use super::Invalid;

/// One range, or one of each family. The first is the cluster's primary family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ranges(Vec<IpNet>);

impl Ranges {
    pub fn new(ranges: Vec<IpNet>) -> Result<Self, Invalid> {
        let ranges = Self(ranges);
        match ranges.0[..] {
            [_] => Ok(ranges),
            [first, second] if first.addr().is_ipv4() != second.addr().is_ipv4() => Ok(ranges),
            _ => {
                Err(Invalid::new(&ranges.to_string(), "cannot be used; give one range, or one IPv4 and one IPv6 range"))
            }
        }
    }

    pub(crate) fn single(range: IpNet) -> Self {
        Self(vec![range])
    }

    pub fn primary(&self) -> IpNet {
        self.0[0]
    }

    pub fn all(&self) -> &[IpNet] {
        &self.0
    }

    pub fn iter(&self) -> impl Iterator<Item = IpNet> {
        self.0.iter().copied()
    }

    pub fn has_ipv4(&self) -> bool {
        self.iter().any(|range| range.addr().is_ipv4())
    }

    pub fn has_ipv6(&self) -> bool {
        self.iter().any(|range| range.addr().is_ipv6())
    }

    pub fn contains(&self, address: IpAddr) -> bool {
        self.iter().any(|range| range.contains(&address))
    }

    /// Address number `n` of each range that is large enough to have one.
    pub fn nth_addresses(&self, n: u8) -> Vec<IpAddr> {
        let nth = |range: IpNet| {
            let address: IpAddr = match range.network() {
                IpAddr::V4(base) => Ipv4Addr::from_bits(base.to_bits().checked_add(n.into())?).into(),
                IpAddr::V6(base) => Ipv6Addr::from_bits(base.to_bits().checked_add(n.into())?).into(),
            };
            range.contains(&address).then_some(address)
        };
        self.iter().filter_map(nth).collect()
    }
}

pub(crate) fn parse_range(given: &str) -> Result<IpNet, Invalid> {
    let range: IpNet =
        given.parse().map_err(|_| Invalid::new(given, "is not an address range; write it like 10.42.0.0/16"))?;
    if range != range.trunc() {
        return Err(Invalid::new(given, format_args!("has host bits set; write {}", range.trunc())));
    }
    Ok(range)
}

impl FromStr for Ranges {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        Self::new(given.split(',').map(|range| parse_range(range.trim())).collect::<Result<_, _>>()?)
    }
}

/// Comma-separated, as the upstream programs take them.
impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.iter().map(|range| range.to_string()).collect::<Vec<_>>().join(","))
    }
}

/// Both ends belong to the range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl PortRange {
    pub fn size(self) -> u32 {
        u32::from(self.last.saturating_sub(self.first)) + 1
    }

    pub fn contains(self, port: u16) -> bool {
        (self.first..=self.last).contains(&port)
    }
}

/// Takes Kubernetes's three forms: `first-last`, `first+offset` and a single port.
impl FromStr for PortRange {
    type Err = Invalid;

    fn from_str(given: &str) -> Result<Self, Invalid> {
        let number = |text: &str| text.trim().parse::<u16>().ok();
        let ends = || match (given.split_once('-'), given.split_once('+')) {
            (Some((first, last)), None) => number(first).zip(number(last)),
            (None, Some((first, offset))) => Some((number(first)?, number(first)?.checked_add(number(offset)?)?)),
            _ => number(given).map(|port| (port, port)),
        };
        match ends() {
            Some((first, last)) if first <= last && last > 0 => Ok(Self { first, last }),
            _ => Err(Invalid::new(given, "is not a port range; write it like 30000-32767, the lower port first")),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}
