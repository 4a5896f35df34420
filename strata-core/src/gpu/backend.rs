//! [`Loader`] and [`Backend`] for one GPU.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Context;
use super::args::{BEST_LOGITS, PAGE_POSITIONS, TENTATIVE, WINDOW};
use super::driver::Gpu;
use super::expert_gpu::ExpertGpu;
use super::kv_cache::KvCache;
use super::loaded::Loaded;
use super::offload::RetainedState;
use super::plan::{LEAST_CHUNK, Plan};
use super::pointer::Cursor;
use super::weights::{DenseWeights, Uploader};
use crate::backend::*;
use crate::config::Settings;
use crate::error::{ensure, error};
use crate::experts::{Demand, ExpertCompute, RamDemand};
use crate::{ErrorKind, Log, Result, os};

/// The expert cache is filled anew once Windows grants one part in this many more.
const GROWTH_WORTH_A_RELOAD: usize = 8;

const _: () =
    assert!(WINDOW == MAX_WINDOW && TENTATIVE == MAX_TENTATIVE && PAGE_POSITIONS == PAGE && BEST_LOGITS == CANDIDATES);

/// Engines that share a card take turns, so that one's waiting kernels never hold up the other's.
static TURNS: [Mutex<()>; 16] = [const { Mutex::new(()) }; 16];

/// A backend that fails this many passes in a row serves nobody, so it reports that it is dead.
const MOST_FAILED_PASSES: usize = 3;

pub struct GpuLoader {
    pub(super) context: Context,
    cpu: Box<dyn ExpertCompute>,
}

impl GpuLoader {
    /// Opens the first GPU that the settings name and those of `expert_gpus`, and loads their kernels. `open_cpu` gives
    /// what computes missed experts.
    pub fn open<Cpu: ExpertCompute + 'static>(
        settings: &Settings,
        capacity: Capacity,
        log: &Log,
        open_cpu: impl FnOnce(&Settings) -> Result<Cpu>,
    ) -> Result<Self> {
        let mut context = Context::open(settings, capacity, log)?;
        for &index in &settings.expert_gpus {
            context.expert_gpus.push(Arc::new(ExpertGpu::open(index, &context.gpu, settings, log)?));
        }
        Ok(Self { cpu: Box::new(open_cpu(&context.settings)?), context })
    }

    /// What this card would take of the RAM.
    pub(super) fn ram_demand(&self, vocabulary: usize) -> Result<RamDemand> {
        let Plan { slots, footprint, .. } = Plan::new(&self.context, vocabulary, None)?;
        let experts = if slots.holds_all() { RamDemand::default() } else { Demand::total(&slots.ram_demands()) };
        Ok(RamDemand { fixed: footprint.ram - footprint.expert_ram, ..experts })
    }

    pub(super) fn finish(self, vocabulary: usize, progress: Progress) -> Result<GpuBackend> {
        let mut backend = GpuBackend {
            loaded: None,
            retained: RetainedState::default(),
            vocabulary,
            footprint: Footprint::default(),
            context: self.context,
            cpu: self.cpu,
            fault: FaultLatch::default(),
            planned_limit: 0,
            failed_passes: 0,
        };
        backend.fill_vram(progress)?;
        backend.context.report_dense_weights();
        Ok(backend)
    }
}

impl Declare for GpuLoader {
    fn declared(&mut self) -> &mut Declared {
        &mut self.context.declared
    }
}

impl Loader for GpuLoader {
    fn describe(&self) -> String {
        let name = |gpu: &Gpu| format!("{} ({})", gpu.device().name, gpu.device().arch);
        let further = self.context.expert_gpus.iter().map(|own| format!(", and {} for experts", name(&own.gpu)));
        format!("{} with the CPU ({}){}", name(&self.context.gpu), self.cpu, String::from_iter(further))
    }

    fn place_weights(&mut self, vocabulary: usize) -> Result<()> {
        self.context.offload_dense_weights(vocabulary)
    }

