//! The output matrix, and the summaries of its logits.

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, Head};
use crate::gpu::args::*;
use crate::gpu::launcher::Grid;

impl Recorder<'_> {
    pub(super) fn compute_logits(&mut self, x: Buffer, &Head { matrix, scale, soft_cap }: &Head) -> Result<()> {
        let head = self.layout.weights.matrix(matrix);
        let outputs = self.pass.outputs.len();
        let logits = self.layout.logits;
        let coarse = self.layout.weights.coarse_head_for(self.pass);
        let x = self.input(x, &[head])?.skip(self.pass.outputs.start * x.width);
        self.multiply_window(&[(logits.logits, coarse.unwrap_or(head), 1)], x, outputs, scale)?;
        if let Some(soft_cap) = soft_cap {
            let args = AdjustArgs { rows: logits.logits, bias: Default::default(), width: logits.vocabulary, soft_cap };
            self.kernels.adjust.launch(self.stream, Grid::per_vector(matrix.rows, outputs), &args)?;
        }
        if let Some(coarse) = coarse {
            let shortlists = self.layout.shortlists;
            let soft_cap = soft_cap.unwrap_or(0.0);
            let args = ShortlistArgs { shortlists, logits: logits.logits, head, coarse, x, scale, soft_cap };
            return self.kernels.shortlist.launch(
                self.stream,
                Grid::new([SHORTLIST_BLOCKS, outputs, 1], 256).sharing(coarse.shared_bytes(0, 1)),
                &args,
            );
        }
        // Small vocabularies get small blocks, which the simulator runs faster.
        let threads = if logits.slices > 1 { 512 } else { 128 };
        let slices = Grid::new([logits.slices as usize, outputs, 1], threads);
        self.kernels.rank_logits.launch(self.stream, slices, &logits)?;
        self.kernels.summarise_logits.launch(self.stream, Grid::new([outputs, 1, 1], threads), &logits)
    }
}
