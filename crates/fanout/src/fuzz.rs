//! What the fuzzer runs of this crate's private parsers. A panic is a finding.

use std::collections::BTreeMap;

use crate::position::{self, Position};
use crate::progress::Progress;
use crate::scan::{Listing, Objects, Window};

/// A line each: the target, `Accept`, and the clusters' selector.
pub fn request(text: &str) {
    let mut lines = text.lines();
    let [target, accept, name] = std::array::from_fn(|_| lines.next().unwrap_or_default());
    if let Some(Ok(selector)) = crate::parse_name(name) {
        selector.matches(&BTreeMap::from([("a".to_owned(), "1".to_owned())]));
    }
    let Ok(request) = http::Request::get(target).header("accept", accept).body(()) else { return };
    if let Ok(read) = crate::request::parse(&request.into_parts().0) {
        assert!(read.path.parse::<http::Uri>().is_ok_and(|uri| uri.path() == read.path));
        assert!(read.path.split('/').all(|segment| segment != ".."));
    }
}

/// What a `resourceVersion` or a `continue` token holds under its base64.
pub fn token(bytes: &[u8]) {
    if let Some(position) = Position::read(&mut &*bytes) {
        assert_eq!(Position::decode(&position.encode()), Ok(position));
    }
    if let Ok(progress) = Progress::decode(&position::wrap("c1.", bytes)) {
        assert_eq!(progress.encode().and_then(|token| Progress::decode(&token)), Ok(progress));
    }
}

/// A member's list or watch means the same however it is cut into chunks.
pub fn answer(bytes: &[u8]) {
    let list = |chunk: usize| {
        let mut listing = Listing::new(Window { skip: 1, items: 3, bytes: 1000 });
        let outcome = bytes.chunks(chunk).try_for_each(|chunk| listing.feed(chunk));
        (outcome, listing.is_complete(), listing.fields, listing.items)
    };
    assert_eq!(list(3), list(usize::MAX));

    let (mut objects, mut rest) = (Objects::default(), bytes);
    while let Ok(Some(object)) = objects.next(&mut rest) {
        assert!(object.starts_with(b"{"));
    }
}
