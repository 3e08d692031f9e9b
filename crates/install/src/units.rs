//! The text of the systemd units.

use std::path::Path;

use anyhow::{Result, ensure};
use coracle_config::Program;

use crate::record::Record;

pub const DIR: &str = "/etc/systemd/system";
pub const SERVICE: &str = "coracle.service";
pub const PODS: &str = "coracle-pods.service";
pub const VARIABLES: &str = "/etc/coracle/service.env";
/// Tells our units from one that someone wrote.
pub const MARK: &str = "# Written by `coracle install`.";

/// Longer than two rounds of `SHUTDOWN_GRACE` and a stop of the node.
const STOP_LIMIT: &str = "15min";

/// The names with their texts.
pub fn render(record: &Record) -> Result<[(&'static str, String); 2]> {
    let (program, data_dir, role) = (quote(&record.program)?, quote(&record.data_dir)?, &record.role);
    let mut config = String::new();
    if record.config != Path::new(Program::Coracle.config_file()) {
        // Variables are expanded in arguments only.
        config = format!(" --config {}", quote(&record.config)?.replace('$', "$$"));
    }
    let common = format!(
        "{MARK} Change it with `systemctl edit`.
[Unit]
Documentation=man:coracle(1)
# The usual ones, but for holding up multi-user.target: a node may wait for its server for days.
DefaultDependencies=no
Requires=sysinit.target
Conflicts=shutdown.target
Before=shutdown.target
# Pods keep their network and their mounts until they have stopped.
Wants=network-online.target
After=basic.target network-online.target remote-fs.target dbus.service
RequiresMountsFor={data_dir} {kubelet} {program}",
        kubelet = coracle_runtime::KUBELET_ROOT
    );
    let stop = format!("ExecStop=-{program} killall --if-shutting-down\nTimeoutStopSec={STOP_LIMIT}");
    let service = format!(
        "{common}
Description=Coracle {role}
Wants={PODS}
After={PODS} firewalld.service nftables.service
StartLimitIntervalSec=0

[Service]
Type=notify
EnvironmentFile=-{VARIABLES}
ExecStart={program} {role}{config}
TimeoutStartSec=infinity
Restart=on-failure
RestartSec=5
# Pods outlive the service, though not the machine.
KillMode=process
{stop}
Delegate=yes
OOMPolicy=continue
TasksMax=infinity
LimitNOFILE=1048576

[Install]
WantedBy=multi-user.target
"
    );
    let pods = format!(
        "{common}
Description=Coracle's pods, should the machine shut down while {SERVICE} is not up

[Service]
Type=oneshot
RemainAfterExit=yes
{stop}
"
    );
    Ok([(SERVICE, service), (PODS, pods)])
}

fn quote(path: &Path) -> Result<String> {
    let text = path.to_str().unwrap_or("\0");
    ensure!(!text.contains(char::is_control), "{path:?} cannot be written in a systemd unit; choose a plainer name");
    Ok(format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('%', "%%")))
}

/// `None` if there is no such unit in `DIR`. A masked one is not ours.
pub fn is_ours(name: &str) -> Option<bool> {
    let path = Path::new(DIR).join(name);
    path.symlink_metadata().ok()?;
    Some(std::fs::read(path).is_ok_and(|text| text.starts_with(MARK.as_bytes())))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(config: &str) -> Record {
        Record {
            version: 1,
            role: "agent".into(),
            program: "/usr/local/bin/coracle".into(),
            config: config.into(),
            data_dir: "/srv/100% $mine".into(),
            started_with: String::new(),
        }
    }

    #[test]
    fn paths_stay_text() {
        let [(_, service), _] = render(&record(r#"/etc/a "b" \ %h ${C}.yaml"#)).unwrap();
        assert!(service.contains(r#" agent --config "/etc/a \"b\" \\ %%h $${C}.yaml""#), "{service}");
        assert!(service.contains(r#"RequiresMountsFor="/srv/100%% $mine" "#), "{service}");
        assert!(render(&record("/etc/a\nExecStartPre=/bin/true")).is_err());
    }
}
