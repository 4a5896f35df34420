//! A card of `expert_gpus`: it holds only experts, and computes them for a decode window while the first card and the
//! CPU compute theirs.
//!
//! To the first card it is part of the CPU, as it reads the mailbox's inputs and writes its outputs. So the cards need
//! no peer access, and no kernel here ever waits for the host.

use std::sync::Arc;

use super::staging::StagingBuffers;
use crate::Result;
use crate::backend::{Declared, ExpertLayer};
use crate::error::ensure;
use crate::experts::{FileTier, Load, RamTier, VramTier};
use crate::gpu::Context;
use crate::gpu::args::{Activations, ExpertGroup, FfnPart, Mailbox, QuantiseArgs, RepeatArgs, Routing};
use crate::gpu::driver::{DeviceMemory, Event, Gpu};
use crate::gpu::expert_gpu::{ExpertGpu, on_card};
use crate::gpu::feed_forward::{FfnLauncher, Jobs};
use crate::gpu::launcher::Grid;
use crate::gpu::mapped::Mapped;
use crate::gpu::pointer::{Cursor, Ptr};
use crate::gpu::weights::DenseWeights;
use crate::pool::Pool;

/// The VRAM that is free now for experts on a card.
pub fn room(gpu: &Gpu, context @ Context { declared, settings, .. }: &Context) -> Result<usize> {
    declared.check(gpu.device())?;
    let free = gpu.free_bytes()?;
    let taken = Cursor::measure(|cursor| Scratch::new(cursor, context)) + (settings.vram_reserve_mib << 20);
    ensure!(taken <= free, OutOfMemory, "its {} MiB of free VRAM do not cover vram_reserve_mib", free >> 20);
    Ok(free - taken)
}

pub fn vram_bytes(context @ Context { declared, .. }: &Context, vram: &VramTier, card: usize) -> usize {
    let slots: usize = vram.residents_of(card).map(|load| declared.expert_layers[load.layer].layout().bytes).sum();
    Cursor::measure(|cursor| Scratch::new(cursor, context)) + slots
}

/// What is in the card's VRAM before the slots. The host serves one turn at a time, so micro-batches share it.
struct Scratch {
    /// Only the codebooks.
    weights: DenseWeights,
    x: Activations,
    hidden: Activations,
}

impl Scratch {
    fn new(cursor: &mut Cursor, Context { declared, capacity, .. }: &Context) -> Self {
        let mut take =
            |values| Activations { values: cursor.take(values), ..Activations::quantised(cursor, values, false) };
        Self {
            x: take(capacity.window_rows * declared.most(|layer| layer.layout().columns)),
            hidden: take(capacity.window_rows * declared.most(|layer| layer.used * layer.layout().width)),
            weights: DenseWeights::new(cursor, &Declared::default()),
        }
    }
}

pub struct ExpertCard {
    pub own: Arc<ExpertGpu>,
    scratch: Scratch,
    slots: Ptr<u8>,
    /// The turn's groups and their places, in `tables`, and how many there are.
    routing: Routing,
    groups: usize,
    tables: Mapped,
    /// There are some only if RAM lacks experts.
    staging: Option<StagingBuffers>,
    /// Follows the copies of the swaps on their way.
    swapped: Event,
    _memory: DeviceMemory,
}

impl ExpertCard {
    /// Allocates card number `card` of `vram`, whose slots are yet to be filled.
    pub fn new(context: &Context, vram: &VramTier, card: usize, ram_lacks_some: bool) -> Result<Self> {
        let declared = &context.declared;
        let own = &context.expert_gpus[card - 1];
        let gpu = &own.gpu;
        on_card(own.index, || {
            let memory = DeviceMemory::new(gpu, vram_bytes(context, vram, card))?;
            let mut cursor = Cursor::at(memory.address());
            let scratch = Scratch::new(&mut cursor, context);
            scratch.weights.upload_codebooks(&own.copies)?;
            let most_groups = context.capacity.window_rows * declared.most(|layer| layer.used);
            let (tables, routing) = Mapped::new(gpu, |cursor| Routing {
                groups: cursor.take(most_groups),
                places: cursor.take(most_groups),
                ..Routing::default()
            })?;
            Ok(Self {
                own: Arc::clone(own),
                scratch,
                slots: cursor.take(0),
                routing,
                groups: 0,
                tables,
                staging: ram_lacks_some.then(|| StagingBuffers::new(gpu, declared)).transpose()?,
                swapped: Event::new(gpu)?,
                _memory: memory,
            })
        })
    }

