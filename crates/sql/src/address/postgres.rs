//! `postgres://USER:PASSWORD@HOST:PORT,HOST:PORT/DATABASE?OPTION=VALUE`, as libpq reads it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio_postgres::config::ChannelBinding;

use super::*;

const PORT: u16 = 5432;
const SOCKET_DIRECTORY: &str = "/var/run/postgresql";

/// They tune other drivers, or what Coracle's own time limits and binary columns make moot.
const WITHOUT_EFFECT: &[&str] = &[
    "binary_parameters",
    "client_encoding",
    "default_query_exec_mode",
    "description_cache_capacity",
    "fallback_application_name",
    "keepalives",
    "keepalives_count",
    "keepalives_idle",
    "keepalives_interval",
    "statement_cache_capacity",
    "statement_cache_mode",
    "tcp_user_timeout",
    "timezone",
    "TimeZone",
];

pub(super) fn parse(text: &str) -> Result<Address, AddressError> {
    let text = if text.is_empty() { "postgres:postgres@localhost" } else { text };
    let (authority, rest) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
    if rest.contains(['@', '#']) {
        return refuse(
            "the datastore endpoint is ambiguous: in a password, a name or an option, write / as %2F, ? as %3F, @ as \
             %40 and # as %23",
        );
    }
    let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (account, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
    let (user, password) = account.split_once(':').unwrap_or((account, ""));

    let mut options = PostgresOptions::default();
    let mut address = Address::new(Driver::Postgres(options.clone()));
    address.user = filled(decode(user)?);
    address.password = filled(decode(password)?);
    address.database = decode(path.strip_prefix('/').unwrap_or(path))?;
    let (mut names, mut ports) = (Vec::new(), Vec::new());
    for host in hosts.split(',') {
        let (name, port) = split_port(host)?;
        names.push(decode(name)?);
        ports.push(port.unwrap_or(PORT));
    }

    each_option(query, |name, value| {
        match (name, value.as_str()) {
            ("host", _) => names = value.split(',').map(String::from).collect(),
            ("port", _) => ports = value.split(',').map(parse_port).collect::<Result<_, _>>()?,
            ("user", _) => address.user = filled(value),
            ("password", _) => address.password = filled(value),
            ("dbname" | "database", _) => address.database = value,
            ("sslmode", mode) => address.tls = Some(tls_mode(mode)?),
            ("sslrootcert", _) => address.files.ca = filled(value).map(PathBuf::from),
            ("sslcert", _) => address.files.certificate = filled(value).map(PathBuf::from),
            ("sslkey", _) => address.files.key = filled(value).map(PathBuf::from),
            ("application_name", _) => options.application_name = filled(value),
            ("search_path", _) => options.search_path = filled(value),
            ("options", _) => options.options = filled(value),
            ("channel_binding", "disable") => options.channel_binding = Some(ChannelBinding::Disable),
            ("channel_binding", "prefer") => options.channel_binding = Some(ChannelBinding::Prefer),
            ("channel_binding", "require") => options.channel_binding = Some(ChannelBinding::Require),
            ("channel_binding", _) => return refuse("channel_binding must be disable, prefer or require"),
            ("connect_timeout", seconds) => match seconds.parse() {
                Ok(0) => {}
                Ok(seconds @ 1..=600) => address.connect_timeout = Duration::from_secs(seconds),
                _ => return refuse("connect_timeout must be a number of seconds, at most 600"),
            },
            ("target_session_attrs", "any" | "read-write" | "primary") => {}
            ("target_session_attrs", _) => {
                return refuse("target_session_attrs must be read-write, primary or any: the datastore writes");
            }
            ("gssencmode", "disable" | "prefer") | ("sslsni", "1") | ("sslnegotiation", "postgres") => {}
            _ => return Ok(WITHOUT_EFFECT.contains(&name)),
        }
        Ok(true)
    })?;

    if names == [""] {
        names = vec![SOCKET_DIRECTORY.into(), "localhost".into()];
    }
    if ports.len() != 1 && ports.len() != names.len() {
        return refuse("the datastore endpoint must give one port, or one for each host");
    }
    for (name, &port) in names.iter().zip(ports.iter().cycle()) {
        address.hosts.push(match name.starts_with('/') {
            true => Host::Unix(Path::new(name).join(format!(".s.PGSQL.{port}"))),
            false => tcp_host(name, port)?,
        });
    }
    address.driver = Driver::Postgres(options);
    Ok(address)
}

fn tls_mode(name: &str) -> Result<TlsMode, AddressError> {
    Ok(match name {
        "disable" => TlsMode::Disable,
        "allow" => TlsMode::Allow,
        "prefer" => TlsMode::Prefer,
        "require" => TlsMode::Require,
        "verify-ca" => TlsMode::VerifyCa,
        "verify-full" => TlsMode::VerifyFull,
        _ => return refuse("sslmode must be disable, allow, prefer, require, verify-ca or verify-full"),
    })
}
