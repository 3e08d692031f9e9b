//! `coracle certificate rotate-ca`.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coracle_pki::bootstrap::Bootstrap;
use coracle_pki::server::Files;
use http::Method;

use super::server::Server;
use crate::commands::print;
use crate::node::restart::Run;

const AFTER_A_BRIDGE: &str = "\
Servers restart one at a time, and agents follow by themselves. Pods, tokens and kubeconfigs go on working.
`coracle certificate rotate-ca --retire` later ends the trust in what was replaced.
";

const AFTER_RETIRING: &str = "\
Servers restart one at a time, and agents follow by themselves. What the old authorities issued no longer works:
  - Copy the admin kubeconfig again, and issue users' certificates anew.
  - New nodes, and agents that have been off since before the rotation, need the token in server/token.
  - Give agents that have --server-ca-file the new server/tls/server-ca.crt there, and restart them.
  - Restart the pods that use the API and are from before the rotation: many read the CA only once.
  - Save a snapshot: an earlier one brings the old authorities back.
  - Run `kubectl -n kube-system delete configmap extension-apiserver-authentication`, which keeps old CAs.
";

const AFTER_A_BREAK: &str = "\
Servers restart one at a time. Whatever the new set is not tied to stops working, so:
  - Restart every agent with the new token from server/agent-token, and give servers the one in server/token.
  - Copy the admin kubeconfig again, issue users' certificates anew, and add this cluster to its hub again.
  - Restart every pod that uses the API.
  - Run `kubectl -n kube-system delete configmap extension-apiserver-authentication`, which keeps old CAs.
  - With managed etcd, its old CAs stay trusted until `coracle certificate rotate-ca --retire`.
";

#[derive(clap::Args)]
#[group(skip)]
#[command(group(clap::ArgGroup::new("source").required(true)))]
pub struct Args {
    /// Take the new files from DIR/tls; what is not there stays as it is
    #[arg(long, value_name = "DIR", group = "source")]
    path: Option<PathBuf>,
    /// Have the server make new ones, cross-signed with the old unless --force is given
    #[arg(long, group = "source")]
    generate: bool,
    /// Stop trusting the authorities and keys that earlier rotations replaced
    #[arg(long, group = "source")]
    retire: bool,
    /// Go on although agents, tokens and kubeconfigs will be cut off
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true", value_name = "BOOL")]
    force: Option<bool>,
    #[command(flatten)]
    server: Server,
}

fn read(dir: &Path) -> Result<Vec<u8>> {
    let offered = Bootstrap::read(&Files::new(dir))?.authorities();
    ensure!(
        offered != Bootstrap::default(),
        "{} holds no CA and no service.key; --path is the directory that has tls/ in it",
        dir.join("tls").display()
    );
    Ok(offered.to_json())
}

pub fn run(args: &Args) -> Result<()> {
    let force = args.force.unwrap_or(false);
    let (route, body) = match &args.path {
        Some(dir) => ("cacerts", read(dir)?),
        None => (if args.retire { "retire" } else { "generate" }, Vec::new()),
    };
    let layout = args.server.data_dir.layout()?;
    let on_disk = || {
        let data = Bootstrap::read(&Files::new(&layout.server())).ok().filter(|data| !data.lacks_an_authority());
        data.filter(|_| args.server.is_this_machine()).map(|data| data.authorities_digest())
    };
    let (before, run) = (on_disk(), Run::present(&layout));
    args.server.ask(Method::PUT, &format!("{route}?force={force}"), body)?;
    print("certificates saved to datastore\n")?;
    if before.is_some() && on_disk() == before {
        return Ok(print("They are the ones that the cluster has already, so nothing changes.\n")?);
    }
    print(match (args.retire, force) {
        (true, _) => AFTER_RETIRING,
        (_, true) => AFTER_A_BREAK,
        _ => AFTER_A_BRIDGE,
    })?;
    if before.is_some() {
        run.await_next(&layout, || true)?;
        print("This server runs on the new ones.\n")?;
    }
    Ok(())
}
