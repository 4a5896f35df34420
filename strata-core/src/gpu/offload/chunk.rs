//! Streams missing experts past a prefill chunk, through a ring of batches that PCIe fills while the GPU computes.
//!
//! A long chunk uses nearly every expert, so a layer's copies start before it is routed. A short one waits for the
//! routing, fetches only what it needs, and leaves the experts with the fewest rows to the CPU, where that gives the
//! same bits as the GPU.

use std::ops::Range;

use super::{ExpertOffload, Turn};
use crate::Result;
use crate::backend::{Declared, Pass, SHORT_PROMPT, Stage};
use crate::experts::{ExpertCompute, Route};
use crate::gpu::Context;
use crate::gpu::args::{ChunkRouting, Mailbox};
use crate::gpu::driver::{Event, Gpu};
use crate::gpu::pointer::{Cursor, Ptr};
use crate::pool::Pool;

/// The parts of the ring. Each takes one batch of a layer's experts at a time.
const PARTS: usize = 4;
/// The experts in a part of the smallest ring.
const LEAST_BATCH: usize = 4;
/// The longest chunk that waits for its routing.
pub const SELECTIVE_ROWS: usize = SHORT_PROMPT;

/// Where streamed experts land in VRAM.
#[derive(Clone, Copy, Default)]
pub struct Ring {
    first: Ptr<u8>,
    part_bytes: usize,
}

impl Ring {
    /// It holds a whole layer, or else a few experts, for a card with no VRAM to spare.
    pub fn new(cursor: &mut Cursor, declared: &Declared, holds_a_layer: bool) -> Self {
        let most = if holds_a_layer { usize::MAX } else { LEAST_BATCH };
        let part_bytes = declared.most(|layer| layer.sources.len().div_ceil(PARTS).min(most) * layer.layout().bytes);
        Self { first: cursor.take(PARTS * part_bytes), part_bytes }
    }
}

/// Some of a layer's experts, whose kernels start together.
struct Batch {
    experts: Range<usize>,
    /// Those that cross PCIe, and their places in the ring.
    copies: Vec<(usize, Ptr<u8>)>,
}

/// A layer's entry for each expert, in host memory.
#[derive(Clone, Copy)]
pub struct Tables {
    /// From the GPU: the rows that use it.
    pub counts: Ptr<i32>,
    /// From the host: where it is or will be in VRAM, or null. Padded to whole 16 bytes.
    pub places: Ptr<Ptr<u8>>,
}

pub fn take_tables(cursor: &mut Cursor, declared: &Declared) -> Vec<Tables> {
    let experts = declared.expert_layers.iter().map(|layer| layer.sources.len());
    experts.map(|experts| Tables { counts: cursor.take(experts), places: cursor.take(experts + 1) }).collect()
}

pub struct PrefillStreamer {
    tables: Vec<Tables>,
    /// For each part of the ring: its copies have ended, and the kernels that read them have.
    filled: Vec<Event>,
    emptied: Vec<Event>,
    /// The layer that the ring holds or awaits, and its batches.
    layer: Option<usize>,
    batches: Vec<Batch>,
    /// The last layer of the target model, once a pass has shown it. Nothing is sent ahead past it.
    last_layer: Option<usize>,
    /// For each expert of the current layer, whether PCIe is to bring it if it is missing. Empty for all.
    wanted: Vec<bool>,
    /// The disk has been told of the layers before this.
    read_ahead: usize,
}

impl PrefillStreamer {
    pub fn new(gpu: &Gpu, tables: Vec<Tables>) -> Result<Self> {
        let events = || (0..PARTS).map(|_| Event::new(gpu)).collect::<Result<_>>();
        Ok(Self {
            tables,
            filled: events()?,
            emptied: events()?,
            layer: None,
            batches: Vec::new(),
            last_layer: None,
            wanted: Vec::new(),
            read_ahead: 0,
        })
    }
}

impl ExpertOffload {
    /// All null if nothing can miss.
    pub fn tables(&self, layer: usize) -> Tables {
        if self.holds_all() { Tables { counts: Ptr::NULL, places: Ptr::NULL } } else { self.streamer.tables[layer] }
    }

