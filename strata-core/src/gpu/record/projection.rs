//! A window's projections.

use super::Recorder;
use crate::Result;
use crate::gpu::args::*;
use crate::gpu::launcher::Grid;
use crate::gpu::matmul::MatmulBlock;
use crate::gpu::pointer::Ptr;

/// The most rounds of a block of `project`. By then its start hardly counts, and short blocks share a GPU more evenly.
const MOST_ROUNDS: usize = 10;
/// What a block's start and end cost, in rounds.
const FIXED_ROUNDS: usize = 3;

/// Where a projection's outputs go, its matrix, and the slices that this has been [cut into](Weights::sliced).
pub(super) type Projection = (Ptr<f32>, Weights, usize);

impl Recorder<'_> {
    /// `out = scale * (weights · x)` for each part.
    pub(super) fn multiply_window(
        &self,
        projections: &[Projection],
        x: Activations,
        vectors: usize,
        scale: f32,
    ) -> Result<()> {
        self.launch_projections(
            projections,
            ProjectArgs { x, vectors: vectors as i32, scale, ..ProjectArgs::default() },
        )
    }

    /// `common` has all but the parts.
    pub(super) fn launch_projections(&self, projections: &[Projection], common: ProjectArgs) -> Result<()> {
        let vectors = common.vectors as usize;
        let device = self.context.gpu.device();
        for projections in projections.chunks(PROJECT_PARTS) {
            let mut projections = projections.to_vec();
            let (kernel, threads) = self.kernels.project.choose(projections.iter().map(|&(_, weights, _)| weights));
            projections.sort_by_key(|(_, weights, _)| -weights.tile_bytes * weights.tiles() as i64);
            let block = match threads {
                PROJECT_THREADS => MatmulBlock::full(device, threads),
                _ => MatmulBlock::for_matrix(device, &projections[0].1, 1, threads),
            };
            // Long tiles take longest, so they start first.
            projections.sort_by_key(|(_, weights, _)| -weights.tile_bytes);
            let cut = |rounds| {
                // Floats are not loaded a round ahead, so they gain little from more rounds.
                let part = |&(out, weights, slices): &Projection| ProjectPart {
                    slices: slices as i32,
                    ..block.part(out, weights, if weights.format().is_quantised() { rounds } else { 1 }, vectors)
                };
                projections.iter().map(part).collect::<Vec<_>>()
            };
            // The GPU takes two blocks to a multiprocessor at a time, and a last wave of few takes as long as a full one.
            let time = |(rounds, parts): &(usize, Vec<ProjectPart>)| {
                let blocks: usize = parts.iter().map(|part| part.blocks() * part.batches(vectors)).sum();
                blocks.div_ceil(2 * device.multiprocessors as usize) * (rounds + FIXED_ROUNDS)
            };
            let shortest = cut(1);
            let keeps_batches = |parts: &[ProjectPart]| parts.iter().zip(&shortest).all(|(a, b)| a.batch == b.batch);
            let cuts = (1..=MOST_ROUNDS).map(|rounds| (rounds, cut(rounds))).filter(|(_, parts)| keeps_batches(parts));
            let (_, parts) = cuts.min_by_key(time).expect("one round is among them");

            let mut args = common;
            args.parts.iter_mut().for_each(|part| part.end_block = i32::MAX);
            let mut blocks = 0;
            for (place, &part) in args.parts.iter_mut().zip(&parts) {
                blocks += part.blocks();
                *place = ProjectPart { end_block: blocks as i32, ..part };
            }
            let most = |size: &dyn Fn(&ProjectPart) -> usize| parts.iter().map(size).max().unwrap_or(0);
            let grid = Grid::new([most(&|part| part.batches(vectors)), blocks, 1], block.threads());
            kernel.launch(self.stream, grid.sharing(most(&ProjectPart::shared_bytes)), &args)?;
        }
        Ok(())
    }

    /// Each of `heads` runs of the matrix's rows takes its own slice of a row of `x`. These matrices are so small beside
    /// their layer's attention that a chunk takes this kernel too.
    pub(super) fn multiply_heads(&self, out: Ptr<f32>, weights: Weights, heads: usize, x: Activations) -> Result<()> {
        let (kernel, _) = self.kernels.project.choose([weights].into_iter());
        let block = MatmulBlock::full(self.context.gpu.device(), PROJECT_THREADS);
        let mut part = block.part(out, weights, if self.is_chunk() { FIXED_ROUNDS } else { 1 }, self.rows);
        let head_tiles = (weights.tiles() / heads) as i32;
        part.tiles_per_block = (1..=part.tiles_per_block).rfind(|tiles| head_tiles % tiles == 0).unwrap_or(1);
        part.slice_blocks = head_tiles / part.tiles_per_block;
        part.slices = heads as i32;
        part.end_block = part.blocks() as i32;
        let args = ProjectArgs {
            parts: [part; PROJECT_PARTS],
            x,
            vectors: self.rows as i32,
            scale: 1.0,
            ..ProjectArgs::default()
        };
        let grid = Grid::new([part.batches(self.rows), part.blocks(), 1], block.threads());
        kernel.launch(self.stream, grid.sharing(part.shared_bytes()), &args)
    }
}
