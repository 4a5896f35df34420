//! Sizes the blocks of the kernels that multiply a window, to match `kernels/common/matmul.h`. No result depends on it.

use super::args::*;
use super::driver::Device;
use super::pointer::Ptr;
use crate::Architecture;
use crate::quant::arithmetic::{GROUP, span};
use crate::quant::{Format, TILE};

/// Shared memory is shared out so that two blocks fit on a multiprocessor, but a block may always take this much.
const LEAST_SHARED_BYTES: usize = 48 << 10;
/// What a kernel that multiplies has beside its dynamic shared memory, with what the driver keeps for each block.
const FIXED_SHARED_BYTES: usize = 2 << 10;

/// Blocks of this many threads are small enough for two to share a multiprocessor.
const NARROW_THREADS: usize = MATMUL_THREADS / 2;

impl Weights {
    pub fn format(&self) -> Format {
        Format::from_id(self.format as u32).expect("weights are made from a format")
    }

    pub fn tiles(&self) -> usize {
        (self.rows as usize).div_ceil(TILE)
    }

    pub fn spans(&self) -> usize {
        (self.columns as usize).div_ceil(span(self.format()))
    }

    /// What `multiply` takes for these tiles and vectors.
    pub fn shared_bytes(&self, tiles: usize, vectors: usize) -> usize {
        let span = span(self.format());
        let sums = vectors * self.spans() * tiles * TILE * 4;
        if !self.format().is_quantised() {
            return vectors * self.spans() * span * 4 + sums;
        }
        let staged = self.spans() * (span + span / GROUP * size_of::<GroupScale>()) + 2 * STAGE_GAP;
        (4 * self.codebook_words as usize).max(STAGE_ZEROS) + vectors * staged + sums
    }

    /// What a kernel of up to `threads` threads may take beside that, for AMD's wide loads.
    pub fn transpose_bytes(&self, device: &Device, threads: usize) -> usize {
        let is_amd = Architecture(&device.arch).capability().is_none();
        if is_amd && self.format().is_quantised() { 16 * threads } else { 0 }
    }

    /// What `multiply_whole_rows` takes, which keeps one sum for each thread.
    pub fn whole_rows_shared_bytes(&self, vectors: usize) -> usize {
        self.shared_bytes(0, vectors) + vectors * EXPERT_THREADS * 4
    }

    /// A router has too few tiles to keep the GPU busy. So each is cut into slices of columns, which count as tiles and
    /// are added up later. Gives those weights, and the number of slices.
    pub fn sliced(self) -> (Self, usize) {
        let spans = self.spans();
        let is_whole = !self.format().is_quantised() && spans * span(self.format()) == self.columns as usize;
        let even = (1..=ROUTER_SLICES).filter(|&slices| slices == 1 || is_whole && spans.is_multiple_of(slices));
        let slices = even.min_by_key(|slices| (spans / slices).div_ceil(PROJECT_THREADS / TILE)).unwrap_or(1);
        let weights = Self {
            rows: (self.tiles() * slices * TILE) as i32,
            columns: self.columns / slices as i32,
            tile_bytes: self.tile_bytes / slices as i64,
            ..self
        };
        (weights, slices)
    }
}

/// What `ffn_hidden` takes. Matrices of one format share their staged vectors.
pub fn hidden_shared_bytes(gate: &Weights, up: &Weights, vectors: usize) -> usize {
    match gate.format == up.format {
        true => gate.shared_bytes(4, vectors),
        false => gate.shared_bytes(2, vectors) + up.shared_bytes(2, vectors),
    }
}

/// What `mix_up` takes.
pub fn mix_up_shared_bytes(up: &Weights, streams: usize, vectors: usize) -> usize {
    up.shared_bytes(2 * streams, vectors) + vectors * streams * GROUP * size_of::<f32>()
}

/// A mixer's `down` and `inject` matrices, as a block of `mix_down` sees them for the widest share of a stream.
pub struct MixShares([Weights; 2]);

impl MixShares {
    /// A mixer without an `inject` matrix has the default there.
    pub fn new(down: Weights, inject: Weights, streams: usize) -> Self {
        let columns = down.columns as usize;
        let width = columns / streams;
        let block = if down.format().is_quantised() || inject.format().is_quantised() { LARGEST_BLOCK } else { 1 };
        let extent = |start: usize| (start + width).next_multiple_of(block).min(columns) - start / block * block;
        let widest = (0..columns).step_by(width).map(extent).max().unwrap_or(0);
        Self([down, inject].map(|weights| Weights { columns: widest as i32, ..weights }))
    }

