//! A prompt chunk's matmuls: which kernel takes each, its launch, and the tuner that finds the fastest.

mod blas;
mod blas_trial;
mod halves;
mod table;
#[cfg(test)]
mod tests;
mod tile;
mod tile_check;
mod tile_trial;
mod trial;
mod tuner;

use std::collections::BTreeMap;
use std::ops::Range;

pub use halves::multiply_halves;
use sha2::{Digest, Sha256};
pub use tile_check::TileCheck;
pub use tuner::{GemmCase, GemmTable, GemmTuning};

use self::blas::BlasRoute;
use self::table::{Target, Tuned};
use self::tile::{Form, Operand, Route, Scaling, Tile};
use super::Context;
use super::args::*;
use super::driver::Gpu;
use super::launcher::{Catalogue, Grid, Kernel};
use super::pointer::{Cursor, Ptr};
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::quant::Format;
use crate::{Log, Result};

/// The dynamic shared memory of `kernels/gemm_halves.cu`: a step of each row and vector.
const HALVES_SHARED_BYTES: usize = (GEMM_ROWS + GEMM_VECTORS) * (2 * GEMM_STEP + LINE_PADDING);
/// What a warpgroup kernel may skip to align its shared memory.
const PATTERN_BYTES: usize = 1024;
/// The weights that are expanded at once: a DeltaNet's projections in the largest model.
const EXPANDED_WEIGHTS: usize = 44 << 20;

/// A matmul's outputs and its matrix.
pub type Part = (Ptr<f32>, Weights);

/// The vectors that a matmul takes.
#[derive(Clone)]
pub enum Vectors {
    Dense(usize),
    /// The outputs of some experts, out of the `outputs` that `all_experts` have.
    Routed {
        routing: ChunkRouting,
        experts: Range<usize>,
        all_experts: usize,
        outputs: usize,
        rows: usize,
    },
}

impl Vectors {
    pub fn is_routed(&self) -> bool {
        matches!(self, Self::Routed { .. })
    }

    /// Whether an average expert would leave half of a tile empty.
    fn are_few(&self) -> bool {
        matches!(*self, Self::Routed { outputs, all_experts, .. } if 2 * outputs <= all_experts * GEMM_VECTORS)
    }

    /// If they are routed: the arguments that say how, and the most tiles that they can fill.
    fn tiles(&self) -> Option<(GemmArgs, usize)> {
        let Self::Routed { routing, ref experts, outputs, rows, .. } = *self else { return None };
        let (first_expert, end_expert) = (experts.start as i32, experts.end as i32);
        let tiles = (outputs / GEMM_VECTORS + experts.len()).min(experts.len() * rows.div_ceil(GEMM_VECTORS));
        Some((GemmArgs { routing, first_expert, end_expert, ..GemmArgs::default() }, tiles))
    }

    fn tokens(&self) -> usize {
        let (Self::Dense(tokens) | Self::Routed { rows: tokens, .. }) = *self;
        tokens
    }
}

/// What dense matmuls on the FP16 route need besides their operands.
#[derive(Clone, Copy)]
pub struct ExpandScratch {
    /// For `capacity` weights as halves.
    weights: Ptr<u16>,
    capacity: usize,
    /// For what the input's halves lack.
    rests: Ptr<u16>,
}

impl ExpandScratch {
    /// For matrices with this many weights in all, and inputs of up to this many values.
    pub fn new(cursor: &mut Cursor, weights: usize, inputs: usize) -> Self {
        let capacity = weights.min(EXPANDED_WEIGHTS);
        Self { rests: cursor.take(inputs), weights: cursor.take(capacity), capacity }
    }

    /// Queues the expanding of a matrix, for a kernel that does more than multiply. That must be the next to read it.
    pub fn expand(self, context: &Context, weights: Weights) -> Result<Weights> {
        ensure!(size(&weights) <= self.capacity, Config, "a GPU takes mixers of up to {EXPANDED_WEIGHTS} weights");
        context.kernels.expand_weights(&context.stream, &[(self.weights, weights)])?;
        Ok(Weights { data: self.weights.cast(), ..weights })
    }
}

