//! How VRAM is divided. The loader and `strata plan` both ask this code.

use super::Context;
use super::args::{LOGIT_SLICE, Shortlist, SummaryArgs, WINDOW};
use super::blocks::{BlockShape, PoolPlan};
use super::encoder;
use super::expert_gpu::on_card;
use super::kv_cache::KvCache;
use super::micro_batch::{MICRO_BATCH_ROWS, MICRO_BATCHES};
use super::offload::{MOST_CPU_ROUTES, Ring, StagingBuffers, card};
use super::pointer::{Cursor, Ptr};
use super::recurrent::Recurrent;
use super::weights::DenseWeights;
use super::workspace::Workspace;
use crate::Result;
use crate::backend::{Declared, Footprint};
use crate::error::ensure;
use crate::experts::{Layer, Profile, VramBudget, VramTier};

/// The experts of one layer that a window can read over PCIe. Micro-batches divide them.
const MOST_FETCHES: usize = 32;
/// There is always VRAM for a chunk of this many rows, so that free VRAM never decides which kernels prefill takes.
pub const LEAST_CHUNK: usize = 2 * WINDOW;
/// All experts stay in VRAM only if that leaves enough for a chunk of this many rows.
pub const FAST_CHUNK: usize = 512;
/// The KV pool may take a chunk's workspace down to this many rows, and further only to hold one whole context.
const CROWDED_CHUNK: usize = 2048;
/// The RAM of a GPU's runtime, with its context, modules and graphs.
const RUNTIME_RAM: usize = 512 << 20;
/// The two staging buffers of a load.
const UPLOAD_RAM: usize = 192 << 20;
/// The experts in the staging buffers between the files and the GPU or the CPU.
const STAGED_EXPERTS: usize = 80;

/// Everything in VRAM that has a fixed place.
pub struct Layout {
    pub weights: DenseWeights,
    pub recurrent: Recurrent,
    pub kv_cache: KvCache,
    pub window: Workspace,
    /// For a window's later micro-batches.
    pub later: [Workspace; MICRO_BATCHES - 1],
    pub logits: SummaryArgs,
    /// In host memory, as the summaries are.
    pub shortlists: Ptr<Shortlist>,
}

impl Layout {
    pub fn new(cursor: &mut Cursor, context: &Context, vocabulary: usize) -> Self {
        let slices = vocabulary.div_ceil(LOGIT_SLICE);
        let rows = context.capacity.window_rows;
        Self {
            weights: DenseWeights::new(cursor, &context.declared).with_coarse_head(cursor, context),
            recurrent: Recurrent::new(cursor, context),
            kv_cache: KvCache::new(cursor, context),
            window: Workspace::for_window(cursor, context, rows),
            later: std::array::from_fn(|_| Workspace::for_window(cursor, context, MICRO_BATCH_ROWS)),
            shortlists: Ptr::NULL,
            logits: SummaryArgs {
                summaries: Ptr::NULL,
                partials: cursor.take(rows * slices),
                logits: cursor.take(rows * vocabulary),
                vocabulary: vocabulary as i32,
                slices: slices as i32,
            },
        }
    }
}

/// What a prefill chunk borrows from the end of the experts' region.
pub struct PrefillWorkspace {
    pub rows: usize,
    pub bytes: usize,
    pub workspace: Workspace,
    pub ring: Ring,
}

impl PrefillWorkspace {
    pub fn new(cursor: &mut Cursor, context: &Context, rows: usize, streams_experts: bool) -> Self {
        let start = cursor.taken();
        let workspace = Workspace::for_chunk(cursor, context, rows);
        let ring = streams_experts.then(|| Ring::new(cursor, &context.declared, rows));
        Self { rows, bytes: cursor.taken() - start, workspace, ring: ring.unwrap_or_default() }
    }

    pub fn bytes(context: &Context, rows: usize, streams_experts: bool) -> usize {
        if rows <= WINDOW { 0 } else { Cursor::measure(|cursor| Self::new(cursor, context, rows, streams_experts)) }
    }
}

/// The pool takes the experts' region from its start and a chunk from its end, so a fuller pool means smaller chunks.
pub struct ChunkSizes(Vec<ChunkSize>);

