//! Users and groups.

use std::ffi::CString;
use std::mem::MaybeUninit;

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A group by name, from whatever directory the machine uses, or by number.
pub fn group_id(group: &str) -> Option<u32> {
    let name = CString::new(group).ok()?;
    let (mut entry, mut text, mut found) =
        (MaybeUninit::<libc::group>::uninit(), vec![0; 1 << 20], std::ptr::null_mut());
    // SAFETY: every pointer is valid for the call, and `found` is either null or points at `entry`, filled in.
    let id = unsafe {
        libc::getgrnam_r(name.as_ptr(), entry.as_mut_ptr(), text.as_mut_ptr(), text.len(), &mut found);
        found.as_ref().map(|entry| entry.gr_gid)
    };
    id.or_else(|| group.parse().ok())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_group_is_found_by_name_or_number() {
        assert_eq!(["root", "4242", "no-such-group"].map(super::group_id), [Some(0), Some(4242), None]);
    }
}
