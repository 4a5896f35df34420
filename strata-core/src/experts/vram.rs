//! The VRAM tier's slots: their layout, who holds each, and who is evicted for whom.
//!
//! Card 0 runs the model, and is meant wherever no card is named. Further cards hold only experts. No expert is on two.

use std::ops::Range;

use super::profile::{Layer, Profile};
use super::ram_budget::Demand;
use super::score::{Scores, Usage};

/// The lowest-ranked residents of a size class that are lined up for eviction in one window.
const MOST_VICTIMS: usize = 1024;
/// A swap's newcomer scores at least this many times its victim. Against 1, that about halves the swaps of a small
/// cache at the same hit rate. A fetch needs no such margin, because its bytes cross PCIe anyway.
const SWAP_GAIN: f32 = 1.6;

/// What the tier may take.
#[derive(Debug, Clone, Copy)]
pub struct VramBudget {
    /// For slots and staging together.
    pub bytes: usize,
    /// Resident experts.
    pub slots: usize,
    /// Experts fetched in one layer. Each needs a staging slot, unless all experts are resident.
    pub fetches: usize,
}

/// An expert that a window routes to.
#[derive(Debug, Clone, Copy)]
pub struct Routed {
    pub expert: u32,
    pub rows: u32,
}

/// One of a window's micro-batches, which run side by side.
#[derive(Debug, Clone, Copy)]
pub struct MicroBatch {
    pub index: usize,
    pub of: usize,
}

/// Who computes a routed expert, and from which offset of the VRAM region.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    Resident(usize),
    /// The GPU copies it there first. The tier counts on that copy, so after a failed window the caller makes it.
    Fetch(usize),
    /// A further card holds it.
    OnCard {
        card: usize,
        offset: usize,
    },
    Cpu,
}

/// An expert and its slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Load {
    pub layer: usize,
    pub expert: usize,
    pub card: usize,
    pub offset: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Home {
    Ram,
    /// A swap is copying it to this offset.
    Arriving(usize),
    Resident {
        card: u32,
        offset: usize,
    },
}

impl Home {
    fn on(card: usize, offset: usize) -> Self {
        Self::Resident { card: card as u32, offset }
    }
}

struct Expert {
    usage: Usage,
    last_window: u32,
    home: Home,
}

/// A score and an index. Scores are never negative, so their bits sort as they do, and ties go by index.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Ranked(u64);

impl Ranked {
    fn new(score: f32, index: usize) -> Self {
        Self(u64::from(score.to_bits()) << 32 | index as u64)
    }

    fn score(self) -> f32 {
        f32::from_bits((self.0 >> 32) as u32)
    }

    fn index(self) -> usize {
        self.0 as u32 as usize
    }
}

/// A layer's part of the experts, and its size class: the layers of one class trade slots.
struct Span {
    experts: Range<usize>,
    class: usize,
}

/// One card's slots of one size class.
struct Slots {
    bytes: usize,
    /// The next to be evicted last.
    victims: Vec<Ranked>,
    /// The offsets of those that nobody holds.
    vacant: Vec<usize>,
}

impl Slots {
    fn new(bytes: usize, most: usize) -> Self {
        Self { bytes, victims: Vec::with_capacity(most), vacant: Vec::with_capacity(most) }
    }
}

/// The experts in each card's VRAM region. A window calls [`place`](Self::place) for each layer and then
/// [`rank`](Self::rank), and may be followed by [`swaps`](Self::swaps). None of these allocates.
pub struct VramTier {
    experts: Vec<Expert>,
    spans: Vec<Span>,
    scores: Scores,
    /// For each card and size class.
    slots: Vec<Vec<Slots>>,
    /// Experts in RAM that may deserve a slot, the best last.
    candidates: Vec<Ranked>,
    misses: Vec<Ranked>,
    staging: Vec<usize>,
    /// Slots that begin before this are borrowed by the KV cache, and those that end after it by the prefill workspace.
    usable: Range<usize>,
    bytes: usize,
    window: u32,
    /// Whether a fetched expert may take a resident's slot.
    pub keeps_fetches: bool,
    /// The slots at these offsets are never borrowed for a lone conversation.
    pub kept: Range<usize>,
}

