//! Attention, a page at a time with a running softmax.

use std::array::from_fn;
use std::ops::Range;

use super::indexer;
use super::kv_cache::KvCache;
use super::memories::RING_ROWS;
use super::ops::{Runner, Task, Workspace};
use super::rope::place_head;
use super::rows::row_of;
use crate::Result;
use crate::backend::{Attention, AttentionInputs, AttentionShape, Buffer, PAGE};
use crate::cpu::lanes::Simd;
use crate::cpu::vector::{softmax_weight, update};
use crate::pool::Disjoint;
use crate::quant::TILE;
use crate::quant::arithmetic::{sigmoid, soft_cap};

/// The most queries in a task. They read each page from the cache.
pub const QUERIES: usize = 16;

/// Some queries' weighted sums over the KV entries that they have met.
pub struct Softmax<'a> {
    simd: Simd,
    cache: KvCache,
    soft_cap: Option<f32>,
    queries: &'a [f32],
    expanded: &'a mut [f32],
    scores: &'a mut [f32],
    sums: &'a mut [f32],
    largest: [f32; QUERIES],
    totals: [f32; QUERIES],
}

impl<'a> Softmax<'a> {
    /// For `count` queries, which have met nothing yet.
    pub fn new(
        simd: Simd,
        cache: KvCache,
        count: usize,
        queries: &'a [f32],
        [scores, sums, expanded]: [&'a mut [f32]; 3],
    ) -> Self {
        let (scores, sums) = (&mut scores[..count * PAGE], &mut sums[..count * cache.padded_value_width()]);
        sums.fill(0.0);
        // It is finite, so that a page of which a query sees nothing leaves it as it was.
        let largest = [f32::MIN; QUERIES];
        Self { simd, cache, soft_cap: None, queries, expanded, scores, sums, largest, totals: [0.0; QUERIES] }
    }

    /// Each query's sums, and the factor that they still lack.
    pub fn results(&self) -> impl Iterator<Item = (&[f32], f32)> {
        self.sums.chunks(self.cache.padded_value_width()).zip(self.totals.map(f32::recip))
    }

    /// Meets the first `count` entries of a page, of which each query sees `seen(query)`.
    pub fn meet(&mut self, page: &[f32], count: usize, seen: impl Fn(usize) -> Range<usize>) {
        let simd = self.simd;
        let (cache, page) = self.cache.readable(simd, page, count, self.expanded);
        cache.score(simd, self.scores, self.queries, page, count);
        let rows = self.scores.chunks_exact_mut(PAGE).zip(self.sums.chunks_exact_mut(cache.padded_value_width()));
        for (query, (scores, sums)) in rows.enumerate() {
            let scores = &mut scores[..count.next_multiple_of(TILE)];
            if let Some(cap) = self.soft_cap {
                update!(simd, score in scores => soft_cap(score, cap));
            }
            let seen = seen(query);
            scores[..seen.start].fill(f32::NEG_INFINITY);
            scores[seen.end..].fill(f32::NEG_INFINITY);
            let largest = simd.largest(scores).max(self.largest[query]);
            let fade = softmax_weight(self.largest[query] - largest);
            simd.scale(sums, fade);
            self.totals[query] = self.totals[query] * fade + simd.exponentiate(scores, largest);
            self.largest[query] = largest;
        }
        cache.weigh(simd, self.sums, self.scores, page, count);
    }
}

fn cut(whole: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(size).map(move |first| first..whole.end.min(first + size))
}

impl Runner<'_> {
    pub(super) fn store_and_attend(
        &mut self,
        out: Option<Buffer>,
        inputs: &AttentionInputs,
        layer: &Attention,
    ) -> Result<()> {
        self.compute_rotations(&layer.rope);
        self.store_block_keys(inputs, layer)?;
        if out.is_some() {
            self.choose_blocks(inputs, layer)?;
        }
        let rows = self.pass.rows.len();
        let step = if layer.shape.window.is_some() { RING_ROWS } else { rows };
        for span in cut(0..rows, step) {
            self.store_kv(span.clone(), inputs, layer)?;
            if let Some(out) = out {
                self.plan_tasks(span, &layer.shape);
                self.attend(out, inputs, layer)?;
            }
        }
        Ok(())
    }

    fn store_kv(&mut self, span: Range<usize>, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        let AttentionShape { kv_heads, key_width, value_width, .. } = layer.shape;
        let cache = KvCache::new(self.memories.format, &layer.shape);
        let (keys, values) = (&*self.read(inputs.key), &*self.read(inputs.value));
        let [key_norm, value_norm] = [layer.key_norm, layer.value_norm].map(|norm| Some(self.normaliser(&norm?)));
        let rows = self.pass.rows;
        let rotations = &self.workspace.rotations;
        let (pages, page_start) = self.memories.kv_pages(layer);
        let pages = Disjoint::new(pages);
        self.compute.for_each_with(kv_heads, [layer.shape.scored_width(), value_width], |head, [key, value]| {
            for (index, row) in span.clone().zip(&rows[span.clone()]) {
                let own = index * kv_heads + head;
                let rotation = row_of(rotations, index, layer.rope.pairs());
                let (own_key, latent) = key.split_at_mut(key_width);
                place_head(own_key, row_of(keys, own, key_width), key_norm, &layer.rope, rotation);
                cache.transform(own_key);
                place_head(value, row_of(values, own, value_width), value_norm, &layer.rope, &[]);
                latent.copy_from_slice(&value[..latent.len()]);
                // SAFETY: each task has its own head.
                let page = unsafe { pages.write(page_start(row.slot, row.position / PAGE, head), cache.page_len()) };
                cache.store(page, row.position % PAGE, key, value);
            }
        })
    }