/// The kernels that multiply, and the tables that choose among them.
pub struct Multipliers {
    kernels: BTreeMap<(&'static str, Scaling), Kernel<GemmArgs>>,
    /// Differs between builds of the kernels that may differ in speed.
    identity: String,
    tuned: Tuned<Operand>,
    blas: Option<BlasRoute>,
}

impl Multipliers {
    pub fn load(gpu: &Gpu, catalogue: &Catalogue, settings: &Settings, log: &Log) -> Result<Self> {
        let mut kernels = BTreeMap::new();
        for (tile, (scaling, suffix)) in Tile::ALL.iter().flat_map(|tile| Scaling::ALL.map(|scaling| (tile, scaling))) {
            let kernel = catalogue.find(&format!("gemm_{tile}{suffix}"))?;
            kernels.extend(kernel.map(|kernel| ((tile.name, scaling), kernel)));
        }
        let is_built = |scaling| kernels.contains_key(&(Tile::BYTES.name, scaling));
        if !settings.prefill_mmq {
            log.info("prompts take the FP16 route, because prefill_mmq is off");
        } else if !is_built(Scaling::Plain) {
            log.info("prompts take the FP16 route, because the kernels were built without PREFILL_MMQ");
        } else if !is_built(Scaling::WithMinima) {
            log.info("K-quants take the FP16 route in prompts, because the kernels were built without MMQ_KQUANTS");
        }

        let wmma = catalogue.modules.has_option("WMMA") && settings.hip_wmma != Some(false);
        let hash = Sha256::digest(format!("{} {} {wmma}", env!("KERNEL_SOURCE_HASH"), catalogue.modules.compiler()));
        let identity: String = hash[..6].iter().map(|byte| format!("{byte:02x}")).collect();
        let target = Target { arch: &gpu.device().arch, version: &identity };
        let tuned = Tuned::new(settings.gemm_tuning.as_deref(), target, log);
        Ok(Self { kernels, identity, tuned, blas: BlasRoute::open(gpu, settings, log) })
    }
}

/// The arithmetic of a chunk's matmuls. It follows from the settings and the prompt's length, and never from the chunk's.
#[derive(Clone, Copy)]
pub struct Arithmetic<'a> {
    pub context: &'a Context,
    pub is_short_prompt: bool,
}

impl Arithmetic<'_> {
    /// How these weights are scaled, if the build has MMQ for them, the settings allow it, and nothing is faster.
    fn mmq(self, weights: &Weights, is_routed: bool) -> Option<Scaling> {
        let Context { kernels, multipliers, settings, .. } = self.context;
        let is_allowed = settings.prefill_mmq && (is_routed || (settings.dense_mmq && multipliers.blas.is_none()));
        let is_left_out = weights.format() == Format::Q6_K && !kernels.modules.has_option("MMQ_KQUANTS");
        // A short prompt gains more from the CPU's help, which only MMQ can have.
        let is_outrun = is_routed && !self.is_short_prompt && self.warpgroups_unpack(weights);
        let is_built = |&scaling: &_| multipliers.kernels.contains_key(&(Tile::BYTES.name, scaling));
        Scaling::of(weights.format()).filter(|scaling| is_allowed && !is_left_out && !is_outrun && is_built(scaling))
    }

    /// Whether a routed expert's matrix gives the bits that the CPU would.
    pub fn matches_the_cpu(self, weights: &Weights) -> bool {
        self.mmq(weights, true).is_some()
    }

    /// Whether `gemm_warpgroup_q2_0` can take these weights. With many rows it is half again as fast as MMQ.
    fn warpgroups_unpack(self, weights: &Weights) -> bool {
        let is_built = self.context.multipliers.kernels.contains_key(&(Tile::Q2_0.name, Scaling::Plain));
        let is_even = weights.columns % GEMM_STEP as i32 == 0 && weights.rows % 4 == 0;
        self.context.settings.warpgroup_mma && is_built && weights.format() == Format::Q2_0 && is_even
    }

    /// `quantised`, less the forms that none of these matrices reads in a chunk.
    pub fn needed(self, quantised: Activations, matrices: &[Weights], is_routed: bool) -> Activations {
        let any = |mmq| matrices.iter().any(|weights| self.mmq(weights, is_routed).is_some() == mmq);
        Activations {
            codes: if any(true) { quantised.codes } else { Ptr::NULL },
            halves: if any(false) { quantised.halves } else { Ptr::NULL },
            ..quantised
        }
    }
}

fn size(weights: &Weights) -> usize {
    weights.rows as usize * weights.columns as usize
}

/// Whoever keeps weights in F16 or F32 wants precision, so they also meet what the activations' halves lack.
fn is_precise(weights: &Weights) -> bool {
    matches!(weights.format(), Format::F16 | Format::F32)
}

/// An input that is ready to be multiplied.
pub struct Matmul<'a> {
    pub arithmetic: Arithmetic<'a>,
    pub scratch: ExpandScratch,
    pub x: Activations,
    pub vectors: &'a Vectors,
    /// Whether a routed output's input is its source row, not the vector of its own number.
    pub gathers: bool,
}

