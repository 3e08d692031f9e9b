//! The command line of `coracle store serve`.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use coracle_store::{Endpoint, MutualTls, TlsFiles};

#[derive(clap::Args)]
pub struct Serve {
    /// The database, as sqlite://PATH, postgres://… or mysql://…; created if it does not exist. To keep a password off
    /// the command line, set CORACLE_DATASTORE_ENDPOINT or K3S_DATASTORE_ENDPOINT
    #[arg(long, value_name = "URL", alias = "datastore-endpoint")]
    endpoint: Option<String>, // Parsed later: clap would print a refused one, password included.
    /// CA of the database
    #[arg(long, value_name = "FILE")]
    datastore_cafile: Option<PathBuf>,
    /// Client certificate for the database
    #[arg(long, value_name = "FILE")]
    datastore_certfile: Option<PathBuf>,
    /// Key of that certificate
    #[arg(long, value_name = "FILE")]
    datastore_keyfile: Option<PathBuf>,
    /// Where to listen: unix://PATH or IP:PORT; may be repeated
    #[arg(long, value_name = "ADDR", value_parser = parse_address, required = true)]
    pub listen: Vec<Address>,
    /// Certificate of every TCP listener; read again when it changes, as are the next two
    #[arg(long, value_name = "FILE", requires_all = ["key_file", "trusted_ca_file"])]
    cert_file: Option<PathBuf>,
    /// Key of that certificate
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    key_file: Option<PathBuf>,
    /// CA of the clients; each one that it has signed can read and change everything
    #[arg(long, value_name = "FILE", requires = "cert_file")]
    trusted_ca_file: Option<PathBuf>,
    /// Listen beyond loopback without TLS, so that anyone who can connect can read and change everything
    #[arg(long, conflicts_with = "cert_file")]
    insecure_no_tls: bool,
    /// URLs that the member list names, separated by commas [default: the one by which each client came]
    #[arg(long, value_name = "URLS", value_delimiter = ',', value_parser = parse_client_url)]
    pub advertise_client_urls: Vec<String>,
    /// Where to serve /metrics and /health, in plain HTTP
    #[arg(long, value_name = "IP:PORT", value_parser = parse_tcp)]
    pub metrics_listen: Option<SocketAddr>,
    /// How often a quiet watch hears of the current revision
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_interval)]
    pub watch_progress_notify_interval: Duration,
    /// Log in more detail
    #[arg(long)]
    pub debug: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

impl Serve {
    /// Each setting comes from its flag, or else from the variables that `coracle server` reads.
    pub fn endpoint(&self, variable: impl Fn(&str) -> Option<OsString>) -> anyhow::Result<Endpoint> {
        let setting = |name: &str| {
            let set = |prefix| variable(&format!("{prefix}_DATASTORE_{name}")).filter(|value| !value.is_empty());
            set("CORACLE").or_else(|| set("K3S"))
        };
        let given = self.endpoint.clone().map(OsString::from).or_else(|| setting("ENDPOINT"));
        let given = given.context("name the database with --endpoint or CORACLE_DATASTORE_ENDPOINT")?;
        let endpoint: Endpoint = given.to_str().context("the datastore endpoint is not UTF-8")?.parse()?;
        let flags = [&self.datastore_cafile, &self.datastore_certfile, &self.datastore_keyfile];
        if !endpoint.is_shared() {
            ensure!(
                flags.iter().all(|flag| flag.is_none()),
                "SQLite has no TLS; leave out --datastore-cafile, --datastore-certfile and --datastore-keyfile"
            );
            return Ok(endpoint);
        }
        let file = |flag: &Option<PathBuf>, name| flag.clone().or_else(|| setting(name).map(PathBuf::from));
        let [ca, certificate, key] = flags;
        Ok(endpoint.with_tls(TlsFiles {
            ca: file(ca, "CAFILE"),
            certificate: file(certificate, "CERTFILE"),
            key: file(key, "KEYFILE"),
        })?)
    }

    pub fn tls(&self) -> anyhow::Result<Option<MutualTls>> {
        let mut tcp = self.listen.iter().filter_map(|address| match address {
            Address::Tcp(address) => Some(address),
            Address::Unix(_) => None,
        });
        if let (Some(certificate), Some(key), Some(trusted)) = (&self.cert_file, &self.key_file, &self.trusted_ca_file)
        {
            ensure!(tcp.next().is_some(), "--cert-file is for TCP listeners; add --listen IP:PORT, or leave it out");
            return Ok(Some(MutualTls::load(certificate, key, trusted)?));
        }
        match tcp.find(|address| !address.ip().is_loopback()) {
            Some(open) if !self.insecure_no_tls => bail!(
                "with no TLS, anyone who can reach {open} could read and change all of the data; add --cert-file, \
                 --key-file and --trusted-ca-file, listen on loopback, or accept that with --insecure-no-tls"
            ),
            _ => Ok(None),
        }
    }
}

