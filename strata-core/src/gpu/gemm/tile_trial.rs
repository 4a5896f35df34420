//! A trial of Strata's own tiles on one of a model's matrices.

use super::tile::{Operand, Tile};
use super::trial::{CANARY, GUARD, Trial};
use super::{Arithmetic, ExpandScratch, Matmul, Part, Vectors};
use crate::Result;
use crate::backend::{Declared, SHORT_PROMPT, packed_size};
use crate::gguf::Rows;
use crate::gpu::Context;
use crate::gpu::args::*;
use crate::gpu::driver::{DeviceMemory, Stream};
use crate::gpu::launcher::Grid;
use crate::gpu::pointer::{Cursor, Ptr};
use crate::gpu::weights::DenseWeights;
use crate::quant::{pack, packed_format, random_values};

/// The experts in a trial: about as many as a launch takes when they are streamed.
const MOST_EXPERTS: usize = 128;
/// Inputs repeat after this many values. It is a prime, so that vectors still differ.
const PERIOD: usize = 1_000_003;

/// A dense matrix, or one matrix of a routed expert.
#[derive(Clone)]
pub struct Specimen {
    pub source: Rows,
    /// For an expert: those in its layer, and how many of them a token uses.
    pub routing: Option<(usize, usize)>,
}

impl Specimen {
    /// One for each format and shape that a chunk multiplies. The output matrix never meets a chunk.
    pub fn all(declared: &Declared, vocabulary: usize) -> Vec<Self> {
        let dense = declared.matrices.iter().filter(|source| source.count != vocabulary).map(|source| (source, None));
        let routed = declared.expert_layers.iter().flat_map(|layer| {
            let routing = Some((layer.sources.len(), layer.used));
            [(&layer.shape().gate, routing), (&layer.shape().down, routing)]
        });
        let mut all: Vec<_> =
            dense.chain(routed).map(|(source, routing)| Self { source: source.clone(), routing }).collect();
        all.sort_by_key(Self::operand);
        all.dedup_by_key(|specimen| specimen.operand());
        all
    }

    pub fn operand(&self) -> Operand {
        let Rows { format, count: rows, columns, .. } = self.source;
        Operand { is_routed: self.routing.is_some(), format: packed_format(format).name(), rows, columns }
    }

    /// The rows of each expert in a trial. As in real text, a sixth of the experts get about 60% of them.
    fn counts(&self, tokens: usize) -> Vec<i32> {
        let Some((experts, used)) = self.routing else { return Vec::new() };
        let mean = (tokens * used) as f64 / experts as f64;
        let tried = experts.min(MOST_EXPERTS);
        let skewed = |rank: usize| 0.75 * (-((rank as f64 + 0.5) / tried as f64).ln()).powf(1.5);
        let mut counts: Vec<_> = (0..tried).map(|rank| (mean * skewed(rank)).min(tokens as f64) as i32).collect();
        fastrand::Rng::with_seed(0).shuffle(&mut counts);
        counts
    }

    fn outputs(&self, tokens: usize) -> usize {
        if self.routing.is_some() { self.counts(tokens).iter().sum::<i32>() as usize } else { tokens }
    }
}

/// A trial's arrays in VRAM.
struct Arrays {
    codebooks: DenseWeights,
    /// The matrix, or a copy of it for each expert.
    matrices: Vec<Ptr<u8>>,
    x: Activations,
    scratch: ExpandScratch,
    guarded_out: Ptr<f32>,
    routing: ChunkRouting,
    counts: Ptr<i32>,
    order: Ptr<PlacedExpert>,
}

impl Arrays {
    fn new(cursor: &mut Cursor, specimen: &Specimen, tokens: usize) -> Self {
        let source = &specimen.source;
        let experts = specimen.counts(tokens).len();
        let outputs = specimen.outputs(tokens);
        let inputs = tokens * source.columns;
        Self {
            codebooks: DenseWeights::new(cursor, &Declared::default()),
            matrices: (0..experts.max(1)).map(|_| cursor.take(packed_size(source))).collect(),
            x: Activations { values: cursor.take(inputs), ..Activations::quantised(cursor, inputs, true) },
            scratch: ExpandScratch::new(cursor, source.count * source.columns, inputs),
            guarded_out: cursor.take(outputs * source.count + 2 * GUARD),
            routing: ChunkRouting {
                tiles: cursor.take(outputs / GEMM_VECTORS + experts),
                first_outputs: cursor.take(experts + 1),
                first_tiles: cursor.take(experts + 1),
                places: cursor.take(experts),
                sources: cursor.take(outputs),
            },
            counts: cursor.take(experts),
            order: cursor.take(experts.max(1)),
        }
    }
}

pub struct TileTrial<'a> {
    context: &'a Context,
    specimen: &'a Specimen,
    is_short_prompt: bool,
    weights: Weights,
    vectors: Vectors,
    arrays: Arrays,
    _memory: DeviceMemory,
}