    /// Cuts the queries of these rows into the workspace's tasks.
    fn plan_tasks(&mut self, span: Range<usize>, shape: &AttentionShape) {
        let group = shape.heads / shape.kv_heads;
        let queries = (span.len() * shape.heads).div_ceil(self.compute.pool.threads()).min(QUERIES);
        let is_sparse = |row| shape.indexer.is_some_and(|indexer| indexer::is_sparse(&indexer, row));
        let together = if self.pass.rows[span.clone()].iter().any(is_sparse) { 1 } else { (queries / group).max(1) };
        let Workspace { runs, tasks, .. } = self.workspace;
        tasks.clear();
        for kv_head in 0..shape.kv_heads {
            let heads = cut(kv_head * group..(kv_head + 1) * group, queries.min(group));
            for rows in runs.iter().flat_map(|run| cut(run.start.max(span.start)..run.end.min(span.end), together)) {
                tasks.extend(heads.clone().map(|heads| Task { kv_head, rows: rows.clone(), heads }));
            }
        }
    }

    fn attend(
        &mut self,
        out: Buffer,
        &AttentionInputs { query, latent_query, .. }: &AttentionInputs,
        layer: &Attention,
    ) -> Result<()> {
        let Attention { shape, soft_cap, .. } = *layer;
        let AttentionShape { key_width, value_width, .. } = shape;
        let simd = self.simd;
        let rows = self.pass.rows;
        let workspace = &*self.workspace;
        let cache = KvCache::new(self.memories.format, &shape);
        let sum_width = cache.padded_value_width();
        let inputs = &*self.read(query);
        let latent_queries = latent_query.map(|buffer| self.read(buffer));
        let latent_queries = latent_queries.as_deref().unwrap_or_default();
        let scored_width = shape.scored_width();
        let input_width = query.width / shape.heads;
        let norm = layer.query_norm.map(|norm| self.normaliser(&norm));
        let sinks = layer.sinks.map(|sinks| self.weights.vector(sinks));
        let mut out = self.write(out);
        let out = Disjoint::new(&mut out);
        let (pages, page_start) = self.memories.kv_pages(layer);

        let scratch =
            [QUERIES * scored_width, QUERIES * PAGE, QUERIES * sum_width, cache.page_len(), cache.expanded_len()];
        self.compute.for_each_with(
            workspace.tasks.len(),
            scratch,
            |task, [queries, scores, sums, gathered, expanded]| {
                let Task { kv_head, rows: ref own_rows, ref heads } = workspace.tasks[task];
                let own =
                    own_rows.clone().flat_map(|row| heads.clone().map(move |head| (row, row * shape.heads + head)));
                let count = own_rows.len() * heads.len();
                let queries = &mut queries[..count * scored_width];
                for (query, (row, head)) in queries.chunks_exact_mut(scored_width).zip(own.clone()) {
                    let rotation = row_of(&workspace.rotations, row, layer.rope.pairs());
                    let (query, latent) = query.split_at_mut(key_width);
                    latent.copy_from_slice(row_of(latent_queries, head, latent.len()));
                    place_head(query, &inputs[head * input_width..][..key_width], norm, &layer.rope, rotation);
                    cache.transform(query);
                }
                simd.scale(queries, layer.scale);
                let mut softmax =
                    Softmax { soft_cap, ..Softmax::new(simd, cache, count, queries, [scores, sums, expanded]) };
                if let Some(sinks) = sinks {
                    softmax.largest = from_fn(|query| sinks[heads.start + query % heads.len()]);
                    softmax.totals.fill(1.0);
                }
                let first = rows[own_rows.start];
                let page = |page| &pages[page_start(first.slot, page, kv_head)..][..cache.page_len()];
                if let Some(indexer) = shape.indexer.filter(|indexer| indexer::is_sparse(indexer, &first)) {
                    let blocks = row_of(&workspace.chosen_blocks, own_rows.start, indexer.chosen_blocks);
                    let mut positions = indexer::seen(&indexer, blocks, first.position).peekable();
                    while positions.peek().is_some() {
                        let mut count = 0;
                        for position in positions.by_ref().take(PAGE) {
                            cache.copy((gathered, count), (page(position / PAGE), position % PAGE));
                            count += 1;
                        }
                        softmax.meet(gathered, count, |_| 0..count);
                    }
                } else {
                    let seen = |query: usize| {
                        let end = first.position + query / heads.len() + 1;
                        shape.window.map_or(0, |window| end.saturating_sub(window))..end
                    };
                    let end = seen(count - 1).end;
                    for index in seen(0).start / PAGE..end.div_ceil(PAGE) {
                        let in_page = |position: usize| position.saturating_sub(index * PAGE).min(PAGE);
                        let seen_here = |query| in_page(seen(query).start)..in_page(seen(query).end);
                        softmax.meet(page(index), in_page(end), seen_here);
                    }
                }

                for ((sums, factor), (_, head)) in softmax.results().zip(own) {
                    // SAFETY: each task has its own heads of its own rows.
                    let out = unsafe { out.write(head * value_width, value_width) };
                    update!(simd, _ in out, sum in sums => sum * factor);
                    if layer.gated {
                        let gates = &inputs[head * input_width + key_width..];
                        update!(simd, value in out, gate in gates => value * sigmoid(gate));
                    }
                }
            },
        )
    }
}
