//! The way into a rootless server's namespaces, for the server itself and for the commands that look at it.

use std::process::ExitCode;

use anyhow::Result;
use coracle_config::{HostFacts, Layout, Resolved, ServerSettings};
use coracle_host::lock;
use coracle_rootless::{Entry, Stage};

use super::{locate, preflight};

/// Runs the server in namespaces of its own. `None` in the process that is to be the server.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn wrap(resolved: &Resolved) -> Result<Option<ExitCode>> {
    let stage = Stage::current();
    if !resolved.is_rootless() || stage == Stage::Inside {
        return Ok(None);
    }
    // The node's network is IPv4, whatever the machine's is.
    let facts = HostFacts { hostname: coracle_host::hostname(), ipv6_only: false };
    let (settings, mut problems) = ServerSettings::best_effort(resolved, &facts);
    let (layout, Some(network)) = (&settings.layout, &settings.rootless) else { return Ok(None) };
    if stage == Stage::Init {
        return coracle_rootless::run_init(layout, network).map(Some);
    }
    let owner = lock::holder(&locate::lock(layout)).ok().flatten();
    owner.inspect(|pid| problems.push(preflight::in_use(layout, *pid)));
    coracle_rootless::check(&settings, owner.is_some(), &mut problems);
    if !problems.is_empty() {
        // Otherwise the server prints them.
        resolved.warnings().iter().for_each(|warning| eprintln!("warning: {warning}"));
        return Err(problems.into());
    }
    // SAFETY: the caller's promise is the same.
    unsafe { coracle_rootless::launch(layout, network) }.map(Some)
}

/// Runs `command` where the node is: inside, if this user's rootless server has the data directory.
///
/// # Safety
///
/// The process must have no other thread.
pub unsafe fn beside_node(layout: &Layout, command: impl FnOnce() -> Result<ExitCode>) -> Result<ExitCode> {
    let is_users = !coracle_host::users::is_root() && layout.rootless().exists();
    let server = is_users.then(|| lock::holder(&locate::lock(layout)).ok().flatten()).flatten();
    // SAFETY: the caller's promise is the same.
    match server.map(|server| unsafe { coracle_rootless::enter(server) }).transpose()? {
        Some(Entry::Done(code)) => Ok(code),
        Some(Entry::Proceed) | None => command(),
    }
}
