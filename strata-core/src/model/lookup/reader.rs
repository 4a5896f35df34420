//! Reads scattered rows of a table, which may be in the file cache or on the disk.

use std::time::{Duration, Instant};

use crate::Result;
use crate::gguf::Rows;

/// A read that takes this long has gone to the disk or was interrupted. Two interrupts seldom come within so few reads.
const DISK: Duration = Duration::from_micros(20);
const NEARBY_READS: usize = 64;
/// The rows that one thread has the disk read at once.
pub const IN_FLIGHT: usize = 1024;

/// Goes through a list of rows in order. Once some have come from the disk, it asks for the next ones all at once.
pub struct Reader<'a> {
    rows: &'a Rows,
    indices: &'a [usize],
    /// The disk has been told of the turns before this.
    hinted: usize,
    last_slow: Option<usize>,
}

impl<'a> Reader<'a> {
    pub fn new(rows: &'a Rows, indices: &'a [usize]) -> Self {
        Self { rows, indices, hinted: 0, last_slow: None }
    }

    /// Reads the row at this place in the list.
    pub fn read(&mut self, turn: usize, bytes: &mut [u8]) -> Result<()> {
        let start = Instant::now();
        self.rows.read(self.indices[turn], bytes)?;
        if start.elapsed() >= DISK && self.last_slow.replace(turn).is_some_and(|last| turn - last <= NEARBY_READS) {
            let end = self.indices.len().min(turn + IN_FLIGHT);
            let next = &self.indices[self.hinted.max(turn + 1)..end];
            next.iter().for_each(|&index| self.rows.slice(index..index + 1).will_read());
            self.hinted = end;
        }
        Ok(())
    }

    pub fn has_met_the_disk(&self) -> bool {
        self.hinted > 0
    }
}