struct ChunkSize {
    rows: usize,
    /// The most that the pool may have been lent.
    lent_blocks: usize,
}

impl ChunkSizes {
    /// The most rows beside so many lent blocks.
    pub fn rows(&self, lent_blocks: usize) -> usize {
        let size = self.0.iter().find(|size| size.lent_blocks >= lent_blocks).or(self.0.last());
        size.expect("the least size is listed").rows
    }
}

pub struct Plan {
    pub fixed_bytes: usize,
    /// The expert slots, and after them whatever a chunk needs beyond what it borrows from them.
    pub region_bytes: usize,
    /// Those that an image may borrow, however full the pool is.
    pub workspace_bytes: usize,
    pub slots: VramTier,
    pub pool: PoolPlan,
    pub chunk_sizes: ChunkSizes,
    pub footprint: Footprint,
}

/// A prompt takes windows only if the settings ask for passes that short.
fn wanted_rows(Context { settings, capacity, .. }: &Context) -> usize {
    match settings.prefill.limit() {
        ..=WINDOW => WINDOW,
        rows => rows.min(capacity.context).max(WINDOW + 1),
    }
}

/// The staging slots. A layer of few experts has large ones, and needs no more slots than it has experts.
fn most_fetches(declared: &Declared) -> usize {
    MOST_FETCHES.min(declared.most(|layer| layer.sources.len().next_multiple_of(MICRO_BATCHES)))
}

fn staging_bytes(declared: &Declared) -> usize {
    (most_fetches(declared) * declared.most(|layer| layer.layout().bytes)).next_multiple_of(Cursor::ALIGNMENT)
}

/// The pool's blocks, and how many there are at least: whatever else is decided, one conversation can fill its context.
fn least_pool(context: &Context) -> (BlockShape, usize) {
    let state = Recurrent::new(&mut Cursor::at(0), context).slot_bytes();
    let shape = BlockShape { state, page: KvCache::new(&mut Cursor::at(0), context).page_vram_bytes() };
    (shape, shape.blocks_for(1, context.capacity.pages_per_slot()))
}

/// The VRAM that a model needs with no expert in it, for chunks of up to `rows` rows.
fn least_bytes(context: &Context, vocabulary: usize, rows: usize) -> usize {
    let fixed_bytes = Cursor::measure(|cursor| Layout::new(cursor, context, vocabulary));
    let workspace_bytes = PrefillWorkspace::bytes(context, wanted_rows(context).min(rows), true);
    let (shape, blocks) = least_pool(context);
    fixed_bytes + blocks * shape.bytes() + staging_bytes(&context.declared) + workspace_bytes + Cursor::ALIGNMENT
}

impl Plan {
    /// The VRAM that must be free for chunks of up to `rows` rows.
    pub fn fewest_bytes(context: &Context, vocabulary: usize, rows: usize) -> usize {
        least_bytes(context, vocabulary, rows) + (context.settings.vram_reserve_mib << 20)
    }

    /// How much more VRAM would have to be free for chunks of up to `rows` rows.
    pub fn missing_bytes(context: &Context, vocabulary: usize, rows: usize) -> Result<usize> {
        Ok(Self::fewest_bytes(context, vocabulary, rows).saturating_sub(context.gpu.free_bytes()?))
    }