impl VramTier {
    /// Gives the profile's best experts a slot each, in the order of layer and number. `decay` is `adapt_decay`.
    pub fn new(layers: &[Layer], budget: VramBudget, profile: &Profile, decay: f32) -> Self {
        let counts = profile.counts();
        let sizes: Vec<_> = layers.iter().flat_map(|layer| vec![layer.expert_bytes; layer.experts]).collect();
        assert_eq!(counts.len(), sizes.len(), "the profile is for these layers");
        let largest = sizes.iter().copied().max().unwrap_or(1);
        let all_fit = sizes.iter().sum::<usize>() <= budget.bytes && sizes.len() <= budget.slots;
        let staging_slots = if all_fit { 0 } else { budget.fetches.min(budget.bytes / largest) };
        let mut bytes = staging_slots * largest;

        let mut free = budget.bytes - bytes;
        let mut slots = budget.slots;
        let mut chosen = vec![false; sizes.len()];
        for index in profile.ranking() {
            if slots > 0 && sizes[index] <= free {
                free -= sizes[index];
                slots -= 1;
                chosen[index] = true;
            }
        }
        let experts = (0..sizes.len()).map(|index| {
            let home = if chosen[index] { Home::on(0, bytes) } else { Home::Ram };
            bytes += if chosen[index] { sizes[index] } else { 0 };
            Expert { usage: Usage::new(counts[index]), last_window: 0, home }
        });
        let experts: Vec<_> = experts.collect();

        let mut classes: Vec<_> = layers.iter().map(|layer| layer.expert_bytes).collect();
        classes.sort_unstable();
        classes.dedup();
        let spans = layers.iter().scan(0, |next, layer| {
            let experts = *next..*next + layer.experts;
            *next = experts.end;
            Some(Span { experts, class: classes.partition_point(|&bytes| bytes < layer.expert_bytes) })
        });
        let class_size = |class| sizes.iter().filter(|&size| size == class).count();
        Self {
            spans: spans.collect(),
            scores: Scores::new(counts, decay),
            slots: vec![classes.iter().map(|class| Slots::new(*class, class_size(class))).collect()],
            candidates: Vec::with_capacity(experts.len()),
            misses: Vec::with_capacity(layers.iter().map(|layer| layer.experts).max().unwrap_or(0)),
            staging: (0..staging_slots).map(|slot| slot * largest).collect(),
            usable: 0..bytes,
            experts,
            bytes,
            window: 1,
            keeps_fetches: true,
            kept: 0..usize::MAX,
        }
    }

    /// Adds a card with the best experts that no card has, up to `bytes` and `slots`, and tells its number.
    pub fn add_card(&mut self, mut bytes: usize, slots: usize) -> usize {
        let card = self.cards();
        let size = |&index: &usize| self.slots[0][self.spans[self.layer_of(index)].class].bytes;
        let mut fits = |index: &usize| bytes.checked_sub(size(index)).map(|left| bytes = left).is_some();
        let ranking = self.profile().ranking().into_iter().filter(|&index| self.experts[index].home == Home::Ram);
        let chosen: Vec<_> = ranking.filter(&mut fits).take(slots).map(|index| (index, size(&index))).collect();
        let mut offset = 0;
        for &(index, size) in &chosen {
            self.experts[index].home = Home::on(card, offset);
            offset += size;
        }
        self.slots.push(self.slots[0].iter().map(|class| Slots::new(class.bytes, chosen.len())).collect());
        card
    }

    pub fn cards(&self) -> usize {
        self.slots.len()
    }

    fn layer_of(&self, index: usize) -> usize {
        self.spans.partition_point(|span| span.experts.end <= index)
    }

