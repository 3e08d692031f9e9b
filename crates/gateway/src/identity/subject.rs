//! Reads a user from a certificate's subject, as kube-apiserver does.

use x509_parser::asn1_rs::{Any, Class, Oid, Tag, oid};
use x509_parser::x509::X509Name;

use crate::policy::Uid;

const UID: Oid<'static> = oid!(1.3.6.1.4.1.57683.2);

#[derive(Debug, PartialEq)]
pub struct Subject {
    pub user: String,
    pub groups: Vec<String>,
    pub uid: Option<String>,
}

/// Why a genuine certificate gets 401: its holder would arrive as somebody else.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Unfit {
    #[error("the client certificate has no common name; issue one with CN set to the user's name")]
    NoName,
    #[error(
        "a name in the client certificate is empty, has white space at an end or holds a control character; \
         issue one without"
    )]
    BadName,
    #[error("a name in the client certificate is not clearly encoded; issue one with UTF8String names")]
    BadEncoding,
    #[error("the client certificate has several uids; issue one with at most one")]
    SeveralUids,
    #[error("the client certificate has a uid; give kube-apiserver requestheader-uid-headers=X-Remote-Uid")]
    UidUnsendable,
}

pub fn read(name: &X509Name<'_>, uid_policy: &Uid) -> Result<Subject, Unfit> {
    // Of several common names, Go keeps the last.
    let user = name.iter_common_name().last().map(|name| name.attr_value()).filter(|name| !name.data.is_empty());
    let user = sendable(user.ok_or(Unfit::NoName)?)?;
    let groups = name.iter_organization().map(|group| sendable(group.attr_value())).collect::<Result<_, _>>()?;
    let uids: Vec<_> = name.iter_attributes().filter(|attribute| *attribute.attr_type() == UID).collect();
    let uid = match (uid_policy, uids.as_slice()) {
        (Uid::Ignored, _) | (_, []) => None,
        (Uid::SentIn(_), [uid]) => Some(sendable(uid.attr_value())?),
        (Uid::SentIn(_), _) => return Err(Unfit::SeveralUids),
        (Uid::Unsendable, _) => return Err(Unfit::UidUnsendable),
    };
    Ok(Subject { user, groups, uid })
}

/// HTTP would trim `"system:masters "`, and kube-apiserver skips an empty header.
fn sendable(value: &Any<'_>) -> Result<String, Unfit> {
    let text = decode(value).ok_or(Unfit::BadEncoding)?;
    if text.is_empty() || text.trim() != text || text.contains(char::is_control) {
        return Err(Unfit::BadName);
    }
    Ok(text)
}

fn decode(value: &Any<'_>) -> Option<String> {
    if value.class() != Class::Universal || value.header.is_constructed() {
        return None;
    }
    let bytes = value.data;
    let allowed = match value.tag() {
        Tag::Utf8String => true,
        // Releases of Go disagree on what the other bytes of a T.61 string mean.
        Tag::Ia5String | Tag::T61String => bytes.is_ascii(),
        Tag::PrintableString => bytes.iter().all(|b| b.is_ascii_alphanumeric() || b" '()+,-./:=?*&".contains(b)),
        Tag::NumericString => bytes.iter().all(|b| b.is_ascii_digit() || *b == b' '),
        Tag::BmpString => {
            let (units, []) = bytes.as_chunks::<2>() else { return None };
            let units = units.strip_suffix(&[[0, 0]]).unwrap_or(units);
            return units.iter().map(|&unit| char::from_u32(u16::from_be_bytes(unit).into())).collect();
        }
        _ => false,
    };
    String::from_utf8(bytes.to_vec()).ok().filter(|_| allowed)
}
