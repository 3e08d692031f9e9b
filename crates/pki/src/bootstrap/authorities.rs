//! Replaces the authorities and the service-account keys in bootstrap data.

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use time::OffsetDateTime;

use super::{Bootstrap, FORMER_HASHES, NOTE_SECRET, SERVICE_KEY, key_name};
use crate::revocation::Revocations;
use crate::server::Ca;
use crate::{Authority, CaHash, Certificate, Chain, Error, Key, PublicKey, Usage, sha256_hex};

const REVOKED: &str = "CoracleRevoked";

/// What a rotation may do.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    /// Holders of old certificates and tokens may be cut off.
    pub force: bool,
    /// Members of etcd restart one at a time, so even by force the old and the new must trust each other.
    pub has_etcd: bool,
}

fn public_keys(pem: &[u8]) -> Result<Vec<PublicKey>, Error> {
    let public = |der: Result<PrivateKeyDer<'_>, _>| {
        let pair = rcgen::KeyPair::try_from(&der.ok()?).ok()?;
        Some(PublicKey(rcgen::PublicKeyData::subject_public_key_info(&pair)))
    };
    let keys: Option<Vec<_>> = PrivateKeyDer::pem_slice_iter(pem).map(public).collect();
    keys.filter(|keys| !keys.is_empty()).ok_or_else(|| Error::malformed("service.key must hold PEM private keys"))
}

fn without_bom(content: &[u8]) -> &[u8] {
    content.strip_prefix(b"\xef\xbb\xbf").unwrap_or(content)
}

impl Bootstrap {
    fn authority(&self, ca: Ca) -> Result<Authority, Error> {
        let part =
            |name: &str| self.get(name).map(without_bom).ok_or_else(|| Error::malformed("it or its key is missing"));
        let load = || Authority::new(part(ca.bootstrap_name())?.to_vec(), Key::parse(part(&key_name(ca))?)?);
        load().map_err(|error| Error::malformed(format!("{}.crt: {error}", ca.stem())))
    }

    fn service_keys(&self) -> &[u8] {
        without_bom(self.get(SERVICE_KEY).unwrap_or_default())
    }

    fn set_if_changed(&mut self, name: &str, content: &[u8]) {
        if self.get(name) != Some(content) {
            self.set(name, content.to_vec());
        }
    }

    /// Only what a rotation replaces.
    pub fn authorities(&self) -> Self {
        let is_rotated = |name: &str| {
            name == SERVICE_KEY || Ca::ALL.into_iter().any(|ca| name == ca.bootstrap_name() || name == key_name(ca))
        };
        Self(self.0.iter().filter(|(name, _)| is_rotated(name)).map(|(name, it)| (name.clone(), it.clone())).collect())
    }

    /// Changes with every rotation.
    pub fn authorities_digest(&self) -> String {
        sha256_hex(&self.authorities().0.into_values().flat_map(|entry| entry.content).collect::<Vec<_>>())
    }

    /// New authorities and a new service-account key: `bridged` to these, or with no tie to them.
    pub fn successors(&self, bridged: bool, now: OffsetDateTime) -> Result<Self, Error> {
        let mut next = Self::default();
        for ca in Ca::ALL {
            let old = self.authority(ca)?;
            // The name holds the time, and has to differ from the predecessor's.
            let name = format!("{}-{}", ca.prefix(), crate::random_hex::<2>());
            let new = Authority::create(&name, Key::generate()?, now)?;
            let bundle = if bridged { new.bundle_bridged_from(&old, now) } else { Ok(new.bundle().to_vec()) };
            next.set(ca.bootstrap_name(), bundle.map_err(|error| Error::malformed(format!("{}: {error}", ca.stem())))?);
            next.set(&key_name(ca), new.key().pem().into());
        }
        let kept: &[u8] = if bridged { self.service_keys() } else { &[] };
        next.set(SERVICE_KEY, [Key::generate_rsa()?.pem().as_bytes(), kept].concat());
        Ok(next)
    }

