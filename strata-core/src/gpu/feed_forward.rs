//! Launches a window's feed-forward kernels, for a dense network or a layer's experts.

use super::args::*;
use super::driver::{Device, Stream};
use super::launcher::{Catalogue, Family, Grid, Kernel};
use super::matmul::{MatmulBlock, hidden_shared_bytes};
use super::pointer::Ptr;
use super::weights::DenseWeights;
use crate::Result;
use crate::backend::{Activation, ExpertLayer};
use crate::quant::arithmetic::GROUP;
use crate::quant::{Format, TILE};

/// Most routed experts have a row or two, so room for more would only keep other blocks off the multiprocessor.
const ROUTED_BATCH: usize = 4;

impl From<Activation> for HiddenActivation {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self { kind: SILU, ..Self::default() },
            Activation::Gelu => Self { kind: GELU, ..Self::default() },
            Activation::ClampedSwiglu { alpha, limit } => Self { kind: CLAMPED_SWIGLU, alpha, limit, unused: 0 },
        }
    }
}

impl FfnPart {
    /// A layer's routed experts, with offsets into an expert in place of addresses.
    pub fn routed(layer: &ExpertLayer, weights: &DenseWeights, hidden: Activations, out: Ptr<f32>) -> Self {
        let layout = layer.layout();
        let [gate, up, down] = [0, 1, 2].map(|index| Weights {
            bias_offset: layout.bias_offsets.map_or(0, |offsets| offsets[index] as i64),
            ..weights.describe(layer.shape().matrices()[index], Ptr::at(layout.offsets[index] as u64))
        });
        Self {
            hidden,
            gate,
            up,
            down: ProjectPart { out, weights: down, ..ProjectPart::default() },
            activation: layer.activation.into(),
        }
    }
}

/// The networks of one launch: one that all rows use, and the routed experts with their most groups.
#[derive(Clone, Copy)]
pub struct Jobs {
    pub dense: Option<FfnPart>,
    pub routed: Option<(FfnPart, usize)>,
}

impl Jobs {
    fn count(&self) -> usize {
        usize::from(self.dense.is_some()) + self.routed.map_or(0, |(_, groups)| groups)
    }

    fn parts(&self) -> impl Iterator<Item = FfnPart> + Clone {
        self.dense.into_iter().chain(self.routed.map(|(part, _)| part))
    }
}

/// The build for these matrices' format, if there is one and it takes their rows. Most need whole turns of `columns`.
fn own_build(
    family: &Family<FfnArgs>,
    matrices: impl Iterator<Item = Weights> + Clone,
    columns: usize,
) -> Option<&Kernel<FfnArgs>> {
    let (kernel, threads) = family.choose(matrices.clone());
    let suits = |weights: Weights| {
        matches!(weights.format(), Format::MXFP4 | Format::NVFP4) || (weights.columns as usize).is_multiple_of(columns)
    };
    (threads == EXPERT_THREADS && matrices.into_iter().all(suits)).then_some(kernel)
}

/// Queues the networks of a window's rows on one card.
pub struct FfnLauncher<'a> {
    pub device: &'a Device,
    pub kernels: &'a Catalogue,
    pub stream: &'a Stream,
    pub routing: Routing,
    pub rows: usize,
}

impl FfnLauncher<'_> {
    /// `fetched_bytes` is the size of an expert, if some may have to cross PCIe first.
    pub fn expert_ffns(&self, jobs: Jobs, fetched_bytes: Option<usize>, x: Activations) -> Result<()> {
        self.hidden_layers(jobs, fetched_bytes, x)?;
        let vectors = self.rows.min(ROUTED_BATCH);
        let downs = jobs.parts().map(|part| part.down.weights);
        let own = own_build(&self.kernels.ffn_output, downs.clone(), LARGEST_BLOCK / 2);
        let block = match (own, downs.last()) {
            (None, Some(down)) => MatmulBlock::for_matrix(self.device, &down, jobs.count(), MATMUL_THREADS),
            _ => MatmulBlock::of_whole_rows(),
        };
        let mut args = self.ffn_args(jobs, x);
        let (mut blocks, mut shared) = (0, 0);
        for FfnPart { down, .. } in &mut args.parts[args.first_job as usize..] {
            let bytes;
            if own.is_some() {
                let tiles = EXPERT_THREADS / TILE;
                let batch = block.batch(vectors, |batch| down.weights.whole_rows_shared_bytes(batch));
                bytes = down.weights.whole_rows_shared_bytes(batch);
                *down = ProjectPart { tiles_per_block: tiles as i32, batch: batch as i32, ..*down };
            } else {
                *down = block.part(down.out, down.weights, 2, vectors);
                bytes = down.shared_bytes();
            }
            blocks = blocks.max(down.blocks());
            shared = shared.max(bytes);
        }
        let grid = Grid::new([blocks, jobs.count(), 1], block.threads()).sharing(shared);
        own.unwrap_or(self.kernels.ffn_output.general()).launch(self.stream, grid, &args)
    }

    pub fn hidden_layers(&self, jobs: Jobs, fetched_bytes: Option<usize>, x: Activations) -> Result<()> {
        let most = |size: &dyn Fn(FfnPart) -> usize| jobs.parts().map(size).max().unwrap_or(0);
        let groups = most(&|part| part.gate.rows as usize / GROUP);
        let own =
            own_build(&self.kernels.ffn_hidden, jobs.parts().flat_map(|part| [part.gate, part.up]), LARGEST_BLOCK);
        let block = match own {
            Some(_) => MatmulBlock::of_whole_rows(),
            None => MatmulBlock::for_blocks(self.device, 4 * most(&|part| part.gate.spans()), groups * jobs.count()),
        };
        let bytes = |batch| match own {
            Some(_) => most(&|part| part.gate.whole_rows_shared_bytes(batch)),
            None => most(&|part| hidden_shared_bytes(&part.gate, &part.up, batch)),
        };
        let batch = block.batch(if jobs.routed.is_some() { self.rows.min(ROUTED_BATCH) } else { self.rows }, bytes);
        let expert_bytes = fetched_bytes.unwrap_or(0) as i64;
        let args = FfnArgs { batch: batch as i32, expert_bytes, ..self.ffn_args(jobs, x) };
        let launch = |lines, args| {
            let grid = Grid::new([groups, lines, 1], block.threads()).sharing(bytes(batch));
            own.unwrap_or(self.kernels.ffn_hidden.general()).launch(self.stream, grid, &args)
        };
        let Some(((_, most_groups), _)) = jobs.routed.zip(fetched_bytes) else { return launch(jobs.count(), args) };
        launch(1 + jobs.count(), FfnArgs { pass: WHILE_FETCHING, ..args })?;
        launch(1 + most_groups, FfnArgs { pass: ONCE_FETCHED, first_job: 1, ..args })
    }

    fn ffn_args(&self, jobs: Jobs, x: Activations) -> FfnArgs {
        FfnArgs {
            parts: [jobs.dense, jobs.routed.map(|(part, _)| part)].map(Option::unwrap_or_default),
            x,
            routing: jobs.routed.map(|_| self.routing).unwrap_or_default(),
            rows: self.rows as i32,
            first_job: jobs.dense.is_none().into(),
            ..FfnArgs::default()
        }
    }
}
