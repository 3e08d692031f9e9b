//! The built-in add-ons' halves on a node.

mod cloud;
mod ingress;
mod rootless;
mod volumes;

use anyhow::Result;
use coracle_addon::Link;

use crate::Joined;
use crate::networking::Shared;
use crate::servers::Api;

pub(crate) struct Context<'a> {
    node: &'a Joined<'a>,
    api: &'a Api,
    shared: &'a Shared,
    link: Link,
}

impl Joined<'_> {
    pub(crate) fn start_addons(&self, api: &Api, shared: &Shared) -> Result<()> {
        let context = Context { node: self, api, shared, link: Link::new(self.supervisor, api.supervisor.clone()) };
        [cloud::start, ingress::start, rootless::start, volumes::start]
            .into_iter()
            .try_for_each(|start| start(&context))
    }
}
