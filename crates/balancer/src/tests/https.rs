//! The HTTPS probe against a real TLS server.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use http::Response;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::{PrivateKeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;
use tokio_rustls::TlsAcceptor;

use crate::{HttpsProbe, Probe};

struct Server {
    address: String,
    trust: ClientConfig,
    status: Arc<AtomicU16>,
    connections: Arc<Mutex<Vec<JoinHandle<()>>>>,
}

async fn server(name: &str) -> Server {
    let made = rcgen::generate_simple_self_signed([name.to_owned()]).unwrap();
    let key = PrivateKeyDer::try_from(made.signing_key.serialize_der()).unwrap();
    let (provider, mut roots) = (Arc::new(default_provider()), RootCertStore::empty());
    roots.add(made.cert.der().clone()).unwrap();
    let trust = ClientConfig::builder_with_provider(provider.clone()).with_safe_default_protocol_versions().unwrap();
    let tls = ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key).unwrap();
    let (acceptor, listener) = (TlsAcceptor::from(Arc::new(tls)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let server = Server {
        address: listener.local_addr().unwrap().to_string(),
        trust: trust.with_root_certificates(roots).with_no_client_auth(),
        status: Arc::new(200.into()),
        connections: Arc::default(),
    };
    let (status, connections) = (server.status.clone(), server.connections.clone());
    tokio::spawn(async move {
        while let Ok((tcp, _)) = listener.accept().await {
            let (handshake, status) = (acceptor.accept(tcp), status.clone());
            let service = service_fn(move |request: http::Request<_>| {
                let status = if request.uri() == "/readyz" { status.load(Relaxed) } else { 404 };
                std::future::ready(Response::builder().status(status).body("text".to_owned()))
            });
            connections.lock().push(tokio::spawn(async {
                let Ok(tls) = handshake.await else { return };
                let _ = hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(tls), service).await;
            }));
        }
    });
    server
}

#[tokio::test]
async fn only_the_servers_own_faults_count_and_one_connection_serves_all_checks() {
    let server = server("127.0.0.1").await;
    let probe = HttpsProbe::new(server.trust, None, "/readyz");
    for (status, healthy) in [(200, true), (401, true), (403, true), (404, false), (503, false), (200, true)] {
        server.status.store(status, Relaxed);
        match probe.check(&server.address).await {
            Ok(()) => assert!(healthy, "{status}"),
            Err(error) => assert!(!healthy && error.contains(&status.to_string()), "{error}"),
        }
    }
    assert_eq!(server.connections.lock().len(), 1);
    server.connections.lock()[0].abort();
    assert_eq!(probe.check(&server.address).await, Ok(()));
}

#[tokio::test]
async fn the_certificate_is_checked_for_the_given_name() {
    let server = server("kubernetes").await;
    let named = HttpsProbe::new(server.trust.clone(), ServerName::try_from("kubernetes").unwrap(), "/readyz");
    assert_eq!(named.check(&server.address).await, Ok(()));
    let error = HttpsProbe::new(server.trust, None, "/readyz").check(&server.address).await.unwrap_err();
    assert!(error.contains("not valid for name"), "{error}");
}
