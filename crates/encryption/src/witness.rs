//! Which configuration this server's kube-apiserver has.
//!
//! It reads the file at its start and then once a minute, and tells only how often it has found a new one. That
//! is proof as long as the file changes once at a time. When in doubt, a restart is the way to know again.

const RELOADS: &str = "apiserver_encryption_config_controller_automatic_reloads_total{";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Knowledge {
    Loaded,
    /// It has the configuration before, until it counts more reloads than it first did after the change.
    Awaited(Option<u64>),
    Doubt,
}

pub(crate) struct Witness {
    process: Option<u32>,
    file: Option<String>,
    pub(crate) knows: Knowledge,
}

impl Witness {
    /// Before kube-apiserver starts, with the hash of the file if there is one.
    pub(crate) fn new(file: Option<String>) -> Self {
        Self { process: None, file, knows: Knowledge::Loaded }
    }

    /// `may_wait` says that a process which has the last file seen can go on serving until it finds this one.
    pub(crate) fn see(&mut self, process: Option<u32>, file: Option<String>, may_wait: bool) {
        self.knows = match (process != self.process, file != self.file) {
            (false, false) => self.knows,
            (true, false) => Knowledge::Loaded,
            (false, true) if may_wait && self.knows == Knowledge::Loaded => Knowledge::Awaited(None),
            (_, true) => Knowledge::Doubt,
        };
        (self.process, self.file) = (process, file);
    }

    pub(crate) fn count(&mut self, reloads: u64) {
        match self.knows {
            Knowledge::Awaited(None) => self.knows = Knowledge::Awaited(Some(reloads)),
            Knowledge::Awaited(Some(before)) if reloads > before => self.knows = Knowledge::Loaded,
            _ => {}
        }
    }
}

/// From kube-apiserver's metrics, which lack the line until the first.
pub(crate) fn reloads(metrics: &str) -> u64 {
    let line = metrics.lines().find(|line| line.starts_with(RELOADS) && line.contains(r#"status="success""#));
    line.and_then(|line| line.rsplit(' ').next()?.parse().ok()).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_reload_is_none() {
        let line =
            |status: &str, count: u64| format!("{RELOADS}apiserver_id_hash=\"x\",status=\"{status}\"}} {count}\n");
        assert_eq!(reloads(&line("failure", 4)), 0);
        assert_eq!(reloads(&(line("failure", 4) + &line("success", 2))), 2);
    }
}
