//! The seam between a model and whatever computes it.
//!
//! A model declares its tensors to a [`Loader`] and keeps the handles. The load gives a [`Backend`], on which each
//! [`Pass`] takes some rows (tokens) through the coarse operations of [`Ops`].
//! A row's result has the same bits whatever else is in its window.

mod encoder;
mod experts;
mod fault;
mod layers;
mod loader;
mod occupancy;
mod ops;
mod pages;
mod pass;

pub use encoder::*;
pub use experts::*;
pub use fault::FaultLatch;
pub use layers::*;
pub use loader::*;
pub use occupancy::*;
pub use ops::*;
pub use pages::{PageTables, pool_is_full};
pub use pass::*;

use std::ops::Range;

use crate::Result;

/// The most conversations in a window, and the most rows of each. Every backend takes windows of this many rows.
pub const MAX_WINDOW: usize = 32;
/// The most rows in a window of several conversations.
pub const WIDEST_WINDOW: usize = 128;
/// The most rows of one conversation that can wait for [`Backend::commit`].
pub const MAX_TENTATIVE: usize = 8;

/// A weight matrix in the backend's memory. It takes `columns` values to `rows` values.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Matrix {
    pub id: usize,
    pub rows: usize,
    pub columns: usize,
}

/// Constant f32 values in the backend's memory: norm weights, convolution taps, rotary frequencies.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Vector {
    pub id: usize,
    pub len: usize,
}

/// `width` f32 activations for each row of a pass. They keep their values until an operation overwrites them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Buffer {
    pub id: usize,
    pub width: usize,
}

/// One layer's routed experts. Ids count from 0 in the order of loading.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Experts {
    pub id: usize,
    pub count: usize,
    /// The width of an expert's hidden layer.
    pub width: usize,
}

/// What one layer remembers of each conversation slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Memory {
    pub id: usize,
}

/// The operations of a pass, in order. For equal [`Pass::shape`]s they are equal, so a backend may record and replay.
pub type Program<'a> = &'a dyn Fn(&mut dyn Ops) -> Result<()>;

/// The operations of a target pass, or of a part of one.
///
/// After a part that stops short of the last layer, the pass is paused. It goes on with the next part of the same rows,
/// and only windows of other slots and their drafts may run meanwhile. [`Backend::truncate`] of its first slot
/// gives it up.
pub struct Target<'a> {
    /// The backend's layers, and those of them to run now.
    pub layers: Range<usize>,
    pub part: Range<usize>,
    /// All that one layer passes to the next.
    pub residual: Buffer,
    pub program: LayerProgram<'a>,
}

impl Target<'_> {
    pub fn begins(&self) -> bool {
        self.part.start == self.layers.start
    }

    pub fn pauses(&self) -> bool {
        self.part.end < self.layers.end
    }

    /// The part's operations.
    pub fn run(&self, ops: &mut dyn Ops) -> Result<()> {
        if self.begins() {
            ops.embed(self.residual)?;
        }
        (self.program)(ops, self.part.clone())
    }
}

pub type LayerProgram<'a> = &'a dyn Fn(&mut dyn Ops, Range<usize>) -> Result<()>;

/// Memory that a backend takes, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The most RAM, with every slot full.
    pub ram: u64,
    /// The part of `ram` that holds routed experts.
    pub expert_ram: u64,
    /// What [`Backend::checkpoint`] returns, and [`Backend::read_pages`] for one page.
    pub checkpoint: usize,
    pub page: usize,
    pub vram: u64,
    pub experts_in_vram: usize,
    /// The bytes of dense weights that VRAM has no room for.
    pub offloaded_dense: u64,
    pub experts: usize,
}

/// Running totals since the backend was loaded.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Counters {
    /// Routed (row, expert) pairs, by where their weights were read.
    pub routed_to_vram: u64,
    pub routed_over_pcie: u64,
    pub routed_to_cpu: u64,
    /// The part of `routed_to_vram` that the cards of `expert_gpus` computed.
    pub routed_to_expert_gpus: u64,
    /// Experts copied to VRAM between windows.
    pub swaps: u64,
    /// Seconds that the CPU pool spent on missed experts.
    pub cpu_expert_seconds: f64,
    /// Of experts that RAM lacked.
    pub bytes_from_files: u64,
}

/// How the VRAM that the system grants compares with what a backend has taken. The last is the most pressing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum VramGrant {
    Fits,
    /// It would be faster if it took its VRAM anew: less, so that none is paged, or more.
    Changed,
    /// Its VRAM is paged, and it cannot do with so little.
    TooSmall,
}

