//! Reading files without waiting for the disk: hints to the file cache, and mappings of it.

use std::fs::File;
use std::num::NonZero;
use std::ops::Range;
use std::ptr::{self, NonNull};

use rustix::fs::{self, fadvise};
use rustix::mm::{self, MapFlags, ProtFlags, madvise, mmap, munmap};

/// The system cuts a hint down to the disk's read-ahead size, which is seldom less than this.
const HINT_BYTES: u64 = 128 << 10;
const PAGE: usize = 4096;

/// Starts reading a range into the file cache. A hint that is refused only makes us slower.
pub fn will_read(file: &File, range: Range<u64>) {
    for start in range.clone().step_by(HINT_BYTES as usize) {
        let _ = fadvise(file, start, NonZero::new(HINT_BYTES.min(range.end - start)), fs::Advice::WillNeed);
    }
}

/// A range of a file, read where the file cache holds it. The file must not shrink meanwhile.
pub struct Mapping {
    /// Of the first byte in the file.
    offset: u64,
    bytes: NonNull<[u8]>,
}

// SAFETY: the mapping is owned, and only ever read.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &File, range: Range<u64>) -> std::io::Result<Self> {
        let offset = range.start - range.start % PAGE as u64;
        let len = (range.end - offset) as usize;
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing, and is not null.
        let start = unsafe {
            NonNull::new_unchecked(mmap(ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, file, offset)?)
        };
        Ok(Self { offset, bytes: NonNull::slice_from_raw_parts(start.cast(), len) })
    }

    /// A part of the range, once it is in RAM. `None` where touching it might raise a signal instead.
    pub fn get(&self, range: Range<u64>) -> Option<&[u8]> {
        let [start, end] = [range.start, range.end].map(|offset| (offset - self.offset) as usize);
        // SAFETY: the bytes are mapped while `self` lives, and nobody writes a model that is in use.
        let pages = &unsafe { self.bytes.as_ref() }[start - start % PAGE..end];
        // SAFETY: the advice changes no contents.
        unsafe { madvise(pages.as_ptr().cast_mut().cast(), pages.len(), mm::Advice::LinuxPopulateRead) }.ok()?;
        Some(&pages[start % PAGE..])
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `new` made, and nothing borrows it any more.
        let _ = unsafe { munmap(self.bytes.as_ptr().cast(), self.bytes.len()) };
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_mapping_shows_the_file_but_not_what_it_has_lost() {
        let (bytes, mut file): (Vec<_>, _) =
            ((0..20_000).map(|at| (at % 251) as u8).collect(), tempfile::tempfile().unwrap());
        file.write_all(&bytes).unwrap();
        let mapping = Mapping::new(&file, 5000..19_000).unwrap();
        assert_eq!(mapping.get(9000..19_000), Some(&bytes[9000..19_000]));
        file.set_len(10_000).unwrap();
        assert_eq!(mapping.get(9000..19_000), None);
    }
}
