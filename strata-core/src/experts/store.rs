//! The three tiers together, for a GPU: who computes a missed expert, and which copies a swap takes.

use std::collections::HashMap;
use std::ops::DerefMut;
use std::time::{Duration, Instant};

use super::compute::{ExpertCompute, Job, Route};
use super::files::FileTier;
use super::pcie::PcieShare;
use super::prefill::PrefillBalance;
use super::profile::Profile;
use super::ram::{IsSpare, RamTier};
use super::vram::{Load, MicroBatch, Place, Routed, VramTier};
use crate::Result;
use crate::backend::Counters;

/// A layer's RAM tier as a GPU backend holds it.
pub trait HeldRam: DerefMut<Target = RamTier> {
    /// Whether the GPU can read and write it by itself.
    fn is_pinned(&self) -> bool;
}

/// A copy of one layer's experts that a swap needs. Numbers are offsets into the RAM tier and a card's VRAM region.
///
/// The copies must run in the order in which they are asked for. The store leaves their memory alone until
/// [`ExpertStore::land_swaps`] or [`ExpertStore::cancel_swaps`].
pub enum SwapCopy<'a> {
    RamToVram {
        from: usize,
        card: usize,
        to: usize,
    },
    VramToRam {
        from: usize,
        to: usize,
    },
    /// All to one card.
    FilesToVram(&'a mut FileTier, &'a [Load]),
}

pub struct ExpertStore<Ram> {
    pub vram: VramTier,
    /// One for each layer, or none if VRAM holds every expert.
    pub ram: Vec<Ram>,
    pub files: FileTier,
    pub pcie: PcieShare,
    pub prefill: PrefillBalance,
    /// PCIe's share of the misses, unless it is measured.
    pub fixed_share: Option<f32>,
    pub counters: Counters,
    /// The layer and expert that each of the first card's slots was last filled with, by its offset. It is kept only if
    /// RAM lacks experts.
    slot_owners: Option<HashMap<usize, (usize, usize)>>,
    /// The swaps on their way.
    arriving: Vec<Load>,
    /// This pass's fetches into slots. They count as resident before the GPU has copied them.
    admitted: Vec<Load>,
    /// Of this pass.
    micro_batches: usize,
}

impl<Ram: HeldRam> ExpertStore<Ram> {
    /// The tiers hold what they say that they do. A window is followed by at most `most_swaps` swaps.
    pub fn new(mut vram: VramTier, ram: Vec<Ram>, pcie: PcieShare, most_swaps: usize) -> Self {
        let ram_holds_all = ram.iter().all(|layer| layer.holds_all());
        // A fetch would overwrite its victim before that could move to RAM.
        vram.keeps_fetches = ram_holds_all;
        let owners = vram.residents().map(|load| (load.offset, (load.layer, load.expert)));
        Self {
            slot_owners: (!ram_holds_all).then(|| owners.collect()),
            vram,
            ram,
            files: FileTier::default(),
            pcie,
            prefill: PrefillBalance::default(),
            fixed_share: None,
            counters: Counters::default(),
            arriving: Vec::with_capacity(most_swaps),
            admitted: Vec::new(),
            micro_batches: 1,
        }
    }

    /// Whether no expert can miss.
    pub fn is_all_in_vram(&self) -> bool {
        self.ram.is_empty()
    }

    pub fn ram_bytes(&self) -> u64 {
        self.ram.iter().map(|layer| layer.blobs().len() as u64).sum()
    }

    pub fn counters(&self) -> Counters {
        Counters { bytes_from_files: self.counters.bytes_from_files + self.files.bytes_read, ..self.counters }
    }

    /// What outlasts the VRAM. No copy may be on its way.
    pub fn into_retained(mut self) -> (Vec<Ram>, Profile) {
        self.land_swaps();
        (self.ram, self.vram.profile())
    }