    pub fn matrices(&self) -> impl Iterator<Item = Weights> {
        self.0.into_iter().filter(|weights| weights.rows > 0)
    }

    pub fn tiles(&self) -> usize {
        self.matrices().map(|weights| weights.tiles()).sum()
    }

    /// What the blocks write for one stream of a row.
    pub fn partial_floats(&self) -> usize {
        self.tiles() * TILE + 4
    }

    pub fn shared_bytes(&self, vectors: usize) -> usize {
        self.matrices().map(|weights| weights.shared_bytes(1, vectors)).max().unwrap_or(0)
    }

    /// The least shared memory that a GPU must have.
    pub fn least_shared_bytes(&self) -> usize {
        self.shared_bytes(1) + FIXED_SHARED_BYTES
    }
}

/// A block that multiplies. It has a slot of 16 threads for each span in a round.
#[derive(Clone, Copy)]
pub struct MatmulBlock {
    slots: usize,
    shared_bytes: usize,
}

impl MatmulBlock {
    /// A block for `spans` spans, in even rounds of at most `threads`.
    pub fn new(device: &Device, spans: usize, threads: usize) -> Self {
        let rounds = spans.div_ceil(threads / TILE);
        let shared_bytes = (device.shared_bytes as usize / 2 - FIXED_SHARED_BYTES).max(LEAST_SHARED_BYTES);
        Self { slots: spans.div_ceil(rounds).next_multiple_of(2), shared_bytes }
    }

    /// The block that wastes fewest slots on a matrix. One with few tiles gets large blocks, which need fewer rounds.
    pub fn for_matrix(device: &Device, weights: &Weights, copies: usize, threads: usize) -> Self {
        let (spans, tiles) = (weights.spans(), weights.tiles());
        let narrow = threads.min(NARROW_THREADS);
        let threads = if tiles * copies <= device.multiprocessors as usize { threads } else { narrow };
        Self::new(device, spans * (narrow / TILE / spans).clamp(1, tiles), threads)
    }

    /// The same for one of `blocks` blocks that have `spans` spans each.
    pub fn for_blocks(device: &Device, spans: usize, blocks: usize) -> Self {
        Self::new(
            device,
            spans,
            if blocks <= device.multiprocessors as usize { MATMUL_THREADS } else { NARROW_THREADS },
        )
    }

    /// A block whose slots take several tiles in turn, so that all of them have work.
    pub fn full(device: &Device, threads: usize) -> Self {
        Self::new(device, threads / TILE, threads)
    }

    /// A block of a feed-forward network's kernel for one format.
    pub fn of_whole_rows() -> Self {
        Self { slots: EXPERT_THREADS / TILE, shared_bytes: LEAST_SHARED_BYTES }
    }

    pub fn threads(self) -> usize {
        self.slots * TILE
    }

    /// How many of `vectors` vectors to take at once, given the shared memory for a number of them.
    pub fn batch(self, vectors: usize, shared_bytes: impl Fn(usize) -> usize) -> usize {
        let vectors = vectors.min(BATCH);
        let most = (1..=vectors).rfind(|&batch| shared_bytes(batch) <= self.shared_bytes).unwrap_or(1);
        vectors.div_ceil(vectors.div_ceil(most))
    }

    /// A matrix's share of a launch, in blocks of about `rounds` rounds. The caller sets its `end_block`.
    pub fn part(self, out: Ptr<f32>, weights: Weights, rounds: usize, vectors: usize) -> ProjectPart {
        let tiles = (rounds * self.slots / weights.spans()).clamp(1, weights.tiles());
        ProjectPart {
            out,
            weights,
            end_block: 0,
            tiles_per_block: tiles as i32,
            batch: self.batch(vectors, |batch| weights.shared_bytes(tiles, batch)) as i32,
            slices: 1,
            slice_blocks: 1,
            unused: 0,
        }
    }
}

impl ProjectPart {
    pub fn blocks(&self) -> usize {
        self.weights.tiles().div_ceil(self.tiles_per_block as usize)
    }

    pub fn batches(&self, vectors: usize) -> usize {
        vectors.div_ceil(self.batch as usize)
    }

    pub fn shared_bytes(&self) -> usize {
        self.weights.shared_bytes(self.tiles_per_block as usize, self.batch as usize)
    }
}
