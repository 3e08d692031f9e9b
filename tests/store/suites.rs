//! Judges written by others, from the Go module in `tests/suites`: Kubernetes's storage tests, and Porcupine.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use crate::rig::{Database, Engine, scale, scratch};

const CORACLE: &str = env!("CARGO_BIN_EXE_coracle");
const KEPT: &str = env!("CARGO_TARGET_TMPDIR");
const STORAGE: &str = "k8s.io/apiserver/pkg/storage";

/// Storage tests that Kubernetes does not run against etcd either, and why.
const NOT_FOR_A_DATASTORE: [(&str, &str); 1] = [(
    "RunTestOptionalWatchBookmarksWithCorrectResourceVersion",
    "only kube-apiserver's own cache sends these bookmarks",
)];

/// These fail on a machine that is busy enough, whatever the store does, so they alone may be tried again.
const RACE_THE_CLOCK: [&str; 5] = [
    // Gives each compaction 100 ms.
    "TestCompact",
    // Reads an object whose lease lasts two seconds.
    "TestGet",
    // These count reads, and after a second the compactor adds one of its own.
    "TestListContinuation",
    "TestListContinuationWithFilter",
    "TestWatchChanSync",
];

fn go(arguments: &[&str]) -> String {
    let mut go = Command::new("go");
    go.current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/suites")).args(arguments);
    let output = go.output().expect("Go, which scripts/setup installs");
    assert!(output.status.success(), "go {arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// One after the other, as they share most of what they import.
static PROGRAMS: LazyLock<(String, String)> = LazyLock::new(|| {
    let (history, storage) = (format!("{KEPT}/history"), format!("{KEPT}/storage.test"));
    go(&["build", "-buildvcs=false", "-ldflags=-s -w", "-o", &history, "./history"]);
    // Unoptimised, Kubernetes compiles much sooner. The rest stays as `go vet` has cached it.
    let quickly = "-gcflags=k8s.io/...=-N -l -dwarf=false";
    go(&["test", "-c", "-vet=off", quickly, "-ldflags=-s -w", "-o", &storage, &format!("{STORAGE}/etcd3")]);
    (history, storage)
});

fn kubernetes_storage_tests_pass_on(engine: Engine) {
    let (program, dir) = (&PROGRAMS.1, scratch());
    let endpoint = match engine {
        Engine::Sqlite => format!("sqlite://{}/{{}}.db", dir.path().display()),
        _ => engine.server().endpoint("storage_{}"),
    };
    let run = |arguments: &[&str]| {
        let mut tests = Command::new(program);
        tests.env("CORACLE", CORACLE).env("CORACLE_ENDPOINT", &endpoint).env("TMPDIR", dir.path());
        let output = tests.args(arguments).output().unwrap();
        let [printed, logged] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        (output.status.success(), format!("{printed}\n{logged}"))
    };
    let (_, listed) = run(&["-test.list=^Test"]);
    let names: Vec<_> = listed.lines().filter(|line| line.starts_with("Test")).collect();
    assert!(names.contains(&"TestList"), "{listed}");
    let (_, report) = run(&["-test.v", "-test.timeout=20m"]);
    for name in names.iter().filter(|name| !report.contains(&format!("\n--- PASS: {name} ("))) {
        let passes_alone = || (0..10).any(|_| run(&[&format!("-test.run=^{name}$")]).0);
        assert!(RACE_THE_CLOCK.contains(name) && passes_alone(), "{name} did not pass:\n{report}");
        println!("{name} needed another try");
    }
    println!("{}: {} tests, {} with their cases", engine.name(), names.len(), report.matches("--- PASS").count());
}

#[test]
fn kubernetes_storage_tests_pass_on_sqlite() {
    kubernetes_storage_tests_pass_on(Engine::Sqlite);
}

#[test]
fn kubernetes_storage_tests_pass_on_postgres() {
    kubernetes_storage_tests_pass_on(Engine::Postgres);
}

#[test]
fn kubernetes_storage_tests_pass_on_mariadb() {
    kubernetes_storage_tests_pass_on(Engine::Mariadb);
}

/// The names that begin with `Run` and follow `before` in a package's sources.
fn runners(package: &str, before: &str) -> BTreeSet<String> {
    let dir = PathBuf::from(go(&["list", "-f", "{{.Dir}}", &format!("{STORAGE}/{package}")]).trim());
    let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    let sources = files.filter(|file| file.extension().is_some_and(|extension| extension == "go"));
    let text: String = sources.map(|file| fs::read_to_string(file).unwrap()).collect();
    let calls = text
        .split(&format!("{before}Run"))
        .skip(1)
        .map(|rest| format!("Run{}", rest.split('(').next().unwrap()))
        .collect::<Vec<_>>();
    calls.into_iter().filter(|name| !name.starts_with("RunBenchmark")).collect()
}

#[test]
fn no_kubernetes_storage_test_is_left_out_without_a_reason() {
    let (exported, run) = (runners("testing", "\nfunc "), runners("etcd3", "\tstoragetesting."));
    let left_out: Vec<_> = exported.difference(&run).collect();
    assert_eq!(left_out, NOT_FOR_A_DATASTORE.map(|(name, _)| name));
}

/// Whether `history` found all well, and what it printed. It has the database killed and started as it asks.
fn judge(name: &str, engine: Engine, arguments: &[&str]) -> (bool, String) {
    let (mut history, dir) = (Command::new(&PROGRAMS.0), scratch());
    let mut database = (engine != Engine::Sqlite).then(|| Database::start(engine, &[]));
    match &database {
        Some(database) => history.args(["-stores=3", "-endpoint", &database.endpoint("history_{}")]),
        None => history.args(["-endpoint", &format!("sqlite://{}/{{}}.db", dir.path().display())]),
    };
    history.args(["-coracle", CORACLE, "-evidence", &format!("{KEPT}/histories/{name}")]).args(arguments);
    let mut history = history.env("TMPDIR", dir.path()).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut done, mut report) = (history.stdin.take().unwrap(), String::new());
    for line in BufReader::new(history.stdout.take().unwrap()).lines().map(Result::unwrap) {
        match (line.as_str(), &mut database) {
            ("kill the database", Some(database)) => database.kill(),
            ("start the database", Some(database)) => database.start_again(),
            _ => {
                report += &(line + "\n");
                continue;
            }
        }
        writeln!(done).unwrap();
    }
    (history.wait().unwrap().success(), report)
}

fn histories_are_sound_on(engine: Engine) {
    let seed = std::env::var("CORACLE_TEST_SEED").unwrap_or("1".into());
    let (sound, report) = judge(engine.name(), engine, &["-seed", &seed, "-rounds", &scale().to_string()]);
    assert!(sound, "{report}");
    println!("{}:\n{report}", engine.name());
}

#[test]
fn requests_are_linearizable_and_watches_complete_under_faults_on_sqlite() {
    histories_are_sound_on(Engine::Sqlite);
}

#[test]
fn requests_are_linearizable_and_watches_complete_under_faults_on_postgres() {
    histories_are_sound_on(Engine::Postgres);
}

#[test]
fn requests_are_linearizable_and_watches_complete_under_faults_on_mariadb() {
    histories_are_sound_on(Engine::Mariadb);
}

#[test]
fn the_history_checks_catch_each_planted_fault() {
    let (sound, report) = judge("honest", Engine::Sqlite, &["-plant=nothing"]);
    assert!(sound, "the proxy is not to blame for what follows:\n{report}");
    for (lie, complaint) in [
        ("stale-read", "not linearizable"),
        ("lost-write", "not linearizable"),
        ("ignored-condition", "not linearizable"),
        ("repeated-write", "no request explains revision"),
        ("early-expiry", "no request explains revision"),
        ("dropped-event", "watch: "),
        ("swapped-events", "wrong events"),
        ("wrong-previous", "wrong events"),
        ("early-progress", "came ahead of"),
    ] {
        let (sound, report) = judge(lie, Engine::Sqlite, &["-plant", lie]);
        assert!(!sound && report.contains(complaint) && !report.contains("gave up"), "{lie} got through:\n{report}");
        let drawing = Path::new(KEPT).join(format!("histories/{lie}/seed-1/history.html"));
        assert_eq!(drawing.exists(), report.contains("not linearizable"), "{lie}");
    }
}
