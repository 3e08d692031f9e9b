//! `coracle packet-server NAME`, which only a node runs. It skips the command-line parser, to stay small.

use std::process::ExitCode;

use anyhow::{Result, bail};
use coracle_packet::Control;

pub fn run() -> Result<ExitCode> {
    let name = std::env::args_os().nth(2).unwrap_or_default();
    crate::cold_code::release();
    match name.to_str() {
        Some(name @ coracle_dns::NAME) => coracle_dns::serve(Control::enter(name)?)?,
        Some(name @ coracle_router::NAME) => {
            coracle_router::serve(Control::enter_in_group(name, coracle_router::GROUP)?)?
        }
        Some(name) if coracle_wireguard::SERVERS.contains(&name) => coracle_wireguard::serve(Control::enter(name)?)?,
        _ => bail!("a node starts its packet servers itself; run `coracle server` or `coracle agent`"),
    }
    Ok(ExitCode::SUCCESS)
}
