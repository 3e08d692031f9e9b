//! Blocking calls on the links, addresses and routes of one network namespace.

use std::fs::File;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures::TryStreamExt;
use ipnet::{IpNet, Ipv4Net};
use rtnetlink::packet_route::address::{AddressAttribute, AddressFlags};
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute, LinkMessage, State};
use rtnetlink::packet_route::route::{RouteAddress, RouteAttribute, RouteScope};
use rtnetlink::{Handle, LinkUnspec, LinkVeth, RouteMessageBuilder};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};
use tokio::runtime::Runtime;

use crate::process::{poll_until, unshare};

const OWN_NAMESPACE: &str = "/proc/thread-self/ns/net";

pub struct Namespace {
    file: File,
    handle: Handle,
    runtime: Runtime,
}

impl Namespace {
    pub fn current() -> Result<Self> {
        Self::open(File::open(OWN_NAMESPACE)?)
    }

    /// It lasts as long as this value, or a process that enters it.
    pub fn create() -> Result<Self> {
        Self::open(on_own_thread(|| {
            unshare(UnshareFlags::NEWNET)?;
            Ok(File::open(OWN_NAMESPACE)?)
        })?)
    }

    pub fn open(file: File) -> Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        // A socket stays with the namespace that it was made in.
        let handle = inside(&file, || {
            let _context = runtime.enter();
            let (connection, handle, _) = rtnetlink::new_connection().context("cannot open a netlink socket")?;
            runtime.spawn(connection);
            Ok(handle)
        })?;
        Ok(Self { file, handle, runtime })
    }

    pub fn file(&self) -> Result<File> {
        Ok(self.file.try_clone()?)
    }

    /// Sets keys below /proc/sys/net, which belong to this namespace alone.
    pub fn set_sysctls(&self, settings: &[(&str, &str)]) -> Result<()> {
        inside(&self.file, || {
            settings.iter().try_for_each(|(key, value)| {
                std::fs::write(format!("/proc/sys/net/{key}"), value).with_context(|| format!("cannot set net/{key}"))
            })
        })
    }

    pub fn add_link(&self, link: LinkMessage) -> Result<()> {
        Ok(self.runtime.block_on(self.handle.link().add(link).execute())?)
    }

    /// Makes a veth pair with `name` here and `far_name` in `far`. False if a name is taken.
    pub fn add_cable(&self, name: &str, far: &Self, far_name: &str, far_hardware: Option<Vec<u8>>) -> Result<bool> {
        let mut far_end = LinkUnspec::new_with_name(far_name).setns_by_fd(far.file.as_raw_fd());
        if let Some(address) = far_hardware {
            far_end = far_end.address(address);
        }
        let pair = LinkVeth::new(name, far_name).set_info_data(InfoData::Veth(InfoVeth::Peer(far_end.build())));
        match self.runtime.block_on(self.handle.link().add(pair.build()).execute()) {
            Err(error) if is(&error, libc::EEXIST) => Ok(false),
            outcome => outcome.map(|()| true).with_context(|| format!("cannot make the veth link {name}")),
        }
    }

    fn find(&self, name: &str) -> Result<Option<LinkMessage>> {
        match self.runtime.block_on(self.handle.link().get().match_name(name).execute().try_collect::<Vec<_>>()) {
            Err(error) if is(&error, libc::ENODEV) => Ok(None),
            outcome => Ok(outcome.with_context(|| format!("cannot look up the link {name}"))?.pop()),
        }
    }

    fn index(&self, name: &str) -> Result<u32> {
        Ok(self.find(name)?.with_context(|| format!("the link {name} is gone"))?.header.index)
    }

    fn change(&self, name: &str, link: LinkMessage) -> Result<()> {
        let changed = self.runtime.block_on(self.handle.link().set(link).execute());
        changed.with_context(|| format!("cannot change the link {name}"))
    }

    pub fn set_up(&self, name: &str) -> Result<()> {
        self.change(name, LinkUnspec::new_with_name(name).up().build())
    }

    pub fn attach(&self, name: &str, bridge: &str) -> Result<()> {
        self.change(name, LinkUnspec::new_with_name(name).controller(self.index(bridge)?).up().build())
    }

    /// The kernel notices a carrier some time after both ends are up, and drops packets until then.
    pub fn await_carrier(&self, name: &str) -> Result<()> {
        let is_up = |link: LinkMessage| link.attributes.contains(&LinkAttribute::OperState(State::Up));
        let up = poll_until(Duration::from_secs(60), || Ok(self.find(name)?.is_some_and(is_up)))?;
        ensure!(up, "the link {name} did not come up");
        Ok(())
    }

    /// Deletes the link if it exists and, when `hardware` is given, has that address.
    pub fn delete(&self, name: &str, hardware: Option<Vec<u8>>) -> Result<()> {
        let Some(link) = self.find(name)? else { return Ok(()) };
        if hardware.is_some_and(|address| !link.attributes.contains(&LinkAttribute::Address(address))) {
            return Ok(());
        }
        match self.runtime.block_on(self.handle.link().del(link.header.index).execute()) {
            Err(error) if is(&error, libc::ENODEV) => Ok(()),
            outcome => outcome.with_context(|| format!("cannot delete the link {name}")),
        }
    }

    pub fn add_address(&self, name: &str, address: impl Into<IpAddr>, prefix: u8) -> Result<()> {
        let address = address.into();
        let mut request = self.handle.address().add(self.index(name)?, address, prefix);
        if address.is_ipv6() {
            // Otherwise it is unusable for a second or two.
            request.message_mut().attributes.push(AddressAttribute::Flags(AddressFlags::Nodad));
        }
        self.runtime.block_on(request.execute()).with_context(|| format!("cannot give {name} the address {address}"))
    }

    /// One that is gone already is fine.
    pub fn remove_address(&self, address: IpAddr) -> Result<()> {
        let all: Vec<_> = self.runtime.block_on(self.handle.address().get().execute().try_collect())?;
        for held in all.into_iter().filter(|held| held.attributes.contains(&AddressAttribute::Address(address))) {
            let removed = self.runtime.block_on(self.handle.address().del(held).execute());
            removed.with_context(|| format!("cannot remove the address {address}"))?;
        }
        Ok(())
    }

    pub fn set_hardware_address(&self, name: &str, address: Vec<u8>) -> Result<()> {
        self.change(name, LinkUnspec::new_with_name(name).address(address).build())
    }

    pub fn add_route(&self, to: impl Into<IpNet>, name: &str, via: Option<IpAddr>) -> Result<()> {
        self.route(to.into(), name, via, false)
    }

    pub fn replace_route(&self, to: impl Into<IpNet>, name: &str, via: Option<IpAddr>) -> Result<()> {
        self.route(to.into(), name, via, true)
    }

    fn route(&self, to: IpNet, name: &str, via: Option<IpAddr>, replaces: bool) -> Result<()> {
        let route = RouteMessageBuilder::<IpAddr>::new().destination_prefix(to.addr(), to.prefix_len())?;
        let route = match via {
            Some(gateway) if gateway.is_ipv4() => route.gateway(gateway)?.onlink(),
            Some(gateway) => route.gateway(gateway)?,
            None => route.scope(RouteScope::Link),
        };
        let request = self.handle.route().add(route.output_interface(self.index(name)?).build());
        let request = if replaces { request.replace() } else { request };
        self.runtime.block_on(request.execute()).with_context(|| format!("cannot route {to} through {name}"))
    }

    /// The destinations of the IPv4 routes in every table.
    pub fn routed(&self) -> Result<Vec<Ipv4Net>> {
        let request = self.handle.route().get(RouteMessageBuilder::<std::net::Ipv4Addr>::new().build());
        let routes: Vec<_> = self.runtime.block_on(request.execute().try_collect()).context("cannot list routes")?;
        let destinations = routes.iter().flat_map(|route| {
            route.attributes.iter().filter_map(|attribute| match attribute {
                RouteAttribute::Destination(RouteAddress::Inet(address)) => {
                    Ipv4Net::new(*address, route.header.destination_prefix_length).ok()
                }
                _ => None,
            })
        });
        Ok(destinations.collect())
    }
}

fn is(error: &rtnetlink::Error, code: i32) -> bool {
    matches!(error, rtnetlink::Error::NetlinkError(message) if message.raw_code() == -code)
}

fn inside<T: Send>(namespace: &File, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    on_own_thread(|| {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))
            .context("cannot enter a network namespace; in a container, run it as privileged")?;
        work()
    })
}

/// A namespace is a thread's property, so the caller's is left as it was.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| scope.spawn(work).join()).map_err(|_| anyhow!("a network thread panicked"))?
}
