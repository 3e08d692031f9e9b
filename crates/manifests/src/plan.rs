//! Decides in which order objects are applied, and which are deleted.

use std::collections::BTreeMap;
use std::path::PathBuf;

use crate::object::{Address, Kind, Object};

/// What others need comes first. What stands in the way of requests until its pods run comes last.
pub(crate) fn rank(kind: &Kind) -> u8 {
    match (kind.group.as_str(), kind.name.as_str()) {
        ("", "Namespace") => 0,
        _ if kind.is_crd() => 1,
        ("", "ServiceAccount" | "ConfigMap" | "LimitRange" | "ResourceQuota" | "PersistentVolume")
        | ("rbac.authorization.k8s.io", "Role" | "ClusterRole")
        | ("networking.k8s.io", "IngressClass" | "NetworkPolicy")
        | ("scheduling.k8s.io" | "storage.k8s.io" | "node.k8s.io", _) => 2,
        // A token's Secret is deleted if its ServiceAccount is missing.
        ("", "Secret" | "Service" | "PersistentVolumeClaim") | ("rbac.authorization.k8s.io", _) => 3,
        ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => 5,
        _ => 4,
    }
}

/// Indexes into `objects`, in steps whose members do not depend on each other. Of an object given twice the last counts.
pub(crate) fn steps(objects: &[Object]) -> Vec<Vec<usize>> {
    let mut last = BTreeMap::new();
    for (index, object) in objects.iter().enumerate() {
        last.insert((&object.kind.group, &object.kind.name, &object.namespace, &object.name), index);
    }
    let mut order: Vec<_> = last.into_values().map(|index| (rank(&objects[index].kind), index)).collect();
    order.sort_unstable();
    order.chunk_by(|a, b| a.0 == b.0).map(|step| step.iter().map(|(_, index)| *index).collect()).collect()
}

/// An object in the cluster that carries an Addon's label.
#[derive(Clone, Debug)]
pub(crate) struct Live {
    pub address: Address,
    pub uid: String,
    pub version: String,
    /// By its label.
    pub is_protected: bool,
    /// The group and kind that a CRD brings.
    pub defines: Option<(String, String)>,
}

impl Live {
    /// Whether a file with this text may have the object, or one that would go with it.
    fn may_matter_to(&self, text: &str) -> bool {
        let Address { kind, name, .. } = &self.address;
        (text.contains(name) && (text.contains(&kind.name) || kind.is("", "Namespace")))
            || self.defines.as_ref().is_some_and(|(group, kind)| text.contains(group) && text.contains(kind))
    }
}

/// What another file of the directory has, as far as can be told.
pub(crate) enum Holds {
    Objects(Vec<Object>),
    /// It does not parse, or its writer has stalled.
    Text(String),
    /// It cannot be read, or is still arriving.
    Anything,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Delete,
    /// It stays, and is no longer this file's.
    Release,
    /// It is that file's now.
    HandOver(PathBuf),
    /// It may have moved to that file, which cannot be read now.
    Unsure(PathBuf),
    /// Deleting it would take this object along.
    Needed(Address),
}

/// The fates of objects that have left their file. Other files are shown one at a time, so one is in memory at a time.
pub(crate) struct Pruning(Vec<(Live, Fate)>);

impl Pruning {
    /// `labelled` are the file's earlier objects, and `wanted` its present ones.
    pub(crate) fn new(labelled: Vec<Live>, wanted: &[Object]) -> Self {
        let gone = labelled.into_iter().filter(|live| !wanted.iter().any(|object| object.is_at(&live.address)));
        let fate = |live: &Live| if live.is_protected { Fate::Release } else { Fate::Delete };
        let mut pruning = Self(gone.map(|live| (live.clone(), fate(&live))).collect());
        pruning.keep_for(wanted.iter().map(|object| object.address(true)));
        pruning
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn consider(&mut self, path: PathBuf, holds: &Holds) {
        for (live, fate) in &mut self.0 {
            match holds {
                Holds::Objects(objects) if objects.iter().any(|object| object.is_at(&live.address)) => {
                    *fate = Fate::HandOver(path.clone());
                }
                Holds::Objects(_) => {}
                Holds::Text(text) if !live.may_matter_to(text) => {}
                _ if *fate == Fate::Delete => *fate = Fate::Unsure(path.clone()),
                _ => {}
            }
        }
        if let Holds::Objects(objects) = holds {
            self.keep_for(objects.iter().map(|object| object.address(true)));
        }
    }

    /// A namespace takes its objects along, and a CRD those of its kind.
    fn keep_for(&mut self, staying: impl Iterator<Item = Address>) {
        for address in staying {
            for (live, fate) in self.0.iter_mut().filter(|(_, fate)| *fate == Fate::Delete) {
                let is_around = live.address.kind.is("", "Namespace")
                    && address.namespace.as_ref().is_some_and(|namespace| *namespace == live.address.name);
                if is_around || live.defines.as_ref().is_some_and(|(group, kind)| address.kind.is(group, kind)) {
                    *fate = Fate::Needed(address.clone());
                }
            }
        }
    }

    /// In the order of deletion.
    pub(crate) fn finish(mut self) -> Vec<(Live, Fate)> {
        let staying = self.0.iter().filter(|(_, fate)| *fate != Fate::Delete);
        let staying: Vec<_> = staying.map(|(live, _)| live.address.clone()).collect();
        self.keep_for(staying.into_iter());
        self.0.sort_by_key(|(live, _)| std::cmp::Reverse(rank(&live.address.kind)));
        self.0
    }
}