    /// Divides what is free now, less `vram_reserve_mib`. What has been `learned` goes before any saved profile.
    pub fn new(context: &Context, vocabulary: usize, learned: Option<&Profile>) -> Result<Self> {
        let Context { declared, settings, capacity, gpu, .. } = context;
        declared.check(gpu.device())?;
        let fixed_bytes = Cursor::measure(|cursor| Layout::new(cursor, context, vocabulary));
        let kv_cache = KvCache::new(&mut Cursor::at(0), context);
        let (shape, least_blocks) = least_pool(context);
        let least_pool = least_blocks * shape.bytes();
        let free = gpu.free_bytes()?;
        let reserve = settings.vram_reserve_mib << 20;
        let wanted_rows = wanted_rows(context);
        let least_rows = wanted_rows.min(LEAST_CHUNK);
        let staging = staging_bytes(declared);
        let least_bytes = least_bytes(context, vocabulary, LEAST_CHUNK);
        ensure!(
            least_bytes + reserve <= free,
            OutOfMemory,
            "this model and a context of {} tokens need {} MiB of VRAM, and vram_reserve_mib another {}, but {} \
             MiB are free; lower max_context, set kv to int8, or set kv_resident",
            capacity.context,
            least_bytes.div_ceil(1 << 20),
            settings.vram_reserve_mib,
            free >> 20
        );
        let usable = (free - reserve - fixed_bytes - least_pool) / Cursor::ALIGNMENT * Cursor::ALIGNMENT;

        let layer = |layer: &crate::backend::ExpertLayer| Layer {
            experts: layer.sources.len(),
            expert_bytes: layer.layout().bytes,
        };
        let layers: Vec<_> = declared.expert_layers.iter().map(layer).collect();
        let experts: usize = layers.iter().map(|layer| layer.experts).sum();
        let expert_bytes: usize = layers.iter().map(|layer| layer.experts * layer.expert_bytes).sum();
        let profile = match (learned, &settings.expert_profile) {
            (Some(profile), _) => profile.clone(),
            (_, Some(path)) if path.exists() => Profile::load(path, &layers)?,
            _ => Profile::uniform(&layers),
        };

        declared.encoder.as_ref().map(encoder::flash_width).transpose()?;
        let image_bytes = declared.encoder.map_or(0, |shape| encoder::Workspace::bytes(&shape, shape.most_patches));
        let fast_bytes = PrefillWorkspace::bytes(context, wanted_rows.min(FAST_CHUNK), false).max(image_bytes);
        let all_fit = expert_bytes + fast_bytes < usable;
        let most_slots = if all_fit { experts } else { experts.saturating_sub(1) };
        let slots = settings.expert_cache.map_or(most_slots, |slots| slots.min(most_slots));
        // Unless all fit, every expert is in RAM, and an APU's slots would be a second copy in the same memory.
        let slots = if gpu.device().integrated && slots < experts { 0 } else { slots };
        // The pool owns only what neither the experts nor a chunk have any use for. It borrows the rest as it grows.
        let lends = slots > 0 && !all_fit && settings.expert_cache.is_none();
        let wanted_bytes = staging + expert_bytes.max(PrefillWorkspace::bytes(context, wanted_rows, true));
        let unwanted_blocks = (usable + least_pool).saturating_sub(wanted_bytes) / shape.bytes();
        let own_blocks = if lends { unwanted_blocks.min(least_blocks) } else { least_blocks };
        let shared_bytes = (least_blocks - own_blocks) * shape.bytes();
        let mut slots = VramTier::new(
            &layers,
            VramBudget { bytes: usable + shared_bytes, slots, fetches: most_fetches(declared) },
            &profile,
            settings.adapt_decay,
        );

        // Windows keep their staging slots, and experts that have no copy in RAM keep theirs.
        let streams = !slots.holds_all();
        let kept = if streams { staging } else { expert_bytes.next_multiple_of(Cursor::ALIGNMENT) };
        let smaller = |&rows: &usize| Some((rows - 1) / LEAST_CHUNK * LEAST_CHUNK).filter(|&rows| rows > 0);
        let sizes = std::iter::successors(Some(wanted_rows), smaller);
        let chunk_bytes = |rows| PrefillWorkspace::bytes(context, rows, streams);
        let most_within = |bytes| sizes.clone().find(|&rows| kept + chunk_bytes(rows) <= bytes).unwrap_or(least_rows);
        // With several cards, one's pool could grow into a paused chunk that has yet to get there.
        let is_elastic = lends && !context.is_one_of_several;
        let max_rows = most_within(if is_elastic { usable + shared_bytes } else { usable });
        let crowded_rows = if is_elastic { most_within(usable).min(CROWDED_CHUNK) } else { max_rows };
        let with_image = |rows| chunk_bytes(rows).max(image_bytes.min(usable.saturating_sub(kept)));
        let region_bytes = (slots.bytes().next_multiple_of(Cursor::ALIGNMENT) + shared_bytes + with_image(max_rows))
            .min(usable + shared_bytes);
        let kept_end = region_bytes - with_image(max_rows);
        slots.kept = if lends { staging + shared_bytes..kept_end } else { 0..kept_end };
        let workspace_bytes = with_image(crowded_rows);
        let mut pool = PoolPlan { shape, own_blocks, lent_blocks: 0, lent_from: staging, region_bytes };
        pool.lent_blocks = if lends { pool.lendable_beside(workspace_bytes) } else { 0 };
        let sizes = sizes.skip_while(|&rows| rows > max_rows).take_while(|&rows| rows >= crowded_rows);
        let size = |rows| ChunkSize { rows, lent_blocks: pool.lendable_beside(chunk_bytes(rows)) };
        let chunk_sizes = ChunkSizes(sizes.map(size).collect());

        let expert_ram = if streams { context.ram_budget(&slots).bytes } else { 0 };
        let vram = (fixed_bytes + own_blocks * shape.bytes() + region_bytes) as u64;
        // An APU takes its VRAM out of the RAM.
        let shared_ram = if gpu.device().integrated { vram } else { 0 };
        let footprint = Footprint {
            ram: shared_ram + expert_ram + (kv_cache.ram_bytes() + working_ram(context, max_rows, streams)) as u64,
            expert_ram,
            // After the state come the rows to replay.
            checkpoint: shape.state + usize::from(shape.state > 0),
            page: kv_cache.page_bytes(),
            vram,
            experts_in_vram: slots.residents().count(),
            experts,
            offloaded_dense: declared.bytes_in_ram() as u64,
        };
        Ok(Self { fixed_bytes, region_bytes, workspace_bytes, slots, pool, chunk_sizes, footprint })
    }
}

