//! Writes certificates field by field, including odd ones that no library will make.

use rcgen::{KeyPair, PublicKeyData, SigningKey};

pub const CN: &[u8] = &[0x55, 4, 3];
pub const O: &[u8] = &[0x55, 4, 10];
pub const UID: &[u8] = &[0x2b, 6, 1, 4, 1, 0x83, 0xc2, 0x53, 2];
pub const CLIENT_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 2];
pub const SERVER_AUTH: &[u8] = &[0x2b, 6, 1, 5, 5, 7, 3, 1];
pub const UTF8: u8 = 12;
pub const T61: u8 = 20;
pub const BMP: u8 = 30;

pub fn der(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = match u16::try_from(content.len()).unwrap().to_be_bytes() {
        [0, short @ ..128] => vec![short],
        [0, low] => vec![0x81, low],
        [high, low] => vec![0x82, high, low],
    };
    [&[tag], &length[..], content].concat()
}

fn sequence(fields: &[Vec<u8>]) -> Vec<u8> {
    der(0x30, &fields.concat())
}

pub fn attribute(oid: &[u8], tag: u8, value: &[u8]) -> Vec<u8> {
    sequence(&[der(6, oid), der(tag, value)])
}

/// Each element is the attributes of one RDN.
pub fn name(rdns: &[Vec<u8>]) -> Vec<u8> {
    sequence(&rdns.iter().map(|rdn| der(0x31, rdn)).collect::<Vec<_>>())
}

/// A critical extension under 2.5.29.
pub fn extension(number: u8, value: &[u8]) -> Vec<u8> {
    sequence(&[der(6, &[0x55, 29, number]), der(1, &[0xff]), der(4, value)])
}

pub fn usage(oid: &[u8]) -> Vec<u8> {
    extension(37, &sequence(&[der(6, oid)]))
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

pub fn now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}

pub struct Draft {
    subject: Vec<u8>,
    /// With none, the certificate is of version 1.
    extensions: Vec<Vec<u8>>,
    valid: std::ops::Range<i64>,
}

pub struct Issued {
    /// This certificate first, then its issuers short of the root.
    pub chain: Vec<Vec<u8>>,
    pub key: KeyPair,
    subject: Vec<u8>,
    is_root: bool,
}

impl Draft {
    pub fn named(rdns: &[Vec<u8>]) -> Self {
        Self { subject: name(rdns), extensions: vec![usage(CLIENT_AUTH)], valid: now() - 3600..now() + 3600 }
    }

    pub fn user(user: &str, groups: &[&str]) -> Self {
        let groups = groups.iter().map(|group| attribute(O, UTF8, group.as_bytes()));
        Self::named(&groups.chain([attribute(CN, UTF8, user.as_bytes())]).collect::<Vec<_>>())
    }

    pub fn ca(name: &str) -> Self {
        Self::user(name, &[]).only(&[extension(19, &sequence(&[der(1, &[0xff])]))])
    }

    pub fn only(self, extensions: &[Vec<u8>]) -> Self {
        Self { extensions: extensions.to_vec(), ..self }
    }

    pub fn and(mut self, extension: Vec<u8>) -> Self {
        self.extensions.push(extension);
        self
    }

    pub fn valid(self, valid: std::ops::Range<i64>) -> Self {
        Self { valid, ..self }
    }

    pub fn self_signed(self) -> Issued {
        let key = new_key();
        let chain = vec![self.sign(&key, &self.subject, &key)];
        Issued { chain, key, subject: self.subject, is_root: true }
    }

    pub fn signed_by(self, issuer: &Issued) -> Issued {
        let key = new_key();
        let mut chain = vec![self.sign(&key, &issuer.subject, &issuer.key)];
        chain.extend(issuer.chain.iter().filter(|_| !issuer.is_root).cloned());
        Issued { chain, key, subject: self.subject, is_root: false }
    }

    /// With ECDSA and SHA-256, and serial number 0 as k3s's CAs have.
    fn sign(&self, key: &KeyPair, issuer: &[u8], issuer_key: &KeyPair) -> Vec<u8> {
        let algorithm = sequence(&[der(6, &[0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 3, 2])]);
        let validity = sequence(&[timestamp(self.valid.start), timestamp(self.valid.end)]);
        let mut fields = vec![der(2, &[0]), algorithm.clone(), issuer.to_vec(), validity, self.subject.clone()];
        fields.push(key.subject_public_key_info());
        if !self.extensions.is_empty() {
            fields.insert(0, der(0xa0, &der(2, &[2])));
            fields.push(der(0xa3, &sequence(&self.extensions)));
        }
        let signed = sequence(&fields);
        let signature = [vec![0], issuer_key.sign(&signed).unwrap()].concat();
        sequence(&[signed, algorithm, der(3, &signature)])
    }
}

fn timestamp(unix: i64) -> Vec<u8> {
    let at = time::OffsetDateTime::from_unix_timestamp(unix).unwrap();
    let date = format!("{:04}{:02}{:02}", at.year(), u8::from(at.month()), at.day());
    der(24, format!("{date}{:02}{:02}{:02}Z", at.hour(), at.minute(), at.second()).as_bytes())
}

impl Issued {
    pub fn root_from_pem(certificate: &str, key: &str) -> Self {
        let der = pem::parse(certificate).unwrap().into_contents();
        let subject = x509_parser::parse_x509_certificate(&der).unwrap().1.subject().as_raw().to_vec();
        Self { chain: vec![der], key: KeyPair::from_pem(key).unwrap(), subject, is_root: true }
    }

    pub fn pem(&self) -> String {
        self.chain.iter().map(|der| pem::encode(&pem::Pem::new("CERTIFICATE", der.clone()))).collect()
    }
}