    fn footprint(&self, vocabulary: usize) -> Result<Footprint> {
        Ok(Plan::new(&self.context, vocabulary, None)?.with_expert_cards(&self.context)?.footprint)
    }

    fn load(self: Box<Self>, vocabulary: usize, progress: Progress) -> Result<Box<dyn Backend>> {
        Ok(Box::new(self.finish(vocabulary, progress)?))
    }
}

pub(super) struct GpuBackend {
    /// There is none between [`Backend::release_vram`] and [`Backend::reclaim_vram`].
    loaded: Option<Loaded>,
    /// What outlasts a release of VRAM.
    retained: RetainedState,
    vocabulary: usize,
    footprint: Footprint,
    /// What Windows granted when the VRAM was taken.
    planned_limit: usize,
    context: Context,
    cpu: Box<dyn ExpertCompute>,
    fault: FaultLatch,
    /// The passes that have failed since one succeeded.
    failed_passes: usize,
}

impl GpuBackend {
    fn fill_vram(&mut self, progress: Progress) -> Result<()> {
        self.planned_limit = self.context.gpu.vram_budget().map_or(0, |budget| budget.limit);
        let load = || Loaded::new(&self.context, self.cpu.pool(), self.vocabulary, &mut self.retained, progress);
        let loaded = self.fault.guard(load);
        self.pause();
        self.footprint = self.loaded.insert(loaded?).footprint;
        Ok(())
    }

    /// Lets the workers sleep until the next pass, so that another card's have the cores.
    pub fn pause(&mut self) {
        self.cpu.pool().rest();
    }

    /// Pins the experts in RAM, once every card has the pinned memory that it cannot do without.
    /// `weight_bytes` are those of all cards.
    pub fn pin_experts(&mut self, weight_bytes: u64) -> Result<()> {
        self.on_gpu(|loaded, context @ Context { gpu, stream, .. }, cpu| {
            if !loaded.offload.holds_all() {
                // A card needs such buffers to take its VRAM back, so the experts must leave memory for them.
                let mut advance = |_| Ok(());
                let _buffers = Uploader::new(gpu, stream, cpu.pool(), &mut advance, weight_bytes as usize)?;
                loaded.offload.pin(context);
            }
            Ok(())
        })
    }

    fn loaded(&self) -> &Loaded {
        self.loaded.as_ref().expect("VRAM is reclaimed first")
    }

    fn loaded_mut(&mut self) -> &mut Loaded {
        self.loaded.as_mut().expect("VRAM is reclaimed first")
    }

    /// Works on the loaded model, unless the GPU has failed.
    fn on_gpu<'a, T>(
        &'a mut self,
        work: impl FnOnce(&'a mut Loaded, &'a Context, &'a mut dyn ExpertCompute) -> Result<T>,
    ) -> Result<T> {
        let Self { loaded, context, cpu, fault, .. } = self;
        fault.guard(move || work(loaded.as_mut().expect("VRAM is reclaimed first"), context, cpu.as_mut()))
    }
}

impl Drop for GpuBackend {
    /// Memory is freed only when the GPU is idle, so no kernel may be left waiting for the host.
    fn drop(&mut self) {
        if let Some(loaded) = self.loaded.take() {
            loaded.offload.close();
        }
    }
}

fn take_turn(context: &Context) -> MutexGuard<'static, ()> {
    TURNS[context.settings.gpu[0] % TURNS.len()].lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs a pass. After any error but the GPU's own, the next pass can run.
fn run_or_recover(
    loaded: &mut Loaded,
    context: &Context,
    cpu: &mut dyn ExpertCompute,
    pass: &Pass,
    program: Program,
) -> Result<()> {
    let _turn = take_turn(context);
    let Err(cause) = loaded.run(context, cpu, pass, program) else { return Ok(()) };
    if cause.kind() == ErrorKind::Device {
        loaded.offload.abandon();
    } else if let Err(error) = loaded.offload.recover(context) {
        return Err(error!(Device, "{cause}; the GPU did not recover from that: {error}"));
    }
    Err(cause)
}

