//! An ECDSA signature (r, s) is just as valid as (r, n − s). So anyone can give a certificate a second fingerprint.

const SEQUENCE: u8 = 0x30;
const INTEGER: u8 = 0x02;
const BIT_STRING: u8 = 0x03;

/// The orders of P-256, P-384 and P-521. A certificate does not say which its issuer uses.
const ORDERS: [&str; 3] = [
    "ffffffff00000000ffffffffffffffffbce6faada7179e84f3b9cac2fc632551",
    "ffffffffffffffffffffffffffffffffffffffffffffffffc7634d81f4372ddf581a0db248b0a77aecec196accc52973",
    "01fffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffa\
     51868783bf2f966b7fcc0148f709a5d03bb5c9b8899c47aebb6fb71e91386409",
];

/// The certificate with its other signature, for each curve that could have made this one.
pub fn twins(certificate: &[u8]) -> Vec<Vec<u8>> {
    ORDERS.iter().filter_map(|order| twin(certificate, &hex::decode(order).ok()?)).collect()
}

fn twin(certificate: &[u8], order: &[u8]) -> Option<Vec<u8>> {
    let (fields, _) = element(certificate, SEQUENCE)?;
    let (_, signature) = element(element(fields, SEQUENCE)?.1, SEQUENCE)?;
    let (numbers, _) = element(element(signature, BIT_STRING)?.0.strip_prefix(&[0])?, SEQUENCE)?;
    let (r, rest) = element(numbers, INTEGER)?;
    let other = difference(order, element(rest, INTEGER)?.0)?;
    let numbers = wrap(SEQUENCE, &[wrap(INTEGER, r), wrap(INTEGER, &other)].concat());
    let signed = &fields[..fields.len() - signature.len()];
    Some(wrap(SEQUENCE, &[signed, &wrap(BIT_STRING, &[&[0], &numbers[..]].concat())].concat()))
}

/// `order − s` as the content of a DER integer, unless that is negative.
fn difference(order: &[u8], s: &[u8]) -> Option<Vec<u8>> {
    let (mut digits, mut borrow, mut result) = (s.iter().rev().copied(), false, Vec::new());
    for &digit in order.iter().rev() {
        let (less, under) = digit.overflowing_sub(digits.next().unwrap_or(0));
        let (less, further) = less.overflowing_sub(u8::from(borrow));
        borrow = under || further;
        result.push(less);
    }
    if borrow || digits.any(|digit| digit != 0) {
        return None;
    }
    result.push(0);
    while matches!(result[..], [.., 0..=0x7f, 0]) {
        result.pop();
    }
    result.reverse();
    Some(result)
}

/// The content of the first element, and what follows it.
fn element(der: &[u8], tag: u8) -> Option<(&[u8], &[u8])> {
    match der.strip_prefix(&[tag])? {
        [length @ 0..=0x7f, rest @ ..] | [0x81, length, rest @ ..] => rest.split_at_checked(usize::from(*length)),
        [0x82, high, low, rest @ ..] => rest.split_at_checked(u16::from_be_bytes([*high, *low]).into()),
        _ => None,
    }
}

fn wrap(tag: u8, content: &[u8]) -> Vec<u8> {
    let head = match content.len().to_le_bytes()[..2] {
        [low @ 0..=0x7f, 0] => vec![tag, low],
        [low, 0] => vec![tag, 0x81, low],
        [low, high] => vec![tag, 0x82, high, low],
        _ => Vec::new(),
    };
    [&head, content].concat()
}