    fn home(&self, layer: usize, expert: usize) -> Home {
        self.experts[self.spans[layer].experts.clone()][expert].home
    }

    /// The size of the VRAM region.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether every expert is resident, and so always will be, each layer's side by side.
    pub fn holds_all(&self) -> bool {
        self.residents().count() == self.experts.len()
    }

    /// The experts that count as being in VRAM. After `new`, the caller puts them there.
    pub fn residents(&self) -> impl Iterator<Item = Load> {
        self.residents_of(0)
    }

    pub fn residents_of(&self, card: usize) -> impl Iterator<Item = Load> {
        self.spans.iter().enumerate().flat_map(move |(layer, span)| {
            let load = move |expert| match self.home(layer, expert) {
                Home::Resident { card: own, offset } if own as usize == card => {
                    Some(Load { layer, expert, card, offset })
                }
                _ => None,
            };
            (0..span.experts.len()).filter_map(load)
        })
    }

    /// Where an expert is, if it is resident.
    pub fn offset(&self, layer: usize, expert: usize) -> Option<usize> {
        if let Home::Resident { card: 0, offset } = self.home(layer, expert) { Some(offset) } else { None }
    }

    /// The rows that a window is expected to send to an expert.
    pub fn score(&self, layer: usize, expert: usize) -> f32 {
        self.scores.of(&self.experts[self.spans[layer].experts.clone()][expert].usage)
    }

    /// The card that holds an expert, if any does.
    pub fn card(&self, layer: usize, expert: usize) -> Option<usize> {
        if let Home::Resident { card, .. } = self.home(layer, expert) { Some(card as usize) } else { None }
    }

    /// Whether an expert is in a slot that will not be borrowed, and so needs no copy in RAM.
    pub fn is_spare(&self, layer: usize, expert: usize) -> bool {
        self.offset(layer, expert).is_some_and(|offset| self.kept.contains(&offset))
    }

    /// What each layer asks of the RAM.
    pub fn ram_demands(&self) -> Vec<Demand> {
        let demand = |(layer, span): (_, &Span)| Demand {
            experts: span.experts.len(),
            lacking: (0..span.experts.len()).filter(|&expert| !self.is_spare(layer, expert)).count(),
            expert_bytes: self.slots[0][span.class].bytes,
        };
        self.spans.iter().enumerate().map(demand).collect()
    }

    /// For each layer, its experts as RAM should take them: those that VRAM lacks, the most used first, then those of
    /// further cards, which only prefill reads, and then those that VRAM will give up first.
    pub fn ram_order(&self) -> Vec<Vec<usize>> {
        let ranking = self.profile().ranking();
        let order = |(layer, Span { experts, .. }): (_, &Span)| {
            let ranked = ranking.iter().filter(|index| experts.contains(index)).map(|index| index - experts.start);
            let (spare, mut lacking): (Vec<_>, Vec<_>) = ranked.partition(|&expert| self.is_spare(layer, expert));
            lacking.sort_by_key(|&expert| self.card(layer, expert) > Some(0));
            lacking.into_iter().chain(spare.into_iter().rev()).collect()
        };
        self.spans.iter().enumerate().map(order).collect()
    }