    /// Gives the VRAM from `offset` on to the prefill workspace, until the next call. No copy may be on its way.
    pub fn borrow_from(&mut self, offset: usize) {
        self.land_swaps();
        self.vram.borrow_from(offset);
        self.forget_borrowed();
    }

    /// The same for the slots before `offset`, and the KV cache.
    pub fn borrow_until(&mut self, offset: usize) {
        self.land_swaps();
        self.vram.borrow_until(offset);
        self.forget_borrowed();
    }

    fn forget_borrowed(&mut self) {
        if let Some(owners) = &mut self.slot_owners {
            owners.retain(|_, &mut (layer, expert)| self.vram.offset(layer, expert).is_some());
        }
    }

    pub fn begin_pass(&mut self, micro_batches: usize) {
        self.admitted.clear();
        self.micro_batches = micro_batches;
        self.pcie.begin_pass();
    }

    /// Decides who computes each of the distinct experts that a micro-batch routes to in one layer, and tells how long
    /// its fetches should wait. A GPU that reads experts `in_place`, as an APU does, takes all that it can reach.
    pub fn place(
        &mut self,
        layer: usize,
        micro_batch: usize,
        routed: &[Routed],
        in_place: bool,
        places: &mut [Place],
    ) -> Duration {
        let now = Instant::now();
        if self.micro_batches == 1 {
            self.pcie.drain(now);
        }
        let ram = &mut self.ram[layer];
        let is_at_hand = |routed: &Routed| {
            let expert = routed.expert as usize;
            ram.is_pinned() && ram.offset(expert).is_some() || self.vram.card(layer, expert).is_some()
        };
        // While some miss must come from the files, the CPU has time for the others, and may give their places away.
        let share =
            if routed.iter().all(is_at_hand) { self.fixed_share.or(in_place.then_some(1.0)) } else { Some(0.0) };
        let micro_batch = MicroBatch { index: micro_batch, of: self.micro_batches };
        self.vram.place(layer, micro_batch, routed, |misses| self.pcie.fetches(misses, share, now), places);
        for (routed, &place) in routed.iter().zip(&*places) {
            let expert = routed.expert as usize;
            match place {
                Place::Resident(_) => self.counters.routed_to_vram += u64::from(routed.rows),
                Place::OnCard { .. } => {
                    self.counters.routed_to_vram += u64::from(routed.rows);
                    self.counters.routed_to_expert_gpus += u64::from(routed.rows);
                }
                Place::Fetch(offset) => {
                    self.counters.routed_over_pcie += u64::from(routed.rows);
                    ram.count_use(expert);
                    if !in_place && self.vram.offset(layer, expert).is_some() {
                        self.admitted.push(Load { layer, expert, card: 0, offset });
                    }
                }
                Place::Cpu => {}
            }
        }
        let fetches = places.iter().filter(|place| matches!(place, Place::Fetch(_)) && !in_place).count();
        self.pcie.enqueue_on_cpu(places.iter().filter(|&&place| place == Place::Cpu).count(), now);
        self.pcie.enqueue(fetches, now)
    }

    /// The missing experts that a layer is likeliest to use, for a ring with room for `room`.
    pub fn likely_misses(&self, layer: usize, room: usize, from_files: bool) -> Vec<usize> {
        let ram = &self.ram[layer];
        let may_go =
            |&expert: &usize| self.vram.offset(layer, expert).is_none() && (from_files || ram.offset(expert).is_some());
        let mut misses = Vec::from_iter((0..ram.experts()).filter(may_go));
        misses.sort_by(|&a, &b| self.vram.score(layer, b).total_cmp(&self.vram.score(layer, a)));
        misses.truncate(self.prefill.ahead(room));
        // Neighbours share a copy.
        misses.sort_unstable();
        misses
    }

    /// The slots that a failed window may have left unfilled. RAM holds every expert if there are any.
    pub fn take_unfinished_fetches(&mut self) -> Vec<Load> {
        let mut fetches = std::mem::take(&mut self.admitted);
        fetches.retain(|load| self.vram.offset(load.layer, load.expert) == Some(load.offset));
        fetches
    }

