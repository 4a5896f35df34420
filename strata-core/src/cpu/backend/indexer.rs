//! The indexer of sparse attention: a key for each block of positions, and each row's choice of blocks.
//!
//! A page holds the keys of the blocks that end in it, as f32 tiles after its KV entries.

use bytemuck::cast_slice_mut;

use super::convolution::ring_offset;
use super::kv_cache::{KvFormat, Tiles};
use super::memories::{Memories, kv_page_len};
use super::ops::Runner;
use super::rope::place_head;
use super::rows::row_of;
use crate::Result;
use crate::backend::{Attention, AttentionInputs, HeadNorms, IndexInputs, IndexerShape, PAGE, Row};
use crate::pool::Disjoint;
use crate::quant::TILE;

fn blocks_per_page(shape: IndexerShape) -> usize {
    PAGE.div_ceil(shape.block).next_multiple_of(TILE)
}

pub fn page_len(shape: IndexerShape) -> usize {
    blocks_per_page(shape) * shape.head_width
}

/// Whether a row has more complete blocks than it may attend to.
pub fn is_sparse(shape: &IndexerShape, row: &Row) -> bool {
    (row.position + 1) / shape.block > shape.chosen_blocks
}

/// The positions that a sparse row sees: its chosen blocks, and then the tail.
pub fn seen(shape: &IndexerShape, chosen: &[u32], position: usize) -> impl Iterator<Item = usize> {
    let size = shape.block;
    let end = position + 1;
    let blocks = chosen.iter().flat_map(move |&block| block as usize * size..(block as usize + 1) * size);
    blocks.chain(end - end % size..end)
}

fn parts(inputs: &AttentionInputs, layer: &Attention) -> Option<(IndexerShape, IndexInputs, HeadNorms)> {
    Some((layer.shape.indexer?, inputs.index?, layer.index_norms?))
}

impl Runner<'_> {
    pub(super) fn store_block_keys(&mut self, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        let Some((shape, inputs, norms)) = parts(inputs, layer) else { return Ok(()) };
        let IndexerShape { head_width: width, block, .. } = shape;
        let raw_keys = self.read(inputs.key);
        let norm = self.normaliser(&norms.key);
        let offset = kv_page_len(&layer.shape, self.memories.format);
        let place = self.memories.place(layer.memory);
        let [mean, key, turns] = &mut self.workspace.temporaries;
        let (mean, key) = (mean.scratch(width)?, key.scratch(width)?);
        let turns = turns.scratch(2 * layer.rope.pairs())?.as_chunks_mut().0;
        for (row, raw) in self.pass.rows.iter().zip(raw_keys.chunks_exact(width)) {
            let ring = &mut self.memories.states[place.state(row.slot)..];
            ring[ring_offset(width, block, row.position)..][..width].copy_from_slice(raw);
            if (row.position + 1).is_multiple_of(block) {
                let first = row.position + 1 - block;
                mean.fill(0.0);
                for position in first..=row.position {
                    self.simd.add_scaled(mean, &ring[ring_offset(width, block, position)..], (block as f32).recip());
                }
                turns
                    .iter_mut()
                    .zip(layer.rope.rotation(first, row.lags.block))
                    .for_each(|(place, turn)| *place = turn);
                place_head(key, mean, Some(norm), &layer.rope, turns);
                let index = row.position % PAGE / block;
                let start = place.page(&self.memories.tables, row.slot, row.position / PAGE)
                    + offset
                    + index / TILE * TILE * width
                    + index % TILE;
                let places = self.memories.pages[start..].iter_mut().step_by(TILE);
                places.zip(&*key).for_each(|(place, value)| *place = *value);
            }
        }
        Ok(())
    }

    /// Fills `chosen_blocks` for the sparse rows, in rising order.
    pub(super) fn choose_blocks(&mut self, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        let Some((shape, inputs, norms)) = parts(inputs, layer) else { return Ok(()) };
        let IndexerShape { heads, head_width: width, block, chosen_blocks } = shape;
        let rows = self.pass.rows;
        let Some(end) = rows.iter().filter(|row| is_sparse(&shape, row)).map(|row| row.position + 1).max() else {
            return Ok(());
        };
        let simd = self.simd;
        let inputs = &*self.read(inputs.query);
        let norm = self.normaliser(&norms.query);
        let offset = kv_page_len(&layer.shape, self.memories.format);
        let stride = blocks_per_page(shape);
        let rotations = &self.workspace.rotations;
        let place = self.memories.place(layer.memory);
        let Memories { pages, tables, .. } = &*self.memories;
        let chosen = Disjoint::new(self.workspace.chosen_blocks.scratch(rows.len() * chosen_blocks)?);

        let scratch = [heads * width, heads * stride, 2 * (end / block).next_power_of_two()];
        self.compute.for_each_with(rows.len(), scratch, |index, [queries, scores, ranking]| {
            let row = &rows[index];
            if !is_sparse(&shape, row) {
                return;
            }
            for (query, input) in queries.chunks_mut(width).zip(row_of(inputs, index, heads * width).chunks(width)) {
                place_head(query, input, Some(norm), &layer.rope, row_of(rotations, index, layer.rope.pairs()));
            }
            // Scores are not negative, so their inverted bits above the block's number sort the best first.
            let ranking = &mut cast_slice_mut::<f32, u64>(ranking)[..(row.position + 1) / block];
            for page in 0..=row.position / PAGE {
                let blocks = page * PAGE / block..ranking.len().min((page + 1) * PAGE / block);
                let words = &pages[place.page(tables, row.slot, page) + offset..];
                let keys = Tiles { format: KvFormat::F32, words, count: blocks.len().div_ceil(TILE), lines: width };
                scores.fill(0.0);
                keys.accumulate(simd, (scores, stride), queries, width);
                for (index, block) in blocks.enumerate() {
                    let score = scores.chunks(stride).fold(0.0_f32, |sum, scores| sum + scores[index].max(0.0));
                    ranking[block] = u64::from(!score.to_bits()) << 32 | block as u64;
                }
            }
            let best = ranking.select_nth_unstable(chosen_blocks).0;
            // SAFETY: each task has its own row.
            let chosen = unsafe { chosen.write(index * chosen_blocks, chosen_blocks) };
            chosen.iter_mut().zip(best).for_each(|(block, rank)| *block = *rank as u32);
            chosen.sort_unstable();
        })
    }
}
