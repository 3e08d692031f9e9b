//! Where the cluster's data is: for kube-apiserver's arguments, and for our own few reads and writes.

use std::path::PathBuf;

use coracle_config::Args;
use coracle_etcd_api::client::{Access, socket_channel};
use tonic::transport::Channel;

#[derive(Clone, Debug)]
pub enum Datastore {
    /// Our own store, at a socket in kube-apiserver's working directory.
    Embedded {
        socket: PathBuf,
    },
    /// The same, over a database that other servers use too.
    Shared {
        socket: PathBuf,
    },
    Etcd(Access),
}

impl Datastore {
    /// Whether other servers can exist.
    pub fn is_shared(&self) -> bool {
        !matches!(self, Self::Embedded { .. })
    }

    pub(crate) fn add_arguments(&self, args: &mut Args) {
        match self {
            Self::Embedded { socket } | Self::Shared { socket } => {
                args.set("etcd-servers", format!("unix://{}", socket.file_name().unwrap_or_default().display()));
            }
            Self::Etcd(Access { members, ca, identity }) => {
                args.set("etcd-servers", members.join(","));
                if let Some(ca) = ca {
                    args.set("etcd-cafile", ca.display());
                }
                if let Some(identity) = identity {
                    args.set("etcd-certfile", identity.certificate.display())
                        .set("etcd-keyfile", identity.key.display());
                }
            }
        }
    }

    pub fn channel(&self) -> Channel {
        match self {
            Self::Embedded { socket } | Self::Shared { socket } => socket_channel(socket.clone()),
            Self::Etcd(access) => access.channel(),
        }
    }
}