/// The most RAM that a card needs beside the experts and the KV cache.
fn working_ram(Context { declared, capacity, .. }: &Context, max_rows: usize, streams_experts: bool) -> usize {
    let vectors: usize = declared.vectors.iter().map(Vec::len).sum();
    let embeddings = (2 * capacity.window_rows + max_rows) * declared.buffer_widths.iter().max().unwrap_or(&0);
    let used = declared.most(|layer| layer.used);
    let mailbox_rows = capacity.window_rows + (MICRO_BATCHES - 1) * MICRO_BATCH_ROWS;
    let cpu_routes = MOST_CPU_ROUTES.min(max_rows * used) + mailbox_rows * used;
    let route_floats = declared.most(|layer| 3 * layer.layout().columns + 2 * layer.layout().width);
    let for_misses =
        size_of::<f32>() * cpu_routes * route_floats + STAGED_EXPERTS * declared.most(|layer| layer.layout().bytes);
    RUNTIME_RAM
        + declared.bytes_in_ram()
        + UPLOAD_RAM.min(4 * declared.file_bytes() as usize)
        + size_of::<f32>() * (vectors + embeddings)
        + if streams_experts { for_misses } else { 0 }
}

impl Plan {
    /// Gives the further cards, in their order, the best of the experts that the first card lacks.
    pub fn with_expert_cards(mut self, context: &Context) -> Result<Self> {
        for gpu in &context.expert_gpus {
            self.footprint.ram += RUNTIME_RAM as u64;
            if !self.slots.holds_all() {
                let room = on_card(gpu.index, || card::room(&gpu.gpu, context))?;
                let card = self.slots.add_card(room, context.settings.expert_cache.unwrap_or(usize::MAX));
                self.footprint.ram += 2 * StagingBuffers::bytes(&context.declared) as u64;
                self.footprint.vram += card::vram_bytes(context, &self.slots, card) as u64;
                self.footprint.experts_in_vram += self.slots.residents_of(card).count();
            }
        }
        if !context.declared.sliced_ffns.is_empty() {
            self.count_slices_as_dense(&context.declared);
        }
        Ok(self)
    }

    /// The slices of feed-forward networks are no experts to the model's user.
    fn count_slices_as_dense(&mut self, declared: &Declared) {
        for (id, layer) in declared.expert_layers.iter().enumerate() {
            let offloaded = (0..layer.sources.len()).filter(|&slice| self.slots.card(id, slice).is_none()).count();
            self.footprint.offloaded_dense += (offloaded * layer.layout().bytes) as u64;
        }
        self.footprint.experts = 0;
        self.footprint.experts_in_vram = 0;
    }
}
