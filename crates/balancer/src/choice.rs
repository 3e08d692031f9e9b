//! Which server to use and whose connections to close: the balancer's decisions, without I/O.

use std::collections::{BTreeMap, BTreeSet};

/// Addresses, each as `HOST:PORT`. An empty list leaves the one before it in force.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Servers {
    pub preferred: Vec<String>,
    /// Used only while no preferred server is healthy.
    pub fallback: Vec<String>,
}

pub(crate) type Names = BTreeSet<String>;
/// What one round of probes has found so far.
pub(crate) type Verdicts = BTreeMap<String, Result<(), String>>;

#[derive(Debug)]
pub(crate) struct Choice {
    /// Both lists are shuffled, so that agents spread over the servers.
    servers: Servers,
    current: Option<String>,
    /// Those whose latest probe failed.
    failed: Names,
    random: fastrand::Rng,
}

impl Choice {
    pub fn new(random: fastrand::Rng) -> Self {
        Self { servers: Servers::default(), current: None, failed: Names::new(), random }
    }

    pub fn current(&self) -> Option<&String> {
        self.current.as_ref()
    }

    /// Takes new lists, and says whether they differ from the old.
    pub fn list(&mut self, servers: &Servers) -> bool {
        let mut changed = false;
        let lists =
            [(&mut self.servers.preferred, &servers.preferred), (&mut self.servers.fallback, &servers.fallback)];
        for (known, given) in lists {
            let given: BTreeSet<&String> = given.iter().collect();
            if !given.is_empty() && given != known.iter().collect() {
                *known = given.into_iter().cloned().collect();
                self.random.shuffle(known);
                changed = true;
            }
        }
        if self.current.is_none() {
            let first = self.listed().next().cloned();
            self.current = first;
        }
        let known = self.known();
        self.failed.retain(|server| known.contains(server));
        changed
    }

    /// The listed servers and the current one, which may have left the lists.
    pub fn known(&self) -> Names {
        self.listed().chain(&self.current).cloned().collect()
    }

    /// Whom to probe first. `busy` are the servers that have open connections.
    pub fn watched(&self, busy: &Names) -> Names {
        let mut watched = self.known();
        let best = if self.servers.preferred.is_empty() { &self.servers.fallback } else { &self.servers.preferred };
        if let Some(current) =
            self.current().filter(|current| best.contains(current) && !self.failed.contains(*current))
        {
            watched.retain(|server| server == current || busy.contains(server));
        }
        watched
    }

    /// Every known server, the most promising first.
    pub fn dial_order(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let mut order: Vec<String> =
            self.current.iter().chain(self.listed()).filter(|server| seen.insert(*server)).cloned().collect();
        order.sort_by_key(|server| self.failed.contains(server));
        order
    }

    /// Moves to a better server if there is one. Returns those of `busy` whose connections must be closed.
    pub fn judge(&mut self, verdicts: &Verdicts, busy: &Names) -> Names {
        for (server, verdict) in verdicts {
            match verdict {
                Ok(()) => self.failed.remove(server),
                Err(_) => self.failed.insert(server.clone()),
            };
        }
        if let Some(better) = self.better(verdicts, busy) {
            self.current = Some(better.clone());
        }
        let Some(current) = self.current().filter(|current| is_healthy(verdicts, current)) else {
            // A slow server is better than none.
            return Names::new();
        };
        let on_preferred = self.servers.preferred.contains(current);
        let wanted = |server: &String| {
            self.servers.preferred.contains(server) || (!on_preferred && self.servers.fallback.contains(server))
        };
        let must_close = |server: &&String| *server != current && (has_failed(verdicts, server) || !wanted(server));
        busy.iter().filter(must_close).cloned().collect()
    }

    /// Each server's error, once all of them have failed.
    pub fn outage(&self, verdicts: &Verdicts) -> Option<String> {
        let error = |server: &String| Some(format!("{server}: {}", verdicts.get(server)?.as_ref().err()?));
        let errors: Vec<String> = self.known().iter().map(error).collect::<Option<_>>()?;
        (!errors.is_empty()).then(|| errors.join("; "))
    }

    fn better(&self, verdicts: &Verdicts, busy: &Names) -> Option<&String> {
        for list in [&self.servers.preferred, &self.servers.fallback] {
            if self.current().is_some_and(|current| list.contains(current) && !has_failed(verdicts, current)) {
                return None;
            }
            // A server that took over a refused dial already has a client.
            let healthy = list.iter().filter(|server| is_healthy(verdicts, server));
            let best = healthy.min_by_key(|server| !busy.contains(*server));
            if best.is_some() || !list.iter().all(|server| has_failed(verdicts, server)) {
                return best;
            }
        }
        None
    }

    fn listed(&self) -> impl Iterator<Item = &String> {
        self.servers.preferred.iter().chain(&self.servers.fallback)
    }
}

fn is_healthy(verdicts: &Verdicts, server: &str) -> bool {
    verdicts.get(server).is_some_and(Result::is_ok)
}

fn has_failed(verdicts: &Verdicts, server: &str) -> bool {
    verdicts.get(server).is_some_and(Result::is_err)
}
