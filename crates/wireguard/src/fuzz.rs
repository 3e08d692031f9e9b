//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use crate::user::offload::{HEADER, Joiner, split};

pub fn offload(frame: &[u8]) {
    let (mut joiner, mut joined) = (Joiner::default(), Vec::new());
    split(&mut frame.to_vec(), |packet| joiner.push(packet, |frame| joined.push(frame.to_vec())));
    // As a peer's packet, which may be anything.
    joiner.push(frame.get(HEADER..).unwrap_or_default(), |frame| joined.push(frame.to_vec()));
    joiner.flush(|frame| joined.push(frame.to_vec()));
    assert!(joined.iter_mut().all(|frame| split(frame, |_| {}).is_some()));
}
