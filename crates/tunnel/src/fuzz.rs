//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use bytes::Bytes;

use crate::frame::Frame;

pub fn frame(message: &[u8]) {
    let Ok((stream, frame)) = Frame::parse(Bytes::copy_from_slice(message)) else { return };
    let again = Frame::parse(frame.encode(1, stream));
    match frame {
        // These are cut to length.
        Frame::Connect(_) | Frame::Error(_) => assert!(again.is_ok()),
        frame => assert_eq!(again, Ok((stream, frame))),
    }
}
