//! Works out which node is meant, and with which settings it runs.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use coracle_config::{AgentSettings, Env, Layout, Problems, Program, Resolved, Role, ServerSettings};
use coracle_doctor::{Settings, StartUp, State, Subject};

use crate::node::locate::{self, DataDir};
use crate::node::{self, Host};

/// Its flags are all in the settings file.
const INSTALLED: &str = "/etc/systemd/system/coracle.service";

pub(super) fn of_this_machine(data_dir: &DataDir) -> Result<Subject> {
    let layout = data_dir.layout()?;
    let (state, pid) = state_of(&layout);
    if let Some(resolved) = pid.and_then(settings_of_process) {
        return with_settings(resolved);
    }
    let resolve = |role: Role| -> Result<Resolved> {
        let words = [OsStr::new(role.as_str()), OsStr::new("--data-dir"), layout.root().as_os_str()];
        let rootless = locate::has_rootless_server().then_some(OsStr::new("--rootless"));
        let matches = coracle_config::command(role).try_get_matches_from(words.into_iter().chain(rootless))?;
        Ok(Resolved::load(role, &matches, &Env::current(), Program::current()))
    };
    let (server, agent) = (resolve(Role::Server)?, resolve(Role::Agent)?);
    let is_agent = if layout.server_tls().exists() || layout.agent().exists() {
        !layout.server_tls().exists()
    } else {
        let mut given = server.settings().iter().filter(|setting| setting.is_set());
        agent.get("server").is_some_and(|setting| setting.is_set())
            && given.all(|setting| agent.get(setting.name()).is_some())
    };
    let knows_flags = state == State::New || state == State::Stopped && Path::new(INSTALLED).exists();
    Ok(Subject { knows_flags, ..with_settings(if is_agent { agent } else { server })? })
}

#[tokio::main(flavor = "current_thread")]
pub(super) async fn with_settings(resolved: Resolved) -> Result<Subject> {
    let Host { topology, facts } = Host::read().await?;
    let (layout, settings, mistakes) = match resolved.role() {
        Role::Server => {
            let (mut settings, mut mistakes) = ServerSettings::best_effort(&resolved, &facts);
            if coracle_rootless::Stage::current() == coracle_rootless::Stage::Outside {
                coracle_rootless::check(&settings, state_of(&settings.layout).0 == State::Running, &mut mistakes);
            }
            coracle_server::follow_etcd_data(&mut settings);
            (settings.layout.clone(), Settings::Server(settings.into()), mistakes)
        }
        Role::Agent => {
            let (settings, mistakes) = AgentSettings::best_effort(&resolved, &facts);
            (settings.layout.clone(), Settings::Agent(settings.into()), mistakes)
        }
    };
    let (state, pid) = state_of(&layout);
    Ok(Subject {
        state,
        pid,
        resolved,
        settings,
        mistakes: lines(&mistakes),
        knows_flags: true,
        topology,
        programs: locate::programs(&layout),
        start_up: StartUp { refusals, taken_ports, status },
    })
}

fn state_of(layout: &Layout) -> (State, Option<u32>) {
    match coracle_host::lock::holder(&locate::lock(layout)) {
        Ok(Some(pid)) => (State::Running, Some(pid).filter(|&pid| pid != 0)),
        Ok(None) if layout.server().exists() || layout.agent().exists() => (State::Stopped, None),
        Ok(None) => (State::New, None),
        Err(_) => (State::Unknown, None),
    }
}

/// Its flags and variables, over the settings files as they are now. Enters its directory, for relative paths.
fn settings_of_process(pid: u32) -> Option<Resolved> {
    let list = |name: &str| -> Option<Vec<Vec<u8>>> {
        let bytes = std::fs::read(format!("/proc/{pid}/{name}")).ok()?;
        Some(bytes.strip_suffix(&[0]).unwrap_or(&bytes).split(|&byte| byte == 0).map(<[u8]>::to_vec).collect())
    };
    let text = |bytes: &[u8]| OsStr::from_bytes(bytes).to_owned();
    let words: Vec<OsString> = list("cmdline")?.iter().map(|word| text(word)).collect();
    let role: Role = words.get(1)?.to_str()?.parse().ok()?;
    let matches = coracle_config::command(role).try_get_matches_from(&words[1..]).ok()?;
    let variable = |entry: &Vec<u8>| {
        let equals = entry.iter().position(|&byte| byte == b'=')?;
        Some((text(&entry[..equals]), text(&entry[equals + 1..])))
    };
    let env: Env = list("environ")?.iter().filter_map(variable).collect();
    std::env::set_current_dir(format!("/proc/{pid}/cwd")).ok()?;
    Some(Resolved::load(role, &matches, &env, Program::from_argv0(&words[0])))
}

fn lines(problems: &Problems) -> Vec<String> {
    problems.iter().map(str::to_owned).collect()
}

fn refusals(subject: &Subject) -> Vec<String> {
    let mut problems = Problems::new();
    match &subject.settings {
        Settings::Server(server) => crate::commands::server::check(server, &subject.topology, &mut problems),
        Settings::Agent(agent) => coracle_agent::check_agent(agent, &mut problems),
    }
    lines(&problems)
}

fn taken_ports(subject: &Subject) -> Vec<String> {
    let (bind, ports) = match &subject.settings {
        Settings::Server(server) => (server.listen.bind_address, server.ports()),
        Settings::Agent(agent) => (agent.node.bind_address, agent.ports()),
    };
    let mut problems = Problems::new();
    node::check_ports(subject.layout(), subject.pid, bind, &ports, &mut problems);
    lines(&problems)
}

fn status(layout: &Layout) -> Result<serde_json::Value, String> {
    let status = node::status::ask(layout).and_then(|status| Ok(serde_json::to_value(status)?));
    status.map_err(|error| error.to_string())
}
