//! Most of the code that a node runs while it starts is never run again. Once unmapped, those pages are ordinary
//! file cache, which the kernel gives up first when memory is short; any that is needed comes back by itself.

use std::ffi::{c_int, c_void};

/// Also returns the heap that the start has freed.
pub fn release() {
    coracle_host::release_free_memory();
    // SAFETY: the callback has the type that libc asks for, and uses no data pointer.
    unsafe { libc::dl_iterate_phdr(Some(release_program), std::ptr::null_mut()) };
}

/// The first object is the program itself, and a result other than zero ends the walk there.
unsafe extern "C" fn release_program(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
    // SAFETY: libc passes a valid description, with `dlpi_phnum` headers.
    let (base, segments) =
        unsafe { ((*object).dlpi_addr, std::slice::from_raw_parts((*object).dlpi_phdr, (*object).dlpi_phnum.into())) };
    // SAFETY: a plain query.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    for segment in
        segments.iter().filter(|segment| segment.p_type == libc::PT_LOAD && segment.p_flags & libc::PF_W == 0)
    {
        let start = (base + segment.p_vaddr) as usize;
        let (first, end) = (start.next_multiple_of(page), (start + segment.p_filesz as usize) / page * page);
        // SAFETY: these whole pages were never writable, so the file gives the same bytes at the next access.
        unsafe { libc::madvise(first as *mut c_void, end.saturating_sub(first), libc::MADV_DONTNEED) };
    }
    1
}
