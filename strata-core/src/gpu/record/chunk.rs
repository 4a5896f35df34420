//! A prompt chunk's matmuls, on the matrix units: projections, mixers and feed-forward networks.

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, Mixer};
use crate::gpu::args::*;
use crate::gpu::gemm::{Arithmetic, Matmul, Part, Vectors};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::weights::DenseWeights;
use crate::gpu::workspace::{FfnScratch, Workspace};
use crate::quant::arithmetic::GROUP;

/// Enough blocks of `activate` to fill any GPU.
const ACTIVATE_BLOCKS: usize = 4096;

/// Queues matmuls. It stands apart from the recorder so that offloading can call it batch by batch.
#[derive(Clone, Copy)]
pub(super) struct Gemm<'a> {
    pub arithmetic: Arithmetic<'a>,
    workspace: &'a Workspace,
    weights: &'a DenseWeights,
}

impl Gemm<'_> {
    /// `out = weights · x` for each part.
    pub fn multiply(self, parts: &[Part], x: Activations, vectors: &Vectors, gathers: bool) -> Result<()> {
        let parts = self.fetch(parts)?;
        Matmul { arithmetic: self.arithmetic, scratch: self.workspace.gemm, x, vectors, gathers }.queue(&parts)
    }

    /// Copies those matrices that lie in RAM to the workspace, as far as it has room. A matmul reads each many times.
    fn fetch(self, parts: &[Part]) -> Result<Vec<Part>> {
        let context = self.arithmetic.context;
        let mut parts = parts.to_vec();
        let mut taken = 0;
        for (_, weights) in parts.iter_mut().filter(|(_, weights)| self.weights.is_in_ram(weights)) {
            let bytes = weights.tiles() * weights.tile_bytes as usize;
            if taken + bytes <= self.workspace.gathered_bytes {
                let from = std::mem::replace(&mut weights.data, self.workspace.gathered.skip(taken));
                context.copy_by_kernel(&context.stream, weights.data.cast(), from.cast(), bytes / size_of::<f32>())?;
                taken += bytes;
            }
        }
        Ok(parts)
    }

    pub fn activate(self, args: ActivateArgs, vectors: &Vectors) -> Result<()> {
        let (count, bounds) = match vectors {
            Vectors::Dense(count) => (*count, [Ptr::NULL; 2]),
            Vectors::Routed { routing, experts, outputs, .. } => {
                (*outputs, [experts.start, experts.end].map(|expert| routing.first_outputs.skip(expert)))
            }
        };
        let grid = Grid::new([count.div_ceil(ACTIVATE_VECTORS).min(ACTIVATE_BLOCKS), 1, 1], 32 * ACTIVATE_VECTORS);
        let context = self.arithmetic.context;
        context.kernels.activate.launch(&context.stream, grid, &ActivateArgs { vectors: count as i32, bounds, ..args })
    }

    pub fn feed_forward(self, part: &FfnPart, scratch: FfnScratch, x: Activations, vectors: &Vectors) -> Result<()> {
        let FfnScratch { gate, up, .. } = scratch;
        let hidden = self.arithmetic.needed(part.hidden, &[part.down.weights], vectors.is_routed());
        self.multiply(&[(gate, part.gate), (up, part.up)], x, vectors, true)?;
        self.activate(
            ActivateArgs {
                out: hidden,
                gate,
                up,
                activation: part.activation,
                width: part.gate.rows,
                up_stride: part.gate.rows,
                scale: 1.0,
                ..ActivateArgs::default()
            },
            vectors,
        )?;
        self.multiply(&[(part.down.out, part.down.weights)], hidden, vectors, false)
    }
}

impl<'a> Recorder<'a> {
    pub(super) fn gemm(&self) -> Gemm<'a> {
        Gemm {
            arithmetic: Arithmetic { context: self.context, is_short_prompt: self.pass.is_short_prompt },
            workspace: self.workspace,
            weights: &self.layout.weights,
        }
    }

    pub(super) fn mix_chunk(
        &mut self,
        x: Buffer,
        inject: Option<Buffer>,
        residual: Buffer,
        branch: Branch,
        mixer: &Mixer,
    ) -> Result<()> {
        let gemm = self.gemm();
        let weights = &self.layout.weights;
        let rows = &Vectors::Dense(self.rows);
        let FfnScratch { gate: low, up: spare, hidden, .. } = self.workspace.ffn[0];
        let streams = residual.width / x.width;
        let up = weights.matrix(mixer.up);
        let factors = inject.map_or(Ptr::NULL, |inject| self.output(inject));
        let mut parts = vec![(low, weights.matrix(mixer.down))];
        parts.extend(mixer.inject.filter(|_| inject.is_some()).map(|inject| (factors, weights.matrix(inject))));

        // The normed streams exist only in their quantised forms, and the blend reads their halves.
        let matrices: Vec<_> = parts.iter().map(|&(_, weights)| weights).collect();
        let normed = Activations { halves: hidden.halves, ..gemm.arithmetic.needed(hidden, &matrices, false) };
        self.add_and_norm(self.norm_args(normed, residual, branch, &mixer.norm), residual)?;
        gemm.multiply(&parts, normed, rows, false)?;
        // The blend writes the workspace's quantised forms while it reads these.
        let halves = spare.skip(self.rows.next_multiple_of(4)).cast();
        let out = Activations { halves, half_scales: spare, ..Activations::default() };
        let scale = (streams as f32).recip();
        gemm.activate(ActivateArgs { out, gate: low, width: up.columns, scale, ..ActivateArgs::default() }, rows)?;

        let mut args = BlendArgs {
            up: GemmArgs { x: out, vectors: self.rows as i32, ..GemmArgs::default() },
            x: self.quantised_output(x, x.width),
            factors,
            normed,
            width: x.width as i32,
            streams: streams as i32,
            inverse_streams: scale,
            first_stream: 0,
        };
        args.up.parts[0].weights = self.workspace.gemm.expand(self.context, up)?;
        let grid = Grid::new([x.width / GROUP, self.rows.div_ceil(BLEND.vectors as usize), 1], BLEND.threads());
        (0..args.streams).step_by(BLEND.rows as usize / GROUP).try_for_each(|first_stream| {
            let args = BlendArgs { first_stream, ..args };
            self.kernels.blend_streams.launch(self.stream, grid.sharing(BLEND.shared_bytes()), &args)
        })
    }
}