    /// Has `cpu` compute routes that missed. During a chunk the GPU reads the RAM tier, so no expert moves there.
    pub fn compute_misses(
        &mut self,
        cpu: &mut dyn ExpertCompute,
        layer: usize,
        job: &mut Job,
        routes: &[Route],
        is_chunk: bool,
    ) -> Result<()> {
        let start = Instant::now();
        let is_spare: IsSpare = &|expert| self.vram.is_spare(layer, expert);
        self.ram[layer].compute(cpu, &mut self.files, job, routes, (!is_chunk).then_some(is_spare))?;
        self.counters.routed_to_cpu += routes.len() as u64;
        self.counters.cpu_expert_seconds += start.elapsed().as_secs_f64();
        Ok(())
    }

    pub fn is_swapping(&self) -> bool {
        !self.arriving.is_empty()
    }

    /// Starts the swaps that the last ranking found worthwhile, and has `copy` queue their copies. A victim that RAM
    /// lacks moves there first if it has a spare place, which saves reading it again.
    ///
    /// After an error the caller waits for what was queued, and calls [`Self::cancel_swaps`].
    pub fn start_swaps(&mut self, mut copy: impl FnMut(&mut Ram, SwapCopy) -> Result<()>) -> Result<()> {
        self.arriving.extend(self.vram.swaps());
        if self.slot_owners.is_some() {
            self.arriving.sort_unstable_by_key(|swap| (swap.layer, swap.card));
            for swaps in self.arriving.chunk_by(|a, b| a.layer == b.layer) {
                let ram = &mut self.ram[swaps[0].layer];
                ram.read_ahead(&mut self.files, swaps.iter().map(|swap| swap.expert));
                swaps.iter().for_each(|swap| ram.lock(swap.expert));
            }
        }
        let mut from_files = Vec::new();
        for &swap in &self.arriving {
            let owners = self.slot_owners.as_mut().filter(|_| swap.card == 0);
            let victim = owners.and_then(|owners| owners.insert(swap.offset, (swap.layer, swap.expert)));
            if let Some((layer, expert)) = victim
                && let ram = &mut self.ram[layer]
                && ram.is_pinned()
                && ram.offset(expert).is_none()
                && let Some(to) = ram.reserve(expert, &|other| self.vram.is_spare(layer, other))
            {
                copy(ram, SwapCopy::VramToRam { from: swap.offset, to }).inspect_err(|_| ram.unreserve(to))?;
            }
            let ram = &mut self.ram[swap.layer];
            match ram.offset(swap.expert) {
                Some(from) => copy(ram, SwapCopy::RamToVram { from, card: swap.card, to: swap.offset })?,
                None => from_files.push(swap),
            }
        }
        for swaps in from_files.chunk_by(|a, b| (a.layer, a.card) == (b.layer, b.card)) {
            copy(&mut self.ram[swaps[0].layer], SwapCopy::FilesToVram(&mut self.files, swaps))?;
        }
        self.counters.swaps += self.arriving.len() as u64;
        Ok(())
    }

    /// Says that the swaps' copies have ended.
    pub fn land_swaps(&mut self) {
        self.arriving.drain(..).for_each(|swap| self.vram.landed(swap));
        self.ram.iter_mut().for_each(|layer| layer.release());
    }

