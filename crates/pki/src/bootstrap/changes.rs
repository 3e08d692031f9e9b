//! What changes in the bootstrap data while a cluster runs.

use time::Duration;

use super::{Bootstrap, ENCRYPTION, ENCRYPTION_STATE};

/// Ours alone, and in no file. k3s and earlier builds have no use for it.
const ENCRYPTION_PLAN: &str = "CoracleEncryptionPlan";

impl Bootstrap {
    /// Dates what differs from `earlier` after it, whatever this machine's clock says. Otherwise a server that was
    /// off would take its outdated file for someone's edit, and refuse to start.
    pub fn date_after(&mut self, earlier: &Self) {
        for (name, entry) in &mut self.0 {
            if let Some(old) = earlier.0.get(name).filter(|old| old.content != entry.content) {
                entry.modified = entry.modified.max(old.modified.saturating_add(Duration::SECOND));
            }
        }
    }

    pub fn encryption_config(&self) -> Option<&[u8]> {
        self.get(ENCRYPTION)
    }

    /// `STAGE-HASH`, as in k3s.
    pub fn encryption_state(&self) -> Option<&[u8]> {
        self.get(ENCRYPTION_STATE)
    }

    pub fn encryption_plan(&self) -> Option<&[u8]> {
        self.get(ENCRYPTION_PLAN)
    }

    pub fn set_encryption(&mut self, config: Vec<u8>, stage: &str) {
        let state = format!("{stage}-{}", crate::sha256_hex(&config)).into_bytes();
        for (name, content) in [(ENCRYPTION, config), (ENCRYPTION_STATE, state)] {
            if self.get(name) != Some(&content) {
                self.set(name, content);
            }
        }
    }

    pub fn set_encryption_plan(&mut self, plan: Vec<u8>) {
        self.set(ENCRYPTION_PLAN, plan);
    }

    /// Whether `name` is one of the two encryption files, and a server rather than a person wrote them. Newer ones
    /// of that kind are left from before a snapshot was restored, whose own keys are the ones that fit its Secrets.
    pub(super) fn is_unedited_encryption(&self, name: &str) -> bool {
        let files = self.get(ENCRYPTION).zip(self.get(ENCRYPTION_STATE));
        [ENCRYPTION, ENCRYPTION_STATE].contains(&name)
            && files.is_some_and(|(config, state)| state.ends_with(crate::sha256_hex(config).as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::super::IPSEC;
    use super::*;
    use crate::server::Files;

    #[test]
    fn a_change_from_a_server_with_a_slow_clock_still_replaces_the_file() {
        let (files, mut old) = (Files::new("/nowhere".as_ref()), Bootstrap::default());
        old.set(IPSEC, b"old".into());
        old.0.get_mut(IPSEC).unwrap().modified += Duration::HOUR;
        let mut new = old.clone();
        new.set(IPSEC, b"new".into());
        assert!(old.clone().adopt(&new, &files).is_err());
        new.date_after(&old);
        old.adopt(&new, &files).unwrap();
        assert_eq!(old.get(IPSEC), Some(&b"new"[..]));
    }

    #[test]
    fn restored_encryption_keys_replace_later_ones_but_not_an_edit() {
        let (files, mut restored) = (Files::new("/nowhere".as_ref()), Bootstrap::default());
        restored.set_encryption(b"first".into(), "start");
        let mut on_disk = restored.clone();
        on_disk.set_encryption(b"second".into(), "rotate");
        on_disk.date_after(&restored);
        let mut edited = on_disk.clone();
        edited.0.get_mut(ENCRYPTION).unwrap().content = b"by hand".into();
        assert!(edited.adopt(&restored, &files).is_err());
        on_disk.adopt(&restored, &files).unwrap();
        assert_eq!(on_disk.encryption_config(), Some(&b"first"[..]));
    }
}
