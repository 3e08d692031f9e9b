use rustls::HandshakeKind;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use super::rig::*;
use crate::check_certificate;
use crate::server::tls::connector;
use crate::table::{Certificate, Options, Protocol};

/// One with no session to resume.
fn newcomer(offers_http2: bool) -> TlsConnector {
    let mut config = rustls::ClientConfig::clone(connector(offers_http2).config());
    config.resumption = Default::default();
    TlsConnector::from(std::sync::Arc::new(config))
}

async fn greet(connector: &TlsConnector, name: &'static str) -> TlsStream<TcpStream> {
    connector.connect(name.try_into().unwrap(), TcpStream::connect(HTTPS).await.unwrap()).await.unwrap()
}

async fn shows(name: &'static str, certificate: &Certificate) -> bool {
    let tls = greet(&newcomer(false), name).await;
    tls.get_ref().1.peer_certificates().unwrap()[0]
        == CertificateDer::from_pem_slice(certificate.chain.as_bytes()).unwrap()
}

#[test]
fn the_certificate_goes_by_the_name_and_changes_under_open_connections() {
    within(async |rig| {
        let _pod = Pod::mirror(1).await;
        let [own, wildcard, renewed] = ["a.b.test", "*.b.test", "a.b.test"].map(certificate);
        rig.router.set_certificates([("a.b.test".into(), own.clone()), ("*.b.test".into(), wildcard.clone())].into());
        rig.serve(Protocol::Http1, &[1], Options { redirect_to_https: true, ..Options::default() }).await;
        assert!(shows("a.b.test", &own).await && shows("X.b.test", &wildcard).await);
        assert!(!shows("y.x.b.test", &wildcard).await && !shows("192.0.2.1", &own).await);

        let returning = newcomer(true);
        let tls = greet(&returning, "x.b.test").await;
        assert_eq!(tls.get_ref().1.alpn_protocol(), Some(&b"h2"[..]));
        let mut client = Client::over(tls, true).await;
        let (_, seen) = client.ask("GET", "https://y.b.test/", "").await;
        assert!(
            seen.contains(r#"x-forwarded-proto: "https""#) && seen.contains(r#"x-forwarded-port: "443""#),
            "{seen}"
        );
        assert_eq!(client.ask("GET", "https://a.b.test/", "").await.0, 421);
        assert_eq!(greet(&returning, "x.b.test").await.get_ref().1.handshake_kind(), Some(HandshakeKind::Resumed));
        let mut by_address = Client::over(greet(&newcomer(false), "192.0.2.1").await, false).await;
        assert_eq!(by_address.ask("GET", "https://a.b.test/", "").await.0, 200);

        rig.router.set_certificates([("a.b.test".into(), renewed.clone()), (String::new(), own.clone())].into());
        rig.serve(Protocol::Http1, &[1], Options::default()).await;
        assert!(shows("a.b.test", &renewed).await && shows("x.b.test", &own).await);
        assert_eq!(client.ask("GET", "https://x.b.test/", "").await.0, 200);
    });
}

#[test]
fn a_pair_is_checked_as_people_save_it_and_its_key_is_never_quoted() {
    let [good, other] = ["a.test", "b.test"].map(certificate);
    let saved = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n")).into();
    assert_eq!(check_certificate(&Certificate { chain: saved(&good.chain), key: saved(&good.key) }), Ok(()));
    let line = good.key.lines().nth(1).unwrap();
    for (chain, key, complaint) in [
        (&other.chain, &good.key, "is not the key of"),
        (&good.key, &good.key, "no certificate"),
        (&good.chain, &good.key.replace("END", "ENT").into(), "no unencrypted key"),
        (&good.key.replace("PRIVATE KEY", "CERTIFICATE").into(), &good.key, "not valid X.509"),
    ] {
        let pair = Certificate { chain: chain.clone(), key: key.clone() };
        let told = format!("{} {pair:?}", check_certificate(&pair).unwrap_err());
        assert!(told.contains(complaint) && !told.contains(line), "{told}");
    }
}
