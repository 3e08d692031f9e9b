//! Keeps a child's traffic inside the cluster away from `HTTPS_PROXY`.

use std::ffi::OsString;

/// Every literal address. Nodes come and go, so no list of theirs would stay true; what the control
/// plane reaches outside the cluster, such as an identity provider, has a name.
pub const EVERY_ADDRESS: [&str; 2] = ["0.0.0.0/0", "::/0"];

/// Variables for a child that add `direct` (names, addresses or ranges) to the user's `NO_PROXY`.
pub fn bypass(cluster_domain: &str, direct: impl IntoIterator<Item = impl ToString>) -> Vec<(String, OsString)> {
    let users = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| std::env::var(name).ok());
    let local =
        ["localhost", "127.0.0.0/8", "::1", ".svc"].map(String::from).into_iter().chain([format!(".{cluster_domain}")]);
    let entries = users.chain(local).chain(direct.into_iter().map(|entry| entry.to_string()));
    let value = entries.filter(|entry| !entry.is_empty()).collect::<Vec<_>>().join(",");
    ["NO_PROXY", "no_proxy"].map(|name| (name.to_owned(), value.clone().into())).into()
}
