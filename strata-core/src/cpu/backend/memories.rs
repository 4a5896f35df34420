//! What the layers remember of each conversation. Memory is reserved for full contexts and taken as it is written.

use super::kv_cache::{KvCache, KvFormat};
use crate::Result;
use crate::backend::{Attention, AttentionShape, Capacity, Memory, MemoryShape, PAGE};
use crate::os::Pages;
use crate::pool::CACHE_LINE;

/// In f32 words: of a slot's state, of its log of tentative rows, and of a page.
#[derive(Debug, Clone, Copy, Default)]
pub struct Sizes {
    pub state: usize,
    pub log: usize,
    pub page: usize,
}

#[derive(Default)]
pub struct Memories {
    pub format: KvFormat,
    /// Each with the sizes of those before it.
    pub layers: Vec<(MemoryShape, Sizes)>,
    total: Sizes,
    pages_per_slot: usize,
    /// What a checkpoint copies.
    pub states: Pages<f32>,
    pub logs: Pages<f32>,
    pub pages: Pages<f32>,
    /// For each slot, whether its log waits for a commit.
    pub logged: Vec<bool>,
}

/// Finds a layer's part of a conversation.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    before: Sizes,
    total: Sizes,
    pages_per_slot: usize,
}

impl Place {
    pub fn state(self, slot: usize) -> usize {
        slot * self.total.state + self.before.state
    }

    pub fn log(self, slot: usize) -> usize {
        slot * self.total.log + self.before.log
    }

    pub fn page(self, slot: usize, page: usize) -> usize {
        (slot * self.pages_per_slot + page) * self.total.page + self.before.page
    }
}

/// The most rows that a layer with a sliding window stores before they attend, and so its ring's spare capacity.
/// That also holds tentative rows, so rejected ones need no undoing.
pub const RING_ROWS: usize = 64;

pub fn ring_pages(window: usize) -> usize {
    (window + RING_ROWS).div_ceil(PAGE)
}

/// Of all of a layer's KV heads.
pub fn kv_page_len(shape: &AttentionShape, format: KvFormat) -> usize {
    shape.kv_heads * KvCache::new(format, shape).page_len()
}

impl Memories {
    pub fn plan(layers: impl Iterator<Item = (MemoryShape, Sizes)>, capacity: Capacity, format: KvFormat) -> Self {
        let line = CACHE_LINE / size_of::<f32>();
        let mut total = Sizes::default();
        let place = |(shape, sizes): (_, Sizes)| {
            let before = total;
            total.state += sizes.state.next_multiple_of(line);
            total.log += sizes.log.next_multiple_of(line);
            total.page += sizes.page.next_multiple_of(line);
            (shape, before)
        };
        let layers = layers.map(place).collect();
        let pages_per_slot = capacity.context.div_ceil(PAGE);
        Self { format, layers, total, pages_per_slot, logged: vec![false; capacity.slots], ..Self::default() }
    }

    /// Of the states, the logs and the pages.
    fn lengths(&self) -> [usize; 3] {
        let Sizes { state, log, page } = self.total;
        [state, log, page.saturating_mul(self.pages_per_slot)].map(|len| len.saturating_mul(self.logged.len()))
    }

    pub fn bytes(&self) -> usize {
        self.lengths().into_iter().fold(0, usize::saturating_add).saturating_mul(size_of::<f32>())
    }

    pub fn allocate(&mut self) -> Result<()> {
        let [states, logs, pages] = self.lengths().map(Pages::new);
        (self.states, self.logs, self.pages) = (states?, logs?, pages?);
        Ok(())
    }

    pub fn place(&self, memory: Memory) -> Place {
        Place { before: self.layers[memory.id].1, total: self.total, pages_per_slot: self.pages_per_slot }
    }

    /// The memory with a layer's KV cache, and where a head's page starts in it, given the slot, page and head.
    /// A sliding window's pages form a ring in the slot's state.
    pub fn kv_pages(&mut self, layer: &Attention) -> (&mut [f32], impl Fn(usize, usize, usize) -> usize + use<>) {
        let Attention { shape, memory, .. } = *layer;
        let place = self.place(memory);
        let head_len = KvCache::new(self.format, &shape).page_len();
        let start = move |slot, page, head| match shape.window {
            Some(window) => place.state(slot) + (page % ring_pages(window) * shape.kv_heads + head) * head_len,
            None => place.page(slot, page) + head * head_len,
        };
        (if shape.window.is_some() { &mut self.states } else { &mut self.pages }, start)
    }

    pub fn state(&mut self, slot: usize) -> &mut [u8] {
        let len = self.total.state;
        bytemuck::cast_slice_mut(&mut self.states[slot * len..][..len])
    }

    pub fn state_bytes(&self) -> usize {
        self.total.state * size_of::<f32>()
    }

    pub fn page_bytes(&self) -> usize {
        self.total.page * size_of::<f32>()
    }

    /// A slot's pages from `first` to the end of its context.
    pub fn pages_from(&mut self, slot: usize, first: usize) -> &mut [u8] {
        let [start, end] = [slot, slot + 1].map(|slot| slot * self.pages_per_slot * self.total.page);
        bytemuck::cast_slice_mut(&mut self.pages[start + first * self.total.page..end])
    }
}
