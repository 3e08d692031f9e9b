//! remotedialer's frames. Each is one binary WebSocket message: a serial number, a stream's number and
//! a type as zig-zag varints, a deadline for two of the types, and then the payload.

use bytes::{Buf, BufMut, Bytes};

/// The most that a peer may put in one frame. Real ones send 32 KiB.
pub const MOST_FRAME_BYTES: usize = 1 << 20;
/// The most data that we put in one. With its headers it fills two TLS records.
pub const DATA_BYTES: usize = (32 << 10) - 64;
/// Peers read no more of a target or a reason.
pub const TEXT_BYTES: usize = 100;
const HEADER_BYTES: usize = 32;
/// Every peer sends this, and none reads it.
const DEADLINE_MILLISECONDS: i64 = 15_000;

const DATA: i64 = 1;
const CONNECT: i64 = 2;
const ERROR: i64 = 3;
const PAUSE: i64 = 6;
const RESUME: i64 = 7;
const SYNC: i64 = 8;
/// Ours, and sent only to a peer that asked for it in the handshake.
const CONSUMED: i64 = 64;

pub type StreamId = i64;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame<Data = Bytes> {
    Data(Data),
    /// `PROTOCOL/HOST:PORT`. There is no acknowledgement.
    Connect(String),
    /// Ends both directions, cleanly if the reason is `EOF`.
    Error(String),
    Pause,
    Resume,
    /// The streams that the answering side still has.
    Sync(Vec<StreamId>),
    /// This many more bytes have been read, so as many more may be sent.
    Consumed(u32),
    Unknown(i64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("its header is cut short or holds a number of over 64 bits")]
    Header,
    #[error("its payload has the wrong length")]
    Payload,
    #[error("it is longer than {MOST_FRAME_BYTES} bytes")]
    TooLong,
}

impl Frame {
    pub fn parse(mut message: Bytes) -> Result<(StreamId, Self), Malformed> {
        if message.len() > MOST_FRAME_BYTES {
            return Err(Malformed::TooLong);
        }
        let (_serial, stream, kind) = (varint(&mut message)?, varint(&mut message)?, varint(&mut message)?);
        if matches!(kind, DATA | CONNECT) {
            varint(&mut message)?;
        }
        let frame = match kind {
            DATA => Self::Data(message),
            CONNECT => Self::Connect(text(&message)),
            ERROR => Self::Error(text(&message)),
            PAUSE => Self::Pause,
            RESUME => Self::Resume,
            SYNC => match message.as_chunks() {
                (numbers, []) => Self::Sync(numbers.iter().copied().map(i64::from_le_bytes).collect()),
                _ => return Err(Malformed::Payload),
            },
            CONSUMED => Self::Consumed(u32::from_le_bytes(message[..].try_into().or(Err(Malformed::Payload))?)),
            other => Self::Unknown(other),
        };
        Ok((stream, frame))
    }
}

impl<Data: AsRef<[u8]>> Frame<Data> {
    pub fn encode(&self, serial: i64, stream: StreamId) -> Bytes {
        let numbers: Vec<u8>;
        let (kind, payload): (i64, &[u8]) = match self {
            Self::Data(data) => (DATA, data.as_ref()),
            Self::Connect(target) => (CONNECT, target.as_bytes()),
            Self::Error(reason) => (ERROR, &reason.as_bytes()[..reason.floor_char_boundary(TEXT_BYTES)]),
            Self::Pause => (PAUSE, &[]),
            Self::Resume => (RESUME, &[]),
            Self::Sync(streams) => {
                numbers = streams.iter().flat_map(|stream| stream.to_le_bytes()).collect();
                (SYNC, &numbers)
            }
            Self::Consumed(bytes) => (CONSUMED, &bytes.to_le_bytes()),
            Self::Unknown(kind) => (*kind, &[]),
        };
        let mut message = Vec::with_capacity(HEADER_BYTES + payload.len());
        let deadline = matches!(kind, DATA | CONNECT).then_some(DEADLINE_MILLISECONDS);
        for number in [serial, stream, kind].into_iter().chain(deadline) {
            put_varint(&mut message, number);
        }
        message.extend_from_slice(payload);
        message.into()
    }
}

/// A peer's words go into logs and errors, so they stay short and on one line.
fn text(payload: &[u8]) -> String {
    String::from_utf8_lossy(&payload[..payload.len().min(TEXT_BYTES)]).replace(char::is_control, "?")
}

fn varint(message: &mut Bytes) -> Result<i64, Malformed> {
    let mut zigzag = 0u64;
    for shift in (0..64).step_by(7) {
        let byte = message.try_get_u8().or(Err(Malformed::Header))?;
        if shift == 63 && byte > 1 {
            break;
        }
        zigzag |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed());
        }
    }
    Err(Malformed::Header)
}

fn put_varint(message: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)).cast_unsigned();
    while zigzag >= 0x80 {
        message.put_u8(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    message.put_u8(zigzag as u8);
}