fn parse_address(given: &str) -> anyhow::Result<Address> {
    let Some(path) = given.strip_prefix("unix://") else { return parse_tcp(given).map(Address::Tcp) };
    ensure!(!path.is_empty(), "name the socket, as in unix:///run/coracle/store.sock");
    Ok(Address::Unix(path.into()))
}

fn parse_tcp(given: &str) -> anyhow::Result<SocketAddr> {
    let numeric = given.strip_prefix("localhost:").map_or(given.to_owned(), |port| format!("127.0.0.1:{port}"));
    numeric.parse().ok().context("give an IP address and a port, as in 127.0.0.1:2379, 0.0.0.0:2379 or [::]:2379")
}

fn parse_client_url(given: &str) -> anyhow::Result<String> {
    let usable = |url: http::Uri| {
        let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
        let wildcard = host.is_empty() || host.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_unspecified());
        matches!(url.scheme_str(), Some("http" | "https")) && url.port_u16().is_some_and(|port| port > 0) && !wildcard
    };
    let given = given.trim();
    ensure!(given.parse().is_ok_and(usable), "give URLs that clients can reach, as in https://store-1.example:2379");
    Ok(given.to_owned())
}

fn parse_interval(given: &str) -> anyhow::Result<Duration> {
    let interval = humantime::parse_duration(given)?;
    ensure!((Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&interval), "use 100ms to 1h");
    Ok(interval)
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Line {
        #[command(flatten)]
        serve: Serve,
    }

    fn parse(line: &str) -> Result<Serve, clap::Error> {
        Line::try_parse_from(["serve"].into_iter().chain(line.split(' '))).map(|line| line.serve)
    }

    #[test]
    fn only_sockets_and_loopback_go_without_tls_unasked() {
        assert_eq!(parse_address("unix:///run/a b/s.sock").unwrap(), Address::Unix("/run/a b/s.sock".into()));
        assert_eq!(parse_address("localhost:2379").unwrap(), parse_address("127.0.0.1:2379").unwrap());
        assert!(parse("--listen [::1]:2379 --listen unix:///s").unwrap().tls().is_ok());
        for public in ["0.0.0.0:2379", "[::]:2379", "192.0.2.1:2379"] {
            let line = format!("--listen 127.0.0.1:2379 --listen {public}");
            assert!(parse(&line).unwrap().tls().err().unwrap().to_string().contains("--insecure-no-tls"), "{public}");
            assert!(parse(&format!("{line} --insecure-no-tls")).unwrap().tls().is_ok());
        }
    }

    #[test]
    fn tls_is_mutual_or_refused() {
        for part in ["--cert-file c --key-file k", "--trusted-ca-file t", "--key-file k --trusted-ca-file t"] {
            assert!(parse(&format!("--listen 127.0.0.1:2379 {part}")).is_err(), "{part}");
        }
        let unused = parse("--listen unix:///s --cert-file c --key-file k --trusted-ca-file t").unwrap();
        assert!(unused.tls().err().unwrap().to_string().contains("TCP listeners"));
    }

    #[test]
    fn the_flag_beats_our_variable_which_beats_k3ss() {
        let chosen = |line: &str, ours: &str| {
            let variable = |name: &str| match name {
                "CORACLE_DATASTORE_ENDPOINT" => Some(ours.into()),
                "K3S_DATASTORE_ENDPOINT" => Some("sqlite:///k3s".into()),
                _ => Some("/for/another/database".into()),
            };
            parse(line).unwrap().endpoint(variable).unwrap().to_string()
        };
        assert_eq!(chosen("--listen unix:///s --endpoint sqlite:///flag", "sqlite:///ours"), "sqlite:///flag");
        assert_eq!(chosen("--listen unix:///s", "sqlite:///ours"), "sqlite:///ours");
        assert_eq!(chosen("--listen unix:///s", ""), "sqlite:///k3s");
        assert!(parse("--listen unix:///s").unwrap().endpoint(|_| None).is_err());
        assert!(
            parse("--listen unix:///s --endpoint sqlite:///a --datastore-cafile c")
                .unwrap()
                .endpoint(|_| None)
                .is_err()
        );
    }

    #[test]
    fn only_urls_that_a_client_could_dial_are_advertised() {
        assert!(parse_client_url("https://[fd00::1]:2379").is_ok());
        for bad in ["https://0.0.0.0:2379", "http://[::]:2379", "a.example:2379", "https://a.example", ""] {
            assert!(parse_client_url(bad).is_err(), "{bad}");
        }
    }
}
