//! Streams missing experts past a prefill chunk, through a ring of batches that PCIe fills while the GPU computes.
//!
//! Until a layer is routed, PCIe brings the experts that it is likeliest to miss. Then it brings the others that have
//! rows, except that the CPU takes those with the fewest, where that gives the same bits as the GPU. The GPU computes
//! the experts in the order of their arrival.

use std::collections::VecDeque;
use std::ops::Range;

use super::ExpertOffload;
use super::cpu::CpuWork;
use crate::Result;
use crate::backend::{Declared, Pass, SHORT_PROMPT, Stage};
use crate::experts::{CpuShare, ExpertCompute, Job, Route, SharedMisses};
use crate::gpu::Context;
use crate::gpu::args::{ChunkRouteArgs, PlacedExpert, SendRowsArgs};
use crate::gpu::driver::{Event, Stream};
use crate::gpu::launcher::Grid;
use crate::gpu::mapped::Mapped;
use crate::gpu::pointer::{Cursor, Ptr};
use crate::pool::Pool;
use crate::quant::arithmetic::Summation;

/// The parts of the ring. Each takes one batch of a layer's experts at a time.
const PARTS: usize = 4;
/// A part has room for one expert for each so many rows. The ring's VRAM comes out of the expert cache, and it need only
/// take what PCIe brings while those rows attend.
const ROWS_FOR_AN_EXPERT: usize = 16;
/// The most rows times experts that the CPU computes in a layer.
pub const MOST_CPU_ROUTES: usize = 2048;

/// Where streamed experts land in VRAM.
#[derive(Clone, Copy, Default)]
pub struct Ring {
    first: Ptr<u8>,
    part_bytes: usize,
}

impl Ring {
    pub fn new(cursor: &mut Cursor, declared: &Declared, rows: usize) -> Self {
        let most = rows.div_ceil(ROWS_FOR_AN_EXPERT);
        let part_bytes = declared.most(|layer| layer.sources.len().div_ceil(PARTS).min(most) * layer.layout().bytes);
        Self { first: cursor.take(PARTS * part_bytes), part_bytes }
    }
}

/// One expert layer of a chunk.
pub struct ChunkLayer {
    pub layer: usize,
    pub route: ChunkRouteArgs,
    pub ring: Ring,
    pub cpu_may_help: bool,
}

/// Some of a layer's experts, which cross PCIe together.
struct Batch {
    layer: usize,
    part: usize,
    /// Each with its place in that part of the ring.
    copies: Vec<(usize, Ptr<u8>)>,
}

/// In host memory, for one layer at a time.
#[derive(Clone, Copy)]
struct Tables {
    /// From the GPU: the rows that use each expert.
    counts: Ptr<u32>,
    order: Ptr<PlacedExpert>,
    /// A row for each of the CPU's routes.
    inputs: Ptr<f32>,
    outputs: Ptr<f32>,
    most_routes: usize,
}

pub struct PrefillStreamer {
    memory: Mapped,
    tables: Tables,
    /// Follows the counts on their way to the host, and later the CPU's inputs.
    sent: Event,
    /// For each part of the ring: its copies have ended, and the kernels that read them have.
    filled: Vec<Event>,
    emptied: Vec<Event>,
    /// Those whose kernels are yet to be queued. The first `started` have had their copies queued.
    batches: VecDeque<Batch>,
    started: usize,
    next_part: usize,
    /// The last layer of the target model, once a pass has shown it. Nothing is sent ahead past it.
    last_layer: Option<usize>,
    /// The disk has been told of the layers before this.
    read_ahead: usize,
}

