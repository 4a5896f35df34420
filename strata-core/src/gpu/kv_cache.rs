//! The layout of a KV page, and where its entries lie: in VRAM, or with `kv_resident` in RAM, behind a cache of lines in VRAM.
//!
//! A page holds [`PAGE_POSITIONS`] positions of every layer that sees all positions. The indexer reads all of its keys
//! for each row, so those have pages of their own, which are always in VRAM. A sliding window has no pages: its ring
//! cannot be rewound far, so it lies in the recurrent state.

use super::Context;
use super::args::{KvLayer, KvLines, KvPage, LineTag, PAGE_POSITIONS, SLIDING_ROWS, SlotMemory};
use super::driver::{Gpu, Stream};
use super::mapped::Mapped;
use super::pointer::{Cursor, Ptr};
use crate::Result;
use crate::backend::{AttentionShape, Memory, MemoryShape};

/// The positions that VRAM has lines for, if the entries lie in RAM.
pub fn resident_positions(Context { settings, capacity, gpu, .. }: &Context) -> Option<usize> {
    Some(settings.kv_resident).filter(|resident| (1..capacity.context).contains(resident) && !gpu.device().integrated)
}

/// Of a head's key and of its value. Together they are whole 16-byte words.
fn record_bytes(context: &Context, shape: &AttentionShape) -> [usize; 2] {
    let [key, value] = [shape.key_width, shape.value_width].map(|width| match context.settings.kv.bits() {
        4 => (width / 2 + 2 * width.div_ceil(32)).next_multiple_of(4),
        // There is room for the scales of the widest head that their kernels take.
        8 => width + if shape.is_wide() { 16 } else { 8 },
        _ => 2 * width,
    });
    [key, (key + value).next_multiple_of(16) - key]
}

/// The keys and values of one position in one layer.
pub fn kv_bytes(context: &Context, shape: &AttentionShape) -> usize {
    shape.kv_heads * record_bytes(context, shape).iter().sum::<usize>()
}

/// The positions in a sliding window's ring: the window, and the rows that are stored before the first of them attends.
pub fn ring_positions(context: &Context, window: usize) -> usize {
    (window + SLIDING_ROWS).min(context.capacity.context)
}

pub struct KvCache {
    /// For each declared memory.
    layers: Vec<(KvLayer, KvLines)>,
    /// In VRAM: each slot's page table.
    tables: Ptr<KvPage>,
    pages_per_slot: usize,
    /// Of a page's entries, and of its block keys.
    entry_bytes: usize,
    key_bytes: usize,
    /// The tags of all lines.
    tags: (Ptr<LineTag>, usize),
    /// The pages whose entries RAM has room for, side by side by their numbers. There are none without lines.
    ram_pages: usize,
    ram: Option<(Mapped, Ptr<u8>)>,
}

