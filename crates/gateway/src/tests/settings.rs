//! kube-apiserver's arguments and the PEM files.

use aws_lc_rs::encoding::AsDer;
use rustls::CipherSuite;
use rustls::version::{TLS12, TLS13};
use x509_parser::asn1_rs::{Any, FromDer};

use super::forge::{Draft, Issued};
use super::rig::{Pki, Rig};
use crate::Policy;
use crate::policy::Uid;

const USUAL: &[&str] = &[
    "client-ca-file=/tls/client-ca.crt",
    "requestheader-client-ca-file=/tls/request-header-ca.crt",
    "requestheader-allowed-names=system:auth-proxy",
    "requestheader-username-headers=X-Remote-User",
    "requestheader-group-headers=X-Remote-Group",
    "requestheader-uid-headers=X-Remote-Uid",
    "requestheader-extra-headers-prefix=X-Remote-Extra-",
];

pub fn policy(overrides: &[&str]) -> Result<Policy, Vec<String>> {
    Policy::from_apiserver_args(|flag| {
        let values = |args: &[&str]| -> Vec<String> {
            args.iter().filter_map(|arg| arg.strip_prefix(flag)?.strip_prefix('=')).map(String::from).collect()
        };
        Some(values(overrides)).filter(|given| !given.is_empty()).unwrap_or_else(|| values(USUAL))
    })
}

#[test]
fn overrides_that_can_be_followed_are() {
    let followed = policy(&[
        "client-ca-file=/a",
        "client-ca-file=/b",
        "requestheader-allowed-names=other,system:auth-proxy",
        "requestheader-extra-headers-prefix=About-,X-Remote-Extra-",
        "feature-gates=A=true,kube:AllowParsingUserUIDFromCertAuth=false",
        "http2-max-streams-per-connection=50",
    ])
    .unwrap();
    assert_eq!(followed.client_ca_file(), Some("/b".as_ref()));
    assert_eq!(followed.credential_id_header, "about-authentication.kubernetes.io%2fcredential-id");
    assert_eq!((followed.uid, followed.streams_per_connection), (Uid::Ignored, 50));
    assert_eq!(policy(&["requestheader-uid-headers="]).unwrap().uid, Uid::Unsendable);
    assert_eq!(policy(&["client-ca-file=", "requestheader-allowed-names="]).unwrap().client_ca_file(), None);
}

#[test]
fn the_others_are_refused_together_and_by_name() {
    let overrides = [
        "tls-sni-cert-key=a.crt,a.key",
        "disable-http2-serving=true",
        "requestheader-client-ca-file=",
        "requestheader-allowed-names=other",
        "requestheader-username-headers=",
        "requestheader-group-headers=Not A Name",
        "requestheader-extra-headers-prefix=",
        "requestheader-uid-headers=Connection",
        "tls-min-version=VersionTLS10",
        "tls-cipher-suites=TLS_RSA_WITH_AES_128_CBC_SHA",
        "goaway-chance=often",
    ];
    let refusals = policy(&overrides).unwrap_err();
    assert_eq!(refusals.len(), overrides.len(), "{refusals:#?}");
    for (flag, _) in overrides.iter().filter_map(|given| given.split_once('=')) {
        assert!(refusals.iter().any(|refusal| refusal.contains(&format!(" {flag}: "))), "{flag}");
    }
}

#[test]
fn a_serving_certificate_that_no_caller_would_see_is_refused() {
    let refusals = Policy::check_overrides(|flag| ["tls-cert-file", "client-ca-file"].contains(&flag));
    assert!(matches!(refusals.as_slice(), [only] if only.contains("tls-cert-file: ")), "{refusals:?}");
}

#[tokio::test]
async fn the_tls_version_and_suites_that_were_asked_for_are_spoken() {
    let rig = Rig::with(|config| config.policy = policy(&["tls-min-version=VersionTLS13"]).unwrap()).await;
    assert!(rig.handshake(None, "h2", &TLS12).await.is_err());
    assert!(rig.handshake(None, "h2", &TLS13).await.is_ok());

    let suites = "tls-cipher-suites=TLS_RSA_WITH_AES_128_CBC_SHA,TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305";
    let rig = Rig::with(|config| config.policy = policy(&[suites]).unwrap()).await;
    let suite = rig.handshake(None, "h2", &TLS12).await.unwrap().get_ref().1.negotiated_cipher_suite().unwrap();
    assert_eq!(suite.suite(), CipherSuite::TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256);
}

#[test]
fn keys_load_in_every_form_and_as_editors_save_them() {
    let pki = Pki::new();
    let as_pem = |label: &str, der: &[u8]| pem::encode(&pem::Pem::new(label, der));

    let p256 = &aws_lc_rs::signature::ECDSA_P256_SHA256_ASN1_SIGNING;
    let ec = aws_lc_rs::signature::EcdsaKeyPair::from_pkcs8(p256, pki.serving.key.serialized_der()).unwrap();
    let sec1: aws_lc_rs::encoding::EcPrivateKeyRfc5915Der = ec.private_key().as_der().unwrap();
    let sec1 = as_pem("EC PARAMETERS", b"\x06\x00") + &as_pem("EC PRIVATE KEY", sec1.as_ref());
    pki.with_serving_pair(&format!("\u{feff}{}", pki.serving.pem()), &format!("\u{feff}{sec1}")).unwrap();

    let rsa = rcgen::KeyPair::generate_for(&rcgen::PKCS_RSA_SHA256).unwrap();
    let certificate = rcgen::CertificateParams::default().self_signed(&rsa).unwrap().pem();
    // PKCS#8 wraps PKCS#1 as its third field.
    let fields = Any::from_der(rsa.serialized_der()).unwrap().1.data;
    let pkcs1 = Any::from_der((0..2).fold(fields, |rest, _| Any::from_der(rest).unwrap().0)).unwrap().1.data;
    pki.with_serving_pair(&certificate, &as_pem("RSA PRIVATE KEY", pkcs1)).unwrap();
}

#[test]
fn an_unusable_file_is_named() {
    let pki = Pki::new();
    let error = |chain: &str, key: &str| pki.with_serving_pair(chain, key).unwrap_err().to_string();
    let ca = Issued::root_from_pem(&pki.server_ca.pem(), &pki.server_ca.key.serialize_pem());
    let other_key = Draft::user("other", &[]).signed_by(&ca).key.serialize_pem();
    assert!(error(&pki.serving.pem(), &other_key).contains("serving key: it does not belong to its certificate"));
    assert!(error(&pki.serving.pem(), &other_key[..60]).contains("serving key: it is not valid PEM"));
    assert!(error("", &other_key).contains("serving certificate: it holds no PEM certificate"));
}
