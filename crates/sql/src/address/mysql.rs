//! `mysql://USER:PASSWORD@tcp(HOST:PORT)/DATABASE?OPTION=VALUE`, as Go's MySQL driver reads it: the last `/` and the
//! last `@` divide it, so a password stands as it is.

use std::time::Duration;

use super::*;

const PORT: u16 = 3306;
const FORM: &str = "a MySQL endpoint is mysql://USER:PASSWORD@tcp(HOST:PORT)/DATABASE or \
                    mysql://USER:PASSWORD@unix(PATH)/DATABASE; after the last /, write / as %2F and @ as %40";

/// They tune Go's driver, or what Coracle's own time limits and binary columns make moot.
const WITHOUT_EFFECT: &[&str] = &[
    "allowNativePasswords",
    "charset",
    "checkConnLiveness",
    "clientFoundRows",
    "collation",
    "columnsWithAlias",
    "interpolateParams",
    "loc",
    "multiStatements",
    "parseTime",
    "readTimeout",
    "rejectReadOnly",
    "timeTruncate",
    "writeTimeout",
];

pub(super) fn local_tcp() -> Host {
    Host::Tcp("127.0.0.1".into(), PORT)
}

pub(super) fn parse(text: &str) -> Result<Address, AddressError> {
    let mut options = MysqlOptions { bare: text.is_empty(), ..MysqlOptions::default() };
    let text = if options.bare { "root@unix(/var/run/mysqld/mysqld.sock)/" } else { text };
    let Some((front, rest)) = text.rsplit_once('/').filter(|(_, rest)| !rest.contains('@')) else {
        return refuse(FORM);
    };
    let (account, place) = front.rsplit_once('@').unwrap_or(("", front));
    let (user, password) = account.split_once(':').unwrap_or((account, ""));
    let (database, query) = rest.split_once('?').unwrap_or((rest, ""));

    let mut address = Address::new(Driver::Mysql(options.clone()));
    address.hosts = vec![host(place)?];
    address.user = filled(user.into());
    address.password = filled(password.into());
    address.database = decode(database)?;

    each_option(query, |name, value| {
        match (name, value.to_ascii_lowercase().as_str()) {
            ("tls", "true" | "1") => address.tls = Some(TlsMode::VerifyFull),
            ("tls", "false" | "0") => address.tls = Some(TlsMode::Disable),
            ("tls", "skip-verify") => address.tls = Some(TlsMode::Require),
            ("tls", "preferred") => address.tls = Some(TlsMode::Prefer),
            ("tls", _) => return refuse("tls must be true, false, skip-verify or preferred"),
            ("allowCleartextPasswords", "true" | "1") => options.cleartext_passwords = true,
            ("allowCleartextPasswords", "false" | "0") => options.cleartext_passwords = false,
            ("allowCleartextPasswords", _) => return refuse("allowCleartextPasswords must be true or false"),
            ("timeout", time) => match humantime::parse_duration(time) {
                Ok(Duration::ZERO) => {}
                Ok(time) if time <= Duration::from_secs(600) => address.connect_timeout = time,
                _ => return refuse("timeout must be a time such as 10s, at most 10m"),
            },
            ("maxAllowedPacket", bytes) => match bytes.parse() {
                Ok(bytes) => options.largest_packet = Some(bytes).filter(|&bytes| bytes > 0),
                Err(_) => return refuse("maxAllowedPacket must be a number of bytes"),
            },
            _ => return Ok(WITHOUT_EFFECT.contains(&name)),
        }
        Ok(true)
    })?;
    address.driver = Driver::Mysql(options);
    check_tls(&address)?;
    Ok(address)
}

fn host(place: &str) -> Result<Host, AddressError> {
    let parts = match place.split_once('(') {
        Some((network, rest)) => rest.strip_suffix(')').map(|inside| (network, inside)),
        None => Some((place, "")),
    };
    match parts {
        Some(("" | "tcp", "")) => Ok(local_tcp()),
        Some(("" | "tcp", inside)) if inside.parse::<std::net::Ipv6Addr>().is_ok() => tcp_host(inside, PORT),
        Some(("" | "tcp", inside)) => {
            let (name, port) = split_port(inside)?;
            tcp_host(if name.is_empty() { "127.0.0.1" } else { name }, port.unwrap_or(PORT))
        }
        Some(("unix", "")) => Ok(Host::Unix("/tmp/mysql.sock".into())),
        Some(("unix", path)) => Ok(Host::Unix(path.into())),
        _ => refuse(FORM),
    }
}

pub(super) fn check_tls(address: &Address) -> Result<(), AddressError> {
    match (address.hosts.as_slice(), address.tls_mode()) {
        ([Host::Unix(_)], TlsMode::Require | TlsMode::VerifyFull) => {
            refuse("MySQL is not reached with TLS on a unix socket; use tcp(HOST:PORT), or leave out the TLS settings")
        }
        _ => Ok(()),
    }
}
