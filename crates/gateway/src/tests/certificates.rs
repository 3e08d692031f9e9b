//! Which chains verify.

use super::forge::{CLIENT_AUTH, Draft, Issued, SERVER_AUTH, der, extension, now, usage};
use super::rig::loopback;
use crate::Policy;
use crate::identity::{Judgement, Verdict, judge};

fn judged(leaf: &Issued, root: &Issued, at: i64) -> Judgement {
    let presented: Vec<_> = leaf.chain.iter().map(|der| der.as_slice().into()).collect();
    judge(&presented, &[root.chain[0].as_slice().into()], &Policy::default(), at)
}

fn is_verified(leaf: &Issued, root: &Issued) -> bool {
    matches!(judged(leaf, root, now()).verdict, Verdict::Verified(_))
}

/// Root first, leaf last.
fn verifies<const N: usize>(drafts: [Draft; N]) -> bool {
    let mut drafts = drafts.into_iter();
    let root = drafts.next().unwrap().self_signed();
    let first = drafts.next().unwrap().signed_by(&root);
    is_verified(&drafts.fold(first, |issuer, draft| draft.signed_by(&issuer)), &root)
}

fn root() -> Draft {
    Draft::ca("root")
}

fn middle() -> Draft {
    Draft::ca("middle")
}

fn alice() -> Draft {
    Draft::user("alice", &[])
}

#[test]
fn what_go_accepts_verifies() {
    assert!(verifies([root(), middle(), alice()]));
    assert!(verifies([root().only(&[]), alice().only(&[])]), "version 1");
    assert!(verifies([root(), Draft::ca("alice")]), "a leaf marked as a CA, with no usage");
    assert!(verifies([root(), alice().only(&[usage(&[0x55, 29, 37, 0])])]), "any usage");
    let pinned = alice().self_signed();
    assert!(is_verified(&pinned, &pinned));
}

#[test]
fn only_a_ca_may_issue() {
    assert!(!verifies([root(), Draft::user("bob", &[]), alice()]));
    assert!(!verifies([root(), Draft::user("bob", &[]).only(&[]), alice()]), "version 1");
    assert!(!verifies([root().only(&[usage(CLIENT_AUTH)]), alice()]));
    let signatures_only = extension(15, &der(3, &[7, 0x80]));
    assert!(!verifies([root(), middle().and(signatures_only), alice()]));
    let no_intermediates = [extension(19, &der(0x30, &[der(1, &[0xff]), der(2, &[0])].concat()))];
    assert!(verifies([root().only(&no_intermediates), alice()]));
    assert!(!verifies([root().only(&no_intermediates), middle(), alice()]));
}

#[test]
fn every_link_must_be_fit_for_clients_and_in_date() {
    let faults: [fn(Draft) -> Draft; 4] = [
        |draft| draft.and(usage(SERVER_AUTH)),
        |draft| draft.valid(0..now() - 1),
        |draft| draft.valid(now() + 600..now() + 900),
        |draft| draft.and(extension(99, &der(5, &[]))),
    ];
    for fault in faults {
        assert!(!verifies([fault(root()), middle(), alice()]));
        assert!(!verifies([root(), fault(middle()), alice()]));
        assert!(!verifies([root(), middle(), fault(alice().only(&[loopback()]))]));
    }
}

#[test]
fn name_constraints_bind_the_leaf() {
    let subtree = |list: u8, base: &[u8]| extension(30, &der(0x30, &der(list, &der(0x30, &der(0x82, base)))));
    let named = |host: &[u8]| alice().and(extension(17, &der(0x30, &der(0x82, host))));
    assert!(verifies([root().and(subtree(0xa0, b"example.org")), alice()]));
    assert!(verifies([root().and(subtree(0xa0, b"example.org")), named(b"a.Example.org")]));
    assert!(!verifies([root().and(subtree(0xa0, b"example.org")), named(b"anexample.org")]));
    assert!(!verifies([root().and(subtree(0xa1, b"example.org")), named(b"a.example.org")]));
}

#[test]
fn a_verdict_stands_only_until_the_first_link_expires() {
    let root = root().self_signed();
    let ends = now() + 60;
    let leaf = alice().signed_by(&middle().valid(0..ends).signed_by(&root));
    let before = judged(&leaf, &root, ends - 1);
    assert!(matches!(before.verdict, Verdict::Verified(verified) if verified.expires == ends));
    assert_eq!(before.stands.end, ends);
    assert!(matches!(judged(&leaf, &root, ends).verdict, Verdict::Absent));
}

#[test]
fn no_certificate_with_a_changed_byte_verifies() {
    let root = root().self_signed();
    let mut leaf = alice().signed_by(&root);
    for position in 0..leaf.chain[0].len() {
        for bit in [0x01, 0x20, 0x80] {
            leaf.chain[0][position] ^= bit;
            assert!(!is_verified(&leaf, &root), "byte {position} ^ {bit:#x}");
            leaf.chain[0][position] ^= bit;
        }
    }
    assert!(is_verified(&leaf, &root));
}
