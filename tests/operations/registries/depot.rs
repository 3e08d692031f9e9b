//! Real registries with images that say where they came from, and a token service for them.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use base64::prelude::*;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::harness::{Background, Host, busybox_program, registry_program};

pub const PASSWORD: &str = " pass \"word\" #1";

/// One certificate serves as every registry's, the client's and the token signer's.
pub struct Depots<'a> {
    host: &'a Host<'a>,
    home: PathBuf,
    token_port: u16,
    /// For each request for a token: the registry, and whether a password came with it.
    pub asked: Arc<Mutex<Vec<(String, bool)>>>,
}

impl<'a> Depots<'a> {
    pub fn new(host: &'a Host<'a>, home: PathBuf) -> Self {
        let signing_key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let cert =
            rcgen::CertificateParams::new([host.address().to_string()]).unwrap().self_signed(&signing_key).unwrap();
        let identity = rcgen::CertifiedKey { cert, signing_key };
        std::fs::create_dir_all(&home).unwrap();
        std::fs::write(home.join("crt"), identity.cert.pem()).unwrap();
        std::fs::write(home.join("key"), identity.signing_key.serialize_pem()).unwrap();
        let listener = host.net().enter(|| TcpListener::bind("0.0.0.0:0").unwrap());
        let (token_port, asked) = (listener.local_addr().unwrap().port(), Arc::default());
        let log = Arc::clone(&asked);
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = grant(stream, &identity, &log)));
        Self { host, home, token_port, asked }
    }

    /// `secure` ones have TLS and tokens. The one named `mirror` wants a client certificate and the password too.
    pub fn start(&self, name: &str, port: u16, secure: bool, repositories: &[&str]) -> Background {
        let (root, address, file) = (self.home.join(name), self.host.address(), |name: &str| self.home.join(name));
        for repository in repositories {
            store(&root.join("docker/registry/v2"), repository, &format!("{name} {repository}"));
        }
        let mut config = json!({
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": root}},
            "http": {"addr": format!("{address}:{port}")},
        });
        if secure {
            let realm = format!("http://{address}:{}/token", self.token_port);
            config["auth"]["token"] =
                json!({"realm": realm, "service": name, "issuer": "test", "rootcertbundle": file("crt")});
            config["http"]["tls"] = json!({"certificate": file("crt"), "key": file("key")});
        }
        if name == "mirror" {
            config["http"]["tls"]["clientcas"] = json!([file("crt")]);
        }
        std::fs::write(root.join("config"), config.to_string()).unwrap();
        let process =
            self.host.spawn(&[registry_program().to_str().unwrap(), "serve", root.join("config").to_str().unwrap()]);
        process.await_output("listening on");
        process
    }
}

fn grant(
    mut stream: TcpStream,
    identity: &rcgen::CertifiedKey<rcgen::KeyPair>,
    log: &Mutex<Vec<(String, bool)>>,
) -> Option<()> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    // containerd tries OAuth's POST first, and then a GET.
    let Some(query) = head.first()?.strip_prefix("GET /token?") else {
        stream.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").ok()?;
        return std::io::copy(&mut stream, &mut std::io::sink()).ok().map(drop);
    };
    let query = query.split(' ').next()?.replace("%3A", ":").replace("%2F", "/");
    let values = |key: &'static str| query.split('&').filter_map(move |pair| pair.strip_prefix(key));
    let service = values("service=").next()?;
    let proof = format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("007:{PASSWORD}")));
    log.lock().push((service.to_owned(), head.iter().any(|line| line.starts_with("Authorization"))));
    let scopes = values("scope=repository:").filter(|_| service != "mirror" || head.contains(&proof));
    let access =
        scopes.map(|scope| json!({"type": "repository", "name": scope.split(':').next(), "actions": ["pull"]}));
    let encode = |value: Value| BASE64_URL_SAFE_NO_PAD.encode(value.to_string());
    let header = encode(json!({"alg": "ES256", "x5c": [BASE64_STANDARD.encode(identity.cert.der())]}));
    let claims = encode(json!({"iss": "test", "aud": service, "exp": 1u64 << 33, "access": Vec::from_iter(access)}));
    let key =
        EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, &identity.signing_key.serialize_der()).unwrap();
    let signature = key.sign(&aws_lc_rs::rand::SystemRandom::new(), format!("{header}.{claims}").as_bytes()).unwrap();
    let body = json!({"token": format!("{header}.{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(signature))}).to_string();
    write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{body}", body.len()).ok()
}

/// An image with the tag 1 that prints `word`, laid out as the registry stores it.
fn store(root: &Path, repository: &str, word: &str) {
    let write = |path: String, content: &[u8]| {
        std::fs::create_dir_all(root.join(&path).parent().unwrap()).unwrap();
        std::fs::write(root.join(path), content).unwrap();
    };
    let blob = |kind: &str, links: &str, content: &[u8]| {
        let sum = hex::encode(digest(&SHA256, content));
        write(format!("blobs/sha256/{}/{sum}/data", &sum[..2]), content);
        write(format!("repositories/{repository}/{links}/sha256/{sum}/link"), format!("sha256:{sum}").as_bytes());
        json!({"mediaType": format!("application/vnd.oci.image.{kind}"), "digest": format!("sha256:{sum}"), "size": content.len()})
    };
    let mut layer = tar::Builder::new(Vec::new());
    layer.append_path_with_name(busybox_program(), "busybox").unwrap();
    let mut header = tar::Header::new_gnu();
    header.set_size(word.len() as u64);
    header.set_mode(0o644);
    layer.append_data(&mut header, "word", word.as_bytes()).unwrap();
    let layer = blob("layer.v1.tar", "_layers", &layer.into_inner().unwrap());
    let config = json!({
        "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" },
        "os": "linux",
        "config": {"Cmd": ["/busybox", "cat", "/word"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    });
    let config = blob("config.v1+json", "_layers", config.to_string().as_bytes());
    let manifest = json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.manifest.v1+json", "config": config, "layers": [layer]});
    let manifest = blob("manifest.v1+json", "_manifests/revisions", manifest.to_string().as_bytes());
    write(
        format!("repositories/{repository}/_manifests/tags/1/current/link"),
        manifest["digest"].as_str().unwrap().as_bytes(),
    );
}
