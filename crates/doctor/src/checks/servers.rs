//! Whether the servers can be reached, and have a datastore.

use coracle_config::ServerUrl;
use coracle_join::NodeLeaf;
use futures::future::join_all;

use crate::examine::{Case, Notes, block_on};
use crate::{Finding, Id, Level, State, cluster, probe};

pub(super) fn check(case: &Case, notes: &Notes) {
    let view = case.view();
    let others = view.other_servers(case);
    let supervisor_port = case.config.as_ref().filter(|config| config.has_split_ports()).map(|all| all.supervisor_port);
    let mut targets: Vec<_> = others.iter().map(|server| (Level::Problem, server.clone(), "the API")).collect();
    if let Some(port) = supervisor_port {
        targets.extend(others.iter().map(|server| (Level::Problem, server.with_port(port), "the supervisor")));
    }
    // The node gets by without the address that it was first given, once it knows others.
    for given in &case.subject.join().servers {
        if targets.iter().all(|(_, known, _)| known != given) {
            targets.push((Level::Warning, given.clone(), "--server"));
        }
    }
    let ports = targets.iter().map(async |(level, server, purpose)| {
        notes.all(unreachable(*level, &server.host(), server.port(), purpose).await);
    });
    let has_identity = case.is_root && case.subject.state != State::New;
    if case.subject.state == State::Unknown {
        notes.needs_root();
    }
    let asked: Vec<_> = cluster::own_api(case).into_iter().chain(others.clone()).filter(|_| has_identity).collect();
    let datastores = asked.iter().map(async |server| notes.all(datastore(case, server).await));
    block_on(async { tokio::join!(join_all(ports), join_all(datastores)) });
}

pub(super) async fn unreachable(level: Level, host: &str, port: u16, purpose: &str) -> Option<Finding> {
    let cause = probe::connect(host, port).await.err()?;
    Some(Id::PortUnreachable.at(
        level,
        format!("TCP port {port} of {host}, for {purpose}, cannot be reached: {cause}"),
        format!(
            "run `coracle doctor` on {host}; if it is well, allow TCP {port} from this node in every firewall and \
             security group on the way"
        ),
    ))
}

async fn datastore(case: &Case, server: &ServerUrl) -> Option<Finding> {
    let client = cluster::client(case, server, NodeLeaf::KubeletClient).ok()?;
    let answer = cluster::get(&client, "/readyz").await.ok()?;
    answer.body().lines().any(|line| line.starts_with("[-]etcd")).then(|| {
        Id::DatastoreDown.problem(
            format!("the API at {} says that its datastore does not answer", server.authority()),
            "on that server `coracle doctor` shows a lost quorum, and `coracle status` the state of a database",
        )
    })
}
