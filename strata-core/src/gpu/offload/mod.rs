//! The GPU's side of the expert store: the VRAM region, pinned RAM, and the copies that [`crate::experts`] asks for.
//!
//! `window` serves a running decode window's misses, and `chunk` streams experts past a prefill chunk. When all experts
//! fit in VRAM, neither has anything to do.

pub mod card;
mod chunk;
mod cpu;
mod mailbox;
mod pinned;
mod staging;
mod window;

use std::time::{Duration, Instant};

use self::card::ExpertCard;
use self::chunk::PrefillStreamer;
pub use self::chunk::{ChunkLayer, MOST_CPU_ROUTES, Ring};
pub use self::mailbox::Turn;
use self::mailbox::{Mailboxes, WATCHDOG_LIMIT};
use self::pinned::{PinnedRam, Pinner};
pub use self::staging::StagingBuffers;
pub use self::window::RunningWindow;
use self::window::WindowScratch;
use super::Context;
use super::driver::{Address, DeviceMemory, Event, HostMemory};
use super::mapped::Mapped;
use super::pointer::{Cursor, Ptr};
use super::weights::Uploader;
use crate::Result;
use crate::backend::{Counters, Pass, Stage};
use crate::config::Settings;
use crate::experts::{ExpertStore, Load, PcieShare, Profile, RamMode, SwapCopy, VramTier};
use crate::pool::Pool;

/// What is kept while VRAM is released.
#[derive(Default)]
pub struct RetainedState {
    ram: Vec<PinnedRam>,
    pub profile: Option<Profile>,
    pub counters: Counters,
}

pub struct ExpertOffload {
    pub store: ExpertStore<PinnedRam>,
    region: DeviceMemory,
    /// The store's cards after the first.
    cards: Vec<ExpertCard>,
    /// There are some only if RAM lacks experts.
    staging: Option<StagingBuffers>,
    /// Follows the copies of the swaps on their way.
    swapped: Event,
    mapped: Mapped,
    mailboxes: Mailboxes,
    /// For lossy routing: a byte for each expert of each layer, which says whether it is in VRAM.
    cached: Vec<Ptr<u8>>,
    scratch: WindowScratch,
    streamer: PrefillStreamer,
    pass_start: Instant,
    /// Whether the last window took longer than a graph may under a watchdog, as it does when the disk is slow.
    is_slow: bool,
    has_learned: bool,
}

impl ExpertOffload {
    pub fn load(
        context: &Context,
        vram: VramTier,
        region: DeviceMemory,
        max_rows: usize,
        retained: &mut RetainedState,
        uploader: &mut Uploader,
    ) -> Result<Self> {
        let Context { gpu, declared, settings, .. } = context;
        let can_miss = !vram.holds_all();
        let ram = &mut retained.ram;
        if !can_miss {
            ram.clear();
        }
        let budget = (can_miss && ram.is_empty()).then(|| context.ram_budget(&vram));
        let ram_lacks_some = budget.as_ref().is_some_and(|budget| budget.mode != RamMode::All)
            || ram.iter().any(|layer| !layer.holds_all());

        // Windows and WSL pin little memory, so what must be pinned comes before the experts.
        let is_lossy = can_miss && (settings.route_resident > 0.0 || settings.route_tail_skip > 0);
        let window_rows = if can_miss { context.capacity.window_rows } else { 0 };
        let mailboxes = Mailboxes::new(context, window_rows, Ptr::at(region.address()))?;
        let streamer = PrefillStreamer::new(context, if can_miss { max_rows } else { 0 })?;
        let (mapped, cached) = Mapped::new(gpu, |cursor| {
            let lossy_layers = declared.expert_layers.iter().filter(|_| is_lossy);
            lossy_layers.map(|layer| cursor.take(layer.sources.len())).collect()
        })?;
        let staging = ram_lacks_some.then(|| StagingBuffers::new(gpu, declared)).transpose()?;
        let cards = (1..vram.cards()).map(|card| ExpertCard::new(context, &vram, card, ram_lacks_some));
        let mut cards = cards.collect::<Result<Vec<_>>>()?;
        if let Some(budget) = budget {
            *ram = PinnedRam::load_all(context, &budget, &vram, uploader)?;
        }
        let pcie_speed = fill_slots(context, &vram, ram, Ptr::at(region.address()), uploader)?;
        fill_cards(&mut cards, &vram, ram, uploader)?;
        let pcie = PcieShare::new(pcie_speed, uploader.pool.threads(), declared.most(|layer| layer.layout().bytes));

        let swapped = Event::new(gpu)?;
        // Nothing fails from here on, so a failed load leaves the RAM retained.
        let mut store = ExpertStore::new(vram, std::mem::take(ram), pcie, settings.adapt_swaps);
        store.fixed_share = settings.pcie_frac;
        store.counters = retained.counters;
        Ok(Self {
            store,
            region,
            cards,
            staging,
            swapped,
            mapped,
            mailboxes,
            cached,
            scratch: WindowScratch::default(),
            streamer,
            pass_start: Instant::now(),
            is_slow: false,
            has_learned: false,
        })
    }

