//! Sizes the blocks of the kernels that multiply a window, to match `kernels/common/product.h`.

use super::args::{BATCH, PRODUCT_THREADS, Weights};
use crate::quant::arithmetic::{GROUP, span};
use crate::quant::{Format, TILE};

/// Slots in a block when nothing speaks for another number: one round for the spans of 2,560 quantised columns.
const USUAL_SLOTS: usize = 20;
/// Every GPU gives a block this much shared memory, with 8 KiB to spare for more totals.
const SHARED_BYTES: usize = 56 << 10;

impl Weights {
    pub fn format(&self) -> Format {
        Format::from_id(self.format as u32).expect("weights are made from a format")
    }

    pub fn tiles(&self) -> usize {
        (self.rows as usize).div_ceil(TILE)
    }

    fn spans(&self) -> usize {
        (self.columns as usize).div_ceil(span(self.format()))
    }
}

/// A block that multiplies up to `vectors` vectors. It has a slot of 16 threads for each span in a round.
#[derive(Clone, Copy)]
pub struct ProductBlock {
    slots: usize,
    vectors: usize,
}

impl ProductBlock {
    /// The block that wastes fewest slots on the first matrix and has room for them all. No result depends on it.
    pub fn new(vectors: usize, matrices: &[Weights]) -> Self {
        let spans = matrices[0].spans();
        Self::fitted(spans * (USUAL_SLOTS / spans).clamp(1, matrices[0].tiles()), vectors, matrices)
    }

    /// As [`ProductBlock::new`], for a block that is given a single tile.
    pub fn for_one_tile(vectors: usize, matrices: &[Weights]) -> Self {
        Self::fitted(matrices[0].spans(), vectors, matrices)
    }

    fn fitted(spans: usize, vectors: usize, matrices: &[Weights]) -> Self {
        let slots = spans.div_ceil(spans.div_ceil(PRODUCT_THREADS / TILE));
        let mut block = Self { slots: slots.next_multiple_of(2), vectors: vectors.min(BATCH) };
        while matrices.iter().any(|weights| block.shared_bytes(weights, 8) > SHARED_BYTES) {
            block.slots -= 2;
        }
        block
    }

    pub fn threads(self) -> usize {
        self.slots * TILE
    }

    pub fn tiles_at_once(self, weights: &Weights) -> usize {
        (self.slots / weights.spans()).max(1)
    }

    /// For the totals of `tiles` tiles, and the scratch memory of `multiply`.
    pub fn shared_bytes(self, weights: &Weights, tiles: usize) -> usize {
        let format = weights.format();
        let columns = weights.spans().min(self.slots) * span(format);
        let staged = if format.is_quantised() { columns + columns / GROUP * 8 } else { columns * 4 };
        4 * weights.codebook_words as usize + self.vectors * (4 * TILE * (tiles + self.slots) + staged)
    }
}
