//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use prost::Message;

use crate::log_entries::{gather, is_torn};
use crate::log_tail::{Record, checksum, closing};

/// Records of a kind, a length and data, which get their true checksums. After a kind of 0 the bytes go in as they are.
pub fn log(mut bytes: &[u8]) {
    let (mut log, mut sum) = (Vec::new(), 0);
    while let Some(&kind @ 1..) = bytes.split_off_first() {
        let length = bytes.split_off_first().map_or(0, |length| usize::from(*length)).min(bytes.len());
        let data = bytes.split_off(..length).unwrap_or_default().to_vec();
        sum = checksum(sum, &data);
        let record = Record { kind: kind.into(), sum, data }.encode_to_vec();
        log.extend((record.len() as u64).to_le_bytes().into_iter().chain(record));
    }
    log.extend(bytes);

    if let Some(end) = gather(&log, 1, &mut Vec::new()) {
        is_torn(&log, end);
    }
    if let Some((record, at)) = closing(&log, bytes) {
        assert_eq!(closing(&[&log[..at], &record].concat(), bytes), None, "all must count as committed now");
    }
}
