//! Writes the Endpoints, the EndpointSlice and the Service's target port, and mends them when they drift.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use coracle_supervise::Supervisor;
use coracle_watch::{View, describe, has_code};
use k8s_openapi::api::core::v1::{Endpoints, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher;
use kube::{Api, Client};
use serde_json::json;
use tokio::sync::watch;

use crate::object;

const NAME: &str = "kubernetes";

type Addresses = BTreeSet<SocketAddr>;

#[derive(Clone)]
struct Publisher {
    client: Client,
    live: watch::Receiver<Addresses>,
    published: watch::Sender<Addresses>,
    endpoints: View<Addresses>,
    slice: View<Addresses>,
    target_port: View<Option<IntOrString>>,
}

pub(super) fn start(
    supervisor: &Supervisor,
    client: Client,
    live: watch::Receiver<Addresses>,
    published: watch::Sender<Addresses>,
) {
    let only = || watcher::Config::default().fields("metadata.name=kubernetes");
    let publisher = Publisher {
        endpoints: View::start(supervisor, Api::default_namespaced(client.clone()), only(), in_endpoints),
        slice: View::start(supervisor, Api::default_namespaced(client.clone()), only(), coracle_watch::slice_addresses),
        target_port: View::start(supervisor, Api::default_namespaced(client.clone()), only(), target_port),
        client,
        live,
        published,
    };
    supervisor.task("publishing the API's endpoints", move || publisher.clone().run());
}

impl Publisher {
    async fn run(mut self) -> Result<(), String> {
        loop {
            let wanted = publishable(&self.live.borrow_and_update());
            // With no live server the old addresses are the way back, so the lists are never emptied.
            if let Some(first) = wanted.first() {
                let port = IntOrString::Int(first.port().into());
                let stale_endpoints = self.endpoints.current(|items| items.values().next() != Some(&wanted)).await;
                let stale_slice = self.slice.current(|items| items.values().next() != Some(&wanted)).await;
                if stale_endpoints || stale_slice {
                    write(&self.client, &wanted).await?;
                }
                if self.target_port.current(|items| items.values().flatten().any(|present| *present != port)).await {
                    let patch = Patch::Strategic(json!({"spec": {"ports": [{"port": 443, "targetPort": port}]}}));
                    let services: Api<Service> = Api::default_namespaced(self.client.clone());
                    services.patch(NAME, &PatchParams::default(), &patch).await.map_err(describe)?;
                }
                self.published.send_if_modified(|published| std::mem::replace(published, wanted.clone()) != wanted);
            }
            tokio::select! {
                Ok(()) = self.live.changed() => {}
                () = self.endpoints.changed() => {}
                () = self.slice.changed() => {}
                () = self.target_port.changed() => {}
            }
        }
    }
}

/// A slice has one family and one port. Every server picks the same ones, so none undoes another's write.
fn publishable(live: &Addresses) -> Addresses {
    let shape = |address: &SocketAddr| (address.is_ipv4(), address.port());
    live.iter().filter(|address| Some(shape(address)) == live.first().map(shape)).copied().collect()
}

pub(super) async fn write(client: &Client, live: &Addresses) -> Result<(), String> {
    let addresses = publishable(live);
    let Some(first) = addresses.first() else { return Ok(()) };
    let ports = json!([{"name": "https", "port": first.port(), "protocol": "TCP"}]);
    let each = |shape: fn(String) -> serde_json::Value| -> Vec<_> {
        addresses.iter().map(|a| shape(a.ip().to_string())).collect()
    };
    let endpoints: Endpoints = object(json!({
        "metadata": {"name": NAME, "labels": {"endpointslice.kubernetes.io/skip-mirror": "true"}},
        "subsets": [{"addresses": each(|ip| json!({"ip": ip})), "ports": ports}],
    }))?;
    let slice: EndpointSlice = object(json!({
        "metadata": {"name": NAME, "labels": {"kubernetes.io/service-name": NAME}},
        "addressType": if first.is_ipv4() { "IPv4" } else { "IPv6" },
        "endpoints": each(|ip| json!({"addresses": [ip], "conditions": {"ready": true}})),
        "ports": ports,
    }))?;
    let slices = Api::default_namespaced(client.clone());
    match coracle_watch::apply(&slices, &slice).await {
        // A slice's family cannot change.
        Err(error) if has_code(&error, 422) && error.to_string().contains("addressType") => {
            slices.delete(NAME, &Default::default()).await.map_err(describe)?;
            coracle_watch::apply(&slices, &slice).await.map_err(describe)?
        }
        other => other.map_err(describe)?,
    };
    coracle_watch::apply(&Api::default_namespaced(client.clone()), &endpoints).await.map_err(describe)?;
    Ok(())
}

fn in_endpoints(endpoints: Endpoints) -> Addresses {
    let subsets = endpoints.subsets.into_iter().flatten();
    let pairs = subsets.flat_map(|subset| {
        let port = subset.ports.iter().flatten().next().and_then(|port| u16::try_from(port.port).ok());
        subset
            .addresses
            .into_iter()
            .flatten()
            .filter_map(move |address| Some(SocketAddr::new(address.ip.parse().ok()?, port?)))
    });
    pairs.collect()
}

fn target_port(service: Service) -> Option<IntOrString> {
    service.spec?.ports?.into_iter().next()?.target_port
}
