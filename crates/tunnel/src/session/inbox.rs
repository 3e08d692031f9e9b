//! What has arrived on a stream and is not read yet.

use std::collections::VecDeque;

use bytes::{Buf, Bytes};
use tokio::io::ReadBuf;

/// Smaller pieces are copied together, since each would keep a whole read buffer alive.
const SMALL: usize = 8 << 10;

#[derive(Default)]
pub struct Inbox {
    pieces: VecDeque<Bytes>,
    /// Comes after all the pieces.
    scraps: Vec<u8>,
    len: usize,
}

impl Inbox {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, data: Bytes) {
        self.len += data.len();
        if data.len() >= SMALL {
            self.seal();
            self.pieces.push_back(data);
        } else {
            self.scraps.extend_from_slice(&data);
            if self.scraps.len() >= SMALL {
                self.seal();
            }
        }
    }

    /// Returns how many bytes were moved.
    pub fn read(&mut self, into: &mut ReadBuf<'_>) -> usize {
        let before = self.len;
        while into.remaining() > 0 {
            if self.pieces.is_empty() {
                self.seal();
            }
            let Some(piece) = self.pieces.front_mut() else { break };
            let length = piece.len().min(into.remaining());
            into.put_slice(&piece[..length]);
            piece.advance(length);
            self.len -= length;
            if piece.is_empty() {
                self.pieces.pop_front();
            }
        }
        before - self.len
    }

    fn seal(&mut self) {
        if !self.scraps.is_empty() {
            self.pieces.push_back(std::mem::take(&mut self.scraps).into_boxed_slice().into());
        }
    }
}
