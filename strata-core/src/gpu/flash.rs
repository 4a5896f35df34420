//! The sizes and the scratch arrays of `kernels/flash.cu`.

use super::Context;
use super::args::{FLASH_STEP, FLASH_THREADS, FlashArgs};
use super::pointer::Cursor;
use crate::backend::AttentionShape;

/// The positions that are expanded at a time. Tests have short contexts, and must cross segments too.
pub const SEGMENT: usize = if cfg!(test) { 2 * FLASH_STEP } else { 16_384 };
/// A row of a sparse layer takes flash attention while it sees one in so many of the positions before it. Gathering
/// costs about that much more for a position.
const SPARSEST: usize = 3;

/// What flash attention makes of a layer.
#[derive(Clone, Copy)]
pub struct FlashShape {
    /// Of a padded head.
    pub width: usize,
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
    /// `None` if the heads are too wide.
    pub fn of(context: &Context, shape: &AttentionShape) -> Option<Self> {
        let width = [64, 128, 256].into_iter().find(|&width| width >= shape.key_width.max(shape.value_width))?;
        let sparse_end = shape.indexer.map(|indexer| SPARSEST * indexer.chosen_blocks * indexer.block);
        let end = context.capacity.context.min(sparse_end.unwrap_or(usize::MAX)).next_multiple_of(FLASH_STEP);
        Some(Self {
            width,
            kv_heads: shape.kv_heads,
            group: shape.heads / shape.kv_heads,
            end,
            capacity: end.min(SEGMENT),
            mark_words: sparse_end.map_or(0, |_| end / 32),
        })
    }

    pub fn block_lines(self) -> usize {
        if self.width == 64 { FLASH_THREADS } else { FLASH_THREADS / 2 }
    }

    /// For one KV head.
    pub fn blocks(self, rows: usize) -> usize {
        (rows * self.group).div_ceil(self.block_lines())
    }
}

impl FlashArgs {
    /// Only the arrays, for launches of up to `rows` rows.
    pub fn scratch(cursor: &mut Cursor, context: &Context, rows: usize) -> Self {
        let shapes = || context.declared.attention_shapes().filter_map(|shape| FlashShape::of(context, &shape));
        let most = |size: &dyn Fn(FlashShape) -> usize| shapes().map(size).max().unwrap_or(0);
        let halves = most(&|shape| shape.kv_heads * shape.capacity * shape.width);
        Self {
            queries: cursor
                .take(most(&|shape| shape.kv_heads * shape.blocks(rows) * shape.block_lines() * shape.width)),
            keys: cursor.take(halves),
            values: cursor.take(halves),
            marks: cursor.take(most(&|shape| rows * shape.mark_words)),
            ..Self::default()
        }
    }
}