/// A device with a model's weights and its conversations' state.
///
/// After an error of the kind [`Device`](crate::ErrorKind::Device) the backend is dead, and every call that can fail
/// returns that error. After any other it goes on, and has lost only the state of the slots that the call was writing.
pub trait Backend: Send {
    /// What the load took.
    fn footprint(&self) -> Footprint;

    /// The most rows in a pass of one conversation; at least [`MAX_WINDOW`]. It may fall whenever a slot takes
    /// memory, but not below the rows of a paused chunk.
    fn max_rows(&self) -> usize;

    /// Computes one pass. When it returns, the logits of `pass.outputs` can be read.
    fn run(&mut self, pass: &Pass, program: Program) -> Result<()>;

    /// [`Backend::run`] for [`Stage::Target`].
    fn run_target(&mut self, pass: &Pass, target: &Target) -> Result<()>;

    /// Takes an image through the declared vision encoder, and returns the last output. No chunk may be paused, and the
    /// results of the last passes are lost.
    fn encode(&mut self, pass: &EncoderPass, program: EncoderProgram) -> Result<Vec<f32>>;

    /// Copies out a buffer's first rows as the last target pass left them.
    fn read_buffer(&mut self, buffer: Buffer, out: &mut [f32]) -> Result<()>;

    /// Makes the first `rows` of the slot's tentative rows part of its recurrent state, and forgets the others.
    /// It must follow each tentative run before the slot's next target pass or checkpoint. A lone row is always kept.
    fn commit(&mut self, slot: usize, rows: usize);

    /// The best tokens of the last pass's output number `output`, counted from the start of `pass.outputs`.
    fn summary(&self, output: usize) -> Summary<'_>;
    /// All logits of that output. For a draft pass they may be rough, and its summary may lack some of the best tokens.
    fn logits(&mut self, output: usize) -> Result<&[f32]>;

    /// Takes memory from the pool for a slot's recurrent state, and for its KV cache up to the end of `positions`, which
    /// it may then write. New memory is zeros. Tells whether there was enough; if not, the slot may have taken a part.
    ///
    /// Whatever writes to a slot does this too, but fails where there is too little.
    fn reserve(&mut self, slot: usize, positions: Range<usize>) -> Result<bool>;
    /// Gives back the slot's pages after its first positions, and with 0 its recurrent state too.
    fn truncate(&mut self, slot: usize, positions: usize) -> Result<()>;
    /// Gives an empty slot another's first positions, without copying them.
    fn share_pages(&mut self, from: usize, to: usize, positions: usize) -> Result<()>;
    /// [`Backend::restore`] from another slot, within the device.
    fn copy_state(&mut self, from: usize, to: usize) -> Result<()>;
    /// Whether the pool has taken so much from the expert cache that idle conversations should leave it.
    fn is_crowded(&self) -> bool {
        false
    }

    /// Copies out the state that cannot be rewound, as it is after the slot's committed rows: DeltaNet matrices and
    /// the recent inputs of convolutions and the indexer. It is empty for models with plain attention alone.
    fn checkpoint(&mut self, slot: usize) -> Result<Vec<u8>>;
    /// Puts a checkpoint of any slot into `slot`, whose KV cache up to that position must be the same conversation's.
    fn restore(&mut self, slot: usize, checkpoint: &[u8]) -> Result<()>;

    /// Copies out some pages of the KV cache, of [`PAGE`] positions each, to park a conversation.
    fn read_pages(&mut self, slot: usize, pages: Range<usize>) -> Result<Vec<u8>>;
    /// Puts such pages back, into any slot, at the same positions.
    fn write_pages(&mut self, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()>;

    /// Fixes the share of missed experts that the GPU reads over PCIe; `None` returns to the configured rule.
    fn set_pcie_share(&mut self, _share: Option<f32>) {}

    /// No work is waiting: workers may sleep, and what was learned may be saved.
    fn rest(&mut self) {}

    fn vram_grant(&self) -> VramGrant {
        VramGrant::Fits
    }

    /// Frees the VRAM that can be filled again without loading. What the slots hold may be lost.
    fn release_vram(&mut self) -> Result<()> {
        Ok(())
    }

    /// Undoes [`Backend::release_vram`]. Until it succeeds, no other method that touches the device is called.
    fn reclaim_vram(&mut self) -> Result<()> {
        Ok(())
    }

    fn counters(&self) -> Counters;

    fn occupancy(&self) -> Occupancy;
}
