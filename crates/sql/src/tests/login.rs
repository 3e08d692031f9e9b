//! Accounts, names, sockets and TLS.

use std::fs;

use super::rig::*;
use crate::{Address, TlsFiles};

on_both!(
    an_account_needs_its_password_and_only_its_own_database,
    a_database_s_name_stays_text,
    a_unix_socket_works,
    tls_checks_both_ends,
    each_tls_mode_does_what_it_says,
);

async fn an_account_needs_its_password_and_only_its_own_database(database: Database) {
    let name = &database.name;
    let ask = |postgres: &str, mysql: &str| database.server.ask("", database.pick(postgres, mysql));
    ask(
        "CREATE ROLE modest LOGIN PASSWORD 'a@b/c:d'",
        &format!(
            "CREATE USER modest IDENTIFIED BY 'a@b/c:d'; GRANT SELECT, INSERT, UPDATE, DELETE ON {name}.* TO modest"
        ),
    );
    let address = database.plain(database.pick("modest:a%40b%2Fc:d", "modest:a@b/c:d"), &database.host());
    refused(address.connect().await, "does not exist and cannot be created");
    ask(
        &format!("CREATE DATABASE {name} OWNER modest"),
        &format!("CREATE DATABASE {name}; GRANT CREATE ON {name}.* TO modest"),
    );
    let mut connection = address.connect().await.unwrap();
    connection.create(FIRST).await.unwrap();
    write(&mut *connection, &[row(1, "")], &[]).await;
    connection.replace(FIRST, &[], Box::pin(futures::stream::empty())).await.unwrap();
    assert_eq!(connection.others().await.unwrap(), [""; 0]);

    let wrong = database.plain("coracle:hunter2", &database.host()).connect().await;
    assert!(!format!("{:?}", wrong.as_ref().err()).contains("hunter2"));
    refused(wrong, "user and password");
}

async fn a_database_s_name_stays_text(mut database: Database) {
    database.name = "Ünï \"a\" `b` 'c'; --".into();
    let head = write(&mut *database.open().await, &[], &[]).await;
    assert_eq!(database.ask("SELECT commits FROM coracle_head"), head.commits.to_string());
}

async fn a_unix_socket_works(database: Database) {
    let (dir, port, name) = (database.server.dir.display(), database.server.port, &database.name);
    let endpoint = database.pick(
        format!("postgres://coracle:secret@/{name}?host={dir}&port={port}&connect_timeout=60&application_name=x"),
        format!("mysql://coracle:secret@unix({dir}/data/mysqld.sock)/{name}?timeout=60s&tls=preferred"),
    );
    let _local = endpoint.parse::<Address>().unwrap().connect().await.unwrap();
    assert!(database.connect().await.others().await.unwrap().contains(&"localhost".into()));
}

async fn tls_checks_both_ends(database: Database) {
    database.open().await;
    let account = "CREATE USER certified REQUIRE X509; GRANT ALL ON *.* TO certified";
    database.server.ask("", database.pick("CREATE ROLE certified LOGIN IN ROLE coracle", account));
    let own = tempfile::tempdir().unwrap();
    // As an editor on Windows saves them.
    let install = |from: &str, to: &str| {
        let pem = fs::read_to_string(database.server.dir.join(from)).unwrap();
        fs::write(own.path().join(to), format!("\u{feff}{}", pem.replace('\n', "\r\n"))).unwrap();
    };
    let file = |name| Some(own.path().join(name));
    let files = TlsFiles { ca: file("ca"), certificate: file("certificate"), key: file("key") };
    let address = database.endpoint("certified", &database.host(), "").with_tls(files.clone()).unwrap();

    refused(address.connect().await, "TLS files");
    install("certified.key", "ca");
    refused(address.connect().await, "holds no PEM certificate");
    install("other-ca.pem", "ca");
    install("certified.pem", "certificate");
    install("server.key", "key");
    refused(address.connect().await, "is not the key of");
    install("certified.key", "key");
    refused(address.connect().await, "--datastore-cafile");
    install("ca.pem", "ca");
    write(&mut *address.connect().await.unwrap(), &[row(1, vec![0; 100_000])], &[]).await;

    let only_ca = TlsFiles { ca: file("ca"), ..TlsFiles::default() };
    refused(database.endpoint("certified", &database.host(), "").with_tls(only_ca).unwrap().connect().await, "TLS");
    let by_name = |options| {
        database.endpoint("certified", &format!("localhost:{}", database.server.port), options).with_tls(files.clone())
    };
    refused(by_name("").unwrap().connect().await, "for another host");
    if database.engine == Engine::Postgres {
        by_name("sslmode=verify-ca").unwrap().connect().await.unwrap();
        install("other-ca.pem", "ca");
        refused(by_name("sslmode=require").unwrap().connect().await, "--datastore-cafile");
    }
}

async fn each_tls_mode_does_what_it_says(database: Database) {
    database.open().await;
    let account = "CREATE USER encrypted IDENTIFIED BY 'secret' REQUIRE SSL; GRANT ALL ON *.* TO encrypted";
    database.server.ask("", database.pick("CREATE ROLE encrypted LOGIN PASSWORD 'secret'", account));
    let connect = async |options| database.endpoint("encrypted:secret", &database.host(), options).connect().await;
    let postgres = ["", "sslmode=allow", "sslmode=require&channel_binding=require"];
    for options in database.pick(&postgres[..], &["tls=preferred", "tls=skip-verify"]) {
        assert_eq!(connect(options).await.err(), None, "{options}");
    }
    refused(connect(database.pick("sslmode=disable", "tls=false")).await, "TLS");
    refused(connect(database.pick("sslmode=verify-full", "tls=true")).await, "--datastore-cafile");
}