impl<'a> TileTrial<'a> {
    pub fn new(context: &'a Context, specimen: &'a Specimen, tokens: usize) -> Result<Self> {
        let Context { gpu, stream, kernels, .. } = context;
        let source = &specimen.source;
        let memory = DeviceMemory::new(gpu, Cursor::measure(|cursor| Arrays::new(cursor, specimen, tokens)))?;
        let arrays = Arrays::new(&mut Cursor::at(memory.address()), specimen, tokens);
        arrays.codebooks.upload_codebooks(stream)?;

        let [mut bytes, mut packed] = [source.bytes(), packed_size(source)].map(|length| vec![0; length]);
        source.read(0, &mut bytes)?;
        pack(source.format, &bytes, source.columns, &mut packed);
        arrays.matrices.iter().try_for_each(|matrix| stream.upload(matrix.address(), &packed))?;
        let placed = (0..).zip(&arrays.matrices).map(|(expert, &place)| PlacedExpert { place, expert });
        stream.upload(arrays.order.address(), bytemuck::cast_slice(&Vec::from_iter(placed)))?;
        let data = if specimen.routing.is_some() { Ptr::NULL } else { arrays.matrices[0] };
        let weights = arrays.codebooks.describe(source, data);

        let x = arrays.x;
        let inputs = tokens * source.columns;
        let values = random_values(inputs.min(PERIOD), 0);
        for first in (0..inputs).step_by(PERIOD) {
            let values = &values[..PERIOD.min(inputs - first)];
            stream.upload(x.values.skip(first).address(), bytemuck::cast_slice(values))?;
        }
        let vectors = Vectors::Dense(tokens);
        let is_short_prompt = tokens <= SHORT_PROMPT && !context.settings.reproducible;
        let mut trial = Self { context, specimen, is_short_prompt, weights, vectors, arrays, _memory: memory };
        trial.set_tokens(tokens)?;
        let args = QuantiseArgs { x, rests: Ptr::NULL, width: source.columns as i64 };
        kernels.quantise_vectors.launch(stream, Grid::per_vector(source.columns, tokens), &args).map(|()| trial)
    }

    fn matmul(&self) -> (Matmul<'_>, [Part; 1]) {
        let Arrays { scratch, x, guarded_out, .. } = self.arrays;
        let arithmetic = Arithmetic { context: self.context, is_short_prompt: self.is_short_prompt };
        let matmul = Matmul { arithmetic, scratch, x, vectors: &self.vectors, gathers: true };
        (matmul, [(guarded_out.skip(GUARD), self.weights)])
    }
}

impl Trial for TileTrial<'_> {
    type Choice = Tile;

    fn stream(&self) -> &Stream {
        &self.context.stream
    }

    fn set_tokens(&mut self, tokens: usize) -> Result<()> {
        if self.specimen.routing.is_none() {
            self.vectors = Vectors::Dense(tokens);
            return Ok(());
        }
        let Context { stream, kernels, .. } = self.context;
        let routing = self.arrays.routing;
        let (counts, outputs) = (self.specimen.counts(tokens), self.specimen.outputs(tokens));
        let mut random = fastrand::Rng::with_seed(0);
        let sources: Vec<_> = (0..outputs).map(|_| random.u32(..tokens as u32)).collect();
        stream.upload(routing.sources.address(), bytemuck::cast_slice(&sources))?;
        stream.upload(self.arrays.counts.address(), bytemuck::cast_slice(&counts))?;
        let all_experts = counts.len();
        self.vectors = Vectors::Routed { routing, experts: 0..all_experts, all_experts, outputs, rows: tokens };

        let moe = MoeArgs { experts: counts.len() as i32, ..MoeArgs::default() };
        let args = ChunkRouteArgs { moe, routing, counts: self.arrays.counts, order: self.arrays.order };
        kernels.group_rows.launch(stream, Grid::new([1; 3], counts.len().next_multiple_of(32)), &args)
    }

    fn candidates(&mut self) -> Result<Vec<Tile>> {
        let (matmul, parts) = self.matmul();
        let default = matmul.default_tile(&parts);
        let is_candidate = |&tile: &Tile| tile.name != default.name && matmul.runs(tile, &parts);
        Ok(Tile::ALL.into_iter().filter(is_candidate).collect())
    }

    fn queue(&mut self, tile: Option<Tile>) -> Result<bool> {
        let (matmul, parts) = self.matmul();
        matmul.launch(tile.unwrap_or_else(|| matmul.default_tile(&parts)), &parts).map(|()| true)
    }

    fn compute(&mut self, tile: Option<Tile>, outputs: &mut Vec<f32>) -> Result<bool> {
        let stream = &self.context.stream;
        let start = self.arrays.guarded_out;
        outputs.resize(self.specimen.outputs(self.vectors.tokens()) * self.specimen.source.count, 0.0);
        stream.fill(start.address(), CANARY, (outputs.len() + 2 * GUARD) * size_of::<f32>())?;
        self.queue(tile)?;
        stream.download(bytemuck::cast_slice_mut(outputs), start.skip(GUARD).address())?;
        let mut guards = vec![0; 2 * GUARD * size_of::<f32>()];
        for (guard, first) in guards.chunks_mut(GUARD * size_of::<f32>()).zip([0, GUARD + outputs.len()]) {
            stream.download(guard, start.skip(first).address())?;
        }
        Ok(guards.iter().all(|&byte| byte == CANARY))
    }

    /// To the bit, so that a table never changes the text.
    fn agree(outputs: &[f32], reference: &[f32]) -> bool {
        bytemuck::cast_slice::<_, u32>(outputs) == bytemuck::cast_slice::<_, u32>(reference)
    }
}