impl PrefillStreamer {
    /// For chunks of up to `rows` rows.
    pub fn new(Context { gpu, declared, .. }: &Context, rows: usize) -> Result<Self> {
        let experts = declared.most(|layer| layer.sources.len());
        let most_routes = MOST_CPU_ROUTES.min(rows * declared.most(|layer| layer.used));
        let floats = most_routes * declared.most(|layer| layer.layout().columns);
        let (memory, tables) = Mapped::new(gpu, |cursor| Tables {
            counts: cursor.take(experts.next_multiple_of(4)),
            order: cursor.take(experts),
            inputs: cursor.take(floats),
            outputs: cursor.take(floats),
            most_routes,
        })?;
        let events = || (0..PARTS).map(|_| Event::new(gpu)).collect::<Result<_>>();
        Ok(Self {
            memory,
            tables,
            sent: Event::new(gpu)?,
            filled: events()?,
            emptied: events()?,
            batches: VecDeque::new(),
            started: 0,
            next_part: 0,
            last_layer: None,
            read_ahead: 0,
        })
    }

    /// Lines up some of a layer's experts, in even batches.
    fn push(&mut self, ring: Ring, layer: usize, experts: &[usize], expert_bytes: usize) {
        let batches = experts.len().div_ceil(ring.part_bytes / expert_bytes);
        for experts in experts.chunks(experts.len().div_ceil(batches.max(1)).max(1)) {
            let part = self.next_part;
            self.next_part = (part + 1) % PARTS;
            let places = (0..).map(|index| ring.first.skip(part * ring.part_bytes + index * expert_bytes));
            self.batches.push_back(Batch { layer, part, copies: experts.iter().copied().zip(places).collect() });
        }
    }
}

/// Where a layer's experts are computed.
struct LayerPlan {
    /// For each batch, its experts' places in the order. The first also has the resident ones.
    batches: Vec<Range<usize>>,
    /// The first of the CPU's outputs, which come last.
    first_cpu_output: usize,
    cpu_routes: Vec<Route>,
}

impl ExpertOffload {
    /// Where the host puts the order of a layer's experts. Null if nothing can miss.
    pub fn order(&self) -> Ptr<PlacedExpert> {
        if self.holds_all() { Ptr::NULL } else { self.streamer.tables.order }
    }

    /// Has the GPU tell how many rows use each expert, unless nothing can miss.
    pub fn request_counts(&self, context: &Context, counts: Ptr<i32>, experts: usize) -> Result<()> {
        if self.holds_all() {
            return Ok(());
        }
        let PrefillStreamer { tables, sent, .. } = &self.streamer;
        context.copy_by_kernel(&context.stream, tables.counts.cast(), counts.cast(), experts.next_multiple_of(4))?;
        context.stream.record(sent)
    }

    /// Has PCIe start on the first layer's likeliest misses, while the host looks the embeddings up.
    pub fn start_early(&mut self, context: &Context, ring: Ring) -> Result<()> {
        if self.holds_all() || !context.declared.sliced_ffns.is_empty() {
            return Ok(());
        }
        // What is queued may still use the ring's memory for something else.
        self.streamer.emptied.iter().try_for_each(|emptied| context.stream.record(emptied))?;
        context.stream.flush()?;
        self.line_up_likely_misses(context, ring, 0, false);
        self.start_batches(context, None)
    }

