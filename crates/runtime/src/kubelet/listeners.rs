//! Where the kubelet will listen, once the user's files and arguments have had their say.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use coracle_config::{Args, KUBELET_PORT};
use serde::Deserialize;

use crate::error::Error;
use crate::files::UserFile;

pub const HEALTHZ_PORT: u16 = 10248;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KubeletListeners {
    /// Its address is unspecified when the kubelet listens on all of them.
    pub api: SocketAddr,
    /// `None` when the user turned it off.
    pub healthz: Option<SocketAddr>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Layer {
    address: Option<IpAddr>,
    port: Option<u16>,
    healthz_bind_address: Option<IpAddr>,
    healthz_port: Option<u16>,
}

impl KubeletListeners {
    pub(super) fn after(files: &[UserFile], args: &Args) -> Result<Self, Error> {
        let from_args = Layer {
            address: argument(args, "address", "an IP address")?,
            port: argument(args, "port", "a port number")?,
            healthz_bind_address: argument(args, "healthz-bind-address", "an IP address")?,
            healthz_port: argument(args, "healthz-port", "a port number")?,
        };
        let from_files =
            files.iter().map(|file| serde_saphyr::from_str(&file.text).map_err(|error| file.refuse(error)));

        let mut api = SocketAddr::from((Ipv4Addr::UNSPECIFIED, KUBELET_PORT));
        let mut healthz = SocketAddr::from((Ipv4Addr::LOCALHOST, HEALTHZ_PORT));
        for layer in from_files.chain([Ok(from_args)]) {
            let layer = layer?;
            api = SocketAddr::new(layer.address.unwrap_or(api.ip()), layer.port.unwrap_or(api.port()));
            healthz.set_ip(layer.healthz_bind_address.unwrap_or(healthz.ip()));
            healthz.set_port(layer.healthz_port.unwrap_or(healthz.port()));
        }
        Ok(Self { api, healthz: (healthz.port() != 0).then_some(healthz) })
    }
}

fn argument<T: FromStr>(args: &Args, name: &'static str, expected: &'static str) -> Result<Option<T>, Error> {
    let parse = |value: &str| value.parse().map_err(|_| Error::KubeletArg { name, value: value.to_owned(), expected });
    args.get(name).map(parse).transpose()
}
