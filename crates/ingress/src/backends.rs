//! From the Service and port that a rule names to where its requests go.

use std::net::SocketAddr;

use coracle_router::is_forbidden_target;
use coracle_router::table::{Backend, Protocol, Target};
use coracle_watch::Items;

use crate::objects::{Port, Service, ServicePort};
use crate::orders::{Place, Source};

/// With a remark if the port's protocol is only a guess. The error says why there is no way.
pub fn resolve(
    key: &str,
    port: &Port,
    services: &Items<Service>,
    external_names: bool,
) -> Result<(Source, Option<String>), String> {
    let service = services.get(key).ok_or_else(|| format!("the Service {key} does not exist"))?;
    let listed = service.ports.iter().find(|listed| match port {
        Port::Named(name) => listed.name == *name,
        Port::Numbered(number) => listed.number == *number,
    });
    let found = match (listed, port) {
        (Some(listed), _) => listed.clone(),
        (None, &Port::Numbered(number)) if service.external_name.is_some() => {
            ServicePort { number, ..Default::default() }
        }
        (None, _) => return Err(format!("the Service {key} has no TCP port {port}")),
    };
    let protocol = protocol(&found);
    let remark = protocol.is_none().then(|| {
        format!(
            "port {port} of the Service {key} has the appProtocol {}, which is unknown, and is sent HTTP/1.1; \
             write http, https, kubernetes.io/h2c, kubernetes.io/ws or kubernetes.io/wss",
            found.app_protocol.as_deref().unwrap_or_default()
        )
    });
    let place = match &service.external_name {
        None => Place::Service { key: key.to_owned(), port: found.name, is_ipv6: service.is_ipv6 },
        Some(name) if is_forbidden_name(name) => {
            return Err(format!("the Service {key} leads to {name}, and loopback and link-local targets are refused"));
        }
        Some(_) if !external_names => {
            return Err(format!(
                "the Service {key} is an ExternalName, which could expose whatever the nodes reach; to allow those, \
                 start the servers with --ingress-allow-external-name"
            ));
        }
        Some(name) => Place::External { host: name.clone(), port: found.number },
    };
    Ok((Source { protocol: protocol.unwrap_or_default(), place }, remark))
}

fn protocol(port: &ServicePort) -> Option<Protocol> {
    let Some(given) = port.app_protocol.as_deref().map(str::to_ascii_lowercase) else {
        // As Traefik has it, on which manifests written for k3s rely.
        return Some(if port.number == 443 || port.name.starts_with("https") {
            Protocol::Https
        } else {
            Protocol::Http1
        });
    };
    match given.strip_prefix("kubernetes.io/").unwrap_or(&given) {
        "http" | "ws" | "tcp" | "grpc-web" => Some(Protocol::Http1),
        "h2c" | "http2" | "grpc" => Some(Protocol::H2c),
        "https" | "wss" | "h2" | "grpcs" => Some(Protocol::Https),
        _ => None,
    }
}

/// The router checks again whatever a name resolves to.
fn is_forbidden_name(name: &str) -> bool {
    let name = name.trim_end_matches('.');
    name.rsplit('.').next() == Some("localhost") || name.parse().is_ok_and(is_forbidden_target)
}

/// On a node, from its own view of the Services.
pub fn backend(source: &Source, services: &Items<coracle_watch::Service>) -> Backend {
    let target = match &source.place {
        Place::External { host, port } => Target::Name { host: host.clone(), port: *port },
        Place::Service { key, port, is_ipv6 } => {
            Target::Endpoints(services.get(key).map(|service| endpoints(service, port, *is_ipv6)).unwrap_or_default())
        }
    };
    Backend { protocol: source.protocol, target }
}

/// The ready ones, or failing those the ones that still serve while they end. A pod with two addresses counts once.
fn endpoints(service: &coracle_watch::Service, port: &str, is_ipv6: bool) -> Vec<SocketAddr> {
    let mut usable = Vec::new();
    for slice in &service.slices {
        let is_wanted =
            |listed: &&coracle_watch::SlicePort| listed.name == port && listed.protocol == coracle_watch::Protocol::Tcp;
        let Some(listed) = slice.ports.iter().find(is_wanted) else { continue };
        for endpoint in slice.endpoints.iter().filter(|endpoint| !is_forbidden_target(endpoint.address)) {
            if endpoint.ready || endpoint.serving && endpoint.terminating {
                let rank = (!endpoint.ready, endpoint.address.is_ipv6() != is_ipv6);
                usable.push((rank, SocketAddr::new(endpoint.address, listed.port)));
            }
        }
    }
    usable.sort_unstable();
    usable.dedup();
    let best = usable.first().map(|(rank, _)| *rank);
    usable.into_iter().take_while(|(rank, _)| Some(*rank) == best).map(|(_, address)| address).collect()
}