    /// Computes a layer whose counts have been requested. `sort` queues the kernels that read [`Self::order`], and
    /// `queue` those of some experts in that order.
    pub fn stream(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        chunk: &ChunkLayer,
        sort: impl FnOnce() -> Result<()>,
        queue: impl Fn(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        self.streamer.sent.synchronize()?;
        let plan = self.plan_layer(context, chunk)?;
        sort()?;
        self.send_cpu_inputs(context, chunk, &plan)?;
        self.send_ahead(context, chunk);
        // Reading the disk takes the CPU's threads.
        if plan.cpu_routes.is_empty() || self.staging.is_some() {
            self.queue_batches(context, Some(cpu.pool()), chunk.layer, &plan.batches, queue)?;
            return self.compute_share(context, cpu, chunk, &plan, |_| Ok(()));
        }
        self.start_batches(context, None)?;
        let mut queue = Some(queue);
        self.compute_share(context, cpu, chunk, &plan, |this| {
            queue.take().map_or(Ok(()), |queue| this.queue_batches(context, None, chunk.layer, &plan.batches, queue))
        })
    }

    /// Queues each batch's kernels after its copies, and the copies that take its place in the ring.
    fn queue_batches(
        &mut self,
        context: &Context,
        mut pool: Option<&mut Pool>,
        layer: usize,
        batches: &[Range<usize>],
        queue: impl Fn(Range<usize>) -> Result<()>,
    ) -> Result<()> {
        for experts in batches {
            self.start_batches(context, pool.as_deref_mut())?;
            if self.read_batch(context, layer, |_| queue(experts.clone()))?.is_none() {
                queue(experts.clone())?;
                break;
            }
        }
        // What follows may wait for the disk, so the GPU has all its work first.
        context.stream.flush()?;
        self.start_batches(context, pool)
    }

    /// Brings every expert of a layer, for a chunk whose rows use them all. `take` queues the kernels that read one.
    pub fn stream_all(
        &mut self,
        context: &Context,
        pool: &mut Pool,
        (layer, rows): (usize, usize),
        ring: Ring,
        take: impl Fn(usize, Ptr<u8>) -> Result<()>,
    ) -> Result<()> {
        let mut resident = 0;
        for expert in 0..context.declared.expert_layers[layer].sources.len() {
            let Some(offset) = self.store.vram.offset(layer, expert) else { continue };
            take(expert, self.slot(offset))?;
            resident += 1;
        }
        if self.holds_all() {
            return Ok(());
        }
        self.store.counters.routed_to_vram += resident * rows as u64;
        if self.streamer.batches.is_empty() {
            self.line_up_misses(ring, layer);
        }
        if layer + 1 < self.store.ram.len() {
            self.line_up_misses(ring, layer + 1);
        }
        loop {
            self.start_batches(context, Some(pool))?;
            let take_all = |batch: &Batch| batch.copies.iter().try_for_each(|&(expert, place)| take(expert, place));
            let Some(batch) = self.read_batch(context, layer, take_all)? else { return context.stream.flush() };
            self.store.counters.routed_over_pcie += (batch.copies.len() * rows) as u64;
        }
    }

    /// Has `queue` read a layer's next batch once it has come, and then frees its part of the ring.
    fn read_batch(
        &mut self,
        context: &Context,
        layer: usize,
        queue: impl FnOnce(&Batch) -> Result<()>,
    ) -> Result<Option<Batch>> {
        let streamer = &mut self.streamer;
        let Some(batch) = streamer.batches.pop_front_if(|batch| batch.layer == layer) else { return Ok(None) };
        streamer.started -= 1;
        context.stream.wait(&streamer.filled[batch.part])?;
        queue(&batch)?;
        context.stream.record(&streamer.emptied[batch.part])?;
        Ok(Some(batch))
    }

    fn line_up_misses(&mut self, ring: Ring, layer: usize) {
        let Self { store, streamer, .. } = self;
        let ram = &store.ram[layer];
        let misses = Vec::from_iter((0..ram.experts()).filter(|&expert| store.vram.offset(layer, expert).is_none()));
        if self.staging.is_some() {
            ram.read_ahead(&mut store.files, misses.iter().copied());
        }
        streamer.push(ring, layer, &misses, ram.layout.bytes);
    }

    /// Decides who computes each expert, lines up the copies, and writes the order.
    fn plan_layer(&mut self, context: &Context, chunk: &ChunkLayer) -> Result<LayerPlan> {
        let &ChunkLayer { layer, ring, .. } = chunk;
        let Self { store, streamer, .. } = self;
        let experts = store.ram[layer].experts();
        // SAFETY: the counts have come, and the next are requested only after this layer.
        let counts = unsafe { streamer.memory.slice(streamer.tables.counts, experts) }.to_vec();
        store.vram.count_prompt(layer, &counts, chunk.route.moe.rows as usize);
        if !streamer.batches.is_empty() {
            store.prefill.measure_ahead(context.copies.is_idle()? && context.sides[0].is_idle()?);
        }
        streamer.batches.retain(|batch| batch.layer == layer);
        streamer.started = streamer.batches.len();

        let (resident, mut missing): (Vec<_>, Vec<_>) =
            (0..experts).partition(|&expert| store.vram.offset(layer, expert).is_some());
        for batch in &streamer.batches {
            missing.retain(|expert| batch.copies.binary_search_by_key(expert, |&(sent, _)| sent).is_err());
        }
        let (misses, unused): (Vec<_>, Vec<_>) = missing.into_iter().partition(|&expert| counts[expert] > 0);
        let most_routes = if chunk.cpu_may_help { streamer.tables.most_routes } else { 0 };
        let cpu_share = CpuShare { fixed: context.settings.prefill_cpu_share, most_routes };
        let SharedMisses { on_cpu, over_pcie } = store.prefill.share(misses, &counts, &store.pcie, cpu_share);
        streamer.push(ring, layer, &over_pcie, store.ram[layer].layout.bytes);
        if self.staging.is_some() {
            store.ram[layer].read_ahead(&mut store.files, over_pcie.iter().chain(&on_cpu).copied());
        }

        let slot = |expert| self.slot(self.store.vram.offset(layer, expert).expect("it is resident"));
        let mut order = Vec::from_iter(resident.iter().map(|&expert| (expert, slot(expert))));
        let mut batches = Vec::<Range<usize>>::new();
        for batch in &self.streamer.batches {
            order.extend(&batch.copies);
            batches.push(batches.last().map_or(0, |last| last.end)..order.len());
        }
        batches.extend((batches.is_empty() && !order.is_empty()).then_some(0..order.len()));
        let rows = |experts: &[(usize, _)]| experts.iter().map(|&(expert, _)| u64::from(counts[expert])).sum::<u64>();
        let (from_vram, over_pcie) = order.split_at(resident.len());
        self.store.counters.routed_to_vram += rows(from_vram);
        self.store.counters.routed_over_pcie += rows(over_pcie);
        let first_cpu_output = rows(&order) as usize;

        let routes = on_cpu.iter().flat_map(|&expert| std::iter::repeat_n(expert, counts[expert] as usize));
        let cpu_routes = routes.enumerate().map(|(row, expert)| Route { expert, input: row, output: row }).collect();
        order.extend(on_cpu.into_iter().chain(unused).map(|expert| (expert, Ptr::NULL)));
        // SAFETY: the last layer's order was read before this one's counts were sent.
        let table = unsafe { self.streamer.memory.slice_mut(self.streamer.tables.order, experts) };
        for (entry, (expert, place)) in table.iter_mut().zip(order) {
            *entry = PlacedExpert { place, expert: expert as i64 };
        }
        Ok(LayerPlan { batches, first_cpu_output, cpu_routes })
    }

    /// Lines up the next layer's likeliest misses. A long chunk uses nearly every expert, so it also keeps the disk two
    /// layers ahead.
    fn send_ahead(&mut self, context: &Context, &ChunkLayer { layer, ring, ref route, .. }: &ChunkLayer) {
        let Self { store, streamer, .. } = self;
        let next = layer + 1;
        if next == store.ram.len() || streamer.last_layer == Some(layer) {
            return;
        }
        let is_long = route.moe.rows as usize > SHORT_PROMPT;
        if is_long && self.staging.is_some() {
            let end = store.ram.len().min(next + 2);
            for layer in std::mem::replace(&mut streamer.read_ahead, end).max(next)..end {
                let ram = &store.ram[layer];
                let is_missing = |&expert: &usize| store.vram.offset(layer, expert).is_none();
                ram.read_ahead(&mut store.files, (0..ram.experts()).filter(is_missing));
            }
        }
        self.line_up_likely_misses(context, ring, next, is_long);
    }

    fn line_up_likely_misses(&mut self, context: &Context, ring: Ring, layer: usize, from_files: bool) {
        // A fixed share is one of all misses.
        if context.settings.prefill_cpu_share.is_none_or(|share| share == 0.0) {
            let bytes = self.store.ram[layer].layout.bytes;
            let misses = self.store.likely_misses(layer, PARTS * (ring.part_bytes / bytes), from_files);
            self.streamer.push(ring, layer, &misses, bytes);
        }
    }

    /// Queues the copies of as many batches as the ring takes, each to start when its part has been read. `pool`
    /// reads those that RAM lacks.
    fn start_batches(&mut self, context: &Context, mut pool: Option<&mut Pool>) -> Result<()> {
        let Self { store, streamer, staging, .. } = self;
        for Batch { layer, part, copies } in streamer.batches.iter().take(PARTS).skip(streamer.started) {
            // One stream leaves PCIe idle between its copies.
            let stream = [&context.copies, &context.sides[0]][part % 2];
            stream.wait(&streamer.emptied[*part])?;
            let ram = &store.ram[*layer];
            // SAFETY: a chunk gives no place in RAM away, and waits for its copies.
            let unheld = unsafe { ram.send(stream, copies) }?;
            stream.flush()?;
            if let Some((staging, pool)) = staging.as_mut().zip(pool.as_deref_mut()) {
                staging.upload(stream, &mut store.files, pool, ram, &unheld)?;
            }
            stream.record(&streamer.filled[*part])?;
            streamer.started += 1;
        }
        Ok(())
    }

    fn send_cpu_inputs(&self, context: &Context, chunk: &ChunkLayer, plan: &LayerPlan) -> Result<()> {
        if plan.cpu_routes.is_empty() {
            return Ok(());
        }
        let ChunkRouteArgs { moe, routing, .. } = chunk.route;
        let sources = routing.sources.skip(plan.first_cpu_output);
        let args = SendRowsArgs { out: self.streamer.tables.inputs, from: moe.x, sources, width: moe.width.into() };
        let grid = Grid::over(moe.width as usize / 4, plan.cpu_routes.len());
        context.kernels.send_rows.launch(&context.stream, grid, &args)?;
        context.stream.record(&self.streamer.sent)
    }

    /// Computes the CPU's share, and queues its copy to the place where the GPU would have put it.
    fn compute_share(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        chunk: &ChunkLayer,
        plan: &LayerPlan,
        attend: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<()> {
        if plan.cpu_routes.is_empty() {
            return Ok(());
        }
        let PrefillStreamer { ref memory, tables, ref sent, .. } = self.streamer;
        let width = chunk.route.moe.width as usize;
        let floats = plan.cpu_routes.len() * width;
        sent.synchronize()?;
        let job = Job {
            // SAFETY: the memory outlives the job. The last layer's outputs were read before this one's counts were sent.
            out: unsafe { &mut *memory.host(tables.outputs, floats) },
            // SAFETY: the inputs have come, and the next are sent only after this layer.
            x: unsafe { &*memory.host(tables.inputs, floats) },
            activation: context.declared.expert_layers[chunk.layer].activation,
            summation: Summation::Running,
        };
        self.compute_on_cpu(
            cpu,
            CpuWork { layer: chunk.layer, job, routes: &plan.cpu_routes, is_chunk: true },
            attend,
        )?;
        self.store.prefill.measure_cpu(context.stream.is_idle()?);
        let to = chunk.route.moe.outputs.skip(plan.first_cpu_output * width);
        context.copy_by_kernel(&context.stream, to, tables.outputs, floats)
    }

    /// Waits for what a chunk has queued, and forgets what the ring holds.
    pub fn drain(&mut self, context: &Context) -> Result<()> {
        self.streamer.batches.clear();
        self.streamer.started = 0;
        self.streamer.read_ahead = 0;
        context.stream.synchronize()?;
        context.sides.iter().try_for_each(Stream::synchronize)?;
        self.finish_copies(context)
    }

    pub(super) fn end_chunk(&mut self, context: &Context, pass: &Pass, layers: &[usize]) -> Result<()> {
        if pass.stage == Stage::Target {
            self.streamer.last_layer = layers.last().copied();
        }
        self.drain(context)
    }
}
