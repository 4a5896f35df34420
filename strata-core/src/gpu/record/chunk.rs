//! A prompt chunk's matrix products, on the matrix units: projections, mixers and feed-forward networks.

use std::ops::Range;

use super::{Recorder, threads_for_quads};
use crate::Result;
use crate::backend::{Buffer, Mixer};
use crate::gpu::Context;
use crate::gpu::args::*;
use crate::gpu::launcher::{Grid, Kernel};
use crate::gpu::pointer::Ptr;
use crate::gpu::workspace::{FfnScratch, Workspace};
use crate::quant::Format;

/// The shared memory of `kernels/gemm_halves.cu`: padded rows of 128 halves, and an index for each vector.
const HALVES_SHARED_BYTES: usize = (GEMM_ROWS + GEMM_VECTORS) * (2 * 128 + 16) + 8 * GEMM_VECTORS;
/// Enough blocks of `activate` to fill any GPU.
const ACTIVATE_BLOCKS: usize = 4096;

/// A product's outputs and its matrix.
type Part = (Ptr<f32>, Weights);

/// A block of `kernels/gemm_expanded.cu`: its rows, with a thread for each, and the columns of a step.
struct ExpandedShape {
    rows: usize,
    columns: usize,
}

impl ExpandedShape {
    fn shared_bytes(&self) -> usize {
        3 * (self.rows + EXPANDED_VECTORS) * (2 * self.columns + 16)
    }
}

/// The vectors that a product takes.
#[derive(Clone)]
pub(super) enum Vectors {
    Dense(usize),
    /// The outputs of some experts, out of `outputs` in all.
    Routed {
        routing: ChunkRouting,
        experts: Range<usize>,
        outputs: usize,
        rows: usize,
    },
}

/// Queues products. It stands apart from the recorder so that the expert tier can call it batch by batch.
#[derive(Clone, Copy)]
pub(super) struct Gemm<'a>(pub &'a Context, pub &'a Workspace);

