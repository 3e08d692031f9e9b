//! Certificate authorities.

use std::path::Path;

use coracle_host::fs;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyUsagePurpose};
use time::{Duration, OffsetDateTime};

use crate::{Certificate, Chain, Error, Key, Lifetime, Pair, PublicKey, Subject};

const LIFETIME: Duration = Duration::days(3650);
/// Leaves copy their start from the CA, so this is how far behind a new node's clock may be.
const BACKDATE: Duration = Duration::hours(1);

pub struct Authority {
    /// The file's exact bytes: tokens hold their hash.
    bundle: Vec<u8>,
    chain: Chain,
    key: Key,
}

pub(crate) fn random_serial() -> rcgen::SerialNumber {
    let mut serial = crate::random_bytes::<16>();
    serial[0] = serial[0] & 0x7f | 0x40;
    rcgen::SerialNumber::from_slice(&serial)
}

impl Authority {
    /// Self-signed, named `PREFIX-ca@UNIXTIME`.
    pub fn create(prefix: &str, key: Key, now: OffsetDateTime) -> Result<Self, Error> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, format!("{prefix}-ca@{}", now.unix_timestamp()));
        (params.not_before, params.not_after) = (now - BACKDATE, now + LIFETIME);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages =
            vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment, KeyUsagePurpose::KeyCertSign];
        let bundle = crate::encode_pem("CERTIFICATE", params.self_signed(&key.pair)?.der()).into_bytes();
        Self::new(bundle, key)
    }

    pub fn new(bundle: Vec<u8>, key: Key) -> Result<Self, Error> {
        let chain = Chain::parse(&bundle)?;
        if chain.first().key != key.public() {
            return Err(Error::malformed("its first certificate does not belong to the key beside it"));
        }
        Ok(Self { bundle, chain, key })
    }

    pub fn load(pair: &Pair) -> Result<Self, Error> {
        Self::from_files(fs::read(&pair.certificate)?, &pair.certificate, &fs::read(&pair.key)?, &pair.key)
    }

    pub(crate) fn from_files(bundle: Vec<u8>, bundle_path: &Path, key: &[u8], key_path: &Path) -> Result<Self, Error> {
        let key = Key::parse(key).map_err(|error| error.in_file(key_path))?;
        Self::new(bundle, key).map_err(|error| error.in_file(bundle_path))
    }

    pub fn bundle(&self) -> &[u8] {
        &self.bundle
    }

    /// The certificate that signs.
    pub fn certificate(&self) -> &Certificate {
        self.chain.first()
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    /// A leaf for `key`, followed by the bundle.
    pub fn sign(
        &self,
        subject: &Subject,
        key: &PublicKey,
        lifetime: Lifetime,
        now: OffsetDateTime,
    ) -> Result<String, Error> {
        let mut params = subject.params()?;
        (params.not_before, params.not_after) = (self.certificate().not_before, lifetime.end(now));
        params.serial_number = Some(random_serial());
        params.use_authority_key_identifier_extension = true;
        let issuer = Issuer::from_ca_cert_der(&self.certificate().der, &self.key.pair)?;
        let leaf = params.signed_by(&rcgen::SubjectPublicKeyInfo::from_der(&key.0)?, &issuer)?;
        Ok(crate::encode_pem("CERTIFICATE", leaf.der()) + &self.chain.pem_to_present())
    }
}
