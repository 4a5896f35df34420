//! The layers with recurrent state: DeltaNet and the n-gram layer.

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, DeltaInputs, DeltaNet, Gate, Ngram};
use crate::gpu::args::*;
use crate::gpu::launcher::Grid;
use crate::gpu::recurrent::delta_head_floats;

const _: () = assert!(DELTA_STEP == crate::backend::CHUNK_STEP);

impl Recorder<'_> {
    pub(super) fn recur(&mut self, out: Buffer, inputs: &DeltaInputs, layer: &DeltaNet) -> Result<()> {
        let weights = &self.layout.weights;
        let shape = layer.shape;
        let args = DeltaArgs {
            out: self.quantised_output(out, shape.head_width),
            qkv: self.values(inputs.qkv),
            gate: self.values(inputs.gate),
            alpha: self.values(inputs.alpha),
            beta: self.values(inputs.beta),
            convolution: weights.vector(layer.convolution),
            decay: weights.vector(layer.decay),
            decay_bias: weights.vector(layer.decay_bias),
            norm: weights.fused_norm(&layer.norm)?,
            memory: self.layout.recurrent.layer(layer.memory),
            pass: self.workspace.pass,
            head_floats: delta_head_floats(&shape) as i32,
            neighbours: if shape.neighbours_share { (shape.value_heads / shape.key_heads) as i32 } else { 0 },
            key_heads: shape.key_heads as i32,
            value_heads: shape.value_heads as i32,
            head_width: shape.head_width as i32,
            taps: shape.taps as i32,
            silu_gate: (layer.gate == Gate::Silu).into(),
            ..self.workspace.delta
        };
        let kernels = self.kernels;
        let stream = self.stream;
        let heads = |runs| Grid::new([shape.value_heads, runs, 1], 4 * shape.head_width);
        if !self.is_chunk() {
            let most_runs = if self.pass.has_one_slot() { 1 } else { self.context.capacity.slots };
            return kernels.delta_net.launch(stream, heads(self.rows.min(most_runs)), &args);
        }
        let runs = self.pass.runs().count();
        let longest = self.pass.run_rows().map(|rows| rows.len()).max().unwrap_or(0);
        kernels.delta_net.launch(stream, heads(runs), &DeltaArgs { only_replays: 1, ..args })?;
        let steps = Grid::new([longest.div_ceil(DELTA_STEP), shape.key_heads, runs], DELTA_STEP * DELTA_STEP);
        kernels.delta_prepare.launch(stream, steps, &args)?;
        let columns = Grid::new([shape.head_width.div_ceil(64), shape.value_heads, runs], 128);
        kernels.delta_scan.launch(stream, columns, &args)?;
        kernels.delta_gate.launch(stream, Grid::new([self.rows, 1, 1], 32 * shape.value_heads.min(16)), &args)
    }

    pub(super) fn convolve_ngrams(
        &mut self,
        residual: Buffer,
        key: Buffer,
        value: Buffer,
        layer: &Ngram,
    ) -> Result<()> {
        let weights = &self.layout.weights;
        let args = NgramArgs {
            residual: self.output(residual),
            key: self.output(key),
            value: self.values(value),
            key_norm: weights.fused_norm(&layer.key_norm)?,
            query_norm: weights.fused_norm(&layer.query_norm)?,
            convolution_norm: weights.fused_norm(&layer.convolution_norm)?,
            convolution: weights.vector(layer.convolution),
            recent: self.layout.recurrent.layer(layer.memory),
            pass: self.workspace.pass,
            width: residual.width as i32,
            ring: ((layer.taps - 1) * layer.dilation + TENTATIVE) as i32,
            taps: layer.taps as i32,
            dilation: layer.dilation as i32,
        };
        let threads = (value.width / 4).next_multiple_of(32).min(1024);
        let streams = Grid::new([residual.width / value.width, self.rows, 1], threads);
        self.kernels.ngram_gate.launch(self.stream, streams, &args)?;
        self.kernels.ngram_convolve.launch(self.stream, Grid::over(residual.width, self.rows), &args)?;
        self.kernels.ngram_remember.launch(self.stream, Grid::over(residual.width, self.rows), &args)
    }
}