    /// The same authorities and signing key, with none of their predecessors.
    pub fn without_predecessors(&self) -> Result<Self, Error> {
        let mut next = Self::default();
        for ca in Ca::ALL {
            let chain = Chain::parse(self.authority(ca)?.bundle())?;
            let path = chain.path();
            if path.len() < chain.certificates().len() {
                next.set(ca.bootstrap_name(), path.into_iter().map(Certificate::pem).collect::<String>().into());
            }
        }
        if public_keys(self.service_keys())?.len() > 1 {
            next.set(SERVICE_KEY, Key::parse(self.service_keys())?.pem().into());
        }
        Ok(next)
    }

    /// Takes the authorities and service-account keys that `offered` has. After an error nothing has changed.
    pub fn rotate(&mut self, offered: &Self, terms: Terms, now: OffsetDateTime) -> Result<(), Error> {
        let mut next = self.clone();
        for (name, entry) in offered.authorities().0 {
            next.set_if_changed(&name, without_bom(&entry.content));
        }
        let mut breaks = Vec::new();
        for ca in Ca::ALL {
            let (old, mut new) = (self.authority(ca)?, next.authority(ca)?);
            if old.bundle() == new.bundle() {
                continue;
            }
            let own = new.certificate();
            if !own.is_authority || now < own.not_before || now >= own.not_after {
                return Err(Error::malformed(format!("{}.crt does not start with a CA that is valid now", ca.stem())));
            }
            let usage = if ca == Ca::Server { Usage::Server } else { Usage::Client };
            let follows = |new: &Authority| -> Result<bool, Error> {
                Ok(new.is_trusted_by(&old, usage, now)? && old.is_trusted_by(new, usage, now)?)
            };
            if follows(&new)? {
                continue;
            }
            breaks.push(format!("{}.crt", ca.stem()));
            if terms.force && terms.has_etcd && matches!(ca, Ca::EtcdServer | Ca::EtcdPeer) {
                next.set(ca.bootstrap_name(), new.bundle_bridged_from(&old, now)?);
                new = next.authority(ca)?;
                if !follows(&new)? {
                    return Err(Error::malformed(format!("{}.crt would cost etcd its quorum", ca.stem())));
                }
            }
        }
        if !breaks.is_empty() && !terms.force {
            return Err(Error::malformed(format!(
                "{}: neither cross-signed with the present CA nor under the same root, so nodes would be cut off; use \
                 --generate, or --force for a clean break",
                breaks.join(", ")
            )));
        }
        let (old_keys, new_keys) = (public_keys(self.service_keys())?, public_keys(next.service_keys())?);
        if !terms.force && !new_keys.contains(&old_keys[0]) {
            return Err(Error::malformed(
                "service.key lacks the present signing key, so pods' tokens would stop working; append it, or use --force",
            ));
        }
        next.remember(self, terms)?;
        *self = next;
        Ok(())
    }

    /// Keeps what a server that is off, or has an old token among its flags, needs of `old`.
    fn remember(&mut self, old: &Self, terms: Terms) -> Result<(), Error> {
        let peer_key = key_name(Ca::EtcdPeer);
        if terms.force {
            let secret = sha256_hex(self.get(&peer_key).unwrap_or_default());
            self.set_if_changed(NOTE_SECRET, secret.as_bytes());
        } else if self.get(NOTE_SECRET).is_none() && self.get(&peer_key) != old.get(&peer_key) {
            self.set(NOTE_SECRET, sha256_hex(old.get(&peer_key).unwrap_or_default()).into());
        }
        if self.authority_bundle(Ca::Server) != old.authority_bundle(Ca::Server) {
            let line = format!("{}\n", CaHash::of(old.authority(Ca::Server)?.bundle()));
            self.set(FORMER_HASHES, [old.get(FORMER_HASHES).unwrap_or_default(), line.as_bytes()].concat());
        }
        Ok(())
    }

    pub fn revocations(&self) -> Result<Revocations, Error> {
        self.get(REVOKED).map_or(Ok(Revocations::default()), Revocations::from_json)
    }

