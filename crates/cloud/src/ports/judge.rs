//! Decides from successive looks when a port counts as free. One look proves nothing: its holder may be restarting.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use coracle_watch::Protocol;

use crate::report::{Port, Report, shorten};

const SSH: Port = Port(Protocol::Tcp, 22);

/// How long a port must have been free. Taking SSH's would lock the owner out, and systemd may wait 42 s to restart it.
fn patience(port: Port, was_held: bool) -> Duration {
    Duration::from_secs(match (port == SSH, was_held) {
        (false, false) => 1,
        (false, true) => 10,
        (true, false) => 45,
        (true, true) => 120,
    })
}

#[derive(Debug)]
enum State {
    /// Free at every look since.
    New(Instant),
    Free,
    /// Free, but for the last look: any client's UDP socket may get the number for a moment.
    Doubted,
    Held(String),
    /// Its holder has been away since.
    Left(String, Instant),
}

pub struct Judge(BTreeMap<Port, State>);

impl Judge {
    /// From what the node said before it restarted, so that it neither stops serving nor forgets a holder.
    pub fn resume(said: Report, now: Instant) -> Self {
        let held = said.held.into_iter().map(|(port, holder)| (port, State::Left(holder, now)));
        Self(said.free.into_iter().map(|port| (port, State::Free)).chain(held).collect())
    }

    pub fn observe(&mut self, ports: &BTreeSet<Port>, mut holders: BTreeMap<Port, String>, now: Instant) {
        holders.values_mut().for_each(shorten);
        let mut before = std::mem::take(&mut self.0);
        for &port in ports {
            let state = match (before.remove(&port), holders.remove(&port)) {
                (Some(State::Free), Some(_)) if port.0 == Protocol::Udp => State::Doubted,
                (_, Some(holder)) => State::Held(holder),
                (None, None) => State::New(now),
                (Some(State::Held(holder)), None) => State::Left(holder, now),
                (Some(State::New(since)), None) if now < since + patience(port, false) => State::New(since),
                (Some(State::Left(by, since)), None) if now < since + patience(port, true) => State::Left(by, since),
                (Some(_), None) => State::Free,
            };
            self.0.insert(port, state);
        }
    }

    pub fn holders_at_last_look(&self) -> BTreeMap<Port, String> {
        let held = |(port, state): (&Port, &State)| match state {
            State::Held(holder) => Some((*port, holder.clone())),
            _ => None,
        };
        self.0.iter().filter_map(held).collect()
    }

    pub fn report(&self) -> Report {
        let mut report = Report::default();
        for (&port, state) in &self.0 {
            match state {
                State::New(_) => {}
                State::Free | State::Doubted => _ = report.free.insert(port),
                State::Held(holder) | State::Left(holder, _) => _ = report.held.insert(port, holder.clone()),
            }
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WEB: Port = Port(Protocol::Tcp, 80);

    /// One look a second, `x` where the port is held. The answers are `f`ree, `h`eld, or `-` for neither.
    fn verdicts(said: Report, port: Port, looks: &str) -> String {
        let began = Instant::now();
        let mut judge = Judge::resume(said, began);
        let look = |(second, look)| {
            let holders = BTreeMap::from_iter((look == 'x').then(|| (port, "it".to_owned())));
            judge.observe(&[port].into(), holders, began + Duration::from_secs(second));
            match judge.report() {
                report if report.free.contains(&port) => 'f',
                report if report.held.contains_key(&port) => 'h',
                _ => '-',
            }
        };
        (0..).zip(looks.chars()).map(look).collect()
    }

    #[test]
    fn a_holder_that_restarts_keeps_its_port_and_one_that_ends_gives_it_up() {
        assert_eq!(verdicts(Report::default(), WEB, ".x.....x............"), "-hhhhhhhhhhhhhhhhhff");
        assert_eq!(verdicts(Report::default(), SSH, &format!("{0}x{0}{0}", ".".repeat(44))).find('f'), None);
    }

    #[test]
    fn the_host_gets_a_served_port_back_but_not_for_a_passing_udp_socket() {
        assert_eq!(verdicts(Report::default(), WEB, "..x"), "-fh");
        assert_eq!(verdicts(Report::default(), Port(Protocol::Udp, 50000), "..x.xx"), "-ffffh");
    }

    #[test]
    fn a_restart_of_the_node_changes_no_verdict() {
        assert_eq!(verdicts(Report { free: [WEB].into(), ..Report::default() }, WEB, ".."), "ff");
        let held = Report { held: [(WEB, "it".into())].into(), ..Report::default() };
        assert_eq!(verdicts(held, WEB, "...x"), "hhhh");
    }
}
