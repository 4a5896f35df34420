//! Brings VRAM the experts that RAM lacks: one pinned buffer is read from the files while the other crosses PCIe.

use crate::Result;
use crate::backend::Declared;
use crate::experts::{FileTier, RamTier};
use crate::gpu::driver::{Event, Gpu, PinnedMemory, Stream};
use crate::gpu::pointer::Ptr;
use crate::pool::Pool;

/// The experts in each buffer.
const LOAD: usize = 32;

pub struct StagingBuffers([(PinnedMemory, Event); 2]);

impl StagingBuffers {
    /// Of each buffer.
    pub fn bytes(declared: &Declared) -> usize {
        declared.most(|layer| LOAD.min(layer.sources.len()) * layer.layout().bytes)
    }

    pub fn new(gpu: &Gpu, declared: &Declared) -> Result<Self> {
        let buffer = || Ok((PinnedMemory::new(gpu, Self::bytes(declared))?, Event::new(gpu)?));
        Ok(Self([buffer()?, buffer()?]))
    }

    /// Reads each expert, and queues its copy to its place.
    pub fn upload(
        &mut self,
        copies: &Stream,
        files: &mut FileTier,
        pool: &mut Pool,
        ram: &RamTier,
        experts: &[(usize, Ptr<u8>)],
    ) -> Result<()> {
        let size = ram.layout.bytes;
        for load in experts.chunks(LOAD) {
            self.0.swap(0, 1);
            let (buffer, copied) = &self.0[0];
            copied.synchronize()?;
            // SAFETY: the buffer is ours alone, and its last copy has ended.
            let blobs = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr(), buffer.len()) };
            ram.read(files, pool, load.iter().map(|&(expert, _)| expert), blobs)?;
            for ((_, to), blob) in load.iter().zip(blobs.chunks_exact(size)) {
                // SAFETY: the buffer is pinned, and is left alone until `copied`. The place is in VRAM.
                unsafe { copies.copy_to_device(to.address(), blob.as_ptr(), size) }?;
            }
            copies.record(copied)?;
            copies.flush()?;
        }
        Ok(())
    }
}
