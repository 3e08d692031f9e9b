//! Servers restart for new authorities one at a time. This is their list.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Bootstrap;

const NAME: &str = "CoracleRolloutV1";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Rollout {
    /// The server whose turn it is.
    pub restarting: Option<String>,
    /// Those that run on the present authorities.
    pub done: BTreeSet<String>,
    /// The nodes that have fetched them.
    pub nodes: BTreeSet<String>,
}

impl Bootstrap {
    /// `None` in a cluster that still has its first authorities.
    pub fn rollout(&self) -> Option<Rollout> {
        serde_json::from_slice(self.get(NAME)?).ok()
    }

    pub fn set_rollout(&mut self, rollout: &Rollout) {
        if self.rollout().as_ref() != Some(rollout) {
            self.set(NAME, serde_json::to_vec(rollout).unwrap_or_default());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens() {
        let mut data = Bootstrap::default();
        data.set(NAME, br#"{"restarting":"b","done":["a"],"nodes":["c"]}"#.to_vec());
        let (done, nodes) = (["a".into()].into(), ["c".into()].into());
        assert_eq!(data.rollout(), Some(Rollout { restarting: Some("b".into()), done, nodes }));
    }
}