    pub fn set_revocations(&mut self, list: &Revocations) {
        self.set_if_changed(REVOKED, &list.to_json());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::now;
    use crate::server::Files;

    const GENTLE: Terms = Terms { force: false, has_etcd: true };
    const FORCE: Terms = Terms { force: true, has_etcd: true };

    fn cluster() -> Bootstrap {
        let mut data = Bootstrap::default();
        data.complete(&Files::new("unused".as_ref()), None, now()).unwrap();
        data
    }

    fn rotated(old: &Bootstrap, offered: &Bootstrap, terms: Terms) -> Bootstrap {
        let mut new = old.clone();
        new.rotate(offered, terms, now()).unwrap();
        new
    }

    fn trusts(verifier: &Bootstrap, holder: &Bootstrap, ca: Ca) -> bool {
        holder.authority(ca).unwrap().is_trusted_by(&verifier.authority(ca).unwrap(), Usage::Client, now()).unwrap()
    }

    fn token_fits(made_under: &Bootstrap, data: &Bootstrap) -> bool {
        let [then, now] = [made_under, data].map(|data| data.authority_bundle(Ca::Server).unwrap());
        CaHash::of(then).vouched(now).is_some()
    }

    #[test]
    fn generations_trust_each_other_until_the_old_ones_are_retired() {
        let first = cluster();
        let second = rotated(&first, &first.successors(true, now()).unwrap(), GENTLE);
        let third = rotated(&second, &second.successors(true, now()).unwrap(), GENTLE);
        for old in [&first, &second] {
            assert!(Ca::ALL.into_iter().all(|ca| trusts(old, &third, ca) && trusts(&third, old, ca)));
            assert!(token_fits(old, &third));
        }
        let secret = sha256_hex(first.get("ETCDPeerCAKey").unwrap());
        assert_eq!(third.get(NOTE_SECRET), Some(secret.as_bytes()));

        let last = rotated(&third, &third.without_predecessors().unwrap(), FORCE);
        for ca in Ca::ALL {
            assert!(trusts(&last, &third, ca) && trusts(&third, &last, ca) && !trusts(&last, &second, ca));
        }
        assert!(!token_fits(&second, &last));
        assert_eq!(public_keys(last.service_keys()).unwrap().len(), 1);
        assert_ne!(last.get(NOTE_SECRET), Some(secret.as_bytes()));
    }

    #[test]
    fn a_break_needs_force_and_even_then_spares_etcd() {
        let old = cluster();
        let (fresh, mut same) = (old.successors(false, now()).unwrap(), old.clone());
        assert!(same.rotate(&fresh, GENTLE, now()).unwrap_err().to_string().contains("server-ca.crt"));
        let mut only_key = Bootstrap::default();
        only_key.set(SERVICE_KEY, fresh.service_keys().to_vec());
        assert!(same.rotate(&only_key, GENTLE, now()).unwrap_err().to_string().contains("service.key"));
        assert!(same == old);

        let new = rotated(&old, &fresh, FORCE);
        for ca in Ca::ALL {
            let is_etcd = matches!(ca, Ca::EtcdServer | Ca::EtcdPeer);
            assert_eq!((trusts(&new, &old, ca), trusts(&old, &new, ca)), (is_etcd, is_etcd));
        }
    }

    #[test]
    fn force_does_not_take_what_no_server_could_start_with() {
        let mut old = cluster();
        let mut keyless = old.successors(false, now()).unwrap();
        keyless.0.remove("ClientCAKey");
        let early = old.successors(false, now() + time::Duration::DAY).unwrap();
        let mut garbled = Bootstrap::default();
        garbled.set(SERVICE_KEY, b"hello".to_vec());
        for offered in [keyless, early, garbled] {
            assert!(old.rotate(&offered, FORCE, now()).is_err());
        }
    }

    #[test]
    fn a_crash_between_a_key_and_its_certificate_loses_neither() {
        let (dir, old) = (tempfile::tempdir().unwrap(), cluster());
        let (files, new) = (Files::new(dir.path()), rotated(&old, &old.successors(true, now()).unwrap(), GENTLE));
        old.write(&files).unwrap();
        let certificate = files.authority(Ca::Client).certificate;
        std::fs::remove_file(&certificate).unwrap();
        std::fs::create_dir(&certificate).unwrap();
        assert!(new.write(&files).is_err());
        std::fs::remove_dir(&certificate).unwrap();
        std::fs::write(&certificate, old.authority_bundle(Ca::Client).unwrap()).unwrap();
        assert_eq!(Bootstrap::read(&files).unwrap().authorities_digest(), new.authorities_digest());
    }
}