    /// Decides who computes each of a layer's distinct routed experts. PCIe gets `fetches(misses)` of the misses, and of
    /// them those most worth keeping. A fetch never overwrites an expert that this window or the last has used, nor the
    /// staging slots of another micro-batch.
    pub fn place(
        &mut self,
        layer: usize,
        micro_batch: MicroBatch,
        routed: &[Routed],
        fetches: impl FnOnce(usize) -> usize,
        places: &mut [Place],
    ) {
        let Span { experts: ref span, class } = self.spans[layer];
        let first = span.start;
        let experts = &mut self.experts[span.clone()];
        self.misses.clear();
        for (position, routed) in routed.iter().enumerate() {
            let expert = &mut experts[routed.expert as usize];
            self.scores.count(&mut expert.usage, routed.rows);
            expert.last_window = self.window;
            places[position] = Place::Cpu;
            match expert.home {
                Home::Resident { card: 0, offset } => places[position] = Place::Resident(offset),
                Home::Resident { card, offset } => places[position] = Place::OnCard { card: card as usize, offset },
                Home::Ram => self.misses.push(Ranked::new(self.scores.of(&expert.usage), position)),
                Home::Arriving(_) => self.misses.push(Ranked::new(0.0, position)),
            }
        }

        let staging = self.staging.len() / micro_batch.of;
        let fetches = fetches(self.misses.len()).min(staging);
        self.misses.sort_unstable();
        for turn in 0..fetches {
            let miss = self.misses[self.misses.len() - 1 - turn];
            let index = first + routed[miss.index()].expert as usize;
            // One that a swap is bringing has its slot already.
            let may_stay = self.keeps_fetches && self.experts[index].home == Home::Ram;
            let slot = if may_stay { self.evict_below(0, class, miss.score()) } else { None };
            if let Some(offset) = slot {
                self.experts[index].home = Home::on(0, offset);
            }
            places[miss.index()] = Place::Fetch(slot.unwrap_or(self.staging[micro_batch.index * staging + turn]));
        }
    }

    /// Takes a card's vacant slot of a size class, or that of its least valuable resident if that scores below `score`.
    fn evict_below(&mut self, card: usize, class: usize, score: f32) -> Option<usize> {
        let Slots { bytes, victims, vacant } = &mut self.slots[card][class];
        if let Some(offset) = vacant.pop_if(|offset| card > 0 || is_within(*offset, *bytes, &self.usable)) {
            return Some(offset);
        }
        while let Some(victim) = victims.pop_if(|victim| victim.score() < score) {
            let expert = &mut self.experts[victim.index()];
            if let (Home::Resident { offset, .. }, false) = (expert.home, expert.last_window == self.window) {
                expert.home = Home::Ram;
                return Some(offset);
            }
        }
        None
    }

    /// Gives up the region from `offset` on, until the next call. No swap may be on its way there.
    /// Slots that come back are filled by later fetches and swaps.
    pub fn borrow_from(&mut self, offset: usize) {
        self.confine(self.usable.start..offset);
    }

    /// The same for the slots before `offset`. The staging slots, which come first, stay in use.
    pub fn borrow_until(&mut self, offset: usize) {
        self.confine(offset..self.usable.end);
    }

    fn confine(&mut self, usable: Range<usize>) {
        if usable.start > self.usable.start || usable.end < self.usable.end {
            for span in &self.spans {
                let Slots { bytes, vacant, .. } = &mut self.slots[0][span.class];
                for expert in &mut self.experts[span.experts.clone()] {
                    if let Home::Resident { card: 0, offset } = expert.home
                        && !is_within(offset, *bytes, &usable)
                    {
                        expert.home = Home::Ram;
                        vacant.push(offset);
                    }
                }
            }
        }
        for Slots { bytes, vacant, .. } in &mut self.slots[0] {
            vacant.sort_unstable_by_key(|&offset| (is_within(offset, *bytes, &usable), std::cmp::Reverse(offset)));
        }
        self.usable = usable;
    }

    /// Learns from a chunk of `tokens` prompt tokens, of which `rows[e]` went to expert `e` of this layer.
    pub fn count_prompt(&mut self, layer: usize, rows: &[u32], tokens: usize) {
        let usages = self.experts[self.spans[layer].experts.clone()].iter_mut().map(|expert| &mut expert.usage);
        self.scores.count_prompt(usages.zip(rows.iter().copied()), tokens);
    }

