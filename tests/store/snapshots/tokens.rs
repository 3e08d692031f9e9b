//! Snapshots that hold a cluster's keys.

use coracle_pki::Passwd;
use coracle_pki::bootstrap::{Bootstrap, storage_key};
use coracle_pki::server::Files;

use super::*;

pub fn keys(desk: &Desk, password: &str) -> Bootstrap {
    let mut keys = Bootstrap::default();
    keys.complete(&Files::new(&desk.path("unused")), None, coracle_pki::clock::now()).unwrap();
    keys.set_passwd(&Passwd { server: password.into(), agent: password.into() });
    keys
}

#[tokio::test]
async fn the_token_is_checked_first_and_one_rotated_since_stays_in_force() {
    let desk = Desk::new();
    let store = Served::start(&Engine::Sqlite.endpoint(), &[]);
    put(&store, &storage_key("first"), keys(&desk, "first").seal("first").unwrap()).await;
    let restore = format!("restore {} --data-dir data", desk.save(&store.address(), ""));
    desk.refuse(&restore, "needs a token");
    assert!(!desk.refuse(&format!("{restore} --token mistaken"), "not the one").contains("mistaken"));
    assert!(!desk.path("data").exists());

    // Another cluster's keys are in the way.
    let server = Files::new(&desk.path("data/server"));
    let other = keys(&desk, "other");
    other.write(&server).unwrap();
    fs::write(server.token(), "other").unwrap();
    desk.refuse(&restore, "this server's token is not the one");
    fs::write(desk.path("token"), "first\r\n").unwrap();
    let said = desk.run(&format!("{restore} --token-file token"));
    let aside = said.lines().find(|line| line.contains("keys that were there")).unwrap().rsplit(' ').next().unwrap();
    assert!(Bootstrap::read(&Files::new(aside.as_ref())).unwrap().to_json().len() > 1000);
    assert!(Bootstrap::read(&server).unwrap().contradicts(&other));
    assert!(fs::read_to_string(server.token()).unwrap().ends_with("::server:first\n"));

    assert!(!desk.run(&format!("{restore} --force")).contains("keys that were there"));
    desk.refuse(&format!("{restore} --force --token mistaken"), "not the one");

    fs::write(server.token(), "rotated").unwrap();
    assert!(desk.command(&format!("{restore} --force")).env("K3S_TOKEN", "first").output().unwrap().status.success());
    assert!(fs::read_to_string(server.token()).unwrap().ends_with("::server:rotated\n"));
    let (_, entries) = everything(&Served::start(&desk.sqlite("data/server/db/state.db"), &[]), 0).await;
    assert_eq!(entries.iter().map(|entry| &entry.key).collect::<Vec<_>>(), [&storage_key("rotated")]);
    assert_eq!(Bootstrap::open(&entries[0].value, "rotated").unwrap().passwd().unwrap().agent, "rotated");
}
