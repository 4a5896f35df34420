//! Plans the RAM that a model takes on the CPU, and loads it.

use super::convolution::ring_len;
use super::head::Logits;
use super::kv_cache::KvFormat;
use super::memories::{Memories, Sizes, kv_page_len, ring_pages};
use super::ops::{Buffers, Offload, Workspace};
use super::watch::Watch;
use super::weights::Weights;
use super::{CpuBackend, delta_net, encoder, indexer};
use crate::backend::*;
use crate::config::{KvChoice, Prefill, Settings};
use crate::cpu::Compute;
use crate::error::ensure;
use crate::experts::{Demand, FileTier, RamBudget, RamMode, STAGED_EXPERTS};
use crate::{Log, Result};

/// The rows of a pass unless `prefill` names a number. More would take memory and gain little.
const AUTO_ROWS: usize = 512;
/// For each row: three temporaries, a dense hidden layer, and the 8-bit copies of that and of an input.
const SCRATCH_VECTORS: usize = 5;

pub struct CpuLoader {
    compute: Compute,
    capacity: Capacity,
    settings: Settings,
    log: Log,
    max_rows: usize,
    declared: Declared,
}

impl CpuLoader {
    pub fn new(settings: &Settings, capacity: Capacity, log: &Log) -> Result<Self> {
        let rows = match settings.prefill {
            Prefill::Auto(limit) => limit.min(AUTO_ROWS),
            Prefill::Fixed(rows) => rows,
        };
        Ok(Self {
            compute: Compute::new(settings)?,
            capacity,
            settings: settings.clone(),
            log: log.clone(),
            max_rows: rows.min(capacity.slots * capacity.context).max(capacity.window_rows),
            declared: Declared::default(),
        })
    }

    /// What a load would take, and the experts that it would hold.
    fn plan(&self, vocabulary: usize) -> Result<(Footprint, RamBudget)> {
        let Declared { matrices, vectors, expert_layers, .. } = &self.declared;
        let for_images = self.declared.encoder.as_ref().map_or(0, encoder::most_bytes);
        let fixed = (Weights::bytes(matrices, vectors) + self.working_bytes(vocabulary) + for_images) as u64;
        let available = self.capacity.ram;
        let demand = |layer: &ExpertLayer| Demand {
            experts: layer.sources.len(),
            lacking: layer.sources.len(),
            expert_bytes: layer.layout().bytes,
        };
        let demands: Vec<_> = expert_layers.iter().map(demand).collect();
        let budget = RamBudget::new(&self.settings, &demands, available.saturating_sub(fixed));
        let needed = fixed + budget.bytes;
        ensure!(
            needed <= available,
            OutOfMemory,
            "the model needs {} MiB of RAM, but {} are available",
            needed.div_ceil(1 << 20),
            available >> 20
        );
        // Whether the KV cache fits as well is for the engine to judge, which can choose a shorter context.
        let memories = self.plan_memories();
        let footprint = Footprint {
            ram: needed.saturating_add(memories.bytes() as u64),
            expert_ram: budget.bytes,
            checkpoint: memories.state_bytes(),
            page: memories.page_bytes(),
            experts: self.declared.expert_count(),
            ..Footprint::default()
        };
        Ok((footprint, budget))
    }

    /// The most that activations, logits, the operations' scratch and the RAM tiers' lists take.
    fn working_bytes(&self, vocabulary: usize) -> usize {
        let declared @ Declared { matrices, buffer_widths, .. } = &self.declared;
        let widths = matrices.iter().map(|source| source.columns).chain(buffer_widths.iter().copied());
        let widest = widths.fold(declared.most(|layer| layer.sources.len()), usize::max);
        let chosen_blocks = declared.attention_shapes().filter_map(|shape| Some(shape.indexer?.chosen_blocks)).max();
        // Values are also held in 8 bits, with their scales.
        let routed = 3 * declared.most(|layer| layer.used * (layer.layout().columns + layer.layout().width)) / 2;
        let row = buffer_widths.iter().sum::<usize>() + SCRATCH_VECTORS * widest + routed + chosen_blocks.unwrap_or(0);
        // Each thread ranks the blocks of a whole context.
        let rankings = chosen_blocks.map_or(0, |_| self.compute.pool.threads() * 4 * self.capacity.context);
        let staging = declared.most(|layer| layer.layout().bytes * STAGED_EXPERTS.min(layer.sources.len()));
        // An expert's place in the files is listed in the declarations, in its RAM tier, and for the load.
        let lists = 3 * size_of::<ExpertRows>() * declared.expert_count();
        let window = self.capacity.window_rows;
        size_of::<f32>() * ((self.max_rows + window) * row + window * vocabulary + rankings) + staging + lists
    }