impl Matmul<'_> {
    /// Queues `out = weights · x` for each part. Parts on the same route share a launch, on the largest one's tile.
    pub fn queue(&self, parts: &[Part]) -> Result<()> {
        let Multipliers { tuned, blas, .. } = &self.arithmetic.context.multipliers;
        let mut own = Vec::new();
        let route = |(_, weights): &Part| self.route(weights);
        for part in parts {
            match blas {
                Some(blas) if route(part) == Route::Expanded && blas.multiply(self, *part)? => {}
                _ => own.push(*part),
            }
        }
        own.sort_by_key(|part| (route(part), -part.1.rows));
        own.chunk_by(|a, b| route(a) == route(b)).try_for_each(|parts| {
            let listed = tuned.choose(Operand::of(&parts[0].1, self.vectors.is_routed()), self.vectors.tokens());
            let listed = listed.filter(|&tile| tuned.count(self.runs(tile, parts)));
            self.launch(listed.unwrap_or_else(|| self.default_tile(parts)), parts)
        })?;
        self.add_expert_biases(parts)
    }

    fn add_expert_biases(&self, parts: &[Part]) -> Result<()> {
        let Some((mut args, tiles)) = self.vectors.tiles().filter(|_| parts[0].1.bias_offset != 0) else {
            return Ok(());
        };
        for (part, &(out, weights)) in args.parts.iter_mut().zip(parts) {
            *part = ProjectPart { out, weights, ..ProjectPart::default() };
        }
        let rows = parts.iter().map(|(_, weights)| weights.rows as usize).max().unwrap_or(0);
        let Context { kernels, stream, .. } = self.arithmetic.context;
        kernels.add_expert_biases.launch(stream, Grid::new([rows.div_ceil(4 * 128), tiles, parts.len()], 128), &args)
    }

    fn route(&self, weights: &Weights) -> Route {
        match self.arithmetic.mmq(weights, self.vectors.is_routed()) {
            Some(scaling) => Route::Bytes(scaling),
            None if self.vectors.is_routed() || size(weights) > self.scratch.capacity => Route::Halves,
            None => Route::Expanded,
        }
    }

    /// The tile's kernel, if this GPU can run it on these weights with their route's arithmetic.
    fn kernel(&self, tile: Tile, weights: &Weights) -> Option<&Kernel<GemmArgs>> {
        let fits = |tile: ExpandedTile| {
            weights.columns % tile.columns == 0
                && tile.shared_bytes() <= self.arithmetic.context.gpu.device().shared_bytes as usize
        };
        let in_warpgroups = self.arithmetic.context.settings.warpgroup_mma;
        let scaling = match (tile.form, self.route(weights)) {
            (Form::Bytes(_), Route::Bytes(scaling)) => scaling,
            (Form::Halves, Route::Halves) => Scaling::Plain,
            (Form::Halves, Route::Expanded) if !is_precise(weights) => Scaling::Plain,
            (Form::Expanded(tile), Route::Expanded) if fits(tile) => Scaling::Plain,
            (Form::Warpgroup(tile), Route::Expanded) if in_warpgroups && fits(tile) => Scaling::Plain,
            (Form::WarpgroupQ2(_), Route::Halves) if self.arithmetic.warpgroups_unpack(weights) => Scaling::Plain,
            _ => return None,
        };
        self.arithmetic.context.multipliers.kernels.get(&(tile.name, scaling))
    }

    fn runs(&self, tile: Tile, parts: &[Part]) -> bool {
        parts.iter().all(|(_, weights)| self.kernel(tile, weights).is_some())
    }

    /// For expanded weights, the largest tile that runs here, that the vectors mostly fill, and that still gives every
    /// multiprocessor enough blocks.
    fn default_tile(&self, parts: &[Part]) -> Tile {
        let weights = &parts[0].1;
        let is_suited = |&(tile, least): &(Tile, f32)| {
            let (Form::Expanded(shape) | Form::Warpgroup(shape)) = tile.form else { return false };
            let across = self.vectors.tokens().div_ceil(shape.vectors as usize);
            let blocks = (weights.rows as usize).div_ceil(shape.rows as usize) * across;
            let fills_the_gpu = blocks as f32 >= least * self.arithmetic.context.gpu.device().multiprocessors as f32;
            let is_half_empty = 2 * self.vectors.tokens() <= shape.vectors as usize;
            (least == 0.0 || fills_the_gpu && !is_half_empty) && self.runs(tile, parts)
        };
        match self.route(weights) {
            Route::Bytes(_) if self.vectors.are_few() => Tile::NARROW,
            Route::Bytes(_) => Tile::BYTES,
            Route::Halves if !self.runs(Tile::Q2_0, parts) => Tile::HALVES,
            Route::Halves if self.vectors.are_few() => Tile::Q2_0_NARROW,
            Route::Halves => Tile::Q2_0,
            Route::Expanded => Tile::PREFERRED.into_iter().find(is_suited).map_or(Tile::EXPANDED, |(tile, _)| tile),
        }
    }

    fn launch(&self, tile: Tile, parts: &[Part]) -> Result<()> {
        let kernel = self.kernel(tile, &parts[0].1).ok_or_else(|| error!(Internal, "gemm_{tile} cannot run here"))?;
        match tile.form {
            Form::Bytes(vectors) => {
                let codebook_words = parts.iter().map(|(_, weights)| weights.codebook_words as usize).max();
                self.launch_packed(kernel, vectors, 4 * codebook_words.unwrap_or(0), parts)
            }
            Form::Halves => self.launch_packed(kernel, GEMM_VECTORS, HALVES_SHARED_BYTES, parts),
            Form::WarpgroupQ2(vectors) => {
                self.launch_packed(kernel, vectors, Q2_0_STAGES * vectors * 2 * GEMM_STEP + PATTERN_BYTES, parts)
            }
            Form::Expanded(tile) | Form::Warpgroup(tile) => self.launch_expanded(kernel, tile, parts),
        }
    }

    /// For a kernel that unpacks the weights itself, and takes `vectors` in a block.
    fn launch_packed(&self, kernel: &Kernel<GemmArgs>, vectors: usize, shared: usize, parts: &[Part]) -> Result<()> {
        let x = self.x;
        let count = self.vectors.tokens();
        let (common, tiles) = match self.vectors.tiles() {
            None => (GemmArgs { x, vectors: count as i32, ..GemmArgs::default() }, count.div_ceil(vectors)),
            Some((args, tiles)) => {
                (GemmArgs { x, gathers: self.gathers.into(), ..args }, tiles * GEMM_VECTORS.div_ceil(vectors))
            }
        };
        parts.chunks(PROJECT_PARTS).try_for_each(|parts| {
            let mut args = common;
            let mut blocks = 0;
            for (part, &(out, weights)) in args.parts.iter_mut().zip(parts) {
                blocks += (weights.rows as usize).div_ceil(GEMM_ROWS);
                *part = ProjectPart { out, weights, end_block: blocks as i32, ..ProjectPart::default() };
            }
            let grid = Grid::new([blocks, tiles, 1], GEMM_ROWS).sharing(shared);
            kernel.launch(&self.arithmetic.context.stream, grid, &args)
        })
    }

    /// Expands as many parts at a time as there is room for.
    fn launch_expanded(&self, kernel: &Kernel<GemmArgs>, tile: ExpandedTile, parts: &[Part]) -> Result<()> {
        let Context { stream, kernels, .. } = self.arithmetic.context;
        let scratch = self.scratch;
        let vectors = self.vectors.tokens();
        let mut common = GemmArgs { x: self.x, vectors: vectors as i32, ..GemmArgs::default() };
        if !self.x.values.is_null() && parts.iter().all(|(_, weights)| is_precise(weights)) {
            common.rests = scratch.rests;
            let width = parts[0].1.columns as usize;
            let args = QuantiseArgs { x: self.x, rests: scratch.rests, width: width as i64 };
            kernels.half_rests.launch(stream, Grid::per_vector(width, vectors), &args)?;
        }
        let mut parts = parts.iter().peekable();
        while parts.peek().is_some() {
            let mut args = common;
            let mut blocks = 0;
            let mut taken = 0;
            let mut packed = Vec::new();
            for part in &mut args.parts {
                let fits = |(_, weights): &&Part| taken + size(weights) <= scratch.capacity;
                let Some(&(out, weights)) = parts.next_if(fits) else { break };
                packed.push((scratch.weights.skip(taken), weights));
                blocks += (weights.rows as usize).div_ceil(tile.rows as usize);
                let weights = Weights { data: scratch.weights.skip(taken).cast(), ..weights };
                *part = ProjectPart { out, weights, end_block: blocks as i32, ..ProjectPart::default() };
                taken += size(&weights);
            }
            kernels.expand_weights(stream, &packed)?;
            let grid = Grid::new([vectors.div_ceil(tile.vectors as usize), blocks, 1], tile.threads());
            kernel.launch(stream, grid.sharing(tile.shared_bytes()), &args)?;
        }
        Ok(())
    }
}
