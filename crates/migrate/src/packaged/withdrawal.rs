//! Takes the built-in parts' objects out of a stopped cluster, so that k3s can bring its own back.
//!
//! k3s would only patch those that have the same name, and be left with a DNS Service that leads nowhere and an
//! APIService that the API refuses. And nobody would take our finalizer off a volume.

use std::collections::BTreeMap;

use bytes::Bytes;
use coracle_etcd_api::KeyValue;
use prost::encoding::{decode_varint, encode_varint};

/// The prefixes of all keys that matter here.
pub const CONCERNED: [&str; 7] = [SERVICES, SLICES, ADDRESSES, ADDRESS_MAP, METRICS_API, INGRESS_CLASS, VOLUMES];
const SERVICES: &str = "/registry/services/specs/kube-system/";
const SLICES: &str = "/registry/endpointslices/kube-system/";
const ADDRESSES: &str = "/registry/ipaddresses/";
/// kube-apiserver makes it anew from the Services.
const ADDRESS_MAP: &str = "/registry/ranges/serviceips";
const METRICS_API: &str = "/registry/apiregistration.k8s.io/apiservices/v1beta1.metrics.k8s.io";
const INGRESS_CLASS: &str = "/registry/ingressclasses/coracle";
const VOLUMES: &str = "/registry/persistentvolumes/";

const METRICS_SERVICE: &str = "coracle-metrics";
const FINALIZER: &[u8] = b"coracle.io/local-volume";
const MAGIC: &[u8] = b"k8s\0";
// The numbers of fields: the envelope's object, an object's metadata and spec, and the metadata's lists.
const OBJECT: u64 = 2;
const METADATA: u64 = 1;
const SPEC: u64 = 2;
const LABELS: u64 = 11;
const FINALIZERS: u64 = 14;

/// Each key's new value, or `None` if it goes.
#[derive(Debug, Default)]
pub struct Withdrawal(pub BTreeMap<Bytes, Option<Bytes>>);

impl Withdrawal {
    pub fn concerns(key: &KeyValue) -> bool {
        CONCERNED.iter().any(|prefix| key.key.starts_with(prefix.as_bytes()))
    }

    pub fn of(keys: &[KeyValue]) -> Self {
        let is_ours = |name: &&str| {
            let found = keys.iter().find(|key| key.key == format!("{SERVICES}{name}"));
            found.and_then(|key| label(&key.value, "app.kubernetes.io/managed-by")) == Some(&b"coracle"[..])
        };
        let services: Vec<&str> = ["kube-dns", METRICS_SERVICE].into_iter().filter(is_ours).collect();
        let is_listed = |name: &[u8]| services.iter().any(|service| service.as_bytes() == name);
        let mut changes = BTreeMap::new();
        for KeyValue { key, value, .. } in keys {
            let below = |prefix: &str| key.strip_prefix(prefix.as_bytes());
            let manager = || label(value, "endpointslice.kubernetes.io/managed-by").unwrap_or_default();
            let goes = below(SERVICES).is_some_and(is_listed)
                || (below(SLICES).is_some() && manager().ends_with(b".coracle.io"))
                || (below(ADDRESSES).is_some() && system_service(value).is_some_and(is_listed))
                || (*key == ADDRESS_MAP && !services.is_empty())
                || (*key == METRICS_API && String::from_utf8_lossy(value).contains(METRICS_SERVICE))
                || *key == INGRESS_CLASS;
            if goes {
                changes.insert(key.clone(), None);
            } else if let Some(freed) = below(VOLUMES).and_then(|_| without_finalizer(value)) {
                changes.insert(key.clone(), Some(freed.into()));
            }
        }
        Self(changes)
    }

    /// The key as k3s is to have it. One that is changed counts as just written.
    pub fn applied_to(&self, key: KeyValue) -> Option<KeyValue> {
        match self.0.get(&key.key) {
            None => Some(key),
            Some(value) => Some(KeyValue { value: value.clone()?, mod_revision: 0, ..key }),
        }
    }
}

struct Field<'a> {
    number: u64,
    content: &'a [u8],
    whole: &'a [u8],
}

/// `None` if it is no message of Kubernetes's, which have only numbers and fields with a length.
fn fields(mut rest: &[u8]) -> Option<Vec<Field<'_>>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let (start, tag) = (rest, decode_varint(&mut rest).ok()?);
        let length = match (tag & 7, decode_varint(&mut rest).ok()?) {
            (0, _) => 0,
            (2, length) => usize::try_from(length).ok()?,
            _ => return None,
        };
        let (content, after) = rest.split_at_checked(length)?;
        fields.push(Field { number: tag >> 3, content, whole: &start[..start.len() - after.len()] });
        rest = after;
    }
    Some(fields)
}

fn at<'a>(message: &'a [u8], path: &[u64]) -> Option<&'a [u8]> {
    let step = |message: &'a [u8], number: &u64| Some(fields(message)?.iter().find(|it| it.number == *number)?.content);
    path.iter().try_fold(message, step)
}

fn label<'a>(value: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let all = fields(at(value.strip_prefix(MAGIC)?, &[OBJECT, METADATA])?)?;
    let entry = all.iter().find(|field| field.number == LABELS && at(field.content, &[1]) == Some(name.as_bytes()))?;
    at(entry.content, &[2])
}

/// The name of the Service in kube-system that an IPAddress is for.
fn system_service(value: &[u8]) -> Option<&[u8]> {
    let parent = at(value.strip_prefix(MAGIC)?, &[OBJECT, SPEC, 1])?;
    at(parent, &[4]).filter(|_| at(parent, &[3]) == Some(&b"kube-system"[..]))
}

fn without_finalizer(value: &[u8]) -> Option<Vec<u8>> {
    fn within(message: &[u8], path: &[u64]) -> Option<Vec<u8>> {
        let mut kept = Vec::new();
        for field in fields(message)? {
            match path.split_first() {
                None if field.number == FINALIZERS && field.content == FINALIZER => {}
                Some((number, deeper)) if *number == field.number => {
                    let inner = within(field.content, deeper)?;
                    encode_varint((field.number << 3) | 2, &mut kept);
                    encode_varint(inner.len() as u64, &mut kept);
                    kept.extend(inner);
                }
                _ => kept.extend(field.whole),
            }
        }
        Some(kept)
    }
    let freed = [MAGIC, &within(value.strip_prefix(MAGIC)?, &[OBJECT, METADATA])?].concat();
    (freed.len() < value.len()).then_some(freed)
}
