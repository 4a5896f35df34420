//! Attention: storing a pass's keys and values, choosing what each row sees, and attending.

use std::f64::consts::TAU;
use std::iter::once;

use super::Recorder;
use crate::Result;
use crate::backend::{Attention, AttentionInputs, AttentionShape, Buffer, IndexerShape, Norm, Pairing, Rope};
use crate::gpu::args::*;
use crate::gpu::flash::FlashShape;
use crate::gpu::launcher::Grid;
use crate::gpu::workspace::ATTENDING_ROWS;

impl From<&Rope> for RopeTable {
    fn from(rope: &Rope) -> Self {
        let mut table = Self {
            pairs: rope.pairs() as i32,
            neighbours: (rope.pairing == Pairing::Neighbours).into(),
            magnitude: rope.magnitude,
            sections: rope.sections.map(|pairs| pairs as i32),
            ..Self::default()
        };
        for (turns, frequency) in table.turns.iter_mut().zip(rope.frequencies.iter()) {
            *turns = ((frequency / TAU).fract() * 2f64.powi(64)) as u64;
        }
        table
    }
}

impl Recorder<'_> {
    /// Stores the rows' keys and values and then, if `out` is given, attends.
    pub(super) fn attend(&mut self, out: Option<Buffer>, inputs: &AttentionInputs, layer: &Attention) -> Result<()> {
        let shape = &layer.shape;
        let mut args = self.attention_args(inputs, layer);
        if let Some(out) = out {
            args.out = self.quantised_output(out, shape.value_width);
        }
        let store = if shape.is_wide() { &self.kernels.store_wide_kv } else { &self.kernels.store_kv };
        let rope = RopeTable::from(&layer.rope);
        let jobs = shape.heads + 2 * shape.kv_heads + shape.indexer.map_or(0, |indexer| indexer.heads + 1);
        let step = if shape.window.is_some() { SLIDING_ROWS } else { self.rows };
        // A chunk's kernels take one conversation at a time.
        let runs = if self.is_chunk() { self.pass.run_rows().collect() } else { Vec::from_iter(once(0..self.rows)) };
        for (first_row, end) in runs.iter().flat_map(|run| run.clone().step_by(step).map(|first| (first, run.end))) {
            let rows = step.min(end - first_row);
            let attention = AttentionArgs { first_row: first_row as i32, rows: rows as i32, ..args };
            let grid = Grid::new([jobs.div_ceil(4), rows, 1], 128);
            store.launch(self.stream, grid, &StoreKvArgs { attention, rope })?;
            if out.is_some() {
                self.attend_stored(attention, shape)?;
            }
        }
        Ok(())
    }

    /// Attends for the rows that `args` names.
    fn attend_stored(&self, mut args: AttentionArgs, shape: &AttentionShape) -> Result<()> {
        let kernels = self.kernels;
        let end = (args.first_row + args.rows) as usize;
        // A window's graph must serve every position. A chunk is launched for its own.
        let positions =
            if self.is_chunk() { self.pass.rows[end - 1].position + 1 } else { self.context.capacity.context };
        let sparse = shape.indexer.filter(|indexer| positions / indexer.block > indexer.chosen_blocks);
        let seen = match sparse {
            Some(indexer) => (indexer.chosen_blocks + 1) * indexer.block - 1,
            None => positions.min(shape.window.unwrap_or(usize::MAX)),
        };
        let splits = seen.div_ceil(ATTEND_POSITIONS).min(args.splits as usize);
        let head_tiles = shape.kv_heads * (shape.heads / shape.kv_heads).div_ceil(ATTEND_HEADS);
        let head_tiles = head_tiles * shape.value_width.div_ceil(HEAD_WIDTH);
        if let Some(lines) = self.workspace.attention.lines.filter(|_| shape.window.is_none()) {
            args.lines = lines;
            self.stream.fill(lines.tags.address(), 0, positions * size_of::<LineTag>())?;
        }
        let mut first_row = args.first_row as usize;
        while first_row < end {
            let position = self.pass.rows[first_row].position;
            let flash =
                Some(FlashShape::of(self.context, shape)).filter(|flash| self.is_chunk() && position < flash.end);
            let rows = ATTENDING_ROWS.min(end - first_row).min(flash.map_or(usize::MAX, |flash| flash.end - position));
            let args = &AttentionArgs { first_row: first_row as i32, rows: rows as i32, ..args };
            let sparse =
                sparse.filter(|indexer| flash.is_none() || (position + rows) / indexer.block > indexer.chosen_blocks);
            if let Some(indexer) = sparse {
                self.choose_blocks(args, indexer, positions / indexer.block)?;
            }
            if !args.lines.tags.is_null() {
                let blocks = seen.div_ceil(ATTEND_POSITIONS).min(ATTEND_SPLITS);
                kernels.page_in.launch(self.stream, Grid::new([blocks, rows, 1], 256), args)?;
            }
            let attend = match (shape.is_wide(), args.cache.bits) {
                (false, 4) => &kernels.attend_int4,
                (false, 8) => &kernels.attend_int8,
                (false, _) => &kernels.attend_fp16,
                (true, 4) => &kernels.attend_wide_int4,
                (true, 8) => &kernels.attend_wide_int8,
                (true, _) => &kernels.attend_wide_fp16,
            };
            match flash {
                Some(flash) => self.flash(args, flash, sparse.is_some())?,
                None => attend.launch(self.stream, Grid::new([splits, head_tiles, rows], 128), args)?,
            }
            if args.splits == 1 {
                kernels.finish_heads.launch(self.stream, Grid::new([rows, 1, 1], 256), args)?;
            } else {
                let grid = Grid::new([shape.heads, rows, 1], shape.value_width.next_multiple_of(32));
                kernels.merge_splits.launch(self.stream, grid, args)?;
            }
            first_row += rows;
        }
        Ok(())
    }

    /// Scores up to `blocks` blocks for each row, and keeps the best.
    fn choose_blocks(&self, args: &AttentionArgs, indexer: IndexerShape, blocks: usize) -> Result<()> {
        let kernels = self.kernels;
        let rows = args.rows as usize;
        if self.is_chunk() && indexer.head_width <= SCORE_WIDTH {
            let grid = Grid::new([blocks.div_ceil(SCORE_KEYS), rows.div_ceil(SCORE_ROWS), 1], SCORE_KEYS);
            kernels.score_tiles.launch(self.stream, grid, args)?;
        } else {
            let warps = rows.min(4);
            let most = 8 * self.context.gpu.device().multiprocessors as usize;
            let query_bytes = indexer.heads.next_multiple_of(4) * indexer.head_width * size_of::<f32>();
            let grid = Grid::new([blocks.div_ceil(32).min(most), rows.div_ceil(warps), 1], 32 * warps);
            kernels.score_blocks.launch(self.stream, grid.sharing(warps * query_bytes), args)?;
        }
        let many_blocks = if self.is_chunk() { 8192 } else { 1024 };
        let threads = if blocks > many_blocks { 1024 } else { 256 };
        kernels.choose_blocks.launch(self.stream, Grid::new([rows, 1, 1], threads), args)
    }

    fn attention_args(&self, inputs: &AttentionInputs, layer: &Attention) -> AttentionArgs {
        let weights = &self.layout.weights;
        let scratch = self.workspace.attention;
        let state = self.layout.recurrent.layer(layer.memory);
        let (cache, lines) = self.layout.kv_cache.layer(layer.memory, state);
        let norm = |norm: Option<Norm>| norm.map(|norm| weights.norm(&norm)).unwrap_or_default();
        let indexer = layer.shape.indexer.zip(inputs.index).map(|(shape, inputs)| Indexer {
            query: self.values(inputs.query),
            key: self.values(inputs.key),
            query_norm: norm(layer.index_norms.map(|norms| norms.query)),
            key_norm: norm(layer.index_norms.map(|norms| norms.key)),
            recent: state,
            scores: scratch.scores,
            chosen: scratch.chosen,
            max_blocks: scratch.max_blocks as i64,
            heads: shape.heads as i32,
            head_width: shape.head_width as i32,
            block: shape.block as i32,
            chosen_blocks: shape.chosen_blocks as i32,
        });
        AttentionArgs {
            query: self.values(inputs.query),
            key: self.values(inputs.key),
            value: self.values(inputs.value),
            latent_query: inputs.latent_query.map(|query| self.values(query)).unwrap_or_default(),
            query_norm: norm(layer.query_norm),
            key_norm: norm(layer.key_norm),
            value_norm: norm(layer.value_norm),
            sinks: weights.optional(layer.sinks),
            partials: scratch.partials,
            cache,
            lines,
            indexer: indexer.unwrap_or_default(),
            pass: self.workspace.pass,
            splits: scratch.splits as i32,
            heads: layer.shape.heads as i32,
            key_width: layer.shape.key_width as i32,
            value_width: layer.shape.value_width as i32,
            gated: layer.gated.into(),
            scale: layer.scale,
            soft_cap: layer.soft_cap.unwrap_or(0.0),
            ..AttentionArgs::default()
        }
    }
}
