use http::{HeaderMap, HeaderName, HeaderValue};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use x509_parser::prelude::{FromDer, X509Name};

use super::forge::{BMP, CN, O, T61, UID, UTF8, attribute, name};
use super::settings::policy;
use crate::identity::subject::{self, Subject, Unfit};
use crate::policy::Uid;
use crate::{Policy, headers};

const MUST_STOP: &[&str] = &[
    "X-Remote-User",
    "x-remote-group",
    "X-REMOTE-EXTRA-a",
    "Who",
    "Who-Else",
    "About-Scope",
    "X-Forwarded-For",
    "X-Forwarded-Host",
    "X-Real-IP",
    "Forwarded",
    "Keep-Alive",
    "Upgrade",
    "Transfer-Encoding",
    "Proxy-Authorization",
];
const MUST_PASS: &[&str] = &["Accept", "Impersonate-User", "Impersonate-Extra-a", "Sec-WebSocket-Protocol", "Whom"];

fn read(rdns: &[Vec<u8>], uid: &Uid) -> Result<Subject, Unfit> {
    subject::read(&X509Name::from_der(&name(rdns)).unwrap().1, uid)
}

fn header_name() -> impl Strategy<Value = &'static str> {
    select([MUST_STOP, MUST_PASS].concat())
}

fn encoded(oid: &[u8], text: &str, as_bmp: bool) -> Vec<u8> {
    match as_bmp {
        true => attribute(oid, BMP, &text.encode_utf16().flat_map(u16::to_be_bytes).collect::<Vec<_>>()),
        false => attribute(oid, UTF8, text.as_bytes()),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn only_harmless_headers_and_our_own_get_through(
        sent in vec((header_name(), "[a-z]{1,4}"), 0..12),
        named_in_connection in vec(header_name(), 0..4),
        verified: bool,
    ) {
        let policy = policy(&["requestheader-username-headers=Who,Who-Else", "requestheader-extra-headers-prefix=About-"]);
        let ours: HeaderMap = [(HeaderName::from_static("who"), HeaderValue::from_static("alice"))].into_iter().collect();
        let mut expected = if verified { ours.clone() } else { HeaderMap::new() };
        expected.insert("x-forwarded-for", HeaderValue::from_static("192.0.2.7"));
        let mut given = HeaderMap::new();
        given.insert("connection", named_in_connection.join(" , ").parse().unwrap());
        for (name, value) in &sent {
            given.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
            if MUST_PASS.contains(name) && !named_in_connection.contains(name) {
                expected.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
            }
        }
        headers::rewrite(&mut given, &policy.unwrap(), [192, 0, 2, 7].into(), verified.then_some(&ours));
        prop_assert_eq!(given, expected);
    }

    #[test]
    fn the_last_cn_and_every_o_are_read_however_they_are_grouped_and_encoded(
        attributes in vec((select(vec![CN, O]), "[a-zé名:]([a-z ,]{0,5}[a-z])?", any::<bool>()), 0..8),
        per_rdn in 1..4_usize,
    ) {
        let all: Vec<_> = attributes.iter().map(|(oid, text, as_bmp)| encoded(oid, text, *as_bmp)).collect();
        let rdns: Vec<_> = all.chunks(per_rdn).map(<[_]>::concat).collect();
        let texts = |wanted| attributes.iter().filter(move |(oid, ..)| *oid == wanted).map(|(_, text, _)| text.clone());
        let expected = texts(CN).next_back().map(|user| Subject { user, groups: texts(O).collect(), uid: None });
        prop_assert_eq!(read(&rdns, &Uid::Ignored), expected.ok_or(Unfit::NoName));
    }

    #[test]
    fn any_name_that_is_accepted_survives_http_unchanged(
        tag in select(vec![UTF8, T61, BMP, 4, 18, 19, 22, 28]),
        bytes in vec(prop_oneof![select(b"\0\t\n\r a1\x7f\xc2\x85\xa0".to_vec()), any::<u8>()], 0..5),
    ) {
        if let Ok(subject) = read(&[attribute(CN, UTF8, b"a"), attribute(O, tag, &bytes)], &Uid::Ignored) {
            let [group] = subject.groups.as_slice() else { panic!("a group was lost") };
            prop_assert!(!group.is_empty() && group.trim_ascii() == group && !group.contains(['\t', '\n', '\r', '\0']));
            prop_assert!(tag == BMP || group.as_bytes() == bytes);
        }
    }
}

#[test]
fn a_uid_is_passed_on_only_if_there_is_exactly_one() {
    let uid = |values: &[&str], policy: &Uid| {
        let uids = values.iter().map(|value| encoded(UID, value, false));
        read(&uids.chain([encoded(CN, "a", false)]).collect::<Vec<_>>(), policy).map(|subject| subject.uid)
    };
    let sent = Policy::default().uid;
    assert_eq!(uid(&["7"], &sent), Ok(Some("7".into())));
    assert_eq!(uid(&[""], &sent), Err(Unfit::BadName));
    assert_eq!(uid(&["7", "8"], &sent), Err(Unfit::SeveralUids));
    assert_eq!(uid(&["7", "8"], &Uid::Ignored), Ok(None));
    assert_eq!(uid(&["7"], &Uid::Unsendable), Err(Unfit::UidUnsendable));
}
