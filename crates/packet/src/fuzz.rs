//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::wire::Incoming;

/// `bytes` must fit a socket's buffer.
pub fn frames(bytes: &[u8]) {
    let (mut sender, receiver) = UnixStream::pair().expect("a pair of sockets");
    sender.write_all(bytes).expect("room in the socket");
    drop(sender);
    let mut incoming = Incoming::default();
    while incoming.read(&receiver).is_ok() {}
}
