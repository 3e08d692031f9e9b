//! One module for each command, or family of commands.

mod access;
pub mod agent;
pub mod bundle;
pub mod certificate;
pub mod clients;
pub mod config;
pub mod doctor;
pub mod hub;
pub mod install;
pub mod killall;
mod kubeconfig_file;
pub mod man_pages;
pub mod migrate;
pub mod packet_server;
pub mod sandbox;
pub mod secrets_encrypt;
pub mod server;
pub mod snapshot;
pub mod status;
pub mod store;
pub mod token;
pub mod uninstall;

use std::io::{self, ErrorKind, Write};

/// Writes to standard output. A reader that has had enough, such as `head`, is no error.
pub fn print(text: impl AsRef<[u8]>) -> io::Result<()> {
    match io::stdout().write_all(text.as_ref()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        other => other,
    }
}
