//! The sizes and the scratch arrays of `kernels/flash.cu`.

use super::Context;
use super::args::{FLASH_STEP, FLASH_THREADS, FlashArgs, HEAD_WIDTH, LINE_PADDING};
use super::pointer::Cursor;
use crate::backend::AttentionShape;

/// The positions that are expanded at a time. Tests have short contexts, and must cross segments too.
pub const SEGMENT: usize = if cfg!(test) { 2 * FLASH_STEP } else { 16_384 };
/// A row of a sparse layer takes flash attention while it sees one in so many of the positions before it. Gathering
/// costs about that much more for a position.
const SPARSEST: usize = 3;

/// The queries in a block of the kernel for heads of this padded width.
pub fn block_lines(width: usize) -> usize {
    if width <= 80 { FLASH_THREADS } else { FLASH_THREADS / 2 }
}

/// What flash attention makes of a layer.
#[derive(Clone, Copy)]
pub struct FlashShape {
    /// Of the values that one launch sums, and of a key. Both are padded.
    pub width: usize,
    pub key_width: usize,
    pub is_wide: bool,
    pub kv_heads: usize,
    group: usize,
    /// Rows from this position on gather their own keys and values.
    pub end: usize,
    /// The positions that the scratch arrays hold.
    pub capacity: usize,
    /// Of one row's mask.
    pub mark_words: usize,
}

impl FlashShape {
    pub fn of(context: &Context, shape: &AttentionShape) -> Self {
        let is_wide = shape.is_wide();
        let width =
            if is_wide { HEAD_WIDTH } else { shape.key_width.max(shape.value_width).next_power_of_two().max(64) };
        let sparse_end = shape.indexer.map(|indexer| SPARSEST * indexer.chosen_blocks * indexer.block);
        let end = context.capacity.context.min(sparse_end.unwrap_or(usize::MAX)).next_multiple_of(FLASH_STEP);
        Self {
            width,
            key_width: if is_wide { shape.scored_width().next_multiple_of(FLASH_STEP) } else { width },
            is_wide,
            kv_heads: shape.kv_heads,
            group: shape.heads / shape.kv_heads,
            end,
            capacity: end.min(SEGMENT),
            mark_words: sparse_end.map_or(0, |_| end / 32),
        }
    }

    /// The dynamic shared memory of a block: a step of wide keys.
    pub fn shared_bytes(self) -> usize {
        if self.is_wide { FLASH_STEP / 2 * (2 * self.key_width + LINE_PADDING) } else { 0 }
    }

    pub fn block_lines(self) -> usize {
        block_lines(self.width)
    }

    /// For one KV head.
    pub fn blocks(self, rows: usize) -> usize {
        (rows * self.group).div_ceil(self.block_lines())
    }
}

impl FlashArgs {
    /// Only the arrays, for launches of up to `rows` rows.
    pub fn scratch(cursor: &mut Cursor, context: &Context, rows: usize) -> Self {
        let shapes = || context.declared.attention_shapes().map(|shape| FlashShape::of(context, &shape));
        let most = |size: &dyn Fn(FlashShape) -> usize| shapes().map(size).max().unwrap_or(0);
        Self {
            queries: cursor
                .take(most(&|shape| shape.kv_heads * shape.blocks(rows) * shape.block_lines() * shape.key_width)),
            keys: cursor.take(most(&|shape| shape.kv_heads * shape.capacity * shape.key_width)),
            values: cursor.take(most(&|shape| shape.kv_heads * shape.capacity * shape.width)),
            marks: cursor.take(most(&|shape| rows * shape.mark_words)),
            ..Self::default()
        }
    }
}
