//! Runs the checks side by side, so that one which hangs holds up no other.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use coracle_join::ClusterConfig;
use serde_json::Value;

use crate::archive::{self, Redactor};
use crate::cluster::View;
use crate::{Event, Finding, Id, Report, Sink, State, Subject, Unchecked, checks};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Whether this machine can run the node. Nothing is sent or written.
    Host,
    Everything,
}

#[derive(Clone, Debug)]
pub struct Options {
    pub scope: Scope,
    pub limit: Duration,
    /// Also send the files of a support archive.
    pub archive: bool,
    /// In place of the running kernel's.
    pub kernel_config: Option<PathBuf>,
}

/// What the checks share. Whichever first needs a slow thing fetches it.
pub(crate) struct Case {
    pub(crate) subject: Subject,
    pub(crate) options: Options,
    pub(crate) config: Option<ClusterConfig>,
    pub(crate) is_root: bool,
    redactor: Redactor,
    view: OnceLock<View>,
    status: OnceLock<Result<Value, String>>,
}

impl Case {
    pub(crate) fn view(&self) -> &View {
        self.view.get_or_init(|| match self.options.scope {
            Scope::Host => View::default(),
            Scope::Everything => block_on(View::fetch(self)),
        })
    }

    pub(crate) fn status(&self) -> &Result<Value, String> {
        self.status.get_or_init(|| (self.subject.start_up.status)(self.subject.layout()))
    }

    pub(crate) fn is_running(&self) -> bool {
        self.subject.state == State::Running
    }

    /// The name and the UDP port of each of the overlay's devices.
    pub(crate) fn overlay_devices(&self) -> Vec<(String, u16)> {
        let conf = self.subject.node().flannel_conf.as_deref();
        let devices = |config: &ClusterConfig| {
            coracle_network::Overlay::devices(&config.flannel_backend, conf, &config.pod_ranges()).ok()
        };
        self.config.as_ref().filter(|_| self.subject.runs_pods()).and_then(devices).unwrap_or_default()
    }
}

/// One check's way to the report.
pub(crate) struct Notes<'a> {
    check: &'static str,
    sink: &'a Sink,
    redactor: &'a Redactor,
}

impl Notes<'_> {
    pub(crate) fn found(&self, mut finding: Finding) {
        (finding.evidence, finding.fix) = (self.printable(&finding.evidence), self.printable(&finding.fix));
        self.sink.send(Event::Found(finding));
    }

    pub(crate) fn all(&self, findings: impl IntoIterator<Item = Finding>) {
        findings.into_iter().for_each(|finding| self.found(finding));
    }

    pub(crate) fn skipped(&self, why: impl AsRef<str>) {
        let why = self.printable(why.as_ref());
        self.sink.send(Event::Skipped(Unchecked { check: self.check.to_owned(), why }));
    }

    pub(crate) fn needs_root(&self) {
        self.skipped("it needs root; use sudo");
    }

    pub(crate) fn file(&self, name: &str, text: String) {
        self.sink.send(Event::File { name: name.to_owned(), text });
    }

    /// Parts come from other machines, and all of it goes to root's terminal.
    fn printable(&self, text: &str) -> String {
        self.redactor.hide_known(text).replace(|letter: char| letter.is_control() && letter != '\n', " ")
    }
}

pub(crate) type Check = (&'static str, fn(&Case, &Notes));

/// Returns when every check has ended, which may be never.
pub fn examine(subject: Subject, options: Options, sink: &Sink) {
    let (role, data_dir) = (subject.resolved.role().to_string(), subject.layout().root().to_owned());
    let (config, redactor) = (subject.cluster_config(), Redactor::new(archive::secrets_of(&subject)));
    let mut chosen = checks::OF_THE_HOST.to_vec();
    if options.scope == Scope::Everything {
        chosen.extend(checks::OF_THE_NODE);
    }
    if options.archive {
        chosen.push(("archive", archive::collect));
    }
    chosen.iter().for_each(|(check, _)| sink.send(Event::Began((*check).to_owned())));
    sink.send(Event::Subject { role, state: subject.state, data_dir });
    let is_root = coracle_host::users::is_root();
    let case = Case { subject, options, config, is_root, redactor, view: OnceLock::new(), status: OnceLock::new() };
    std::thread::scope(|scope| {
        for (check, run) in chosen {
            let case = &case;
            scope.spawn(move || {
                let notes = Notes { check, sink, redactor: &case.redactor };
                if catch_unwind(AssertUnwindSafe(|| run(case, &notes))).is_err() {
                    notes
                        .found(Id::CheckUnfinished.problem(format!("the {check} check crashed"), "please report this"));
                }
                sink.send(Event::Ended(check.to_owned()));
            });
        }
    });
}

/// The checks of [`Scope::Host`], for a program that has threads already. Returns within `limit`.
pub fn check_host(subject: Subject, limit: Duration) -> Report {
    let (deadline, (sender, events)) = (Instant::now() + limit, mpsc::channel());
    let options = Options { scope: Scope::Host, limit, archive: false, kernel_config: None };
    std::thread::spawn(move || examine(subject, options, &Sink::new(move |event| drop(sender.send(event)))));
    let next = || events.recv_timeout(deadline.saturating_duration_since(Instant::now())).ok();
    Report::of(&std::iter::from_fn(next).collect::<Vec<_>>(), limit)
}

/// A look-up of a name that hangs is left behind.
pub(crate) fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.expect("descriptors for a runtime");
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}