impl Backend for GpuBackend {
    fn footprint(&self) -> Footprint {
        self.footprint
    }

    fn max_rows(&self) -> usize {
        self.loaded().max_rows()
    }

    fn run(&mut self, pass: &Pass, program: Program) -> Result<()> {
        let mut failed_passes = self.failed_passes;
        let outcome = self.on_gpu(|loaded, context, cpu| {
            match run_or_recover(loaded, context, cpu, pass, program) {
                Ok(()) => failed_passes = 0,
                Err(cause) if matches!(cause.kind(), ErrorKind::Cancelled | ErrorKind::Device) => return Err(cause),
                Err(cause) => {
                    failed_passes += 1;
                    ensure!(
                        failed_passes < MOST_FAILED_PASSES,
                        Device,
                        "{failed_passes} passes in a row failed: {cause}"
                    );
                    return Err(cause);
                }
            }
            Ok(())
        });
        self.failed_passes = failed_passes;
        outcome
    }

    fn run_target(&mut self, pass: &Pass, target: &Target) -> Result<()> {
        self.fault.check()?;
        // After a pause, the later layers have yet to replay these rows.
        let slots = pass.runs().map(|(slot, _)| slot).filter(|_| target.pauses());
        let replays = Vec::from_iter(slots.map(|slot| (slot, self.loaded().layout.recurrent.replay(slot))));
        self.run(pass, &|ops| target.run(ops))?;
        let loaded = self.loaded_mut();
        replays.into_iter().for_each(|(slot, rows)| loaded.layout.recurrent.set_replay(slot, rows));
        if pass.is_chunk {
            loaded.paused = target.pauses().then_some(pass.rows[0].slot);
        }
        Ok(())
    }

    fn encode(&mut self, pass: &EncoderPass, program: EncoderProgram) -> Result<Vec<f32>> {
        self.on_gpu(|loaded, context, cpu| {
            let _turn = take_turn(context);
            loaded.encode(context, cpu.pool(), pass, program)
        })
    }

