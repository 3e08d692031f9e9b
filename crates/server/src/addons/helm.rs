//! HelmChart objects.

use anyhow::Result;
use coracle_components::{Request, Source};
use coracle_config::ComponentsSource;
use coracle_helm::Options;
use coracle_pki::server::Ca;

use super::{Context, Started};

pub(super) fn start(context: &Context<'_>, started: &mut Started) -> Result<()> {
    let (settings, network) = (context.settings, &context.settings.network);
    if settings.disabled.helm_controller {
        coracle_helm::step_aside(&context.cluster);
        return Ok(());
    }
    let components = Request {
        components_dir: settings.components.dir.clone(),
        source: match settings.components.source {
            ComponentsSource::Auto => Source::Auto,
            ComponentsSource::Releases => Source::Releases,
            ComponentsSource::Packages => Source::Packages,
        },
        data_dir: Some(settings.layout.root().to_owned()),
        ..Request::default()
    };
    let api = crate::api::local_address(settings);
    let ranges = network.pods.all().iter().chain(network.services.all()).map(ToString::to_string);
    let options = Options {
        components,
        api,
        files: settings.local_supervisor(),
        ca: context.issuer.authority(Ca::Server).bundle().to_vec(),
        domain: network.domain.to_string(),
        dns: network.dns.clone(),
        direct: ranges.chain([settings.local_supervisor().ip().to_string()]).collect(),
    };
    started.awaited.push(("the HelmChart kinds", Box::pin(coracle_helm::start(&context.cluster, options))));
    Ok(())
}