    /// Puts some of a layer's experts into their slots, and waits for that.
    pub fn fill(&mut self, ram: &RamTier, pool: &mut Pool, loads: &[Load]) -> Result<()> {
        let mut unheld = Vec::new();
        for &load in loads {
            let to = self.slots.skip(load.offset).address();
            match ram.offset(load.expert).map(|from| &ram.blobs()[from..][..ram.layout.bytes]) {
                Some(blob) => on_card(self.own.index, || self.own.copies.upload(to, blob))?,
                None => unheld.push(load),
            }
        }
        self.read_in(&mut FileTier::default(), pool, ram, &unheld)?;
        self.finish()
    }

    /// Queues the copies of experts that RAM lacks.
    pub fn read_in(&mut self, files: &mut FileTier, pool: &mut Pool, ram: &RamTier, loads: &[Load]) -> Result<()> {
        let experts: Vec<_> = loads.iter().map(|load| (load.expert, self.slots.skip(load.offset))).collect();
        let upload = |staging: &mut StagingBuffers| staging.upload(&self.own.copies, files, pool, ram, &experts);
        on_card(self.own.index, || self.staging.iter_mut().try_for_each(upload))
    }

    /// Queues a copy from an offset in RAM to that of a slot.
    ///
    /// # Safety
    /// The expert keeps its place in RAM, and the tier stays allocated, until the copy has ended.
    pub unsafe fn swap_in(&self, ram: &RamTier, from: usize, to: usize) -> Result<()> {
        let blob = &ram.blobs()[from..][..ram.layout.bytes];
        let to = self.slots.skip(to).address();
        // SAFETY: the slot is in VRAM, and the rest is the caller's promise.
        on_card(self.own.index, || unsafe { self.own.copies.copy_to_device(to, blob.as_ptr(), blob.len()) })
    }

    /// Starts the copies that are queued.
    pub fn start_swaps(&self) -> Result<()> {
        on_card(self.own.index, || self.own.copies.record(&self.swapped).and_then(|()| self.own.copies.flush()))
    }

    pub fn has_swapped(&self) -> Result<bool> {
        on_card(self.own.index, || self.swapped.is_done())
    }

    /// Adds a group to the next [`Self::start`]. Its expert is in the slot at `offset`.
    pub fn assign(&mut self, group: ExpertGroup, offset: usize) {
        // SAFETY: no kernel runs here between `await_outputs` or `finish` and the next `start`.
        unsafe {
            self.tables.slice_mut(self.routing.groups.skip(self.groups), 1)[0] = group;
            self.tables.slice_mut(self.routing.places.skip(self.groups), 1)[0] = self.slots.skip(offset);
        }
        self.groups += 1;
    }

    pub fn has_work(&self) -> bool {
        self.groups > 0
    }

    /// Starts on the groups, once the mailbox has the inputs of `rows` rows.
    /// The mailbox is portable pinned memory, which has one address on all cards.
    pub fn start(&self, layer: &ExpertLayer, mailbox: &Mailbox, rows: usize) -> Result<()> {
        if !self.has_work() {
            return Ok(());
        }
        let ExpertGpu { stream, kernels, gpu, index, .. } = &*self.own;
        let Scratch { ref weights, x, hidden } = self.scratch;
        let part = FfnPart::routed(layer, weights, hidden, mailbox.outputs);
        let width = part.gate.columns;
        let is_quantised = [part.gate, part.up].map(|weights| weights.format().is_quantised());
        on_card(*index, || {
            if is_quantised.contains(&true) {
                let x = Activations { values: mailbox.inputs, ..x };
                let args = QuantiseArgs { x, rests: Ptr::NULL, width: width.into() };
                kernels.quantise.launch(stream, Grid::over(width as usize, rows), &args)?;
            }
            if is_quantised.contains(&false) {
                let args = RepeatArgs { out: x.values, from: mailbox.inputs, width, from_width: width, gap: 0 };
                kernels.repeat.launch(stream, Grid::over(width as usize / 4, rows), &args)?;
            }
            let routing = Routing { sources: mailbox.sources, ..self.routing };
            let launcher = FfnLauncher { device: gpu.device(), kernels, stream, routing, rows };
            launcher.expert_ffns(Jobs { dense: None, routed: Some((part, self.groups)) }, None, x)?;
            stream.flush()
        })
    }

    /// Waits until the groups' outputs are in the mailbox.
    pub fn await_outputs(&mut self) -> Result<()> {
        match std::mem::take(&mut self.groups) {
            0 => Ok(()),
            _ => on_card(self.own.index, || self.own.stream.synchronize()),
        }
    }

    /// Waits for all that is queued, and forgets any groups.
    pub fn finish(&mut self) -> Result<()> {
        self.await_outputs()?;
        on_card(self.own.index, || self.own.copies.synchronize())
    }
}
