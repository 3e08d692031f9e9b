use bytes::Bytes;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::frame::{Frame, MOST_FRAME_BYTES, Malformed, TEXT_BYTES};

#[test]
fn a_connect_frame_is_spelled_as_remotedialer_spells_it() {
    let frame: Frame = Frame::Connect("tcp/127.0.0.1:10250".into());
    assert_eq!(frame.encode(1, 2), b"\x02\x04\x04\xb0\xea\x01tcp/127.0.0.1:10250"[..]);
}

#[test]
fn overlong_numbers_ragged_lists_and_huge_frames_are_refused() {
    let parse = |bytes: &[u8]| Frame::parse(Bytes::copy_from_slice(bytes));
    assert_eq!(parse(&[[0xff; 9].as_slice(), &[2, 4, 12]].concat()), Err(Malformed::Header));
    assert_eq!(parse(b"\x02\x00\x10seven.."), Err(Malformed::Payload));
    assert_eq!(parse(&vec![2; MOST_FRAME_BYTES + 1]), Err(Malformed::TooLong));
}

fn frames() -> impl Strategy<Value = Frame> {
    prop_oneof![
        vec(any::<u8>(), 0..300).prop_map(|data| Frame::Data(data.into())),
        "[ -~]{0,100}".prop_map(Frame::Connect),
        "[ -~]{0,100}".prop_map(Frame::Error),
        Just(Frame::Pause),
        Just(Frame::Resume),
        vec(any::<i64>(), 0..20).prop_map(Frame::Sync),
        any::<u32>().prop_map(Frame::Consumed),
        prop_oneof![Just(4), Just(5), 65..i64::MAX, i64::MIN..1].prop_map(Frame::Unknown),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_frame_is_read_as_it_was_written(frame in frames(), serial: i64, stream: i64) {
        prop_assert_eq!(Frame::parse(frame.encode(serial, stream)), Ok((stream, frame)));
    }

    #[test]
    fn a_header_that_is_cut_anywhere_is_refused(serial: i64, stream: i64) {
        let header = Frame::Data([]).encode(serial, stream);
        for length in 0..header.len() {
            prop_assert_eq!(Frame::parse(header.slice(..length)), Err(Malformed::Header));
        }
    }

    #[test]
    fn any_bytes_give_an_error_or_a_frame_that_is_safe_to_log(kind in 0..20u8, rest in vec(any::<u8>(), 0..300)) {
        let _ = Frame::parse(rest.clone().into());
        if let Ok((_, Frame::Connect(text) | Frame::Error(text))) = Frame::parse([vec![2, 4, kind], rest].concat().into()) {
            prop_assert!(text.chars().count() <= TEXT_BYTES && !text.contains(char::is_control));
        }
    }
}
