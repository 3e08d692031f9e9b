//! Tells a damaged write-ahead log from one that a power cut has torn.
//!
//! SQLite stops at the first frame that does not verify and says nothing, which would drop acknowledged writes.
//! The layout is in <https://sqlite.org/fileformat2.html#walformat>.

use std::io::{self, Read};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// Its lowest bit gives the byte order of the checksums' input.
const MAGIC: u32 = 0x377f_0682;

fn word(bytes: &[u8], at: usize) -> u32 {
    u32::from_be_bytes([bytes[at], bytes[at + 1], bytes[at + 2], bytes[at + 3]])
}

fn checksum(big_endian: bool, start: [u32; 2], bytes: &[u8]) -> [u32; 2] {
    let read = if big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    bytes.as_chunks().0.iter().fold(start, |[first, second], &[a, b, c, d, e, f, g, h]| {
        let first = first.wrapping_add(read([a, b, c, d])).wrapping_add(second);
        [first, second.wrapping_add(read([e, f, g, h])).wrapping_add(first)]
    })
}

fn fill(log: &mut impl Read, buffer: &mut [u8]) -> io::Result<bool> {
    match log.read_exact(buffer) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(false),
        outcome => outcome.map(|()| true),
    }
}

pub fn is_damaged(mut log: impl Read, page_bytes: usize) -> io::Result<bool> {
    let (mut header, mut frame) = ([0; HEADER_BYTES], vec![0; FRAME_HEADER_BYTES + page_bytes]);
    // The header is synced before the first frame is written, so only one that stands alone can be torn.
    if !fill(&mut log, &mut header)? || !fill(&mut log, &mut frame)? {
        return Ok(false);
    }
    let (big_endian, mut sum) = (word(&header, 0) & 1 == 1, [word(&header, 24), word(&header, 28)]);
    if word(&header, 0) & !1 != MAGIC || checksum(big_endian, [0, 0], &header[..24]) != sum {
        return Ok(true);
    }
    let (mut broken, mut follows_commit) = (false, false);
    loop {
        // A frame with another salt is left from before the log began again.
        let (is_current, stored) = (frame[8..16] == header[16..24], [word(&frame, 16), word(&frame, 20)]);
        let follows = is_current
            && checksum(big_endian, checksum(big_endian, sum, &frame[..8]), &frame[FRAME_HEADER_BYTES..]) == stored;
        // Nothing is chained to a commit until it is synced, with all that lies before it.
        if broken && follows_commit && follows {
            return Ok(true);
        }
        (broken, follows_commit, sum) = (broken || !follows, is_current && word(&frame, 4) != 0, stored);
        if !fill(&mut log, &mut frame)? {
            return Ok(false);
        }
    }
}
