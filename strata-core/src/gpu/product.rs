//! Sizes the blocks of the kernels that multiply a window, to match `kernels/common/product.h`. No result depends on it.

use super::args::{BATCH, NARROW_THREADS, ProjectPart, Weights};
use super::driver::Device;
use super::pointer::Ptr;
use crate::quant::arithmetic::{GROUP, span};
use crate::quant::{Format, TILE, packed_format};

/// Shared memory is shared out so that three blocks fit on a multiprocessor, but a block may always take this much.
const LEAST_SHARED_BYTES: usize = 48 << 10;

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
        4 * self.codebook_words as usize + vectors * bytes_for_a_vector(self.format(), self.columns as usize, tiles)
    }
}

/// The shared memory for one staged vector and its sums.
pub fn bytes_for_a_vector(format: Format, columns: usize, tiles: usize) -> usize {
    let span = span(packed_format(format));
    let staged = if format.is_quantised() { span + span / GROUP * 8 } else { span * 4 };
    columns.div_ceil(span) * (staged + tiles * TILE * 4)
}

/// A block that multiplies. It has a slot of 16 threads for each span in a round.
#[derive(Clone, Copy)]
pub struct ProductBlock {
    slots: usize,
    shared_bytes: usize,
}

impl ProductBlock {
    /// A block for `spans` spans, in even rounds of at most `threads`.
    pub fn new(device: &Device, spans: usize, threads: usize) -> Self {
        let rounds = spans.div_ceil(threads / TILE);
        let shared_bytes = (device.shared_bytes as usize / 3).max(LEAST_SHARED_BYTES);
        Self { slots: spans.div_ceil(rounds).next_multiple_of(2), shared_bytes }
    }

    /// The block that wastes fewest slots on a matrix. One with few tiles gets large blocks, which need fewer rounds.
    pub fn for_matrix(device: &Device, weights: &Weights, copies: usize, threads: usize) -> Self {
        let (spans, tiles) = (weights.spans(), weights.tiles());
        let threads = if tiles * copies <= device.multiprocessors as usize { threads } else { NARROW_THREADS };
        Self::new(device, spans * (NARROW_THREADS / TILE / spans).clamp(1, tiles), threads)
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
            unused: 0,
        }
    }
}

impl ProjectPart {
    pub fn blocks(&self) -> usize {
        self.weights.tiles().div_ceil(self.tiles_per_block as usize)
    }

    pub fn shared_bytes(&self) -> usize {
        self.weights.shared_bytes(self.tiles_per_block as usize, self.batch as usize)
    }
}
