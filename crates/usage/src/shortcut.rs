//! Whichever endpoint of the metrics API kube-apiserver dials, it gets its own server.
//!
//! So the API depends on no other machine, nor on a service proxy.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use coracle_tunnel::{Dial, Direct, Stream};
use futures::future::BoxFuture;
use http::Method;

use crate::registration::{self, SERVICE_PORT, Views};

const LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Shortcut {
    pub(crate) endpoint: SocketAddr,
    pub(crate) local: SocketAddr,
    /// `None` where this server leaves the API to others.
    pub(crate) known: Option<Views>,
    pub(crate) direct: kube::Client,
    pub(crate) dialer: Arc<dyn Dial>,
}

impl Shortcut {
    async fn is_ours(&self, target: SocketAddr) -> bool {
        let Some(known) = self.known.as_ref().filter(|_| target != self.endpoint) else {
            return target == self.endpoint;
        };
        for (port, view, path) in [
            (self.endpoint.port(), &known.slices, registration::SLICE_LIST),
            (SERVICE_PORT, &known.service, registration::SERVICE_LIST),
        ] {
            if port != target.port() {
                continue;
            }
            let leads_there = |object: &_| registration::destination(object) == Some(target);
            let found = match view.read(|objects| objects.values().any(leads_there)) {
                Some(found) => found,
                // kube-apiserver dials while it starts, and the views fill only once it is ready.
                None => {
                    let asking = coracle_addon::send(&self.direct, Method::GET, path, None);
                    let Ok(Ok(list)) = tokio::time::timeout(LOOKUP_TIMEOUT, asking).await else { continue };
                    list["items"].as_array().into_iter().flatten().any(leads_there)
                }
            };
            if found {
                return true;
            }
        }
        false
    }
}

impl Dial for Shortcut {
    fn dial<'a>(&'a self, host: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>> {
        Box::pin(async move {
            if let Ok(address) = host.parse::<IpAddr>()
                && self.is_ours(SocketAddr::new(address, port)).await
            {
                return Direct.dial(&self.local.ip().to_string(), self.local.port()).await;
            }
            self.dialer.dial(host, port).await
        })
    }
}
