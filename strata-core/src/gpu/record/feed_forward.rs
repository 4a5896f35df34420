//! Dense feed-forward networks, whole or [sliced into experts](crate::gpu::dense).

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, Ffn};
use crate::gpu::args::*;
use crate::gpu::dense::slice_width;
use crate::gpu::feed_forward::{FfnLauncher, Jobs};
use crate::gpu::gemm::Vectors;
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::quant::arithmetic::span;

impl Recorder<'_> {
    pub(super) fn dense_part(&self, ffn: &Ffn, out: Ptr<f32>) -> FfnPart {
        let [gate, up, weights] = [ffn.gate, ffn.up, ffn.down].map(|matrix| self.layout.weights.matrix(matrix));
        FfnPart {
            hidden: self.workspace.ffn[0].hidden,
            gate,
            up,
            down: ProjectPart { out, weights, ..ProjectPart::default() },
            activation: ffn.activation.into(),
        }
    }

    pub(super) fn feed_forward(&mut self, y: Buffer, x: Buffer, ffn: &Ffn) -> Result<()> {
        let declared = &self.context.declared;
        let slices = declared.sliced_ffns.iter().find(|(own, _)| own.down.id == ffn.down.id).map(|(_, moe)| moe);
        self.recorded.layers.extend(slices.map(|moe| moe.experts.id));
        if let Some(moe) = slices.filter(|_| !self.is_chunk()) {
            return self.experts_window(y, x, moe);
        }
        let out = self.output(y);
        let part = self.dense_part(ffn, out);
        let x = self.input(x, &[part.gate, part.up])?;
        if self.is_chunk() {
            let part = slices.map_or(Ok(part), |moe| self.join_slices(part, moe.experts.id))?;
            return self.gemm().feed_forward(&part, self.workspace.ffn[0], x, &Vectors::Dense(self.rows));
        }
        self.ffn_launcher().hidden_layers(Jobs { dense: Some(part), routed: None }, None, x)?;
        let down = &declared.matrices[ffn.down.id];
        let slice_spans = slice_width(down.format, down.columns).div_ceil(span(down.format)) as i32;
        let args = ProjectArgs {
            x: part.hidden,
            vectors: self.rows as i32,
            scale: 1.0,
            slice_spans,
            ..ProjectArgs::default()
        };
        self.launch_projections(&[(part.down.out, part.down.weights, 1)], args)
    }

    /// Puts a network's matrices together in the workspace, so that a chunk multiplies them as if they were resident.
    fn join_slices(&mut self, mut part: FfnPart, layer: usize) -> Result<FfnPart> {
        let Self { context, kernels, stream, .. } = *self;
        let experts = &context.declared.expert_layers[layer];
        let slices = experts.sources.len();
        let offsets = experts.layout().offsets;
        for (weights, offset) in [&mut part.gate, &mut part.up, &mut part.down.weights].into_iter().zip(offsets) {
            weights.data = self.workspace.gathered.skip(slices * offset);
        }
        // A slice has a run of the tiles of gate and of up, and a run of the columns in each tile of down.
        let floats = |weights: Weights| weights.tile_bytes as usize / size_of::<f32>();
        let [gate, up] =
            [part.gate, part.up].map(|weights| (weights.data, 1, weights.tiles() * floats(weights) / slices));
        let down = (part.down.weights.data, part.down.weights.tiles(), floats(part.down.weights) / slices);
        let take = |slice: usize, place: Ptr<u8>| {
            [gate, up, down].into_iter().zip(offsets).try_for_each(|((whole, runs, run), offset)| {
                let args = RepeatArgs {
                    out: whole.cast().skip(slice * run),
                    from: place.skip(offset).cast(),
                    width: run as i32,
                    from_width: run as i32,
                    gap: ((slices - 1) * run) as i64,
                };
                kernels.repeat.launch(stream, Grid::over(run / 4, runs), &args)
            })
        };
        self.offload.stream_all(context, self.cpu.pool(), (layer, self.rows), self.pass_context.ring, take)?;
        Ok(part)
    }

    pub(super) fn ffn_launcher(&self) -> FfnLauncher<'_> {
        let Self { kernels, stream, rows, .. } = *self;
        FfnLauncher { device: self.context.gpu.device(), kernels, stream, routing: self.workspace.routing, rows }
    }
}
