//! Puts Coracle on a machine as a systemd service, and takes it off again.
//!
//! ```text
//! Installation::plan(Request)  reads only   ->  check .settings()  ->  .apply(Start, say)
//! Removal::plan(Node, Extras)  reads only   ->  .doomed(), .kept() ->  .apply(grace, say)
//! ```

mod installation;
mod links;
mod program;
mod record;
mod removal;
mod settings;
mod stopping;
mod systemd;
mod units;
mod withdrawal;

pub use installation::{Installation, Start};
pub use links::make_links;
pub use record::installed_data_dir;
pub use removal::{Extras, Kept, Removal};
pub use settings::{CARRIED_VARIABLES, Request};
pub use stopping::{Node, SHUTDOWN_GRACE};
pub use systemd::{is_running as has_systemd, is_shutting_down, service_pid, systemctl};
pub use withdrawal::withdraw_service;

/// Where Coracle's own settings are, unless `--config` says otherwise.
const SETTINGS_DIR: &str = "/etc/coracle";
