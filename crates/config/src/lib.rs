//! Flags, environment and files to checked, typed settings; and the data directory's layout.
//!
//! ```text
//! command(Role::Server) -> clap::Command        (or flatten `ServerFlags` / `AgentFlags` in a derived parser)
//! Resolved::load(role, &matches, &Env::current(), Program::current()) -> Resolved      .warnings()
//! ServerSettings::from(&resolved, &HostFacts)        -> Result<ServerSettings, Problems>
//! ServerSettings::best_effort(&resolved, &HostFacts) -> (ServerSettings, Problems)     AgentSettings likewise
//! ```

mod extra_args;
mod file;
mod flags;
mod layout;
mod problems;
mod resolve;
mod settings;
#[cfg(test)]
mod tests;
mod value;

pub use extra_args::{Args, ExtraArg, ExtraArgs};
pub use file::{decode_text, quote, read_text, yaml};
pub use flags::{AgentFlags, Remembered, Role, ServerFlags, SnapshotFlags, command, reference};
pub use layout::{Layout, Program};
pub use problems::Problems;
pub use resolve::{Env, Home, Resolved, Setting, Source, Value};
pub use settings::*;
pub use value::{
    DatastoreEndpoint, DnsName, Invalid, Label, NodeName, PortRange, Ranges, San, Secret, ServerUrl, Taint,
    TaintEffect, parse_bool, parse_duration,
};
