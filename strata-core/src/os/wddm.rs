//! The memory that Windows grants this process on a GPU. Allocations past it succeed, and are then paged for each use.

use super::system;

/// How Windows names a GPU.
pub type Luid = [u8; 8];

/// With the numbers of `D3DKMT_MEMORY_SEGMENT_GROUP`.
#[derive(Clone, Copy)]
pub enum Segment {
    Vram = 0,
    /// The host's memory that the GPU can reach.
    Pinned = 1,
}

/// In bytes. Windows changes the limit as other programs come and go.
#[derive(Debug, Clone, Copy)]
pub struct Budget {
    pub limit: usize,
    pub used: usize,
}

impl Budget {
    pub fn left(self) -> usize {
        self.limit.saturating_sub(self.used)
    }
}

/// A GPU as Windows sees it. There is none on Linux, or for a card that computes in TCC mode.
pub struct Adapter(system::Adapter);

impl Adapter {
    pub fn open(luid: Luid) -> Option<Self> {
        system::Adapter::open(luid).map(Self)
    }

    /// `None` for a segment that it lacks, as an APU has only one.
    pub fn budget(&self, segment: Segment) -> Option<Budget> {
        let (limit, used) = self.0.limit_and_usage(segment as i32)?;
        (limit > 0).then_some(Budget { limit, used })
    }
}