    /// Pins as many of the experts in RAM as the driver allows. No copy may be on its way.
    pub fn pin(&mut self, context: &Context) {
        let mut pinner = Pinner::new(context);
        self.store.ram.iter_mut().for_each(|layer| pinner.pin(layer));
    }

    /// No copy may be on its way.
    pub fn into_retained(self) -> RetainedState {
        let counters = self.store.counters();
        let (ram, profile) = self.store.into_retained();
        RetainedState { ram, profile: Some(profile), counters }
    }

    /// Frees everything, even in the middle of a pass. What a hung card may still use is freed when it is done.
    pub fn close(self) {
        self.abandon();
        let shared: Box<dyn Send> = Box::new((self.store, self.mailboxes));
        drop(self.cards.iter().fold(shared, |shared, card| Box::new(HostMemory::new(&card.own.gpu, shared))));
    }

    /// Waits for the copies to every card, and for the further cards' kernels.
    pub fn finish_copies(&mut self, context: &Context) -> Result<()> {
        context.copies.synchronize()?;
        self.cards.iter_mut().try_for_each(ExpertCard::finish)
    }

    fn have_swaps_ended(&self) -> Result<bool> {
        self.cards.iter().try_fold(self.swapped.is_done()?, |all, card| Ok(all && card.has_swapped()?))
    }

    pub fn holds_all(&self) -> bool {
        self.store.is_all_in_vram()
    }

    fn slot(&self, offset: usize) -> Ptr<u8> {
        Ptr::at(self.region.address() + offset as Address)
    }

    /// The layer's first expert, if all experts are in VRAM.
    pub fn resident(&self, layer: usize) -> Ptr<u8> {
        self.store.vram.offset(layer, 0).filter(|_| self.holds_all()).map_or(Ptr::NULL, |offset| self.slot(offset))
    }

    pub fn cached_flags(&self, layer: usize) -> Ptr<u8> {
        self.cached.get(layer).copied().unwrap_or_default()
    }

    /// Gives the last `bytes` of the region to the prefill workspace, in place of what that had before.
    pub fn borrow_workspace(&mut self, context: &Context, bytes: usize) -> Result<Address> {
        self.finish_copies(context)?;
        let offset = (self.region.len() - bytes) / Cursor::ALIGNMENT * Cursor::ALIGNMENT;
        self.store.borrow_from(offset);
        Ok(self.slot(offset).address())
    }

    /// Gives the slots before `offset` to the conversations' pool, in place of what that had before.
    pub fn lend_until(&mut self, context: &Context, offset: usize) -> Result<()> {
        self.finish_copies(context).map(|()| self.store.borrow_until(offset))
    }

    /// `sequence` is the one in the pass's header.
    pub fn begin_pass(&mut self, sequence: u32, micro_batches: usize, pool: &Pool) -> Result<()> {
        self.mailboxes.sequence = sequence;
        if self.holds_all() {
            return Ok(());
        }
        pool.wake();
        self.pass_start = Instant::now();
        self.store.begin_pass(micro_batches);
        if self.store.is_swapping() && self.have_swaps_ended()? {
            self.store.land_swaps();
        }
        let store = &self.store;
        for (layer, (ram, &flags)) in store.ram.iter().zip(&self.cached).enumerate() {
            // SAFETY: no pass is running.
            let flags = unsafe { self.mapped.slice_mut(flags, ram.experts()) };
            (0..flags.len()).for_each(|expert| flags[expert] = store.vram.card(layer, expert).is_some().into());
        }
        Ok(())
    }

    /// The time that the last window's misses would take if PCIe and the CPU were never idle.
    pub fn least_miss_time(&self) -> Duration {
        self.store.pcie.least_time()
    }