    fn counts(&self, layer: usize) -> &[u32] {
        // SAFETY: the callers have waited for the layer's routing, and only the next pass writes these again.
        unsafe { self.mapped.slice(self.streamer.tables[layer].counts.cast(), self.store.ram[layer].experts()) }
    }

    /// Decides who computes a routed layer's missing experts, and starts those copies that are not on their way yet.
    /// After it the layer's places are final. The CPU computes some only if it is given the rows' input.
    pub fn stage(
        &mut self,
        context: &Context,
        pool: &mut Pool,
        ring: Ring,
        (layer, rows): (usize, usize),
        cpu_input: Option<Ptr<f32>>,
        routing: &ChunkRouting,
    ) -> Result<()> {
        self.routes.clear();
        self.streamer.wanted.clear();
        if rows <= SELECTIVE_ROWS {
            context.stream.synchronize()?;
            self.share_misses(context, layer, cpu_input, routing, rows)?;
        }
        if self.staging.is_some() {
            self.read_ahead(layer, rows);
        }
        self.start_layer(context, pool, ring, layer)
    }

    /// Keeps the disk busy with what RAM lacks: for a long chunk, one layer beyond the one that is sent next.
    fn read_ahead(&mut self, layer: usize, rows: usize) {
        let end = if rows <= SELECTIVE_ROWS { layer + 1 } else { self.store.ram.len().min(layer + 3) };
        for layer in std::mem::replace(&mut self.streamer.read_ahead, end).max(layer)..end {
            let is_sent = |&expert: &usize| {
                self.store.vram.offset(layer, expert).is_none() && self.streamer.wanted.get(expert) != Some(&false)
            };
            self.store.ram[layer]
                .read_ahead(&mut self.store.files, (0..self.store.ram[layer].experts()).filter(is_sent));
        }
    }

    fn share_misses(
        &mut self,
        context: &Context,
        layer: usize,
        cpu_input: Option<Ptr<f32>>,
        routing: &ChunkRouting,
        rows: usize,
    ) -> Result<()> {
        let counts = self.counts(layer).to_vec();
        let cpu_share = if cpu_input.is_some() { context.settings.prefill_cpu_share } else { Some(0.0) };
        let [on_cpu, over_pcie] = self.store.share_chunk(layer, &counts, cpu_share);
        self.streamer.wanted.resize(counts.len(), false);
        over_pcie.into_iter().for_each(|expert| self.streamer.wanted[expert] = true);
        let Some(x) = cpu_input.filter(|_| !on_cpu.is_empty()) else { return Ok(()) };

        let mut sources = vec![0u32; counts.iter().sum::<u32>() as usize];
        context.stream.download(bytemuck::cast_slice_mut(&mut sources), routing.sources.address())?;
        let floats = rows * self.store.ram[layer].layout.columns;
        // SAFETY: `x` is in the workspace, and the stream is idle, so no kernel uses the mailbox.
        unsafe { self.mailboxes.memory.download(&context.stream, self.mailboxes.each[0].inputs, x, floats) }?;
        for expert in on_cpu {
            let first = counts[..expert].iter().sum::<u32>() as usize;
            let route = |output| Route { expert, input: sources[output] as usize, output };
            self.routes.extend((first..first + counts[expert] as usize).map(route));
        }
        Ok(())
    }

    /// Gives a layer's experts their places, and starts as many batches as the ring takes, unless that has been done.
    fn start_layer(&mut self, context: &Context, pool: &mut Pool, ring: Ring, layer: usize) -> Result<()> {
        if self.streamer.layer.replace(layer) == Some(layer) {
            return Ok(());
        }
        let ram = &self.store.ram[layer];
        let streamer = &self.streamer;
        let size = ram.experts().div_ceil(PARTS).min(ring.part_bytes / ram.layout.bytes);
        // SAFETY: no kernel reads a layer's places until `stage` has returned for it.
        let places = unsafe { self.mapped.slice_mut(streamer.tables[layer].places, ram.experts()) };
        let batch = |index: usize| {
            let part = ring.first.skip(index % PARTS * ring.part_bytes);
            let mut batch = Batch { experts: index * size..ram.experts().min((index + 1) * size), copies: Vec::new() };
            for expert in batch.experts.clone() {
                places[expert] = match self.store.vram.offset(layer, expert) {
                    Some(offset) => self.slot(offset),
                    None if streamer.wanted.get(expert) == Some(&false) => Ptr::NULL,
                    None => batch.copies.push_mut((expert, part.skip(batch.copies.len() * ram.layout.bytes))).1,
                };
            }
            batch
        };
        self.streamer.batches = (0..ram.experts().div_ceil(size)).map(batch).collect();
        (0..PARTS).try_for_each(|batch| self.start_batch(context, pool, layer, batch))
    }

