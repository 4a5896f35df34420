//! The tier's invariants, under random sequences of all its calls and against a model of VRAM.

use std::cell::Cell;
use std::ops::Range;

use fastrand::Rng;

use super::*;

/// A tier, and a caller that makes every copy that it asks for.
struct Model {
    tier: VramTier,
    layers: Vec<Layer>,
    /// For each byte, the layer and expert that it belongs to.
    vram: Vec<Option<(usize, usize)>>,
    /// Every slot, in order.
    slots: Vec<Range<usize>>,
    in_flight: Vec<Load>,
    workspace_from: usize,
    /// What the KV cache has borrowed.
    pool: Range<usize>,
    /// The experts that were fetched while a swap was bringing them, and while a slot was free.
    fetched_twice: usize,
}

impl Model {
    fn new(random: &mut Rng) -> Self {
        let count = random.usize(1..5);
        let layer = |_| Layer { experts: random.usize(0..24), expert_bytes: random.usize(1..4) };
        let layers: Vec<_> = (0..count).map(layer).collect();
        let budget =
            VramBudget { bytes: random.usize(0..150), slots: random.usize(0..70), fetches: random.usize(0..6) };
        let mut tier = VramTier::new(&layers, budget, &Profile::uniform(&layers), random.f32());
        tier.keeps_fetches = random.u8(..4) > 0;
        let residents: Vec<_> = tier.residents().collect();
        assert!(tier.bytes() <= budget.bytes && residents.len() <= budget.slots);
        let mut model = Self {
            vram: vec![None; tier.bytes()],
            workspace_from: tier.bytes(),
            pool: 0..0,
            slots: Vec::new(),
            in_flight: Vec::new(),
            fetched_twice: 0,
            tier,
            layers,
        };
        for load in residents {
            model.slots.push(model.bytes(load));
            model.copy(load);
        }
        model
    }

    fn bytes(&self, load: Load) -> Range<usize> {
        load.offset..load.offset + self.layers[load.layer].expert_bytes
    }

    fn copy(&mut self, load: Load) {
        let bytes = self.bytes(load);
        assert!(bytes.end <= self.workspace_from, "{load:?} is written into the prefill workspace");
        assert!(!self.pool.contains(&bytes.start), "{load:?} is written into the KV cache");
        self.vram[bytes].fill(Some((load.layer, load.expert)));
    }

    fn holds(&self, load: Load) -> bool {
        self.vram[self.bytes(load)].iter().all(|&byte| byte == Some((load.layer, load.expert)))
    }

    fn route(&mut self, random: &mut Rng) {
        let layer = random.usize(..self.layers.len());
        let experts = 0..self.layers[layer].experts as u32;
        let routed = experts.map(|expert| Routed { expert, rows: random.u32(..20).saturating_sub(13) });
        let routed: Vec<_> = routed.filter(|routed| routed.rows > 0).collect();
        let mut places = vec![Place::Cpu; routed.len()];
        let whole = super::vram::MicroBatch { index: 0, of: 1 };
        self.tier.place(layer, whole, &routed, |misses| misses.min(random.usize(..=misses * 3 / 2)), &mut places);

        let mut on_gpu = Vec::new();
        for (routed, place) in routed.iter().zip(places) {
            let (Place::Resident(offset) | Place::Fetch(offset)) = place else { continue };
            let load = Load { layer, expert: routed.expert as usize, card: 0, offset };
            if place == Place::Fetch(offset) {
                assert!(self.in_flight.iter().all(|swap| swap.offset != offset), "{load:?} collides with a swap");
                let is_arriving = self.in_flight.iter().any(|swap| (swap.layer, swap.expert) == (layer, load.expert));
                let has_slot = self.tier.vacant_slots().any(|slot| slot.end <= self.workspace_from);
                self.fetched_twice += usize::from(is_arriving && has_slot);
                self.copy(load);
            }
            on_gpu.push(load);
        }
        assert!(on_gpu.into_iter().all(|load| self.holds(load)), "the GPU would compute another expert");
    }

    fn start_swaps(&mut self, random: &mut Rng) {
        self.tier.rank(random.usize(0..5));
        for swap in self.tier.swaps().take(random.usize(0..6)).collect::<Vec<_>>() {
            let bytes = self.bytes(swap);
            self.vram[bytes].fill(None);
            self.in_flight.push(swap);
        }
    }

    fn end_swap(&mut self, random: &mut Rng) {
        let Some(index) = random.choice(0..self.in_flight.len()) else { return };
        let swap = self.in_flight.swap_remove(index);
        if random.u8(..8) == 0 {
            self.tier.cancel(swap);
        } else {
            self.copy(swap);
            self.tier.landed(swap);
        }
    }

    /// Has prefill and the KV cache borrow anything but the staging slots, or give it all back.
    fn borrow(&mut self, random: &mut Rng) {
        while !self.in_flight.is_empty() {
            self.end_swap(random);
        }
        let end = self.vram.len();
        let staging_end = self.slots.first().map_or(end, |slot| slot.start);
        self.workspace_from = if random.bool() { end } else { random.usize(staging_end..=end) };
        self.tier.borrow_from(self.workspace_from);
        self.vram[self.workspace_from..].fill(None);
        self.pool = staging_end..if random.bool() { staging_end } else { random.usize(staging_end..=end) };
        self.tier.borrow_until(self.pool.end);
        self.vram[self.pool.clone()].fill(None);
    }

    fn count_prompt(&mut self, random: &mut Rng) {
        let layer = random.usize(..self.layers.len());
        let rows: Vec<_> = (0..self.layers[layer].experts).map(|_| random.u32(..100)).collect();
        self.tier.count_prompt(layer, &rows, 100);
    }

    fn check(&self) {
        assert!(self.tier.residents().all(|load| self.holds(load)), "a resident's slot holds something else");
        let held = self.tier.residents().chain(self.in_flight.iter().copied()).map(|load| self.bytes(load));
        let mut slots: Vec<_> = held.chain(self.tier.vacant_slots()).collect();
        slots.sort_by_key(|slot| slot.start);
        assert_eq!(slots, self.slots, "each slot is a resident's, a swap's or vacant, and only one of these");
    }
}

#[test]
fn fuzz_no_slot_is_lost_shared_or_mistaken() {
    let fetched_twice = Cell::new(0);
    strata_sim::fuzz(500, |random| {
        let mut model = Model::new(random);
        for _ in 0..200 {
            match random.u8(..16) {
                0..8 => model.route(random),
                8..11 => model.start_swaps(random),
                11..13 => model.end_swap(random),
                13..15 => model.borrow(random),
                _ => model.count_prompt(random),
            }
            model.check();
        }
        fetched_twice.set(fetched_twice.get() + model.fetched_twice);
    });
    assert!(fetched_twice.get() > 0, "no case fetched an expert that was arriving");
}
