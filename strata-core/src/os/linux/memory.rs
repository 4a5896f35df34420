//! Memory straight from the kernel.

use std::io;
use std::ptr::NonNull;

use memmap2::{Advice, MmapMut, MmapOptions};
use rustix::mm::{self, madvise};

const HUGE_PAGE: usize = 2 << 20;

/// Frees its memory on drop.
pub type Allocation = MmapMut;

/// Zeroed bytes, in huge pages where there are any. A page takes RAM once it is written.
pub fn allocate(bytes: usize) -> io::Result<(NonNull<u8>, Allocation)> {
    // Only aligned stretches can become huge pages.
    let alignment = if bytes >= HUGE_PAGE { HUGE_PAGE } else { 1 };
    let mut mapping = MmapOptions::new().len(bytes.saturating_add(alignment - 1)).no_reserve_swap().map_anon()?;
    let start = mapping.as_ptr().align_offset(alignment);
    // A kernel that refuses the advice only makes us slower.
    let _ = mapping.advise_range(Advice::HugePage, start, bytes);
    Ok((NonNull::from(&mut mapping[start..]).cast(), mapping))
}

/// Keeps allocated bytes out of huge pages. It splits no page that exists, so they must be unwritten.
pub fn forbid_huge_pages(bytes: &mut [u8]) {
    // SAFETY: the advice changes no contents. A kernel refuses it only if it has no huge pages.
    let _ = unsafe { madvise(bytes.as_mut_ptr().cast(), bytes.len(), mm::Advice::LinuxNoHugepage) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_allocation_starts_on_a_huge_page() {
        assert!(allocate(HUGE_PAGE + 1).unwrap().0.addr().get().is_multiple_of(HUGE_PAGE));
    }
}
