//! The cluster's objects. Pods and namespaces are watched only while there is a policy.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::Arc;

use coracle_supervise::Supervisor;
use coracle_watch::{Items, Node, View};
use kube::Api;
use kube::runtime::watcher::Config;

use crate::admit::Fresh;
use crate::pod::{Attachment, Pod};
use crate::routers::Routers;
use crate::saved::Known;
use crate::selector::Labels;
use crate::spec::{Spec, Specs, in_namespace};

pub struct Watches {
    client: kube::Client,
    pub specs: View<Arc<Spec>>,
    nodes: View<Node>,
    subjects: Option<(View<Arc<Pod>>, View<Labels>)>,
}

impl Watches {
    pub fn start(supervisor: &Supervisor, client: kube::Client, nodes: View<Node>) -> Self {
        let specs = View::start(supervisor, Api::all(client.clone()), Config::default(), Spec::slim);
        Self { client, specs, nodes, subjects: None }
    }

    pub fn follow(&mut self, supervisor: &Supervisor) {
        if self.specs.read(Specs::is_empty) != Some(false) {
            self.subjects = None;
        } else if self.subjects.is_none() {
            let running = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
            self.subjects = Some((
                View::start(supervisor, Api::all(self.client.clone()), running, Pod::slim),
                View::start(supervisor, Api::all(self.client.clone()), Config::default(), crate::namespace_labels),
            ));
        }
    }

    pub async fn changed(&mut self) {
        let Some((pods, namespaces)) = &mut self.subjects else { return self.specs.changed().await };
        tokio::select! {
            () = self.specs.changed() => {}
            () = pods.changed() => {}
            () = namespaces.changed() => {}
            () = self.nodes.changed() => {}
        }
    }

    /// `None` while a list that matters is missing.
    pub fn read<R>(&self, look: impl FnOnce(&Specs, &Items<Arc<Pod>>, &Items<Labels>) -> R) -> Option<R> {
        self.specs.read(|specs| {
            if specs.is_empty() {
                return Some(look(specs, &Items::new(), &Items::new()));
            }
            let (pods, namespaces) = self.subjects.as_ref()?;
            pods.read(|pods| namespaces.read(|namespaces| look(specs, pods, namespaces)))?
        })?
    }

    pub fn are_live(&self) -> bool {
        self.read(|_, _, _| ()).is_some()
    }

    pub fn dns_hosts(&self, own_name: &str) -> Option<BTreeSet<IpAddr>> {
        self.nodes.read(|nodes| {
            let serving = nodes.iter().filter(|(name, node)| node.serves_dns || *name == own_name);
            serving.flat_map(|(_, node)| &node.internal_addresses).copied().collect()
        })
    }

    pub fn routers(&self, own_name: &str) -> Option<Routers> {
        self.nodes.read(|nodes| Routers::among(nodes, own_name))
    }

    /// Whether rules made now would take in all that was heard about this pod.
    pub fn have_caught_up(&self, new: &Attachment, fresh: &Fresh, last: Option<&Known>) -> bool {
        let agree = |specs: &Specs, pods: &Items<Arc<Pod>>, namespaces: &Items<Labels>| {
            let same_pod = |pod: &Arc<Pod>| pods.get(&new.key()).is_some_and(|listed| listed.is_like(pod));
            let same_labels = |labels| namespaces.get(&new.namespace) == Some(labels);
            fresh.specs.as_ref().is_none_or(|fresh| in_namespace(specs, &new.namespace).eq(fresh))
                && (specs.is_empty()
                    || fresh.pod.as_ref().is_none_or(same_pod) && fresh.namespace.as_ref().is_none_or(same_labels))
        };
        self.read(agree).unwrap_or_else(|| {
            last.is_some_and(|last| {
                let same =
                    |heard: &Specs| in_namespace(heard, &new.namespace).eq(in_namespace(&last.specs, &new.namespace));
                self.specs.read(same) != Some(false) && agree(&last.specs, &last.pods, &last.namespaces)
            })
        })
    }
}