    /// Leaves the swaps' slots vacant, as only some of their copies were made.
    pub fn cancel_swaps(&mut self) {
        for swap in self.arriving.drain(..) {
            self.slot_owners.as_mut().filter(|_| swap.card == 0).and_then(|owners| owners.remove(&swap.offset));
            self.vram.cancel(swap);
        }
        self.land_swaps();
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Deref;

    use super::*;
    use crate::backend::ExpertLayout;
    use crate::error::error;
    use crate::experts::ram::tests::{LOST, loaded, sources};
    use crate::experts::{Layer, VramBudget};
    use crate::pool::Pool;

    struct Pinned(RamTier);

    impl Deref for Pinned {
        type Target = RamTier;

        fn deref(&self) -> &RamTier {
            &self.0
        }
    }

    impl DerefMut for Pinned {
        fn deref_mut(&mut self) -> &mut RamTier {
            &mut self.0
        }
    }

    impl HeldRam for Pinned {
        fn is_pinned(&self) -> bool {
            true
        }
    }

    #[test]
    fn every_tier_holds_what_it_says_through_any_swaps_failures_and_prefills() {
        let size = ExpertLayout::of(&sources()[0]).bytes;
        let reference = loaded(&Vec::from_iter(0..LOST));
        let blob = |expert: usize| &reference.blobs()[expert * size..][..size];
        let mut pool = Pool::new(Some(1)).unwrap();
        let mut copies = [0; 3];
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let layers = [Layer { experts: LOST, expert_bytes: size }; 2];
            let budget = VramBudget { bytes: usize::MAX, slots: random.usize(2..30), fetches: 0 };
            let mut vram = VramTier::new(&layers, budget, &Profile::uniform(&layers), 0.5);
            let mut regions = vec![vec![0; vram.bytes()]];
            for _ in 0..seed % 3 {
                let bytes = random.usize(..8 * size);
                vram.add_card(bytes, usize::MAX);
                regions.push(vec![0; bytes]);
            }
            let residents =
                |vram: &VramTier| Vec::from_iter((0..vram.cards()).flat_map(|card| vram.residents_of(card)));
            let slots = residents(&vram).len();
            for load in residents(&vram) {
                regions[load.card][load.offset..][..size].copy_from_slice(blob(load.expert));
            }
            let ram = layers.map(|_| Pinned(loaded(&Vec::from_iter(0..random.usize(..LOST)))));
            let mut store = ExpertStore::new(vram, ram.into(), PcieShare::new(1e9, 1, size), 4);
            for _ in 0..60 {
                for layer in 0..2 {
                    let routed = [Routed { expert: random.u32(..LOST as u32), rows: random.u32(1..5) }];
                    store.place(layer, 0, &routed, false, &mut [Place::Cpu]);
                }
                store.vram.rank(4);
                let started = store.start_swaps(|ram, copy| {
                    if random.u8(..20) == 0 {
                        return Err(error!(File, "a copy fails"));
                    }
                    match copy {
                        SwapCopy::RamToVram { from, card, to } => {
                            copies[0] += 1;
                            regions[card][to..][..size].copy_from_slice(&ram.blobs()[from..][..size]);
                        }
                        SwapCopy::VramToRam { from, to } => {
                            copies[1] += 1;
                            ram.blobs_mut()[to..][..size].copy_from_slice(&regions[0][from..][..size]);
                        }
                        SwapCopy::FilesToVram(files, loads) => {
                            copies[2] += 1;
                            for load in loads {
                                let slot = &mut regions[load.card][load.offset..][..size];
                                ram.read(files, &mut pool, [load.expert].into_iter(), slot)?;
                            }
                        }
                    }
                    Ok(())
                });
                if started.is_ok() {
                    store.land_swaps()
                } else {
                    store.cancel_swaps()
                }
                if random.u8(..10) == 0 {
                    let offset = random.usize(..regions[0].len());
                    store.borrow_from(offset);
                    regions[0][offset..].fill(0);
                    store.borrow_from(regions[0].len());
                }

                let held = residents(&store.vram);
                assert!(held.iter().all(|load| regions[load.card][load.offset..].starts_with(blob(load.expert))));
                assert_eq!(held.len() + store.vram.vacant_slots().count(), slots);
                for (ram, expert) in store.ram.iter().flat_map(|ram| (0..LOST).map(move |expert| (ram, expert))) {
                    assert!(ram.offset(expert).is_none_or(|offset| ram.blobs()[offset..].starts_with(blob(expert))));
                }
            }
        }
        assert!(copies.iter().all(|&count| count > 20), "{copies:?}");
    }
}
