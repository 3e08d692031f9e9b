//! Decides what a migration will do, and whether it can. Nothing here changes anything.

mod carry;
mod checks;

use std::path::PathBuf;

use anyhow::Result;
use coracle_components::Minor;
use coracle_config::{AgentSettings, HostFacts, Layout, Problems, Program, Resolved, Role, ServerSettings};
use coracle_pki::server::Files;
use coracle_pki::sha256_hex;
use coracle_server::upgrade::kubelet_minor;

use self::carry::{adapt, keep_name, keep_tokens, variables};
use self::checks::{check_former_runtime, check_places, check_space, check_vacant, version_problem};
use crate::datastore::{Contents, Kind};
use crate::files::Transfer;
use crate::record::{self, Record, Stage};
use crate::settings::{self, Flags};
use crate::source::Source;
use crate::{Listing, machine};

const LAST_TO_STOP: &str = "The cluster goes on from this member of etcd alone. Unless k3s stopped here last, what the \
                            others wrote afterwards is lost.";

#[derive(Default)]
pub struct Request {
    pub to: Option<PathBuf>,
    pub k3s_version: Option<Minor>,
    /// Flags of k3s to leave out.
    pub without: Vec<String>,
}

pub struct Plan {
    pub listing: Listing,
    /// What stands in the way. The caller adds what the role's own checks say of [`Self::resolved`].
    pub problems: Problems,
    pub resolved: Resolved,
    pub(crate) record: Record,
    pub(crate) settings_file: String,
    pub(crate) server: Option<ServerSettings>,
    pub(crate) ends_pods: bool,
}

