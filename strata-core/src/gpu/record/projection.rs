//! A window's projections.

use super::Recorder;
use crate::Result;
use crate::gpu::args::*;
use crate::gpu::launcher::Grid;
use crate::gpu::matmul::MatmulBlock;
use crate::gpu::pointer::Ptr;
use crate::quant::Format;

/// The most rounds of a block of `project`. By then its start hardly counts, and short blocks share a GPU more evenly.
const MOST_ROUNDS: usize = 10;
/// What a block's start and end cost, in rounds.
const FIXED_ROUNDS: usize = 3;
/// The batches of `project_wide`, the best first, each with the blocks that it needs for every multiprocessor. A warp
/// goes along a whole row, so the kernel needs many. Half batches make more, and unpack more often.
const WIDE_BATCHES: [(usize, f32); 2] = [(WIDE_BATCH, 1.5), (WIDE_BATCH / 2, 0.75)];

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
        let projections = self.launch_wide(projections, common)?;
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

            let shared_bytes = parts.iter().map(ProjectPart::shared_bytes).max().unwrap_or(0);
            let (args, blocks) = with_parts(common, &parts);
            kernel.launch(self.stream, Grid::new(blocks, block.threads()).sharing(shared_bytes), &args)?;
        }
        Ok(())
    }

    /// Launches those projections that `project_wide` is faster for, and returns the others.
    fn launch_wide(&self, projections: &[Projection], common: ProjectArgs) -> Result<Vec<Projection>> {
        let vectors = common.vectors as usize;
        let kernel = self.kernels.project_wide.as_ref().filter(|_| vectors > BATCH && common.slice_spans == 0);
        let Some(kernel) = kernel else { return Ok(projections.to_vec()) };
        let (suited, others): (Vec<Projection>, Vec<_>) =
            projections.iter().partition(|(_, weights, _)| suits_wide(weights));
        for (batch, least_blocks) in WIDE_BATCHES {
            let part = |&(out, weights, _): &Projection| ProjectPart {
                out,
                weights,
                tiles_per_block: (WIDE_THREADS / 32) as i32,
                batch: batch as i32,
                ..ProjectPart::default()
            };
            let parts = Vec::from_iter(suited.iter().map(part));
            let blocks: usize = parts.iter().map(|part| part.blocks() * part.batches(vectors)).sum();
            if blocks as f32 >= least_blocks * self.context.gpu.device().multiprocessors as f32 {
                for (args, blocks) in parts.chunks(PROJECT_PARTS).map(|parts| with_parts(common, parts)) {
                    kernel.launch(self.stream, Grid::new(blocks, WIDE_THREADS), &args)?;
                }
                return Ok(others);
            }
        }
        Ok(projections.to_vec())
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

/// Whether `project_wide` takes a matrix.
fn suits_wide(weights: &Weights) -> bool {
    matches!(weights.format(), Format::Q2_0 | Format::Q4_K | Format::Q5_K | Format::Q6_K | Format::Q8_0)
        && (weights.columns as usize).is_multiple_of(LARGEST_BLOCK)
}

/// The arguments of a launch for these parts, and its blocks.
fn with_parts(mut args: ProjectArgs, parts: &[ProjectPart]) -> (ProjectArgs, [usize; 3]) {
    args.parts.iter_mut().for_each(|part| part.end_block = i32::MAX);
    let mut blocks = 0;
    for (place, &part) in args.parts.iter_mut().zip(parts) {
        blocks += part.blocks();
        *place = ProjectPart { end_block: blocks as i32, ..part };
    }
    let batches = parts.iter().map(|part| part.batches(args.vectors as usize)).max().unwrap_or(0);
    (args, [batches, blocks, 1])
}
