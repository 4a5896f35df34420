//! Flash attention, which a chunk takes wherever its rows see much the same positions.

use super::Recorder;
use crate::Result;
use crate::gpu::args::*;
use crate::gpu::flash::{FlashShape, SEGMENT};
use crate::gpu::launcher::Grid;

impl Recorder<'_> {
    /// Leaves the partial sums of the rows that `attention` names. `is_sparse` says that the indexer has chosen for some.
    pub(super) fn flash(&self, attention: &AttentionArgs, shape: FlashShape, is_sparse: bool) -> Result<()> {
        let Self { kernels, stream, .. } = *self;
        let scratch = self.workspace.attention.flash;
        let rows = attention.rows as usize;
        let first_row = self.pass.rows[attention.first_row as usize];
        let blocks = shape.blocks(rows);
        let mut args = FlashArgs {
            attention: *attention,
            marks: if is_sparse { scratch.marks } else { Default::default() },
            slot: first_row.slot as i32,
            position: first_row.position as i32,
            width: shape.width as i32,
            key_width: shape.key_width as i32,
            lines: (blocks * shape.block_lines()) as i32,
            capacity: shape.capacity as i32,
            mark_words: shape.mark_words as i32,
            ..scratch
        };
        kernels.expand_queries.launch(
            stream,
            Grid::over(attention.heads as usize * shape.key_width / 4, rows),
            &args,
        )?;
        if is_sparse {
            kernels.mark_chosen.launch(stream, Grid::new([rows, 1, 1], 256), &args)?;
        }
        let flash = match shape.width {
            _ if shape.is_wide => &kernels.flash_wide,
            64 => &kernels.flash_64,
            128 => &kernels.flash_128,
            _ => &kernels.flash_256,
        };
        let window = attention.cache.window as usize;
        let mut first = if window > 0 { (first_row.position + 1).saturating_sub(window) } else { 0 };
        while first < first_row.position + rows {
            first -= first % FLASH_STEP;
            let end =
                (first + 1).next_multiple_of(SEGMENT).min((first_row.position + rows).next_multiple_of(FLASH_STEP));
            let runs = Grid::new([(end - first) / 32, shape.kv_heads, 1], shape.width);
            let lines = Grid::new([blocks, shape.kv_heads, 1], FLASH_THREADS).sharing(shape.shared_bytes());
            for first_column in (0..attention.value_width).step_by(shape.width).rev() {
                args = FlashArgs { first: first as i32, end: end as i32, first_column, ..args };
                kernels.expand_kv.launch(stream, runs, &args)?;
                flash.launch(stream, lines, &args)?;
            }
            args.resumes = 1;
            first = end;
        }
        Ok(())
    }
}
