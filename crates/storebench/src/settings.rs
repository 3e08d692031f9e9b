//! The environment variables that bench/store describes.

use std::env;
use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::peers::Peer;
use crate::process::Scratch;

pub struct Settings {
    pub peers: Vec<Peer>,
    pub rounds: usize,
    pub duration: Duration,
    pub profiles: Option<PathBuf>,
    scale: f64,
    scratch: PathBuf,
}

impl Settings {
    pub fn from_env() -> Result<Self> {
        let peer = |name| {
            let known = Peer::ALL.into_iter().find(|peer| peer.name() == name);
            known.with_context(|| format!("PEERS has {name:?}; use coracle, etcd or kine"))
        };
        let peers = env::var("PEERS").context("PEERS")?;
        let scale = number("SCALE", 1.0)?;
        Ok(Self {
            peers: peers.split([',', ' ']).filter(|name| !name.is_empty()).map(peer).collect::<Result<_>>()?,
            rounds: number("ROUNDS", 3.0)?.ceil() as usize,
            duration: Duration::try_from_secs_f64(number("DURATION", (2.0 * scale).max(0.2))?).context("DURATION")?,
            profiles: env::var_os("PROFILES").map(PathBuf::from),
            scale,
            scratch: path("SCRATCH")?,
        })
    }

    pub fn scaled(&self, full: usize) -> usize {
        (full as f64 * self.scale).ceil() as usize
    }

    pub fn program(&self, peer: Peer) -> Result<PathBuf> {
        path(&peer.name().to_uppercase())
    }

    pub fn scratch(&self, name: &str) -> Result<Scratch> {
        Scratch::new(self.scratch.join(name))
    }
}

fn path(name: &str) -> Result<PathBuf> {
    Ok(absolute(env::var_os(name).with_context(|| format!("{name} is not set; run bench/store"))?)?)
}

fn number(name: &str, default: f64) -> Result<f64> {
    let Ok(given) = env::var(name) else { return Ok(default) };
    let number = given.parse::<f64>().ok().filter(|number| number.is_finite() && *number > 0.0);
    number.with_context(|| format!("{name} is {given:?}; use a number above zero"))
}
