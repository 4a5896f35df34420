//! Reading and writing at any place in a file, from any number of threads.

use std::fs::File;
use std::io::{self, Read, Write};
use std::ops::Range;

use memmap2::{Mmap, MmapOptions};

use super::system;

/// A file from an offset on. It leaves the file's own position undefined.
pub struct At<'a>(pub &'a File, pub u64);

impl Read for At<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        system::read_at(self.0, bytes, self.1).inspect(|&count| self.1 += count as u64)
    }
}

impl Write for At<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        system::write_at(self.0, bytes, self.1).inspect(|&count| self.1 += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A range of a file as memory. The file must not shrink meanwhile.
pub struct Mapping {
    range: Range<u64>,
    bytes: Mmap,
}

impl Mapping {
    /// Read where the file cache holds it.
    pub fn new(file: &File, range: Range<u64>) -> io::Result<Self> {
        // SAFETY: nobody writes a model that is in use.
        let bytes =
            unsafe { MmapOptions::new().offset(range.start).len((range.end - range.start) as usize).map(file) }?;
        Ok(Self { range, bytes })
    }

    /// A copy that has come straight from the disk, if the file is better read past the file cache.
    pub fn unbuffered(file: &File, range: Range<u64>) -> Option<Self> {
        let (start, bytes) = system::read_unbuffered(file, range.clone())?;
        Some(Self { range: start..range.end, bytes })
    }

    /// A part of the file, once it is in RAM. `None` outside the range, and where touching it might raise a signal.
    pub fn get(&self, part: Range<u64>) -> Option<&[u8]> {
        let start = part.start.checked_sub(self.range.start).filter(|_| part.end <= self.range.end)? as usize;
        let end = (part.end - self.range.start) as usize;
        system::populate(&self.bytes, start..end).then(|| &self.bytes[start..end])
    }
}
