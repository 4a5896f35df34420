//! Copies between VRAM and borrowed slices.
//!
//! A copy that times out stays queued after the borrow has ended, so the GPU is never given the slice. The bytes pass
//! through a pinned staging buffer, one half of which crosses PCIe while the host copies the other.

use std::sync::MutexGuard;

use super::device::lock;
use super::{Address, PinnedMemory, Stream};
use crate::Result;

/// Each half of the staging buffer.
const PIECE_BYTES: usize = 512 << 10;

impl Stream {
    /// Copies after all queued work, and waits for the copy.
    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        self.gpu().check_vram(to, from.len())?;
        let (halves, _exclusive) = self.staging()?;
        for (index, piece) in from.chunks(PIECE_BYTES).enumerate() {
            // SAFETY: this half's last copy ended before the other half's was queued.
            unsafe { halves[index % 2].copy_from_nonoverlapping(piece.as_ptr(), piece.len()) };
            self.synchronize()?;
            // SAFETY: the half is left alone until the stream has been idle again, and the target is VRAM.
            unsafe { self.copy_to_device(to + (index * PIECE_BYTES) as Address, halves[index % 2], piece.len()) }?;
            self.flush()?;
        }
        self.synchronize()
    }

    /// Copies after all queued work, and waits for the copy.
    pub fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        self.gpu().check_vram(from, to.len())?;
        let (halves, _exclusive) = self.staging()?;
        let total = to.len();
        let request = |index: usize| {
            let offset = index * PIECE_BYTES;
            let bytes @ 1.. = total.saturating_sub(offset).min(PIECE_BYTES) else { return Ok(()) };
            // SAFETY: the half is left alone until the stream has been idle again, and the source is VRAM.
            unsafe { self.copy_to_host(halves[index % 2], from + offset as Address, bytes) }?;
            self.flush()
        };
        request(0)?;
        for (index, piece) in to.chunks_mut(PIECE_BYTES).enumerate() {
            self.synchronize()?;
            request(index + 1)?;
            // SAFETY: this half's copy has ended, and the next one goes to the other half.
            unsafe { piece.as_mut_ptr().copy_from_nonoverlapping(halves[index % 2], piece.len()) };
        }
        Ok(())
    }

    /// Takes the staging buffer's halves, which are made at their first use, and waits until no copy uses them.
    fn staging(&self) -> Result<([*mut u8; 2], MutexGuard<'_, Option<PinnedMemory>>)> {
        let mut buffer = lock(&self.staging);
        self.synchronize()?;
        let start = match &*buffer {
            Some(buffer) => buffer.as_ptr(),
            None => buffer.insert(PinnedMemory::new(self.gpu(), 2 * PIECE_BYTES)?).as_ptr(),
        };
        Ok(([start, start.wrapping_add(PIECE_BYTES)], buffer))
    }
}
