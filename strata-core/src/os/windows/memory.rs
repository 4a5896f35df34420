//! Memory straight from the kernel.

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};
use std::ptr::{NonNull, null, null_mut};
use std::sync::LazyLock;

use windows_sys::Win32::Foundation::{ERROR_SUCCESS, GetLastError};
use windows_sys::Win32::Security::{
    AdjustTokenPrivileges, LookupPrivilegeValueW, SE_LOCK_MEMORY_NAME, SE_PRIVILEGE_ENABLED, TOKEN_ADJUST_PRIVILEGES,
    TOKEN_PRIVILEGES,
};
use windows_sys::Win32::System::Memory::{
    GetLargePageMinimum, MEM_COMMIT, MEM_LARGE_PAGES, MEM_RELEASE, MEM_RESERVE, PAGE_READWRITE, VirtualAlloc,
    VirtualFree,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, OpenProcessToken};

/// Large pages are used from this many on, so that rounding up wastes little.
const FEWEST_LARGE_PAGES: usize = 16;

/// The size of a large page, if this user has the right "Lock pages in memory".
static LARGE_PAGE: LazyLock<Option<usize>> = LazyLock::new(|| {
    let mut token = null_mut();
    let mut wanted = TOKEN_PRIVILEGES { PrivilegeCount: 1, ..Default::default() };
    wanted.Privileges[0].Attributes = SE_PRIVILEGE_ENABLED;
    // SAFETY: each pointer is to a local of the type that is expected, and the token is ours to close.
    unsafe {
        let _token = (OpenProcessToken(GetCurrentProcess(), TOKEN_ADJUST_PRIVILEGES, &mut token) != 0)
            .then(|| OwnedHandle::from_raw_handle(token))?;
        let has_right = LookupPrivilegeValueW(null(), SE_LOCK_MEMORY_NAME, &mut wanted.Privileges[0].Luid) != 0
            && AdjustTokenPrivileges(token, 0, &wanted, 0, null_mut(), null_mut()) != 0
            && GetLastError() == ERROR_SUCCESS;
        Some(GetLargePageMinimum()).filter(|&size| has_right && size > 0)
    }
});

/// Frees its memory on drop.
pub struct Allocation(NonNull<u8>);

/// Zeroed bytes. In large pages, they take their RAM at once; in others, once they are written.
pub fn allocate(bytes: usize) -> io::Result<(NonNull<u8>, Allocation)> {
    let commit = |bytes, kind| {
        // SAFETY: Windows chooses the address, so nothing that exists is touched.
        NonNull::new(unsafe { VirtualAlloc(null(), bytes, MEM_RESERVE | MEM_COMMIT | kind, PAGE_READWRITE) })
    };
    let large = LARGE_PAGE.filter(|page| bytes >= FEWEST_LARGE_PAGES * page);
    // Once RAM is fragmented, Windows has no large pages left.
    let start = large.and_then(|page| commit(bytes.checked_next_multiple_of(page)?, MEM_LARGE_PAGES));
    let start = start.or_else(|| commit(bytes, 0)).ok_or_else(io::Error::last_os_error)?.cast();
    Ok((start, Allocation(start)))
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: `allocate` made it, and its owner is gone.
        unsafe { VirtualFree(self.0.as_ptr().cast(), 0, MEM_RELEASE) };
    }
}

/// Windows never moves a large page, so they do no harm.
pub fn forbid_huge_pages(_bytes: &mut [u8]) {}