    /// Ends a window or a prompt chunk: ages the scores, and lines up victims and `most_swaps` candidates.
    /// This is the one call that visits every expert, so make it while the GPU is busy.
    pub fn rank(&mut self, most_swaps: usize) {
        self.scores.end_window();
        self.candidates.clear();
        self.slots.iter_mut().flatten().for_each(|class| class.victims.clear());
        for span in &self.spans {
            for (index, expert) in span.experts.clone().zip(&mut self.experts[span.experts.clone()]) {
                let ranked = Ranked::new(self.scores.of(&expert.usage), index);
                self.scores.age(&mut expert.usage);
                match expert.home {
                    Home::Ram => self.candidates.push(ranked),
                    Home::Resident { card, .. } if expert.last_window != self.window => {
                        self.slots[card as usize][span.class].victims.push(ranked)
                    }
                    Home::Resident { .. } | Home::Arriving(_) => {}
                }
            }
        }
        self.window = self.window.wrapping_add(1);
        keep_last(&mut self.candidates, most_swaps, |ranked| *ranked);
        for Slots { victims, .. } in self.slots.iter_mut().flatten() {
            keep_last(victims, MOST_VICTIMS.max(most_swaps), |ranked| std::cmp::Reverse(*ranked));
        }
    }

    /// Starts the swaps that the last ranking found worthwhile, best first and only as far as the caller iterates.
    /// Each newcomer goes to the first card that has a victim for it. That is gone at once, and the newcomer stays a
    /// miss until it has [`landed`](Self::landed).
    pub fn swaps(&mut self) -> impl Iterator<Item = Load> {
        std::iter::from_fn(|| {
            while let Some(candidate) = self.candidates.pop() {
                let index = candidate.index();
                let layer = self.layer_of(index);
                let class = self.spans[layer].class;
                let score = candidate.score() / SWAP_GAIN;
                if self.experts[index].home == Home::Ram
                    && let Some((card, offset)) =
                        (0..self.cards()).find_map(|card| Some((card, self.evict_below(card, class, score)?)))
                {
                    self.experts[index].home = Home::Arriving(offset);
                    return Some(Load { layer, expert: index - self.spans[layer].experts.start, card, offset });
                }
            }
            None
        })
    }

    /// Says that a swap's bytes are in VRAM.
    pub fn landed(&mut self, swap: Load) {
        let expert = &mut self.experts[self.spans[swap.layer].experts.start + swap.expert];
        debug_assert_eq!(expert.home, Home::Arriving(swap.offset));
        expert.home = Home::on(swap.card, swap.offset);
    }

    /// Says that a swap's bytes will not arrive. Its slot is vacant.
    pub fn cancel(&mut self, swap: Load) {
        let span = &self.spans[swap.layer];
        let expert = &mut self.experts[span.experts.start + swap.expert];
        debug_assert_eq!(expert.home, Home::Arriving(swap.offset));
        expert.home = Home::Ram;
        self.slots[swap.card][span.class].vacant.push(swap.offset);
    }

    /// The slots that nobody holds, whether they are borrowed or not.
    #[cfg(test)]
    pub(super) fn vacant_slots(&self) -> impl Iterator<Item = Range<usize>> {
        self.slots
            .iter()
            .flatten()
            .flat_map(|Slots { bytes, vacant, .. }| vacant.iter().map(move |&offset| offset..offset + bytes))
    }

    /// What has been learned, on top of the profile that the tier began with.
    pub fn profile(&self) -> Profile {
        let layers = self.spans.iter().map(|span| span.experts.len()).collect();
        Profile::new(layers, self.experts.iter().map(|expert| expert.usage.lifetime).collect())
    }
}

fn is_within(offset: usize, bytes: usize, range: &Range<usize>) -> bool {
    range.start <= offset && offset + bytes <= range.end
}

/// Keeps the `count` entries with the largest keys, in ascending order.
fn keep_last<K: Ord>(entries: &mut Vec<Ranked>, count: usize, key: impl Fn(&Ranked) -> K) {
    if let Some(last_dropped) = entries.len().checked_sub(count.saturating_add(1)) {
        entries.select_nth_unstable_by_key(last_dropped, &key);
        entries.drain(..=last_dropped);
    }
    entries.sort_unstable_by_key(key);
}
