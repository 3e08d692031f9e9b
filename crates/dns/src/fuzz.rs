//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use crate::custom;
use crate::wire::{self, Name, Query, Question, Rejection, Reply, Transport, code};

pub fn query(message: &[u8]) {
    let mut reply = Vec::new();
    match Query::parse(message) {
        Err(Rejection::Ignore) => {}
        Err(Rejection::With(code)) => wire::refuse(message, code, &mut reply),
        Ok(query) => {
            let name = &query.question.name;
            let _ = name.reversed_address();
            assert!(name.text().is_none_or(|text| Name::parse(&text).as_ref() == Some(name)));

            let mut answer = Reply::new(&query.question, query.room(Transport::Udp), &mut reply);
            answer.answer_addresses((0..40).map(|host| [192, 0, 2, host].into()), 5);
            query.finish(message, Transport::Udp, &mut reply);
            assert!(reply.len() <= wire::LARGEST_DATAGRAM.into());

            query.decline(message, query.objection().unwrap_or(code::REFUSED), &mut reply);
        }
    }
    assert!(reply.len() <= message.len(), "a refusal must not amplify");
}

/// An upstream's reply to the query number 0 for the addresses of `a.`.
pub fn reply(message: &[u8]) {
    let Some(name) = Name::parse("a") else { return };
    let question = Question { name, kind: wire::kind::A, dnssec_ok: false, checking_disabled: false };
    let (asked, mut reply) = (question.to_query(0, false), message.to_vec());
    let (Ok(query), true) = (Query::parse(&asked), wire::strip_upstream_reply(&mut reply, 0, &question)) else {
        return;
    };
    assert!(wire::cap_lifetime(&mut reply, 30) <= 30);
    wire::age(&mut reply, 1);
    wire::shuffle_addresses(&mut reply);
    query.finish(&asked, Transport::Udp, &mut reply);
    assert!(reply.len() <= 512);
    assert!(wire::strip_upstream_reply(&mut reply, 0, &question), "what we pass on must be whole");
}

/// A Corefile, and after a NUL the key `hosts`.
pub fn corefile(text: &str) {
    let (corefile, hosts) = text.split_once('\0').unwrap_or((text, ""));
    let data = [("a.override", corefile), ("a.server", corefile), ("hosts", hosts)];
    custom::read(&data.map(|(key, text)| (key.to_owned(), text.to_owned())).into(), &[[10, 43, 0, 10].into()]);
}
