//! A window's hyper-connection mixers.

use super::Recorder;
use crate::Result;
use crate::backend::{Buffer, Mixer};
use crate::gpu::args::*;
use crate::gpu::launcher::{Grid, Kernel};
use crate::gpu::matmul::{MatmulBlock, MixShares, mix_up_shared_bytes};
use crate::gpu::pointer::Ptr;
use crate::quant::arithmetic::GROUP;
use crate::quant::{Format, TILE};

impl Recorder<'_> {
    pub(super) fn mix_window(
        &mut self,
        x: Buffer,
        inject: Option<Buffer>,
        residual: Buffer,
        branch: Branch,
        mixer: &Mixer,
    ) -> Result<()> {
        let weights = &self.layout.weights;
        let width = x.width;
        let streams = residual.width / width;
        let down = weights.matrix(mixer.down);
        let injects =
            mixer.inject.filter(|_| inject.is_some()).map(|inject| weights.matrix(inject)).unwrap_or_default();
        let shares = MixShares::new(down, injects, streams);
        let args = MixArgs {
            x: self.quantised_output(x, width),
            factors: inject.map_or(Ptr::NULL, |inject| self.output(inject)),
            residual: self.values(residual),
            partials: self.workspace.mix_partials,
            shares: self.workspace.mix_shares,
            branch,
            norm: weights.fused_norm(&mixer.norm)?,
            down,
            inject: injects,
            up: weights.matrix(mixer.up),
            rows: self.rows as i32,
            streams: streams as i32,
            partial_floats: shares.partial_floats() as i32,
            group_bytes: [down, injects].map(|weights| (weights.tile_bytes as usize / (residual.width / GROUP)) as i32),
            inverse_streams: (streams as f32).recip(),
            inverse_width: (width as f32).recip(),
            batch: 0,
        };
        if inject.is_some() || self.context.settings.head_mix_multi {
            return self.launch_mix(&args, &shares);
        }
        (0..self.rows).try_for_each(|row| {
            let first = row * width;
            let args = MixArgs {
                x: args.x.skip(first),
                residual: args.residual.skip(first * streams),
                branch: Branch { y: branch.y.skip(first), factors: branch.factors.skip(row * streams), ..branch },
                rows: 1,
                ..args
            };
            self.launch_mix(&args, &shares)
        })
    }

    /// The launches of a mixer on the matrix units, if this GPU has such kernels and they take it.
    fn on_tiles(&self, args: &MixArgs, shares: &MixShares) -> Option<Vec<(&Kernel<MixArgs>, Grid)>> {
        let kernels = Some(self.kernels).filter(|_| suits_tiles(args, shares))?;
        let [rows, streams, width] = [args.rows, args.streams, args.norm.group].map(|size| size as usize);
        let up = Grid::new([width / GROUP + 1, 1, 1], 128 * MIX_STREAMS);
        if rows <= BATCH {
            let down = Grid::new([shares.tiles(), streams, 1], width / 4).sharing(width / 128 * MIX_WARP_BYTES);
            return Some(vec![(kernels.mix_down_tiles.as_ref()?, down), (kernels.mix_up_tiles.as_ref()?, up)]);
        }
        Some(vec![
            (kernels.mix_down_wide.as_ref()?, Grid::new([width / 128, streams, 1], 32 * (MIX_RANK / TILE + 1))),
            (kernels.mix_add_shares.as_ref()?, Grid::new([streams, rows, 1], MIX_SHARE_FLOATS.next_multiple_of(32))),
            (kernels.mix_up_wide.as_ref()?, up),
        ])
    }

    fn launch_mix(&self, args: &MixArgs, shares: &MixShares) -> Result<()> {
        if let Some(launches) = self.on_tiles(args, shares) {
            return launches.into_iter().try_for_each(|(kernel, grid)| kernel.launch(self.stream, grid, args));
        }
        let streams = args.streams as usize;
        let up_blocks = args.norm.group as usize / GROUP + 1;
        let device = self.context.gpu.device();
        let rows = args.rows as usize;
        let (kernel, threads) = self.kernels.mix_down.choose(shares.matrices());
        // Staging a stream takes a thread for every four columns, whatever the format.
        let slots = shares.matrices().map(|weights| weights.spans().max(weights.columns as usize / (4 * TILE)));
        let block = MatmulBlock::new(device, slots.max().unwrap_or(1), threads);
        let batch = block.batch(rows, |batch| shares.shared_bytes(batch));
        let grid = Grid::new([shares.tiles(), streams, rows.div_ceil(batch)], block.threads());
        kernel.launch(
            self.stream,
            grid.sharing(shares.shared_bytes(batch)),
            &MixArgs { batch: batch as i32, ..*args },
        )?;

        let (kernel, threads) = self.kernels.mix_up.choose([args.up].into_iter());
        let block = MatmulBlock::new(device, 2 * streams * args.up.spans(), threads);
        let shared = |batch| mix_up_shared_bytes(&args.up, streams, batch);
        let batch = block.batch(rows, shared);
        let grid = Grid::new([up_blocks, rows.div_ceil(batch), 1], block.threads()).sharing(shared(batch));
        kernel.launch(self.stream, grid, &MixArgs { batch: batch as i32, ..*args })
    }
}

/// Whether the kernels of `kernels/common/mix_tiles.h` take a mixer.
fn suits_tiles(args: &MixArgs, shares: &MixShares) -> bool {
    let width = args.norm.group as usize;
    shares.matrices().chain([args.up]).all(|weights| matches!(weights.format(), Format::BF16 | Format::Q8_0))
        && width.is_multiple_of(128)
        && width <= MIX_WIDTH
        && args.up.columns as usize <= MIX_RANK
        && args.streams as usize <= MIX_STREAMS
}
