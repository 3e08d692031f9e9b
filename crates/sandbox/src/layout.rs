//! Which hosts a sandbox has, and their addresses.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};
use serde::{Deserialize, Serialize};

pub const MAX_HOSTS: usize = 250;
const MACHINE: u8 = 253;
const ROUTER: u8 = 254;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Server,
    Agent,
}

impl Role {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Server => "server",
            Self::Agent => "agent",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub role: Role,
    /// The last byte of the host's addresses.
    pub number: u8,
}

/// Servers first, so `server-1` is always number 1.
pub fn members(servers: u8, agents: u8) -> Vec<Member> {
    let of = |role: Role, count: u8| (1..=count).map(move |nth| (role, format!("{}-{nth}", role.as_str())));
    let all = of(Role::Server, servers).chain(of(Role::Agent, agents));
    all.zip(1..=u8::MAX).map(|((role, name), number)| Member { name, role, number }).collect()
}

/// One of the 512 /24s of 198.18.0.0/15, the range reserved for tests, and the IPv6 /64 that goes with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Subnet(pub u16);

impl Subnet {
    /// The subnets that overlap none of `routed`. A route that covers the whole range is a default route in
    /// effect (VPNs use two /1s), and is no obstacle.
    pub fn free(routed: &[Ipv4Net]) -> impl Iterator<Item = Self> {
        let overlap = |a: &Ipv4Net, b: &Ipv4Net| a.contains(b) || b.contains(a);
        (0..512).map(Self).filter(move |subnet| {
            !routed.iter().any(|route| route.prefix_len() >= 15 && overlap(route, &subnet.range()))
        })
    }

    pub fn address(self, number: u8) -> Ipv4Addr {
        let [high, low] = self.0.to_be_bytes();
        Ipv4Addr::new(198, 18 + (high & 1), low, number)
    }

    pub fn address6(self, number: u8) -> Ipv6Addr {
        Ipv6Addr::new(0xfdc0, 0x7ac1, 0xe000, self.0, 0, 0, 0, number.into())
    }

    pub fn range(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.address(0), 24)
    }

    pub fn range6(self) -> Ipv6Net {
        Ipv6Net::new_assert(self.address6(0), 64)
    }

    pub fn router(self) -> Ipv4Addr {
        self.address(ROUTER)
    }

    pub fn router6(self) -> Ipv6Addr {
        self.address6(ROUTER)
    }

    pub fn machine(self) -> Ipv4Addr {
        self.address(MACHINE)
    }

    /// Outside the /64, so that hosts reach it through their router.
    pub fn machine6(self) -> Ipv6Addr {
        Ipv6Addr::new(0xfdc0, 0x7ac1, 0xe001, self.0, 0, 0, 0, MACHINE.into())
    }

    /// Fixed, so that neighbours' caches stay right when a host boots again.
    pub fn hardware_address(self, number: u8) -> Vec<u8> {
        [[0x02, 0xc0].as_slice(), &self.address(number).octets()].concat()
    }

    pub fn router_hardware_address(self) -> Vec<u8> {
        self.hardware_address(ROUTER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn first_free(routed: &[&str]) -> Option<String> {
        let routed: Vec<Ipv4Net> = routed.iter().map(|route| route.parse().unwrap()).collect();
        Subnet::free(&routed).next().map(|subnet| subnet.range().to_string())
    }

    #[test]
    fn ranges_that_the_machine_routes_are_skipped() {
        assert_eq!(first_free(&["0.0.0.0/0", "128.0.0.0/1", "10.0.0.0/24"]).unwrap(), "198.18.0.0/24");
        assert_eq!(first_free(&["198.18.0.7/32", "198.18.1.0/24"]).unwrap(), "198.18.2.0/24");
        assert_eq!(first_free(&["198.18.0.0/16"]).unwrap(), "198.19.0.0/24");
        assert_eq!(first_free(&["198.18.0.0/15"]), None);
    }
}
