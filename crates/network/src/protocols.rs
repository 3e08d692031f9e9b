//! Names for IP protocols, which minimal systems lack.
//!
//! Without `/etc/protocols`, nft lists `tcp` as `6`. A restarted kube-proxy then takes each of its own map
//! elements for a leftover and deletes it, and every Service refuses connections.

use std::io;
use std::path::Path;

const FILE: &str = "/etc/protocols";
const NAMES: &str = "# Written by Coracle, for nft.\nip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\nipv6-icmp 58 IPv6-ICMP\nsctp 132 SCTP\n";

/// Writes the file if there is none.
pub fn ensure_protocol_names() -> io::Result<()> {
    if Path::new(FILE).exists() {
        return Ok(());
    }
    coracle_host::fs::write_atomic(Path::new(FILE), NAMES, 0o644).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("{error}; kube-proxy loses its Services at a restart without it, so install netbase"),
        )
    })
}