impl Plan {
    pub async fn make(source: &Source, request: &Request, facts: &HostFacts) -> Result<Self> {
        let (k3s, role, earlier) = (&source.layout, source.resolved.role(), Record::read()?);
        let to = request.to.clone().or_else(|| earlier.as_ref().map(|it| it.to.clone()));
        let ours = Layout::new(to.unwrap_or_else(|| Program::Coracle.data_dir().into()))?;
        check_places(source, &ours, earlier.as_ref())?;
        let (mut listing, mut problems) = (Listing::default(), source.resolved.problems().clone());
        check_vacant(&ours, earlier.is_some(), &mut problems);
        if let Some(sign) = machine::running_k3s(k3s, source.service.as_ref()).or_else(machine::running_containerd) {
            let how = source.service.as_ref().map(|it| format!(" with `{}`", it.command("stop"))).unwrap_or_default();
            problems.push(format!("{sign}; stop k3s first{how}"));
        }

        let (theirs, refusals) = match role {
            Role::Agent => (None, AgentSettings::best_effort(&source.resolved, facts).1),
            Role::Server => {
                let (settings, refusals) = ServerSettings::best_effort(&source.resolved, facts);
                (Some(settings), refusals)
            }
        };
        let base = if source.is_by_hand { std::env::current_dir()? } else { "/".into() };
        let mut flags = Flags::of(&source.resolved, &base, &refusals, &request.without, &mut listing);
        if request.without.iter().any(|flag| flag.trim_start_matches('-') == "datastore-endpoint") {
            problems.push(
                "--datastore-endpoint cannot be left out, since the cluster is there; migrate first, then move it",
            );
        }
        listing.left.extend(source.resolved.warnings().iter().cloned());
        let (kind, mut contents) = (theirs.as_ref().map(|theirs| Kind::of(k3s, theirs)), Contents::default());
        if let Some((kind, theirs)) = kind.as_ref().zip(theirs.as_ref()) {
            match kind.inspect(k3s, theirs).await {
                Ok(found) => contents = found,
                Err(error) => problems.push(format_args!("{error:#}")),
            }
        }
        let node = keep_name(source, facts, &mut flags, &mut listing);
        keep_tokens(source, &contents, &mut flags, &mut listing, &mut problems);
        let kubernetes = request.k3s_version.or_else(|| version(source, &node, &contents));
        version_problem(kubernetes).into_iter().for_each(|problem| problems.push(problem));
        let kubernetes = kubernetes.unwrap_or_default();
        let left_behind = adapt(source, &ours, kind.as_ref(), &mut flags, &mut listing)?;

        let transfer = Transfer { from: k3s, to: &ours, is_server: kind.is_some(), left_behind: &left_behind };
        let survey = transfer.survey()?;
        // A directory of an interrupted run is emptied first.
        if earlier.is_none() {
            check_space(k3s, &ours, kind.as_ref(), survey.bytes, &mut problems)?;
        }
        let config = Program::Coracle.config_file();
        listing.carried.push(format!("settings, into {config}: {}", flags.names().join(", ")));
        listing.carried.extend(Some(contents.line).filter(|line| !line.is_empty()));
        listing.carried.extend(survey.lines);
        listing.carried.push(format!("the node {node}, its password, and local volumes, which stay where they are"));
        let has_runtime = flags.get("docker") == Some("true") || flags.get("container-runtime-endpoint").is_some();
        let ends_pods = !has_runtime && flags.get("disable-agent") != Some("true");
        listing.left.extend(ends_pods.then(|| "running containers: they are stopped, and start again".to_owned()));
        check_former_runtime(source, ends_pods, &mut listing, &mut problems);

        let (resolved, files) = (flags.resolve()?, Files::new(&k3s.server()));
        let was_enabled = || source.service.as_ref().is_some_and(|service| service.is_enabled());
        let record = Record {
            version: record::VERSION,
            stage: Stage::Copying,
            from: k3s.root().into(),
            to: ours.root().into(),
            kubernetes,
            k3s_config: base.join(settings::text(&source.resolved, "config").unwrap_or_default()),
            service: source.service.clone(),
            was_enabled: earlier.is_some_and(|it| it.was_enabled) || was_enabled(),
            variables: variables(source, &mut listing),
            revision: None,
            token: flags
                .get("token")
                .or(flags.get("token-file"))
                .and_then(|_| token_of(k3s, &resolved))
                .map(|it| digest(&it)),
            encrypts: files.encryption_config().exists(),
            datastore: kind,
            left_behind,
            manifests: survey.manifests,
        };
        listing.title = format!(
            "A {role} of k3s on Kubernetes {kubernetes}, from {} to {}",
            k3s.root().display(),
            ours.root().display()
        );
        let server = (role == Role::Server).then(|| ServerSettings::best_effort(&resolved, facts).0);
        if let Some(settings) =
            server.as_ref().filter(|_| record.datastore == Some(Kind::ManagedEtcd) && problems.is_empty())
        {
            match crate::etcd::check(&crate::Site { k3s, settings }).await {
                Ok(replaces_others) => listing.notes.extend(replaces_others.then(|| LAST_TO_STOP.to_owned())),
                Err(error) => problems.push(format_args!("{error:#}")),
            }
        }
        Ok(Self { listing, problems, resolved, record, settings_file: flags.render(), server, ends_pods })
    }
}

/// A server's is in its data directory, and an agent's in its settings.
pub(crate) fn token_of(layout: &Layout, resolved: &Resolved) -> Option<String> {
    let file = match resolved.role() {
        Role::Server => Some(layout.server_token()),
        Role::Agent => settings::text(resolved, "token-file").map(PathBuf::from),
    };
    file.map_or_else(|| settings::text(resolved, "token"), |file| coracle_config::read_text(&file).ok())
}

pub(crate) fn digest(token: &str) -> String {
    sha256_hex(token.trim().as_bytes())
}

/// Programs and image archives may be put in place beforehand.
pub(crate) fn contents_of(ours: &Layout) -> Vec<PathBuf> {
    let entries = [ours.server(), ours.agent()].into_iter().filter_map(|dir| dir.read_dir().ok()).flatten().flatten();
    entries.map(|entry| entry.path()).filter(|path| *path != ours.agent_images()).collect()
}

fn version(source: &Source, node: &str, data: &Contents) -> Option<Minor> {
    let own = data.nodes.iter().find(|it| it.key.ends_with(format!("/{node}").as_bytes()));
    let unpacked = source.layout.root().join("data/current/bin/k3s");
    own.and_then(|it| kubelet_minor(&it.value))
        .or_else(|| [&unpacked].into_iter().chain(&source.program).find_map(|program| machine::version_of(program)))
        .or_else(|| data.nodes.iter().filter_map(|it| kubelet_minor(&it.value)).max())
}
