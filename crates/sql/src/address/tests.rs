use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

fn parse(text: &str) -> Address {
    text.parse().unwrap_or_else(|error| panic!("{text}: {error}"))
}

fn ca() -> TlsFiles {
    TlsFiles { ca: Some("/flag/ca.pem".into()), ..TlsFiles::default() }
}

#[test]
fn k3s_s_forms_are_read() {
    for (given, shown, password) in [
        ("postgres://", "postgres://postgres@localhost:5432/kubernetes", Some("postgres")),
        ("postgresql://u@db", "postgres://u@db:5432/kubernetes", None),
        (" postgres://u:p%40%2F+@db:1/a%20b\r\n", "postgres://u@db:1/a b", Some("p@/+")),
        ("postgres://u:p@:w@[::1]:2,b/", "postgres://u@[::1]:2,b:5432/kubernetes", Some("p@:w")),
        (
            "postgres:///k?host=/run/pg&port=7&user=u&password=a%26",
            "postgres://u@unix(/run/pg/.s.PGSQL.7)/k",
            Some("a&"),
        ),
        ("postgres://%2Frun/k", "postgres://unix(/run/.s.PGSQL.5432)/k", None),
        ("postgres://h?binary_parameters=yes&target_session_attrs=read-write", "postgres://h:5432/kubernetes", None),
        ("mysql://", "mysql://root@unix(/var/run/mysqld/mysqld.sock)/kubernetes", None),
        ("mysql://u:p@/:?%41@tcp(db)/k", "mysql://u@tcp(db:3306)/k", Some("p@/:?%41")),
        ("mysql://u@tcp([::1]:9)/?parseTime=true&timeout=1m30s", "mysql://u@tcp([::1]:9)/kubernetes", None),
        ("mysql://u:p@unix(/run/my.sock)/a%2Fb", "mysql://u@unix(/run/my.sock)/a/b", Some("p")),
        ("mysql://u:p@/k", "mysql://u@tcp(127.0.0.1:3306)/k", Some("p")),
    ] {
        let address = parse(given);
        assert_eq!((address.to_string().as_str(), address.password.as_deref()), (shown, password), "{given}");
    }
}

#[test]
fn a_mistake_is_refused_with_its_fix() {
    let long = format!("postgres://h/{}", "x".repeat(64));
    for (given, fix) in [
        ("oracle://h", "postgres:// or mysql://"),
        ("postgres://u:p/w@h/k", "%2F"),
        ("postgres://u:100%@h/k", "%25"),
        ("postgres://h:0/k", "1 to 65535"),
        ("postgres://h/k?sslmode=on", "verify-full"),
        ("postgres://h/k?sslcrl=x", "sslcrl"),
        ("postgres://h/k?gssencmode=require", "gssencmode"),
        ("postgres://h/k?target_session_attrs=standby", "read-write"),
        ("postgres:///k?host=a,b,c&port=1,2", "one for each host"),
        (&long, "too long"),
        ("mysql://u:p@h:3306/k", "tcp(HOST:PORT)"),
        ("mysql://u:p@tcp(h)", "tcp(HOST:PORT)"),
        ("mysql://u@tcp(h)/k?tls=custom", "skip-verify"),
        ("mysql://u@tcp(h)/k?allowAllFiles=true", "allowAllFiles"),
        ("mysql://u@unix(/s)/k?tls=true", "unix socket"),
    ] {
        let error = given.parse::<Address>().unwrap_err().to_string();
        assert!(error.contains(fix), "{given}: {error}");
    }
}

#[test]
fn tls_files_imply_full_verification() {
    for (given, without, with) in [
        ("postgres://h", TlsMode::Prefer, TlsMode::VerifyFull),
        ("postgres://h?sslrootcert=/own.pem", TlsMode::VerifyFull, TlsMode::VerifyFull),
        ("postgres://h?sslmode=verify-ca", TlsMode::VerifyCa, TlsMode::VerifyCa),
        ("mysql://tcp(h)/", TlsMode::Disable, TlsMode::VerifyFull),
        ("mysql://tcp(h)/?tls=preferred", TlsMode::Prefer, TlsMode::VerifyFull),
    ] {
        assert_eq!(parse(given).with_tls(TlsFiles::default()).unwrap().tls_mode(), without, "{given}");
        assert_eq!(parse(given).with_tls(ca()).unwrap().tls_mode(), with, "{given}");
    }
    assert_eq!(parse("postgres://h?sslrootcert=/own.pem").with_tls(ca()).unwrap().files.ca, Some("/own.pem".into()));
    assert_eq!(parse("mysql://").with_tls(ca()).unwrap().to_string(), "mysql://root@tcp(127.0.0.1:3306)/kubernetes");
    let half = parse("postgres://h?sslcert=/c.pem").with_tls(ca());
    assert!(half.unwrap_err().to_string().contains("--datastore-keyfile"));
}

fn config() -> Config {
    Config { cases: 2000, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(config())]

    /// The password is never escaped, and the rest is often wrong.
    #[test]
    fn no_part_of_a_password_is_ever_shown(
        password in r"(QQ|QQ=|[@/:?#&=%(),\[\] ]){0,6}QQ",
        form in prop::sample::select(vec![
            "postgres://u:*@h/k", "postgres://u:*@h:x", "postgres://u:*@", "postgres://u:*@h?nope=1", "postgre://u:*@h",
            "postgres:/u:*@h", "postgres://h/k?password=*", "postgres://h/k?password=*&sslmode=no",
            "mysql://u:*@tcp(h)/k", "mysql://u:*@tcp(h)", "mysql://u:*@h/k", "mysql://u:*@unix(/s)", "mysql://u:*@",
            "mysql://u:*@tcp(h/k", "mysql://u:*@tcp(h)/k?nope=1", "mysql://u:*",
        ]),
    ) {
        // With no @ to end it, a password that has one cannot be told from a password and a place.
        prop_assume!(form != "mysql://u:*" || !password.contains('@'));
        let shown = match form.replace('*', &password).parse::<Address>() {
            Ok(address) => format!("{address} {address:?}"),
            Err(error) => format!("{error} {error:?}"),
        };
        prop_assert!(!shown.contains("QQ"), "{shown}");
    }

    #[test]
    fn any_password_can_be_written(password in r"[ -~é]{1,12}") {
        let encoded = percent_encoding::utf8_percent_encode(&password, percent_encoding::NON_ALPHANUMERIC);
        prop_assert_eq!(parse(&format!("postgres://u:{encoded}@h")).password, Some(password.clone()));
        prop_assert_eq!(parse(&format!("mysql://u:{password}@tcp(h)/")).password, Some(password));
    }

    #[test]
    fn nothing_panics(text in r"(postgres|mysql)://(tcp|unix|host=|port=|é|[@/:?&=%(),\[\]0a]){0,12}") {
        if let Ok(address) = text.parse::<Address>() {
            prop_assert!(!address.hosts.is_empty() && !address.database.is_empty());
        }
    }
}