    /// Queues a batch's copies, to start when the kernels that read its part of the ring have ended.
    fn start_batch(&mut self, context: &Context, pool: &mut Pool, layer: usize, index: usize) -> Result<()> {
        let Some(batch) = self.streamer.batches.get_mut(index) else { return Ok(()) };
        let copies = std::mem::take(&mut batch.copies);
        context.copies.wait(&self.streamer.emptied[index % PARTS])?;
        let ram = &self.store.ram[layer];
        // SAFETY: a chunk gives no place in RAM away, and waits for its copies.
        let unheld = unsafe { ram.send(context, &copies) }?;
        context.copies.flush()?;
        if let Some(staging) = &mut self.staging {
            staging.upload(&context.copies, &mut self.store.files, pool, ram, &unheld)?;
        }
        context.copies.record(&self.streamer.filled[index % PARTS])
    }

    /// Has `queue` put each batch's kernels on the stream, and computes the CPU's share meanwhile.
    /// The mailbox that it returns holds that share's outputs.
    pub fn stream(
        &mut self,
        context: &Context,
        cpu: &mut dyn ExpertCompute,
        ring: Ring,
        (layer, rows): (usize, usize),
        queue: impl Fn(Range<usize>) -> Result<()>,
    ) -> Result<Mailbox> {
        let sends_ahead =
            rows > SELECTIVE_ROWS && layer + 1 < self.store.ram.len() && self.streamer.last_layer != Some(layer);
        for batch in 0..self.streamer.batches.len() {
            context.stream.wait(&self.streamer.filled[batch % PARTS])?;
            queue(self.streamer.batches[batch].experts.clone())?;
            context.stream.record(&self.streamer.emptied[batch % PARTS])?;
            self.start_batch(context, cpu.pool(), layer, batch + PARTS)?;
        }
        // This may wait for the disk, so the GPU has all its work first.
        context.stream.flush()?;
        if sends_ahead {
            self.start_layer(context, cpu.pool(), ring, layer + 1)?;
        }
        if self.routes.is_empty() {
            return Ok(Mailbox::default());
        }
        self.compute_routes(context, cpu, Turn { micro_batch: 0, number: 0, layer, rows }, true)?;
        Ok(Mailbox { outputs: self.mailboxes.each[0].outputs, ..Mailbox::default() })
    }

    /// Waits for what a chunk has queued, and forgets what the ring holds.
    pub fn drain(&mut self, context: &Context) -> Result<()> {
        self.streamer.layer = None;
        self.streamer.read_ahead = 0;
        context.stream.synchronize()?;
        self.finish_copies(context)
    }

    pub(super) fn end_chunk(&mut self, context: &Context, pass: &Pass, layers: &[usize]) -> Result<()> {
        self.drain(context)?;
        if pass.stage == Stage::Target {
            self.streamer.last_layer = layers.last().copied();
        }
        for &layer in layers {
            let counts = self.counts(layer).to_vec();
            // SAFETY: the stream is idle.
            let places = unsafe { self.mapped.slice(self.streamer.tables[layer].places, counts.len()) };
            for (expert, (&count, place)) in counts.iter().zip(places).enumerate() {
                match self.store.vram.offset(layer, expert) {
                    Some(_) => self.store.counters.routed_to_vram += u64::from(count),
                    None if place.is_null() => {}
                    None => self.store.counters.routed_over_pcie += u64::from(count),
                }
            }
            self.store.vram.count_prompt(layer, &counts, pass.rows.len());
        }
        Ok(())
    }
}