    /// Learns from a pass in which no kernel waits for the host any more, and starts the swaps that follow.
    pub fn end_pass(&mut self, context: &Context, pool: &mut Pool, pass: &Pass, layers: &[usize]) -> Result<()> {
        if self.holds_all() {
            let used: usize = layers.iter().map(|&layer| context.declared.expert_layers[layer].used).sum();
            self.store.counters.routed_to_vram += (pass.rows.len() * used) as u64;
            // A look-up of embeddings may have woken the workers.
            pool.rest();
            return Ok(());
        }
        if pass.is_chunk {
            self.end_chunk(context, pass, layers)?;
        }
        if pass.stage != Stage::Target {
            return Ok(());
        }
        self.has_learned = true;
        self.is_slow = !pass.is_chunk && self.pass_start.elapsed() > WATCHDOG_LIMIT;
        let may_swap = !pass.is_chunk && !self.store.is_swapping();
        self.store.vram.rank(if may_swap { context.settings.adapt_swaps } else { 0 });
        if may_swap && let Err(error) = self.queue_swaps(context, pool) {
            self.finish_copies(context)?;
            self.store.cancel_swaps();
            return Err(error);
        }
        Ok(())
    }

    /// Queues the swaps' copies, which run beside the next windows.
    fn queue_swaps(&mut self, context: &Context, pool: &mut Pool) -> Result<()> {
        let region = self.slot(0);
        self.store.start_swaps(|ram, copy| match copy {
            // SAFETY: the store leaves both places alone until it is told that the copy has ended.
            SwapCopy::RamToVram { from, card: 0, to } => unsafe { ram.swap_in(context, from, region.skip(to)) },
            // SAFETY: the same, and `close` keeps the RAM for as long as the card needs it.
            SwapCopy::RamToVram { from, card, to } => unsafe { self.cards[card - 1].swap_in(ram, from, to) },
            // SAFETY: as for the first.
            SwapCopy::VramToRam { from, to } => unsafe { ram.swap_out(context, region.skip(from), to) },
            SwapCopy::FilesToVram(files, loads) if loads[0].card > 0 => {
                self.cards[loads[0].card - 1].read_in(files, pool, ram, loads)
            }
            SwapCopy::FilesToVram(files, loads) => {
                let experts: Vec<_> = loads.iter().map(|load| (load.expert, region.skip(load.offset))).collect();
                let staging = self.staging.as_mut().expect("RAM lacks experts");
                context.copies.flush()?;
                staging.upload(&context.copies, files, pool, ram, &experts)
            }
        })?;
        if self.store.is_swapping() {
            context.copies.record(&self.swapped)?;
            context.copies.flush()?;
            self.cards.iter().try_for_each(ExpertCard::start_swaps)?;
        }
        Ok(())
    }

    pub fn save_profile(&mut self, settings: &Settings) -> Result<()> {
        match &settings.expert_profile {
            Some(path) if std::mem::take(&mut self.has_learned) => self.store.vram.profile().save(path),
            _ => Ok(()),
        }
    }
}

/// Puts the further cards' experts into their slots.
fn fill_cards(cards: &mut [ExpertCard], vram: &VramTier, ram: &[PinnedRam], uploader: &mut Uploader) -> Result<()> {
    for (number, card) in (1..).zip(cards) {
        for loads in Vec::from_iter(vram.residents_of(number)).chunk_by(|a, b| a.layer == b.layer) {
            // Their bytes have been counted, but the load may be cancelled.
            (uploader.advance)(0)?;
            card.fill(&ram[loads[0].layer], uploader.pool, loads)?;
        }
    }
    Ok(())
}

/// Puts the resident experts into their slots, and returns the bytes a second at which those in RAM crossed PCIe.
fn fill_slots(
    context: &Context,
    vram: &VramTier,
    ram: &[PinnedRam],
    region: Ptr<u8>,
    uploader: &mut Uploader,
) -> Result<f32> {
    let is_held = |load: &Load| ram.get(load.layer).is_some_and(|ram| ram.offset(load.expert).is_some());
    uploader.upload(vram.residents().filter(|load| !is_held(load)).flat_map(|load| {
        let source = &context.declared.expert_layers[load.layer].sources[load.expert];
        source.offsets().map(move |(part, offset)| (part.clone(), region.skip(load.offset + offset).address()))
    }))?;
    let start = Instant::now();
    let sent = vram.residents().filter(is_held).try_fold(1, |bytes, load| {
        let ram = &ram[load.layer];
        // SAFETY: no expert moves in RAM before the first pass, and the copies end before that.
        unsafe { ram.send(&context.copies, &[(load.expert, region.skip(load.offset))]) }
            .map(|_| bytes + ram.layout.bytes)
    });
    context.copies.synchronize()?;
    Ok((sent? as f32 / start.elapsed().as_secs_f32()).max(1e9))
}
