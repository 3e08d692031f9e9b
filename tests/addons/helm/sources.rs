//! The test chart, and real places to get it from, on a sandbox's own network.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use base64::prelude::*;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};
use tempfile::TempDir;

use crate::harness::{Background, Host, PATIENCE, eventually, registry_program};

pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/addons/helm/chart");
pub const PASSWORD: &str = "s3cret,pass word";
/// For the user `reader`.
const HASHED: &str = "$2a$04$coraclecoraclecoracleuxICiVLgDQJePEkoyOGNwtOtfUHCue3G";

fn sh(directory: &Path, script: &str) -> Vec<u8> {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

/// The chart's archive, with `more` at the end of its Chart.yaml.
pub fn archive(more: &str) -> Vec<u8> {
    let scratch = TempDir::new().unwrap();
    std::fs::write(scratch.path().join("more"), more).unwrap();
    sh(scratch.path(), &format!("cp -r '{CHART}' app; cat more >>app/Chart.yaml; tar cz app"))
}

pub fn content() -> String {
    BASE64_STANDARD.encode(archive(""))
}

/// A chart repository with TLS and a password, which has versions 1.0.0 and 2.0.0. Its index names them by the
/// host's address.
pub struct Repository {
    pub port: u16,
    pub ca: String,
    is_up: Arc<AtomicBool>,
}

impl Repository {
    pub fn start(host: &Host, scratch: &Path, names: &[&str]) -> Self {
        let files = scratch.join("helm-repository");
        let listener = host.net().enter(|| TcpListener::bind("0.0.0.0:0").unwrap());
        let (port, is_up) = (listener.local_addr().unwrap().port(), Arc::new(AtomicBool::new(true)));
        let (chart, folder, address) = (CHART, files.display(), host.address());
        host.sh(&format!(
            "export HOME='{folder}'; helm package '{chart}' -d ~; helm package '{chart}' -d ~ --version 2.0.0
            helm repo index ~ --url https://{address}:{port}"
        ));
        let names = names.iter().map(ToString::to_string).chain([host.address().to_string()]);
        let identity = rcgen::generate_simple_self_signed(Vec::from_iter(names)).unwrap();
        let key = PrivateKeyDer::try_from(identity.signing_key.serialize_der()).unwrap();
        let tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
        let tls = tls.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let tls = Arc::new(tls.with_single_cert(vec![identity.cert.der().clone()], key).unwrap());
        let serves = is_up.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().filter(|_| serves.load(Ordering::Relaxed)) {
                let stream = StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream);
                let files = files.clone();
                std::thread::spawn(move || answer(stream, &files));
            }
        });
        Self { port, ca: identity.cert.pem(), is_up }
    }

    pub fn set_up(&self, is_up: bool) {
        self.is_up.store(is_up, Ordering::Relaxed);
    }
}

fn answer(mut stream: StreamOwned<ServerConnection, TcpStream>, files: &Path) -> Option<()> {
    let head: Vec<String> =
        BufReader::new(&mut stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let name = head.first()?.split(' ').nth(1)?.rsplit('/').next()?;
    let proof = format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("reader:{PASSWORD}")));
    let (status, body) = match std::fs::read(files.join(name)) {
        _ if !head.contains(&proof) => ("401 Unauthorized", Vec::new()),
        Ok(file) => ("200 OK", file),
        Err(_) => ("404 Not Found", Vec::new()),
    };
    let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len());
    stream.write_all(&[head.as_bytes(), &body].concat()).and_then(|()| stream.flush()).ok()
}

/// An OCI registry that wants the password and holds the chart as `charts/app`. It has TLS if it has a `ca`.
pub struct Registry {
    pub address: String,
    pub ca: String,
    _process: Background,
}

impl Registry {
    pub fn start(host: &Host, port: u16, has_tls: bool) -> Self {
        let (address, home) = (format!("{}:{port}", host.address()), format!("/run/helm-registry-{port}"));
        let identity = rcgen::generate_simple_self_signed([host.address().to_string()]).unwrap();
        let ca = if has_tls { identity.cert.pem() } else { String::new() };
        let tls = if has_tls { format!("tls: {{certificate: {home}/pem, key: {home}/pem}}") } else { String::new() };
        host.write(&format!("{home}/pem"), identity.cert.pem() + &identity.signing_key.serialize_pem());
        host.write(&format!("{home}/users"), format!("reader:{HASHED}\n"));
        host.write(
            &format!("{home}/config"),
            format!(
                "version: 0.1\nstorage: {{inmemory: {{}}}}\nhttp: {{addr: '{address}', {tls}}}\n\
                 auth: {{htpasswd: {{realm: test, path: {home}/users}}}}\n"
            ),
        );
        host.write(&format!("{home}/app-1.0.0.tgz"), archive(""));
        let process = host.spawn(&[registry_program().to_str().unwrap(), "serve", &format!("{home}/config")]);
        let way = if has_tls { "--ca-file pem" } else { "--plain-http" };
        let push = format!("helm push app-1.0.0.tgz oci://{address}/charts {way} --username reader --password");
        process.await_output("listening on");
        eventually("a push", PATIENCE, || host.try_sh(&format!("cd {home}; HOME={home} {push} '{PASSWORD}'")));
        Self { address, ca, _process: process }
    }
}
