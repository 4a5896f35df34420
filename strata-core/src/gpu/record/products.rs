//! A window's matrix products: projections, mixers and feed-forward networks.

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, Ffn, Mixer};
use crate::error::ensure;
use crate::gpu::args::*;
use crate::gpu::driver::Stream;
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::Ptr;
use crate::gpu::product::ProductBlock;
use crate::gpu::workspace::MIX_PARTIALS;
use crate::quant::arithmetic::GROUP;

/// The most columns in a slice of a mixer's `down` matrix: one round of 16-bit weights, and whole blocks of any format.
const MIX_PIECE: usize = 1280;

impl Recorder<'_> {
    /// `out = scale * (weights · x)` for each part.
    pub(super) fn multiply_window(
        &self,
        parts: &[(Ptr<f32>, Weights)],
        x: Activations,
        vectors: usize,
        scale: f32,
    ) -> Result<()> {
        for parts in parts.chunks(PROJECT_PARTS) {
            let mut parts = parts.to_vec();
            parts.sort_by_key(|(_, weights)| -weights.tile_bytes * weights.tiles() as i64);
            let block = ProductBlock::new(vectors, &parts.iter().map(|&(_, weights)| weights).collect::<Vec<_>>());
            // Long tiles take longest, so they start first.
            parts.sort_by_key(|(_, weights)| -weights.tile_bytes);
            let mut args = ProjectArgs { x, vectors: vectors as i32, scale, ..ProjectArgs::default() };
            let (mut blocks, mut shared) = (0, 0);
            for (part, (out, weights)) in args.parts.iter_mut().zip(parts) {
                let tiles = block.tiles_at_once(&weights);
                blocks += weights.tiles().div_ceil(tiles);
                shared = shared.max(block.shared_bytes(&weights, tiles));
                *part = ProjectPart { out, weights, end_block: blocks as i32, tiles_per_block: tiles as i32 };
            }
            let grid = Grid::new([blocks, vectors.div_ceil(BATCH), 1], block.threads()).sharing(shared);
            self.kernels.project.launch(self.stream, grid, &args)?;
        }
        Ok(())
    }

    pub(super) fn mix_window(
        &mut self,
        x: Buffer,
        inject: Option<Buffer>,
        residual: Buffer,
        branch: Branch,
        mixer: &Mixer,
    ) -> Result<()> {
        let (weights, width) = (&self.layout.weights, x.width);
        let (streams, pieces) = (residual.width / width, width.div_ceil(MIX_PIECE));
        let args = MixArgs {
            x: self.twinned_output(x, width),
            factors: inject.map_or(Ptr::NULL, |inject| self.output(inject)),
            residual: self.values(residual),
            partials: self.space.mix_partials,
            branch,
            norm: weights.norm(&mixer.norm),
            down: weights.matrix(mixer.down),
            inject: mixer.inject.filter(|_| inject.is_some()).map(|inject| weights.matrix(inject)).unwrap_or_default(),
            up: weights.matrix(mixer.up),
            rows: self.rows as i32,
            streams: streams as i32,
            pieces: pieces as i32,
            piece_width: MIX_PIECE as i32,
        };
        ensure!(
            [args.down, args.inject].iter().all(|weights| width.is_multiple_of(weights.format().block_values()))
                && streams * pieces * (mixer.down.rows + streams + 1) <= MIX_PARTIALS,
            Config,
            "the GPU kernels cannot mix {streams} streams of {width} values in this format; set backend to cpu"
        );
        if inject.is_some() || self.context.settings.head_mix_multi {
            return self.launch_mix(&args);
        }
        (0..self.rows).try_for_each(|row| {
            let first = row * width;
            self.launch_mix(&MixArgs {
                x: args.x.skip(first),
                residual: args.residual.skip(first * streams),
                branch: Branch { y: branch.y.skip(first), factors: branch.factors.skip(row * streams), ..branch },
                rows: 1,
                ..args
            })
        })
    }

    fn launch_mix(&self, args: &MixArgs) -> Result<()> {
        let (rows, streams, width) = (args.rows as usize, args.streams as usize, args.norm.group as usize);
        let (slices, batches) = (streams * args.pieces as usize, rows.div_ceil(BATCH));

        let pieces =
            [args.down, args.inject].map(|weights| Weights { columns: width.min(MIX_PIECE) as i32, ..weights });
        let block = ProductBlock::for_one_tile(rows, &pieces);
        let shared = block.shared_bytes(&pieces[0], 1).max(block.shared_bytes(&pieces[1], 1));
        let grid = Grid::new([args.down.tiles() + args.inject.tiles() + 1, slices, batches], block.threads());
        self.kernels.mix_down.launch(self.stream, grid.sharing(shared), args)?;

        let block = ProductBlock::new(rows, &[args.up]);
        let shared = block.shared_bytes(&args.up, 2 * streams) + BATCH * slices * size_of::<f32>();
        self.kernels.mix_up.launch(
            self.stream,
            Grid::new([width / GROUP, batches, 1], block.threads()).sharing(shared),
            args,
        )
    }

    pub(super) fn dense_part(&self, ffn: &Ffn, out: Ptr<f32>) -> FfnPart {
        let [gate, up, down] = [ffn.gate, ffn.up, ffn.down].map(|matrix| self.layout.weights.matrix(matrix));
        FfnPart { out, hidden: self.space.ffn[0].hidden, gate, up, down }
    }

    /// Runs the network that all rows use, the routed experts with their most groups, or both in the same launches.
    pub(super) fn feed_forward(
        &self,
        stream: &Stream,
        dense: Option<FfnPart>,
        routed: Option<(FfnPart, usize)>,
        x: Activations,
    ) -> Result<()> {
        let parts: Vec<_> = routed.map(|(part, _)| part).into_iter().chain(dense).collect();
        let jobs = usize::from(dense.is_some()) + routed.map_or(0, |(_, groups)| groups);
        let batches = self.rows.div_ceil(BATCH);
        let inputs: Vec<_> = parts.iter().flat_map(|part| [part.gate, part.up]).collect();
        let downs: Vec<_> = parts.iter().map(|part| part.down).collect();
        let (hidden_block, output_block) =
            (ProductBlock::new(self.rows, &inputs), ProductBlock::new(self.rows, &downs));
        let down_tiles = output_block.tiles_at_once(&downs[0]) * if routed.is_some() { 2 } else { 1 };
        let args = FfnArgs {
            parts: [dense.unwrap_or_default(), routed.map(|(part, _)| part).unwrap_or_default()],
            x,
            routing: self.space.routing,
            rows: self.rows as i32,
            first_job: dense.is_none().into(),
            down_tiles: down_tiles as i64,
        };

        let groups = inputs.iter().map(|weights| weights.rows as usize / GROUP).max().unwrap_or(0);
        let shared = inputs.iter().map(|weights| hidden_block.shared_bytes(weights, 4)).max().unwrap_or(0);
        let grid = Grid::new([groups, jobs, batches], hidden_block.threads()).sharing(shared);
        self.kernels.ffn_hidden.launch(stream, grid, &args)?;

        let shared = downs.iter().map(|weights| output_block.shared_bytes(weights, down_tiles)).max().unwrap_or(0);
        let grid = Grid::new([downs[0].tiles().div_ceil(down_tiles), jobs, batches], output_block.threads());
        self.kernels.ffn_output.launch(stream, grid.sharing(shared), &args)
    }
}
