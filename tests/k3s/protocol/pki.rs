//! Keys, certificates and whom to trust.

use std::net::Ipv4Addr;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use rcgen::{CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, PublicKeyData};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{
    ClientConfig, ConfigBuilder, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    WantsVerifier,
};

use crate::harness::Host;

/// What a supervisor finds in a server's data directory.
pub struct Cluster {
    pub address: Ipv4Addr,
    pub server_ca: Roots,
    pub client_ca: Roots,
    server_ca_key: String,
    client_ca_key: String,
    pub admin: Pair,
    pub apiserver: Pair,
}

/// In PEM.
pub struct Roots(pub String);

/// In PEM.
pub struct Pair {
    pub chain: String,
    pub key: String,
}

impl Cluster {
    pub fn of(server: &Host<'_>) -> Self {
        let read = |name: &str| server.read(&format!("/var/lib/coracle/server/tls/{name}"));
        let pair = |name: &str| Pair { chain: read(&format!("{name}.crt")), key: read(&format!("{name}.key")) };
        Self {
            address: server.address(),
            server_ca: Roots(read("server-ca.crt")),
            client_ca: Roots(read("client-ca.crt")),
            server_ca_key: read("server-ca.key"),
            client_ca_key: read("client-ca.key"),
            admin: pair("client-admin"),
            apiserver: pair("client-kube-apiserver"),
        }
    }

    /// The leaf, then its CA. With `names` it is a server's, and otherwise a client's.
    pub fn sign(&self, key: &impl PublicKeyData, user: &str, group: Option<&str>, names: &[&str]) -> String {
        let (ca, ca_key, usage) = match names {
            [] => (&self.client_ca, &self.client_ca_key, ExtendedKeyUsagePurpose::ClientAuth),
            _ => (&self.server_ca, &self.server_ca_key, ExtendedKeyUsagePurpose::ServerAuth),
        };
        let mut leaf = CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string()))).unwrap();
        leaf.distinguished_name = DistinguishedName::new();
        if let Some(group) = group {
            leaf.distinguished_name.push(DnType::OrganizationName, group);
        }
        leaf.distinguished_name.push(DnType::CommonName, user);
        leaf.extended_key_usages = vec![usage];
        let ca_der = CertificateDer::from_pem_slice(ca.0.as_bytes()).unwrap();
        leaf.not_before = x509_parser::parse_x509_certificate(&ca_der).unwrap().1.validity.not_before.to_datetime();
        leaf.not_after = time::OffsetDateTime::now_utc() + time::Duration::days(365);
        let issuer = Issuer::from_ca_cert_der(&ca_der, KeyPair::from_pem(ca_key).unwrap()).unwrap();
        leaf.signed_by(key, &issuer).unwrap().pem() + &ca.0
    }
}

/// P-256, as an `EC PRIVATE KEY`.
pub fn new_key() -> String {
    let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_ASN1_SIGNING).unwrap();
    let der = key.private_key().as_der().unwrap();
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("EC PRIVATE KEY", der.as_ref()), unix)
}

impl Pair {
    fn parts(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        let chain = CertificateDer::pem_slice_iter(self.chain.as_bytes()).map(Result::unwrap).collect();
        (chain, PrivateKeyDer::from_pem_slice(self.key.as_bytes()).unwrap())
    }
}

impl Roots {
    /// As a token has it.
    pub fn hash(&self) -> String {
        hex::encode(digest(&SHA256, self.0.as_bytes()))
    }

    fn store(&self) -> RootCertStore {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(CertificateDer::pem_slice_iter(self.0.as_bytes()).map(Result::unwrap));
        store
    }

    /// For a client that trusts these.
    pub fn trust(&self, own: Option<&Pair>) -> ClientConfig {
        let builder = client_builder().with_root_certificates(self.store());
        match own.map(Pair::parts) {
            Some((chain, key)) => builder.with_client_auth_cert(chain, key).expect("a key that fits its certificate"),
            None => builder.with_no_client_auth(),
        }
    }

    /// For a server that asks for a certificate from these, and does not require one.
    pub fn admit(&self, own: &Pair) -> ServerConfig {
        let verifier = WebPkiClientVerifier::builder_with_provider(self.store().into(), default_provider().into());
        let verifier = verifier.allow_unauthenticated().build().unwrap();
        let (chain, key) = own.parts();
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
        let builder = builder.unwrap().with_client_cert_verifier(verifier);
        builder.with_single_cert(chain, key).expect("a key that fits its certificate")
    }
}

fn client_builder() -> ConfigBuilder<ClientConfig, WantsVerifier> {
    ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions().unwrap()
}

/// For `/cacerts`, which the token's hash vouches for.
pub fn trust_anyone() -> ClientConfig {
    client_builder().dangerous().with_custom_certificate_verifier(Arc::new(Anyone)).with_no_client_auth()
}

#[derive(Debug)]
struct Anyone;

type Signed = Result<HandshakeSignatureValid, Error>;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ECDSA_NISTP256_SHA256]
    }
}
