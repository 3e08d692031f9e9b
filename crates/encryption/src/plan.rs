//! The keys and the steps still to take, and what commands and steps do to them.

use coracle_pki::bootstrap::Bootstrap;
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::keys::Keys;
use crate::{Cipher, Request, Verb};

const VERSION: u32 = 1;
const MOST_STEPS: usize = 16;
const MOST_KEYS: usize = 16;
const START: &str = "start";
const PREPARE: &str = "prepare";
const ROTATE: &str = "rotate";
const ACTIVE: &str = "reencrypt_active";
const FINISHED: &str = "reencrypt_finished";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Step {
    /// Makes a cluster's first key, which only reads.
    Begin(Cipher),
    /// Makes a further one.
    Add(Cipher),
    /// Writes with the last key.
    Promote,
    Enable,
    Disable,
    /// Stores every Secret as it would be written now.
    Rewrite,
    /// The same, and then drops all keys but the first.
    Retire,
}

impl Step {
    pub(crate) fn rewrites(self) -> bool {
        matches!(self, Self::Rewrite | Self::Retire)
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Plan {
    version: u32,
    /// Counts steps, so that what was found out before one is never used after it.
    pub(crate) done: u64,
    pub(crate) todo: Vec<Step>,
    /// The steps of the last command.
    asked: Vec<Step>,
}

#[derive(Clone, PartialEq)]
pub(crate) struct State {
    /// `None` in a cluster that has never had any.
    pub(crate) keys: Option<Keys>,
    stage: String,
    pub(crate) plan: Plan,
}

/// Of the file that kube-apiserver reads.
pub(crate) fn hash(data: &Bootstrap) -> Option<String> {
    data.encryption_config().map(coracle_pki::sha256_hex)
}

impl State {
    pub(crate) fn read(data: &Bootstrap) -> Result<Self, String> {
        let edited = "cred/encryption-config.json has more than aescbc and secretbox keys for Secrets, so its keys \
                      have to be changed by hand";
        let keys = data.encryption_config().map(|config| Keys::parse(config).ok_or(edited)).transpose()?;
        let later = "a later release of Coracle has changed the encryption keys; upgrade this server";
        let parse = |json: &[u8]| serde_json::from_slice(json).ok().filter(|plan: &Plan| plan.version == VERSION);
        let plan = data.encryption_plan().map(|json| parse(json).ok_or(later)).transpose()?;
        let state = String::from_utf8_lossy(data.encryption_state().unwrap_or_default());
        let stage = state.split_once('-').map_or(START, |(stage, _)| stage).to_owned();
        Ok(Self { keys, stage, plan: plan.unwrap_or(Plan { version: VERSION, ..Plan::default() }) })
    }

    /// Applies `change` to what `data` holds. Unchanged keys keep their bytes, and so their hash.
    pub(crate) fn edit(
        data: &mut Bootstrap,
        change: impl FnOnce(&mut Self) -> Result<(), String>,
    ) -> Result<(), String> {
        let old = Self::read(data)?;
        let mut new = old.clone();
        change(&mut new)?;
        if new == old {
            return Ok(());
        }
        if let Some(keys) = &new.keys {
            let same = data.encryption_config().filter(|_| new.keys == old.keys).map(<[u8]>::to_vec);
            data.set_encryption(same.unwrap_or_else(|| keys.render()), &new.stage);
        }
        data.set_encryption_plan(serde_json::to_vec(&new.plan).map_err(|error| error.to_string())?);
        Ok(())
    }

    /// Scripts wait for `reencrypt_finished`, and must not see that of the rotation before.
    pub(crate) fn stage(&self) -> &str {
        if self.plan.todo.contains(&Step::Retire) { ACTIVE } else { &self.stage }
    }

    /// Adds a command's steps, if they suit the state in which the earlier ones end. `usual` is the cipher of the flags.
    pub(crate) fn accept(&mut self, request: &Request, usual: Option<Cipher>) -> Result<(), String> {
        let mut end = self.clone();
        while !end.plan.todo.is_empty() {
            end.take_step(end.plan.done, OffsetDateTime::UNIX_EPOCH);
        }
        let steps = end.steps(request, usual)?;
        // A command that is given twice, perhaps because the first was cut short, is carried out once.
        if steps.is_empty() || (!self.plan.todo.is_empty() && steps == self.plan.asked) {
            return Ok(());
        }
        if let Some(verb) = request.stage.filter(|_| !request.force) {
            end.check_order(verb)?;
        }
        let keys = end.keys.map_or(0, |keys| keys.all.len());
        if keys >= MOST_KEYS && matches!(steps[0], Step::Add(_)) {
            return Err(format!("there are {keys} keys already; drop the old ones with `rotate` and `reencrypt`"));
        }
        if self.plan.todo.len() + steps.len() > MOST_STEPS {
            return Err("too many commands are waiting; `coracle secrets-encrypt status` says what for".into());
        }
        self.plan.todo.extend(&steps);
        self.plan.asked = steps;
        Ok(())
    }

    fn steps(&self, request: &Request, usual: Option<Cipher>) -> Result<Vec<Step>, String> {
        let first = self.keys.as_ref().and_then(|keys| keys.all.first()).map(|key| key.cipher);
        let cipher = request.provider.or(usual).or(first).unwrap_or(Cipher::Aescbc);
        let enabled = self.keys.as_ref().is_some_and(|keys| keys.enabled);
        let no_key = || Err("this cluster has no encryption key; run `coracle secrets-encrypt enable` first".into());
        Ok(match (request.stage, request.enable) {
            (Some(_), _) if self.keys.is_none() => return no_key(),
            (Some(Verb::Prepare), _) => vec![Step::Add(cipher)],
            (Some(Verb::RotateKeys), _) => vec![Step::Add(cipher), Step::Promote, Step::Retire],
            (Some(_), _) if first.is_none() => return no_key(),
            (Some(Verb::Rotate), _) => vec![Step::Promote],
            (Some(Verb::Reencrypt), _) => vec![if request.skip { Step::Rewrite } else { Step::Retire }],
            (None, Some(true)) if first.is_none() => vec![Step::Begin(cipher), Step::Enable, Step::Rewrite],
            (None, Some(true)) if request.provider.is_some() && request.provider != first => {
                return Err("the key is of another cipher; change it with `rotate-keys --provider`".into());
            }
            // A key that came with the flag has left the older Secrets in plain text.
            (None, Some(true)) if enabled => vec![Step::Rewrite],
            (None, Some(wanted)) if wanted == enabled => Vec::new(),
            (None, Some(wanted)) => vec![if wanted { Step::Enable } else { Step::Disable }, Step::Rewrite],
            (None, None) => return Err("the request has neither a stage nor enable".into()),
        })
    }

    fn check_order(&self, verb: Verb) -> Result<(), String> {
        let (is_due, due) = match self.stage.as_str() {
            START | FINISHED => (matches!(verb, Verb::Prepare | Verb::RotateKeys), "`rotate-keys` or `prepare`"),
            PREPARE => (verb == Verb::Rotate, "`rotate`"),
            _ => (verb == Verb::Reencrypt, "`reencrypt`"),
        };
        if is_due { Ok(()) } else { Err(format!("incorrect stage: after {} comes {due}", self.stage)) }
    }

    /// Takes the next step, unless another server has taken one since there were `done`. The caller has seen that
    /// every kube-apiserver has these keys, and for a step that rewrites, that no Secret is left to.
    pub(crate) fn take_step(&mut self, done: u64, now: OffsetDateTime) {
        if self.plan.done != done || self.plan.todo.is_empty() {
            return;
        }
        self.plan.done = done.wrapping_add(1);
        let keys = self.keys.get_or_insert_default();
        match self.plan.todo.remove(0) {
            Step::Begin(cipher) => keys.add(cipher, now),
            Step::Add(cipher) => {
                keys.add(cipher, now);
                self.stage = PREPARE.into();
            }
            Step::Promote => {
                let last = keys.all.pop();
                keys.all.splice(..0, last);
                keys.enabled = true;
                self.stage = ROTATE.into();
            }
            Step::Enable => keys.enabled = true,
            Step::Disable => keys.enabled = false,
            Step::Rewrite => {}
            Step::Retire => {
                keys.all.truncate(1);
                self.stage = FINISHED.into();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ask(state: &mut State, json: &str) -> Result<(), String> {
        state.accept(&serde_json::from_str(json).unwrap(), None)
    }

    fn finish(state: &mut State) {
        while !state.plan.todo.is_empty() {
            state.take_step(state.plan.done, OffsetDateTime::UNIX_EPOCH);
        }
    }

    fn enabled() -> State {
        let mut state = State::read(&Bootstrap::default()).unwrap();
        assert!(ask(&mut state, r#"{"stage":"rotate_keys"}"#).unwrap_err().contains("enable"));
        ask(&mut state, r#"{"enable":true}"#).unwrap();
        finish(&mut state);
        state
    }

    #[test]
    fn the_classic_commands_come_in_order_and_end_with_a_new_key() {
        let mut state = enabled();
        let first = state.keys.clone().unwrap().all;
        assert!(ask(&mut state, r#"{"stage":"rotate"}"#).unwrap_err().contains("after start comes"));
        for (asked, reached) in [("prepare", PREPARE), ("rotate", ROTATE), ("reencrypt_active", FINISHED)] {
            ask(&mut state, &format!(r#"{{"stage":"{asked}","force":false,"skip":false}}"#)).unwrap();
            finish(&mut state);
            assert_eq!(state.stage(), reached);
        }
        let keys = state.keys.unwrap();
        assert!(keys.enabled && keys.all.len() == 1 && keys.all != first);
    }

    #[test]
    fn a_command_given_twice_is_carried_out_once_and_a_clashing_one_is_refused() {
        let mut state = enabled();
        ask(&mut state, r#"{"stage":"rotate_keys"}"#).unwrap();
        state.take_step(state.plan.done, OffsetDateTime::UNIX_EPOCH);
        ask(&mut state, r#"{"stage":"rotate_keys"}"#).unwrap();
        assert!(ask(&mut state, r#"{"stage":"rotate"}"#).is_err());
        assert_eq!((state.stage(), &state.plan.todo[..]), (ACTIVE, &[Step::Promote, Step::Retire][..]));
    }

    #[test]
    fn enabling_what_is_enabled_still_rewrites() {
        let mut state = enabled();
        ask(&mut state, r#"{"enable":true}"#).unwrap();
        assert_eq!(state.plan.todo, [Step::Rewrite]);
    }

    #[test]
    fn a_plan_of_version_1_opens_and_a_later_one_is_refused() {
        let (mut data, fixture) = (Bootstrap::default(), include_str!("../fixtures/plan-v1.json"));
        data.set_encryption_plan(fixture.into());
        assert_eq!(serde_json::to_string(&State::read(&data).unwrap().plan).unwrap(), fixture.trim());
        data.set_encryption_plan(fixture.replace(":1,", ":2,").into());
        assert!(State::read(&data).is_err_and(|error| error.contains("upgrade")));
    }
}
