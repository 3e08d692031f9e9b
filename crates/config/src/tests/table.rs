//! Promises that hold for every flag.

use super::*;
use crate::flags::{Kind, flags};

#[test]
fn no_two_flags_share_a_spelling() {
    command(Role::Server).debug_assert();
    command(Role::Agent).debug_assert();
}

#[test]
fn no_flag_is_silently_ignored() {
    let machine = Machine::new("");
    let outcome = |role, arguments: &str| {
        let resolved = machine.load(role, arguments, &[]);
        match role {
            Role::Server => format!("{:?} {:?}", ServerSettings::best_effort(&resolved, &host()), resolved.warnings()),
            Role::Agent => format!("{:?}", AgentSettings::best_effort(&resolved, &host())),
        }
    };
    for role in [Role::Server, Role::Agent] {
        let untouched = outcome(role, "");
        // The settings file is an input to the rest.
        for flag in flags(role).filter(|flag| flag.name != "config") {
            let values = if flag.kind == Kind::Switch { &["true", "false"][..] } else { &["7"] };
            let matters = values.iter().any(|value| outcome(role, &format!("--{}={value}", flag.name)) != untouched);
            assert!(matters, "--{} neither changes a setting nor is refused", flag.name);
        }
    }
}

#[test]
fn the_reference_page_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/flags.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, reference()).unwrap();
    }
    let current = fs::read_to_string(path).is_ok_and(|page| page == reference());
    assert!(current, "docs/flags.md is stale; run UPDATE_DOCS=1 cargo test -p coracle-config reference");
}