impl KvCache {
    /// Takes the VRAM for tables and lines. Any RAM comes with [`KvCache::allocate_ram`].
    pub fn new(cursor: &mut Cursor, context: &Context) -> Self {
        let Context { declared, capacity, .. } = context;
        let resident = resident_positions(context);
        let count = resident.unwrap_or(0);
        let pages_per_slot = capacity.pages_per_slot();
        let tables = cursor.take(capacity.slots * pages_per_slot);
        let tag_count = declared.attention_shapes().filter(|shape| shape.window.is_none()).count() * count;
        let tags = cursor.take(tag_count);

        let (mut entry_page, mut key_page, mut next_tags) = (Cursor::at(0), Cursor::at(0), tags);
        let place = |shape: &MemoryShape| {
            let MemoryShape::Attention(shape) = shape else { return Default::default() };
            let [key_bytes, value_bytes] = record_bytes(context, shape);
            let layer = KvLayer {
                pages: tables,
                pages_per_slot: pages_per_slot as i32,
                bits: context.settings.kv.bits() as i32,
                key_bytes: key_bytes as i32,
                value_bytes: value_bytes as i32,
                kv_heads: shape.kv_heads as i32,
                ..KvLayer::default()
            };
            if let Some(window) = shape.window {
                let ring = ring_positions(context, window) as u32;
                return (KvLayer { window: window as i32, ring, ..layer }, KvLines::default());
            }
            let key_floats =
                shape.indexer.map_or(0, |indexer| PAGE_POSITIONS.div_ceil(indexer.block) * indexer.head_width);
            let cache = KvLayer {
                entries_offset: entry_page.take::<u8>(PAGE_POSITIONS * kv_bytes(context, shape)).address() as u32,
                block_keys_offset: key_page.take::<f32>(key_floats).address() as u32,
                ..layer
            };
            let lines = resident.map(|_| KvLines {
                tags: next_tags,
                entries: cursor.take(count * kv_bytes(context, shape)),
                count: count as u32,
                // The golden ratio keeps any number of slots apart.
                slot_step: (count as f32 * 0.618) as u32,
            });
            next_tags = next_tags.skip(count);
            (cache, lines.unwrap_or_default())
        };
        let layers = declared.memories.iter().map(place).collect();
        Self {
            layers,
            tables,
            pages_per_slot,
            entry_bytes: entry_page.taken(),
            key_bytes: key_page.taken(),
            tags: (tags, tag_count),
            ram_pages: resident.map_or(0, |_| capacity.most_pages()),
            ram: None,
        }
    }

    pub fn page_bytes(&self) -> usize {
        self.entry_bytes + self.key_bytes
    }

    /// The part of a page that lies in VRAM.
    pub fn page_vram_bytes(&self) -> usize {
        if self.ram_pages > 0 { self.key_bytes } else { self.page_bytes() }
    }

    pub fn ram_bytes(&self) -> usize {
        self.ram_pages * self.entry_bytes
    }

    pub fn allocate_ram(&mut self, gpu: &Gpu) -> Result<()> {
        if self.ram_bytes() > 0 {
            let ram = Mapped::new(gpu, |cursor| cursor.take(self.ram_bytes()));
            self.ram = Some(ram.map_err(|error| error.about("the KV cache that kv_resident puts in RAM"))?);
        }
        Ok(())
    }

    /// `state` is the layer's recurrent state.
    pub fn layer(&self, memory: Memory, state: SlotMemory) -> (KvLayer, KvLines) {
        let (layer, lines) = self.layers[memory.id];
        (KvLayer { state, ..layer }, lines)
    }

    pub fn table_of(&self, slot: usize) -> Ptr<KvPage> {
        self.tables.skip(slot * self.pages_per_slot)
    }

    /// What a page table says of a page.
    pub fn addresses(&self, page: usize, in_vram: Ptr<u8>) -> KvPage {
        match &self.ram {
            Some((_, first)) => KvPage { entries: first.skip(page * self.entry_bytes), block_keys: in_vram },
            None => KvPage { entries: in_vram, block_keys: in_vram.skip(self.entry_bytes) },
        }
    }

    /// The part of a page that lies in RAM.
    pub fn in_ram(&mut self, page: usize) -> &mut [u8] {
        let Some((ram, first)) = &self.ram else { return &mut [] };
        // SAFETY: a pass borrows `self`, so none is running.
        unsafe { ram.slice_mut(first.skip(page * self.entry_bytes), self.entry_bytes) }
    }

    /// Makes that part a copy of another page's, or else zeros.
    pub fn fill_in_ram(&mut self, page: usize, original: Option<usize>) {
        match original.map(|original| self.in_ram(original).to_vec()) {
            Some(bytes) => self.in_ram(page).copy_from_slice(&bytes),
            None => self.in_ram(page).fill(0),
        }
    }

    /// For when a slot gets entries that no pass has stored.
    pub fn forget_lines(&self, stream: &Stream) -> Result<()> {
        stream.fill(self.tags.0.address(), 0, self.tags.1 * size_of::<LineTag>())?;
        stream.synchronize()
    }
}
