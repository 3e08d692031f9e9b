//! etcd's v3 API: generated messages, clients and servers, and the few requests that Coracle makes itself.

pub mod client;
mod txn;

pub mod etcdserverpb {
    tonic::include_proto!("etcdserverpb");
}

pub mod mvccpb {
    tonic::include_proto!("mvccpb");
}

pub use etcdserverpb::*;
pub use mvccpb::{Event, KeyValue, event::EventType};