    /// The layout of the conversations, without their memory.
    fn plan_memories(&self) -> Memories {
        let Declared { matrices, expert_layers, memories, .. } = &self.declared;
        let mut weights = matrices.iter().chain(expert_layers.iter().flat_map(|layer| layer.shape().matrices()));
        let format = match self.settings.kv {
            // Quantised weights round their activations far more than half precision does.
            KvChoice::Auto if weights.any(|source| source.format.is_quantised()) => KvFormat::F16,
            KvChoice::Auto | KvChoice::F32 => KvFormat::F32,
            KvChoice::Fp16 => KvFormat::F16,
            KvChoice::Int8 => KvFormat::Int8,
            KvChoice::Int4 => KvFormat::Int4,
        };
        Memories::plan(memories.iter().map(|shape| (*shape, sizes(shape, format))), self.capacity, format)
    }

    pub(super) fn finish(mut self, vocabulary: usize, progress: Progress) -> Result<CpuBackend> {
        let (footprint, budget) = self.plan(vocabulary)?;
        if budget.mode != RamMode::All {
            self.log.info(&budget);
        }
        let mut memories = self.plan_memories();
        memories.allocate().map_err(|error| error.about("max_context"))?;
        let Declared { matrices, vectors, buffer_widths, expert_layers, .. } = self.declared;
        let tier = |(index, layer): (_, ExpertLayer)| budget.tier(index, layer.sources, 0..);
        let mut ram = expert_layers.into_iter().enumerate().map(tier).collect::<Result<Vec<_>>>()?;
        Ok(CpuBackend {
            buffers: Buffers::new(&buffer_widths, self.max_rows)?,
            spare_buffers: Buffers::new(&buffer_widths, self.capacity.window_rows)?,
            paused: None,
            logits: Logits::new(vocabulary, self.capacity.window_rows)?,
            weights: Weights::load(&matrices, vectors, &mut ram, &mut self.compute.pool, progress)?,
            compute: self.compute,
            capacity: self.capacity,
            max_rows: self.max_rows,
            footprint,
            offload: Offload { ram, files: FileTier::default(), routed: 0 },
            memories,
            workspace: Workspace::default(),
            watch: Watch::new(&self.settings, &self.log),
        })
    }
}

/// What a layer keeps for a conversation.
fn sizes(shape: &MemoryShape, format: KvFormat) -> Sizes {
    match *shape {
        MemoryShape::DeltaNet(shape) => Sizes {
            state: delta_net::matrices_len(&shape) + ring_len(shape.channels(), shape.taps - 1),
            log: delta_net::log_len(&shape),
            page: 0,
        },
        MemoryShape::Attention(shape @ AttentionShape { window: Some(window), .. }) => {
            Sizes { state: ring_pages(window) * kv_page_len(&shape, format), log: 0, page: 0 }
        }
        MemoryShape::Attention(shape) => Sizes {
            state: shape.indexer.map_or(0, |indexer| ring_len(indexer.head_width, indexer.block)),
            log: 0,
            page: kv_page_len(&shape, format) + shape.indexer.map_or(0, indexer::page_len),
        },
        MemoryShape::Ngram { width, history } => Sizes { state: ring_len(width, history), log: 0, page: 0 },
    }
}

impl Declare for CpuLoader {
    fn declared(&mut self) -> &mut Declared {
        &mut self.declared
    }
}

impl Loader for CpuLoader {
    fn describe(&self) -> String {
        format!("CPU ({})", self.compute)
    }

    fn footprint(&self, vocabulary: usize) -> Result<Footprint> {
        self.plan(vocabulary).map(|(footprint, _)| footprint)
    }

    fn load(self: Box<Self>, vocabulary: usize, progress: Progress) -> Result<Box<dyn Backend>> {
        Ok(Box::new(self.finish(vocabulary, progress)?))
    }
}
