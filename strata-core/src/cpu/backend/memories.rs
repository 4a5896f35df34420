//! What the layers remember of each conversation. Memory is reserved for a full pool and taken as it is written.

use std::ops::Range;

use super::kv_cache::{KvCache, KvFormat};
use crate::Result;
use crate::backend::{Attention, AttentionShape, Capacity, Memory, MemoryShape, PAGE, PageTables, pool_is_full};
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
    pub tables: PageTables,
    /// What a checkpoint copies.
    pub states: Pages<f32>,
    pub logs: Pages<f32>,
    /// Those that no slot has are zeros.
    pub pages: Pages<f32>,
    /// For each slot, whether its log waits for a commit.
    pub logged: Vec<bool>,
}

/// Finds a layer's part of a conversation.
#[derive(Debug, Clone, Copy)]
pub struct Place {
    before: Sizes,
    total: Sizes,
}

impl Place {
    pub fn state(self, slot: usize) -> usize {
        slot * self.total.state + self.before.state
    }

    pub fn log(self, slot: usize) -> usize {
        slot * self.total.log + self.before.log
    }

    pub fn page(self, tables: &PageTables, slot: usize, index: usize) -> usize {
        tables.of(slot)[index] * self.total.page + self.before.page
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
        let tables = PageTables::new(capacity);
        Self { format, layers, total, tables, logged: vec![false; capacity.slots], ..Self::default() }
    }

    /// Of the states, the logs and the pages.
    fn lengths(&self) -> [usize; 3] {
        let Sizes { state, log, page } = self.total;
        [state * self.logged.len(), log * self.logged.len(), page.saturating_mul(self.tables.most_pages())]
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
        Place { before: self.layers[memory.id].1, total: self.total }
    }

    /// The memory with a layer's KV cache, and where a head's page starts in it, given the slot, page and head.
    /// A sliding window's pages form a ring in the slot's state.
    pub fn kv_pages(&mut self, layer: &Attention) -> (&mut [f32], impl Fn(usize, usize, usize) -> usize) {
        let Attention { shape, memory, .. } = *layer;
        let place = self.place(memory);
        let head_len = KvCache::new(self.format, &shape).page_len();
        let tables = &self.tables;
        let start = move |slot, page, head| match shape.window {
            Some(window) => place.state(slot) + (page % ring_pages(window) * shape.kv_heads + head) * head_len,
            None => place.page(tables, slot, page) + head * head_len,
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

    pub fn page(&mut self, slot: usize, index: usize) -> &mut [u8] {
        let len = self.total.page;
        bytemuck::cast_slice_mut(&mut self.pages[self.tables.of(slot)[index] * len..][..len])
    }

    pub fn reserve(&mut self, slot: usize, positions: Range<usize>) -> Result<bool> {
        if self.tables.needed(slot, &positions).is_none() {
            return Ok(false);
        }
        let len = self.total.page;
        let fill = |page, original: Option<usize>| {
            original.into_iter().for_each(|from| self.pages.copy_within(from * len..(from + 1) * len, page * len));
            Ok(())
        };
        self.tables.reserve(slot, &positions, fill).map(|()| true)
    }

    /// [`Memories::reserve`] for what cannot do without.
    pub fn require(&mut self, slot: usize, positions: Range<usize>) -> Result<()> {
        if self.reserve(slot, positions)? { Ok(()) } else { Err(pool_is_full()) }
    }

    pub fn truncate(&mut self, slot: usize, positions: usize) {
        if positions == 0 && !self.tables.of(slot).is_empty() {
            self.state(slot).fill(0);
        }
        let len = self.total.page;
        self.tables.truncate(slot, positions).iter().for_each(|page| self.pages[page * len..][..len].fill(0.0));
    }

    pub fn copy_state(&mut self, from: usize, to: usize) {
        let len = self.total.state;
        self.logged[to] = false;
        self.states.copy_within(from * len..(from + 1) * len, to * len);
    }
}
