//! Gives each HelmChart a worker, and wakes it when the chart or its config changes.

use std::collections::BTreeMap;
use std::sync::Arc;

use coracle_watch::{Changed, Items, View};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::api::{Api, Mark, VERSION};
use crate::chart::{self, Chart, State};
use crate::worker::{Shared, Worker};
use crate::{access, strays};

type Wakers = BTreeMap<String, watch::Sender<Mark>>;

pub(crate) async fn run(shared: Arc<Shared>) -> Result<(), String> {
    access::revoke_all(&shared.api).await?;
    let watch = |plural: &str| -> View<Mark> {
        shared.api.watch(&shared.part.supervisor, &format!("/apis/{VERSION}/{plural}"), None, chart::mark)
    };
    let (mut charts, mut configs) = (watch("helmcharts"), watch("helmchartconfigs"));
    let (mut wakers, mut workers) = (Wakers::new(), JoinSet::new());
    workers.spawn(strays::tell(shared.clone(), charts.clone(), configs.clone()));
    charts.wait_for(|charts| (!charts.is_empty()).then_some(())).await;
    configs.next_changes(|_, _| ()).await;

    loop {
        tokio::select! {
            changes = charts.next_changes(|items, changed| listed(items, changed, &wakers)) => {
                for (key, mark) in changes {
                    match (mark, wakers.get(&key)) {
                        (None, _) => _ = wakers.remove(&key),
                        (Some(mark), Some(waker)) => _ = waker.send_replace(mark),
                        (Some(mark), None) => {
                            let (waker, woken) = watch::channel(mark);
                            workers.spawn(Worker::new(shared.clone(), &key, woken).run());
                            wakers.insert(key, waker);
                        }
                    }
                }
            }
            changes = configs.next_changes(|items, changed| listed(items, changed, &wakers)) => {
                changes.keys().filter_map(|key| wakers.get(key)).for_each(|waker| waker.send_modify(|_| ()));
            }
            Some(ended) = workers.join_next() => ended.map_err(|error| format!("{error}; please report this"))?,
        }
    }
}

fn listed(items: &Items<Mark>, changed: Changed<'_>, wakers: &Wakers) -> Items<Option<Mark>> {
    let keys = match changed {
        Changed::All => items.keys().chain(wakers.keys()).map(String::as_str).collect(),
        Changed::Keys(keys) => keys,
    };
    keys.into_iter().map(|key| (key.to_owned(), items.get(key).cloned())).collect()
}

/// Takes our finalizer off, since nothing would. Releases, charts and their kinds stay.
///
/// Each chart is let go only once: a controller that replaces this one puts the same finalizer back.
pub(crate) async fn let_go(api: &Api) -> Result<(), String> {
    access::revoke_all(api).await?;
    for listed in api.list(&format!("/apis/{VERSION}/helmcharts")).await? {
        let text = |field: &str| listed[field].as_str().unwrap_or_default();
        let Some(mut chart) = Chart::get(api, text("namespace"), text("name")).await? else { continue };
        if chart.status.release_namespace.is_some() && !chart::is_foreign(&chart.metadata) {
            chart.hold(api, false).await?;
            if chart.metadata.deletion_timestamp.is_none() {
                (chart.status.release_namespace, chart.status.digest) = (None, None);
                let message = "the servers run with --disable-helm-controller; the release stays as it is";
                chart.report(api, State::Open, "ControllerDisabled", message).await?;
            }
        }
    }
    Ok(())
}