    fn read_buffer(&mut self, buffer: Buffer, out: &mut [f32]) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.read_buffer(&context.stream, buffer, out))
    }

    fn commit(&mut self, slot: usize, rows: usize) {
        self.loaded_mut().layout.recurrent.commit(slot, rows);
    }

    fn summary(&self, output: usize) -> Summary<'_> {
        self.loaded().summary(output)
    }

    fn logits(&mut self, output: usize) -> Result<&[f32]> {
        self.on_gpu(|loaded, context, _| loaded.logits(&context.stream, output))
    }

    fn reserve(&mut self, slot: usize, positions: Range<usize>) -> Result<bool> {
        self.on_gpu(|loaded, context, _| loaded.reserve(context, slot, positions))
    }

    fn truncate(&mut self, slot: usize, positions: usize) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.truncate(context, slot, positions))
    }

    fn share_pages(&mut self, from: usize, to: usize, positions: usize) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.share_pages(context, from, to, positions))
    }

    fn copy_state(&mut self, from: usize, to: usize) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.copy_state(context, from, to))
    }

    fn is_crowded(&self) -> bool {
        self.loaded.as_ref().is_some_and(|loaded| loaded.slots.is_crowded())
    }

    fn checkpoint(&mut self, slot: usize) -> Result<Vec<u8>> {
        self.on_gpu(|loaded, context, _| loaded.checkpoint(context, slot))
    }

    fn restore(&mut self, slot: usize, checkpoint: &[u8]) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.restore(context, slot, checkpoint))
    }

    fn read_pages(&mut self, slot: usize, pages: Range<usize>) -> Result<Vec<u8>> {
        self.on_gpu(|loaded, context, _| loaded.read_pages(context, slot, pages))
    }

    fn write_pages(&mut self, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()> {
        self.on_gpu(|loaded, context, _| loaded.write_pages(context, slot, first_page, bytes))
    }

    fn set_pcie_share(&mut self, share: Option<f32>) {
        self.loaded_mut().offload.store.fixed_share = share.or(self.context.settings.pcie_frac);
    }

    fn rest(&mut self) {
        self.cpu.pool().rest();
        self.loaded.iter_mut().for_each(|loaded| loaded.slots.free_unused());
        if let Some(Err(error)) = self.loaded.as_mut().map(|loaded| loaded.offload.save_profile(&self.context.settings))
        {
            self.context.log.warn(error);
        }
    }

    fn vram_grant(&self) -> VramGrant {
        let Self { context, planned_limit, .. } = self;
        let (Some(loaded), Some(budget)) = (&self.loaded, context.gpu.vram_budget()) else { return VramGrant::Fits };
        let own = self.footprint.vram as usize + loaded.slots.allocated_bytes();
        let is_paged = budget.used > budget.limit && budget.limit < *planned_limit;
        let could_hold_more = !loaded.offload.holds_all() && context.settings.expert_cache.is_none();
        if budget.used.saturating_sub(own) + Plan::fewest_bytes(context, self.vocabulary, LEAST_CHUNK) > budget.limit {
            if is_paged { VramGrant::TooSmall } else { VramGrant::Fits }
        } else if is_paged || (could_hold_more && budget.limit > planned_limit + planned_limit / GROWTH_WORTH_A_RELOAD)
        {
            VramGrant::Changed
        } else {
            VramGrant::Fits
        }
    }

    fn release_vram(&mut self) -> Result<()> {
        let mut loaded = self.loaded.iter_mut();
        self.fault.guard(|| loaded.try_for_each(|loaded| loaded.offload.finish_copies(&self.context)))?;
        self.rest();
        if let Some(loaded) = self.loaded.take() {
            self.retained = loaded.offload.into_retained();
        }
        Ok(())
    }

    fn reclaim_vram(&mut self) -> Result<()> {
        if self.loaded.is_some() {
            return self.fault.check();
        }
        // Other programs may have taken RAM since the first load.
        self.context.capacity.ram = os::available_memory().unwrap_or(u64::MAX);
        self.fill_vram(&|_, _| Ok(()))
    }

    fn occupancy(&self) -> Occupancy {
        let Self { context, footprint, .. } = self;
        let kv_in_ram = self.loaded.as_ref().map_or(0, |loaded| loaded.layout.kv_cache.ram_bytes() as u64);
        let ram = MemoryUse::of(footprint.ram, context.declared.bytes_in_ram() as u64, footprint.expert_ram, kv_in_ram);
        let Some(loaded) = &self.loaded else { return Occupancy { ram, ..Occupancy::default() } };
        let store = &loaded.offload.store;
        let tier = |layer, expert| {
            store.vram.card(layer, expert).map_or_else(|| store.ram[layer].tier(expert), |_| Tier::Vram)
        };
        let describe = |(layer, counts): (usize, &[f32])| {
            Vec::from_iter(
                counts.iter().enumerate().map(|(expert, &rows)| ExpertUse { rows, tier: tier(layer, expert) }),
            )
        };
        let experts = Vec::from_iter(store.vram.profile().layers().enumerate().map(describe));
        let resident_bytes =
            context.declared.expert_layers.iter().zip(&experts).map(|(layer, uses)| {
                layer.layout().bytes * uses.iter().filter(|expert| expert.tier == Tier::Vram).count()
            });
        let dense = Cursor::measure(|cursor| DenseWeights::new(cursor, &context.declared));
        let kv = Cursor::measure(|cursor| KvCache::new(cursor, context)) + loaded.slots.bytes();
        let total = footprint.vram + loaded.slots.allocated_bytes() as u64;
        let vram = MemoryUse::of(total, dense as u64, resident_bytes.sum::<usize>() as u64, kv as u64);
        Occupancy { vram, ram, experts }
    }

    fn counters(&self) -> Counters {
        self.loaded.as_ref().map_or(self.retained.counters, |loaded| loaded.offload.store.counters())
    }
}