impl<'a> Gemm<'a> {
    /// The MMQ kernel for these weights, if the build has one and the settings allow it.
    fn mmq(self, weights: &Weights, is_routed: bool) -> Option<&'a Kernel<GemmArgs>> {
        use Format::*;
        let Context { kernels, settings, blas, .. } = self.0;
        let kernel = match weights.format() {
            F32 | F16 | BF16 | Q2_K => &None,
            Q4_1 | Q5_1 | Q4_K | Q5_K => &kernels.gemm_bytes_with_minima,
            Q6_K if !kernels.modules.has_option("MMQ_KQUANTS") => &None,
            Q3_K | Q6_K | IQ2_XS | IQ2_S | IQ1_M => &kernels.gemm_bytes_by_sixteen,
            _ => &kernels.gemm_bytes,
        };
        kernel.as_ref().filter(|_| settings.prefill_mmq && (is_routed || (settings.dense_mmq && blas.is_none())))
    }

    /// `twins`, less the forms that none of these matrices reads.
    fn needed(self, twins: Activations, matrices: &[Weights], is_routed: bool) -> Activations {
        let any = |mmq| matrices.iter().any(|weights| self.mmq(weights, is_routed).is_some() == mmq);
        Activations {
            codes: if any(true) { twins.codes } else { Ptr::NULL },
            halves: if any(false) { twins.halves } else { Ptr::NULL },
            ..twins
        }
    }

    /// `out = weights · x` for each part. Parts that take the same kernel share a launch.
    pub fn multiply(self, parts: &[Part], x: Activations, vectors: &Vectors, gathers: bool) -> Result<()> {
        let (common, tiles) = match *vectors {
            Vectors::Dense(count) => {
                (GemmArgs { x, vectors: count as i32, ..GemmArgs::default() }, count.div_ceil(GEMM_VECTORS))
            }
            Vectors::Routed { routing, ref experts, outputs, rows } => {
                let (first_expert, end_expert, gathers) = (experts.start as i32, experts.end as i32, gathers.into());
                let tiles = (outputs / GEMM_VECTORS + experts.len()).min(experts.len() * rows.div_ceil(GEMM_VECTORS));
                (GemmArgs { x, routing, first_expert, end_expert, gathers, ..GemmArgs::default() }, tiles)
            }
        };
        let mmq = |(_, weights): &(_, Weights)| self.mmq(weights, !common.routing.tiles.is_null());
        let kind = |part: &_| mmq(part).map(std::ptr::from_ref);
        let mut parts = self.offer_to_blas(parts, x, vectors)?;
        if let &Vectors::Dense(count) = vectors {
            let halves: Vec<_> = parts.extract_if(.., |part| mmq(part).is_none()).collect();
            parts.extend(self.multiply_expanded(&halves, x, count)?);
        }
        parts.sort_by_key(kind);
        for parts in parts.chunk_by(|a, b| kind(a) == kind(b)).flat_map(|parts| parts.chunks(PROJECT_PARTS)) {
            let (mut args, mut blocks, mut codebook_bytes) = (common, 0, 0);
            for (part, &(out, weights)) in args.parts.iter_mut().zip(parts) {
                blocks += (weights.rows as usize).div_ceil(GEMM_ROWS);
                codebook_bytes = codebook_bytes.max(4 * weights.codebook_words as usize);
                *part = ProjectPart { out, weights, end_block: blocks as i32, ..ProjectPart::default() };
            }
            let grid = Grid::new([blocks, tiles, 1], GEMM_ROWS);
            match mmq(&parts[0]) {
                Some(kernel) => kernel.launch(&self.0.stream, grid.sharing(codebook_bytes), &args)?,
                None => self.0.kernels.gemm_halves.launch(&self.0.stream, grid.sharing(HALVES_SHARED_BYTES), &args)?,
            }
        }
        Ok(())
    }

    /// The largest tile that the GPU has room for and that still gives every multiprocessor a few blocks.
    fn expanded_kernel(self, weights: Weights, vectors: usize) -> (&'a Kernel<GemmArgs>, ExpandedShape) {
        let (kernels, device) = (&self.0.kernels, self.0.gpu.device());
        let fills =
            (weights.rows as usize / 256) * vectors.div_ceil(EXPANDED_VECTORS) >= 2 * device.multiprocessors as usize;
        let large = kernels
            .gemm_expanded_large
            .as_ref()
            .filter(|_| fills)
            .map(|kernel| (kernel, ExpandedShape { rows: 256, columns: 64 }));
        let deep = kernels.gemm_expanded_deep.as_ref().map(|kernel| (kernel, ExpandedShape { rows: 128, columns: 64 }));
        let suits = |(_, shape): &(_, ExpandedShape)| {
            (weights.columns as usize).is_multiple_of(shape.columns)
                && shape.shared_bytes() <= device.shared_bytes as usize
        };
        large
            .into_iter()
            .chain(deep)
            .find(suits)
            .unwrap_or((&kernels.gemm_expanded, ExpandedShape { rows: 128, columns: 32 }))
    }

    /// Queues the parts for which there is room to expand the weights once, and returns the others.
    fn multiply_expanded(self, parts: &[Part], x: Activations, vectors: usize) -> Result<Vec<Part>> {
        let (Context { stream, kernels, .. }, (room, most)) = (self.0, self.1.expanded);
        let size = |weights: &Weights| weights.rows as usize * weights.columns as usize;
        let (fitting, others): (Vec<Part>, _) = parts.iter().partition(|(_, weights)| size(weights) <= most);
        // Whoever keeps weights in F16 or F32 wants precision, so they also meet what the activations' halves lack.
        let is_precise = |(_, weights): &Part| matches!(weights.format(), Format::F16 | Format::F32);
        let mut rests = Ptr::NULL;
        if let Some((_, weights)) = fitting.first().filter(|_| !x.values.is_null() && fitting.iter().all(is_precise)) {
            let (x, values) =
                (Activations { values: x.values, ..Activations::default() }, vectors * weights.columns as usize);
            rests = self.1.rests;
            kernels.quantise.launch(
                stream,
                Grid::over(values, 1),
                &QuantiseArgs { x, rests, values: values as i64 },
            )?;
        }
        let mut fitting = fitting.into_iter().peekable();
        while fitting.peek().is_some() {
            let (mut args, mut blocks, mut taken) =
                (GemmArgs { x, rests, vectors: vectors as i32, ..GemmArgs::default() }, 0, 0);
            let (kernel, shape) =
                self.expanded_kernel(fitting.peek().map_or(Weights::default(), |&(_, weights)| weights), vectors);
            for part in &mut args.parts {
                let Some((out, weights)) = fitting.next_if(|(_, weights)| taken + size(weights) <= most) else { break };
                kernels.expand_weights(stream, room.skip(taken), weights)?;
                blocks += (weights.rows as usize).div_ceil(shape.rows);
                let weights = Weights { data: room.skip(taken).cast(), ..weights };
                *part = ProjectPart { out, weights, end_block: blocks as i32, ..ProjectPart::default() };
                taken += size(&weights);
            }
            let grid =
                Grid::new([vectors.div_ceil(EXPANDED_VECTORS), blocks, 1], shape.rows).sharing(shape.shared_bytes());
            kernel.launch(stream, grid, &args)?;
        }
        Ok(others)
    }

    /// Queues the parts that rocBLAS takes, and returns the others.
    fn offer_to_blas(self, parts: &[Part], x: Activations, vectors: &Vectors) -> Result<Vec<Part>> {
        let (Some(blas), &Vectors::Dense(count)) = (&self.0.blas, vectors) else { return Ok(parts.to_vec()) };
        let mut others = Vec::new();
        for &(out, weights) in parts {
            if !blas.multiply(self.0, out, weights, x.halves, count)? {
                others.push((out, weights));
            }
        }
        Ok(others)
    }

    fn activate(self, args: ActivateArgs, vectors: &Vectors) -> Result<()> {
        let (count, bounds) = match vectors {
            Vectors::Dense(count) => (*count, [Ptr::NULL; 2]),
            Vectors::Routed { routing, experts, outputs, .. } => {
                (*outputs, [experts.start, experts.end].map(|expert| routing.first_outputs.skip(expert)))
            }
        };
        let grid = Grid::new(
            [count.div_ceil(ACTIVATE_VECTORS).min(ACTIVATE_BLOCKS), 1, 1],
            (2 * args.width as usize).min(256),
        );
        self.0.kernels.activate.launch(&self.0.stream, grid, &ActivateArgs { vectors: count as i32, bounds, ..args })
    }

    pub fn feed_forward(self, part: &FfnPart, scratch: FfnScratch, x: Activations, vectors: &Vectors) -> Result<()> {
        let FfnScratch { gate, up, .. } = scratch;
        let hidden = self.needed(part.hidden, &[part.down.weights], matches!(vectors, Vectors::Routed { .. }));
        self.multiply(&[(gate, part.gate), (up, part.up)], x, vectors, true)?;
        self.activate(
            ActivateArgs { out: hidden, gate, up, width: part.gate.rows, scale: 1.0, ..ActivateArgs::default() },
            vectors,
        )?;
        self.multiply(&[(part.down.out, part.down.weights)], hidden, vectors, false)
    }
}

