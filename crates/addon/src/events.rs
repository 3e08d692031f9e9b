//! Writes Events at a bounded rate, off the controllers' paths.

use std::sync::Arc;
use std::time::Duration;

use coracle_supervise::{Supervisor, Tier};
use coracle_watch::{MANAGER, describe};
use http::Method;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;
use tokio::sync::mpsc;

use crate::json::send;

const WAITING: usize = 1000;
const PAUSE: Duration = Duration::from_millis(20);
const TRIES: u32 = 5;
const MESSAGE_BYTES: usize = 1000;

/// The object that an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Subject {
    pub api_version: &'static str,
    pub kind: &'static str,
    pub namespace: Option<String>,
    pub name: String,
    /// `kubectl describe` finds Events by it.
    pub uid: String,
}

impl std::fmt::Display for Subject {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} {namespace}/{}", self.kind, self.name),
            None => write!(out, "{} {}", self.kind, self.name),
        }
    }
}

struct Entry {
    subject: Subject,
    kind: &'static str,
    reason: &'static str,
    message: String,
}

pub(crate) struct Events(mpsc::Sender<Entry>);

impl Events {
    pub(crate) fn start(supervisor: &Supervisor, client: kube::Client, part: &'static str, host: String) -> Arc<Self> {
        let (queue, mut entries) = mpsc::channel(WAITING);
        supervisor.background(Tier::Client, async move {
            while let Some(entry) = entries.recv().await {
                for attempt in 1..=TRIES {
                    match write(&client, part, &host, &entry).await {
                        Ok(()) => break,
                        // Its namespace is gone or going.
                        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => break,
                        Err(error) if attempt == TRIES => tracing::warn!("Cannot write an Event: {}", describe(error)),
                        Err(_) => tokio::time::sleep(PAUSE * 10 * attempt).await,
                    }
                }
                tokio::time::sleep(PAUSE).await;
            }
        });
        Arc::new(Self(queue))
    }

    /// Drops it if too many are waiting.
    pub(crate) fn record(&self, subject: Subject, kind: &'static str, reason: &'static str, mut message: String) {
        message.truncate(message.floor_char_boundary(MESSAGE_BYTES));
        let _ = self.0.try_send(Entry { subject, kind, reason, message });
    }
}

/// The name follows from the content, so a repeat, also by another server, renews the one Event.
async fn write(client: &kube::Client, part: &str, host: &str, entry: &Entry) -> kube::Result<()> {
    let Entry { subject, kind, reason, message } = entry;
    let digest = coracle_pki::sha256_hex(format!("{subject} {} {reason} {message}", subject.uid).as_bytes());
    let (name, namespace) = (format!("{part}.{}", &digest[..24]), subject.namespace.as_deref().unwrap_or("default"));
    let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%SZ").to_string();
    let event = json!({
        "apiVersion": "v1", "kind": "Event", "metadata": {"name": name},
        "involvedObject": {
            "apiVersion": subject.api_version, "kind": subject.kind,
            "namespace": subject.namespace, "name": subject.name, "uid": subject.uid,
        },
        "type": kind, "reason": reason, "message": message,
        "source": {"component": format!("coracle-{part}"), "host": host},
        "firstTimestamp": now, "lastTimestamp": now, "count": 1,
    });
    let path = format!("/api/v1/namespaces/{namespace}/events/{name}?fieldManager={MANAGER}&force=true");
    send(client, Method::PATCH, &path, Some(&event)).await.map(drop)
}
