//! Renews this server's leaves while it runs, and sees to it that their users notice in time.

use std::net::IpAddr;
use std::sync::Arc;

use anyhow::Result;
use coracle_config::{KubeconfigOutput, NodeName, ServerSettings};
use coracle_control_plane::Plan;
use coracle_pki::clock;
use coracle_pki::server::{Issuer, Leaf, Names, Renewal};
use coracle_supervise::{Child, Supervisor};
use coracle_tunnel::Egress;

/// Kubernetes's programs reread a client certificate every 5 minutes. With less than this left on the old one,
/// they have to be made to dial again.
const UNAIDED: time::Duration = time::Duration::minutes(6);

#[derive(Clone)]
pub(crate) struct Certificates {
    issuer: Arc<Issuer>,
    pub(crate) names: Names,
    admin: KubeconfigOutput,
    admin_url: String,
    /// A revocation renews too.
    turn: Arc<parking_lot::Mutex<()>>,
}

impl Certificates {
    pub(crate) fn new(
        settings: &ServerSettings,
        plan: &Plan,
        issuer: &Arc<Issuer>,
        node: &NodeName,
        addresses: &[IpAddr],
        advertised: IpAddr,
    ) -> Self {
        let local = crate::api::local_address(settings);
        let listening = [advertised, settings.local_supervisor().ip(), plan.apiserver_address().ip()];
        let addresses =
            [addresses, &settings.node.external_ips, &listening, &settings.network.api_service_addresses()].concat();
        let sans = settings.listen.tls_sans.iter().map(ToString::to_string);
        let own = addresses.iter().map(ToString::to_string).chain(sans).chain([node.to_string()]).collect();
        Self {
            issuer: Arc::clone(issuer),
            names: Names { cluster_domain: settings.network.domain.to_string(), own },
            admin: settings.kubeconfig.clone(),
            admin_url: format!("https://{local}"),
            turn: Arc::default(),
        }
    }

    pub(crate) fn renew(&self) -> Result<Renewal> {
        let _turn = self.turn.lock();
        let renewal = self.issuer.renew(&self.names, clock::now())?;
        crate::admin::write_kubeconfig(&self.admin, &self.admin_url, self.issuer.files())?;
        Ok(renewal)
    }

    /// `clients` dial kube-apiserver directly, each with its leaf. Those that come through the gateway need no help.
    pub(crate) fn keep(
        self,
        supervisor: &Supervisor,
        clients: Vec<(Leaf, Child)>,
        apiserver: Option<Child>,
        egress: Option<Egress>,
    ) {
        let redial = move |leaf: Leaf| match (leaf, &egress) {
            (Leaf::ApiServerClient, Some(egress)) => egress.close_connections(),
            (Leaf::ApiServerClient, None) => apiserver.iter().for_each(Child::restart),
            _ => clients.iter().filter(|(used, _)| *used == leaf).for_each(|(_, child)| child.restart()),
        };
        supervisor.task("renewing certificates", move || self.clone().renew_forever(redial.clone()));
    }

    async fn renew_forever(self, redial: impl Fn(Leaf)) -> Result<()> {
        loop {
            let renewal = self.renew()?;
            if !renewal.issued.is_empty() {
                tracing::info!("Renewed {} certificates and {}", renewal.issued.len(), self.admin.path.display());
            }
            for (leaf, old_end) in renewal.issued {
                if old_end.is_none_or(|end| end - clock::now() < UNAIDED) {
                    redial(leaf);
                }
            }
            while clock::now() < renewal.next {
                tokio::time::sleep(clock::nap_until(renewal.next)).await;
            }
        }
    }
}
