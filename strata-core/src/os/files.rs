//! Reading files: as text of bounded length, or without waiting for the disk, through the file cache.

use std::fs::File;
use std::io::{self, Read};
use std::num::NonZero;
use std::ops::Range;
use std::path::Path;

use memmap2::{Advice, Mmap, MmapOptions};
use rustix::fs::{self, fadvise};

/// The system cuts a hint down to the disk's read-ahead size, which is seldom less than this.
const HINT_BYTES: u64 = 128 << 10;

/// Text as an editor saved it, less its byte order mark. A file of more than `limit` bytes is an error.
pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(limit.saturating_add(1)).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is longer than the limit of {limit} bytes")));
    }
    Ok(str::from_utf8(&bytes).map_err(io::Error::other)?.trim_start_matches('\u{feff}').to_owned())
}

/// Starts reading a range into the file cache. A hint that is refused only makes us slower.
pub fn will_read(file: &File, range: Range<u64>) {
    for start in range.clone().step_by(HINT_BYTES as usize) {
        let _ = fadvise(file, start, NonZero::new(HINT_BYTES.min(range.end - start)), fs::Advice::WillNeed);
    }
}

/// A range of a file, read where the file cache holds it. The file must not shrink meanwhile.
pub struct Mapping {
    range: Range<u64>,
    bytes: Mmap,
}

impl Mapping {
    pub fn new(file: &File, range: Range<u64>) -> io::Result<Self> {
        // SAFETY: nobody writes a model that is in use.
        let bytes =
            unsafe { MmapOptions::new().offset(range.start).len((range.end - range.start) as usize).map(file) }?;
        Ok(Self { range, bytes })
    }

    /// A part of the file, once it is in RAM. `None` outside the range, and where touching it might raise a signal.
    pub fn get(&self, part: Range<u64>) -> Option<&[u8]> {
        let start = part.start.checked_sub(self.range.start).filter(|_| part.end <= self.range.end)? as usize;
        let end = (part.end - self.range.start) as usize;
        self.bytes.advise_range(Advice::PopulateRead, start, end - start).ok()?;
        Some(&self.bytes[start..end])
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_mapping_shows_the_file_but_not_what_it_has_lost() {
        let bytes = Vec::from_iter((0..20_000).map(|at| (at % 251) as u8));
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&bytes).unwrap();
        let mapping = Mapping::new(&file, 5000..19_000).unwrap();
        assert_eq!(mapping.get(9000..19_000), Some(&bytes[9000..19_000]));
        file.set_len(10_000).unwrap();
        assert_eq!(mapping.get(9000..19_000), None);
    }
}