impl Recorder<'_> {
    pub(super) fn mix_chunk(
        &mut self,
        x: Buffer,
        inject: Option<Buffer>,
        residual: Buffer,
        branch: Branch,
        mixer: &Mixer,
    ) -> Result<()> {
        let (gemm, weights, rows) = (Gemm(self.context, self.space), &self.layout.weights, &Vectors::Dense(self.rows));
        let FfnScratch { gate: low, up: gates, hidden, .. } = self.space.ffn[0];
        let (streams, up) = (residual.width / x.width, weights.matrix(mixer.up));
        let factors = inject.map_or(Ptr::NULL, |inject| self.output(inject));
        let mut parts = vec![(low, weights.matrix(mixer.down))];
        parts.extend(mixer.inject.filter(|_| inject.is_some()).map(|inject| (factors, weights.matrix(inject))));

        // The normed streams exist only as twins, and the blend reads their halves.
        let matrices: Vec<_> = parts.iter().map(|&(_, weights)| weights).collect();
        let normed = Activations { halves: hidden.halves, ..gemm.needed(hidden, &matrices, false) };
        self.add_and_norm(
            NormArgs { out: normed, x: self.values(residual), branch, norm: weights.norm(&mixer.norm) },
            residual,
        )?;
        gemm.multiply(&parts, normed, rows, false)?;
        self.twin = None;
        let out = gemm.needed(self.space.twin, &[up], false);
        let scale = (streams as f32).recip();
        gemm.activate(ActivateArgs { out, gate: low, width: up.columns, scale, ..ActivateArgs::default() }, rows)?;
        gemm.multiply(&[(gates, up)], out, rows, false)?;
        let (width, streams) = (x.width as i32, streams as i32);
        let args =
            BlendArgs { x: self.twinned_output(x, x.width), factors, normed: normed.halves, gates, width, streams };
        self.kernels.blend_streams.launch(self.stream, Grid::new([self.rows, 1, 1], threads_for_quads(x.width)), &args)
    }
}
