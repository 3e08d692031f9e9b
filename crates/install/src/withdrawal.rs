//! Takes the service away, for when another Kubernetes is to have the machine. Data and the program stay.

use std::path::Path;

use anyhow::Result;
use coracle_host::fs;

use crate::systemd::{self, systemctl};
use crate::{record, units};

/// Can be repeated.
pub fn withdraw_service() -> Result<()> {
    for unit in [units::SERVICE, units::PODS].into_iter().filter(|name| units::is_ours(name) == Some(true)) {
        if systemd::is_running() {
            systemctl(&["disable", "--now", unit])?;
            let _ = systemctl(&["reset-failed", unit]); // Refused for one that systemd has already forgotten.
        }
        fs::remove(&Path::new(units::DIR).join(unit))?;
    }
    if systemd::is_running() {
        systemctl(&["daemon-reload"])?;
    }
    Ok([units::VARIABLES, record::FILE].into_iter().try_for_each(|path| fs::remove(Path::new(path)))?)
}
