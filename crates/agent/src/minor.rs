//! Which Kubernetes minor an agent runs: the one asked for, else the one it has, else its servers'.

use std::time::Duration;

use anyhow::Result;
use coracle_components::skew::{self, Survey};
use coracle_components::{Choice, Minor, Offer, Record};
use coracle_config::{AgentSettings, Layout};
use coracle_join::{ClusterConfig, NodeFiles};
use coracle_supervise::{Supervisor, Tier};

use crate::servers::Known;

/// How long a change of minor waits for a server, before the node starts its pods as it was.
const PATIENCE: Duration = Duration::from_secs(30);

pub(crate) fn has_run_kubelet(layout: &Layout) -> bool {
    layout.agent_etc().join("kubelet.conf.d").exists()
}

/// The minor whose programs to find. An agent that keeps its minor asks no server.
pub async fn choose_minor(settings: &AgentSettings, offer: &Offer, supervisor: &Supervisor) -> Result<Choice> {
    let (layout, asked, supported) =
        (&settings.layout, settings.components.kubernetes_minor.map(Minor), offer.supported());
    let recorded = Record::read(&layout.agent())?.map(|record| record.kubernetes);
    let before = recorded.or_else(|| has_run_kubelet(layout).then(|| offer.unrecorded()));
    let wanted = asked.or(before).map(|minor| supported.check(minor, asked)).transpose()?;
    if let Some((from, to)) = before.zip(wanted) {
        skew::check_step(from, to)?;
        // Going back must work while the servers are down.
        if to <= from {
            return Ok(Choice { minor: to, before });
        }
    }

    let (enrolment, board) = (crate::joining::enrolment(settings)?, supervisor.board().clone());
    let servers = Known::load(settings, &NodeFiles::new(layout), false).to_race();
    let mut asking = Box::pin(async move { enrolment.versions(&board, &servers).await });
    let survey = match before.filter(|before| supported.check(*before, None).is_ok()).zip(wanted) {
        None => asking.await?,
        Some((from, to)) => match tokio::time::timeout(PATIENCE, &mut asking).await {
            Ok(survey) => survey?,
            Err(_) => {
                let warning =
                    format!("this agent stays on Kubernetes {from} until a server answers, and then goes to {to}");
                supervisor.board().warn("upgrade", warning);
                let restarter = supervisor.clone();
                supervisor.background(Tier::Client, async move {
                    if asking.await.is_ok() {
                        restarter.start_over();
                    }
                });
                return Ok(Choice { minor: from, before });
            }
        },
    };
    let follows = || survey.as_ref().map_or_else(|| offer.newest(), |survey| offer.newest_up_to(survey.ceiling()));
    let minor = supported.check(wanted.unwrap_or_else(follows), asked)?;
    survey.iter().try_for_each(|survey| skew::check_agent(minor, survey))?;
    Ok(Choice { minor, before })
}

/// The last step before the kubelet may start. `cluster` is what a server has just said: it may have been rolled back.
pub(crate) fn settle(layout: &Layout, minor: Minor, cluster: Option<&ClusterConfig>) -> Result<()> {
    if let Some(newest) = cluster.and_then(|cluster| cluster.kubernetes_minor).filter(|newest| *newest < minor) {
        skew::check_agent(minor, &Survey::level(newest))?;
    }
    Ok(Record::running(minor).write(&layout.agent())?)
}
