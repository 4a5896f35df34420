//! What the GPU remembers of each conversation: recurrent state, and pages of attention cells.

use std::ops::Range;

use super::args::{CellCache, DELTA_WIDTH, PAGE_CELLS, PassRun, SlotMemory, TENTATIVE};
use super::declared::Declared;
use super::driver::Stream;
use super::pointer::{Cursor, Ptr};
use crate::Result;
use crate::backend::{AttentionShape, Capacity, DeltaShape, Memory, MemoryShape};
use crate::error::ensure;

/// The matrix (32 values for each of 4 threads to a column), the log and the ring of `kernels/delta_net.cu`.
pub fn delta_head_floats(shape: &DeltaShape) -> usize {
    let ring = 3 * shape.head_width * (shape.taps - 1 + TENTATIVE);
    DELTA_WIDTH * shape.head_width + TENTATIVE * (2 * DELTA_WIDTH + 4) + ring
}

fn recurrent_floats(shape: &MemoryShape) -> usize {
    match shape {
        MemoryShape::DeltaNet(shape) => shape.value_heads * delta_head_floats(shape),
        MemoryShape::Attention(shape) => {
            shape.indexer.map_or(0, |indexer| (indexer.block + TENTATIVE) * indexer.head_width)
        }
        MemoryShape::Ngram { width, history } => (history + TENTATIVE) * width,
    }
}

/// Lays one layer's cells and block keys out in a page.
fn take_cells(page: &mut Cursor, shape: &AttentionShape, int8: bool) -> CellCache {
    let record_bytes = if int8 { shape.head_width + 8 } else { 2 * shape.head_width };
    let key_floats = shape.indexer.map_or(0, |indexer| PAGE_CELLS.div_ceil(indexer.block) * indexer.head_width);
    CellCache {
        offset: page.take::<u8>(2 * shape.kv_heads * PAGE_CELLS * record_bytes).address() as u32,
        block_keys_offset: page.take::<f32>(key_floats).address() as u32,
        record_bytes: record_bytes as i32,
        int8: int8.into(),
        kv_heads: shape.kv_heads as i32,
        ..CellCache::default()
    }
}

pub struct Conversations {
    /// For each declared memory: its offset in a slot's recurrent state, and its place in a page.
    layers: Vec<(usize, CellCache)>,
    recurrent: Ptr<u8>,
    recurrent_bytes: usize,
    page_table: Ptr<Ptr<u8>>,
    /// The host's copy of the page table.
    pages: Vec<Ptr<u8>>,
    pages_per_slot: usize,
    page_bytes: usize,
    /// For each slot, the committed rows that its DeltaNet matrices still lack.
    replay: Vec<u8>,
    /// Whether the slot's last run was logged, not kept.
    logged: Vec<bool>,
}

impl Conversations {
    pub fn new(cursor: &mut Cursor, declared: &Declared, capacity: Capacity, int8: bool) -> Self {
        let (mut slot, mut page) = (Cursor::at(0), Cursor::at(0));
        let place = |shape: &MemoryShape| {
            let offset = slot.take::<f32>(recurrent_floats(shape)).address() as usize;
            match shape {
                MemoryShape::Attention(shape) => (offset, take_cells(&mut page, shape, int8)),
                _ => (offset, CellCache::default()),
            }
        };
        let layers = declared.memories.iter().map(place).collect();
        let pages_per_slot = capacity.context.div_ceil(PAGE_CELLS);
        Self {
            layers,
            recurrent: cursor.take(capacity.slots * slot.taken()),
            recurrent_bytes: slot.taken(),
            page_table: cursor.take(capacity.slots * pages_per_slot),
            pages: (0..capacity.slots * pages_per_slot).map(|_| cursor.take(page.taken())).collect(),
            pages_per_slot,
            page_bytes: page.taken(),
            replay: vec![0; capacity.slots],
            logged: vec![false; capacity.slots],
        }
    }

    pub fn upload_page_table(&self, stream: &Stream) -> Result<()> {
        stream.upload(self.page_table.address(), bytemuck::cast_slice(&self.pages))
    }

    pub fn recurrent(&self, memory: Memory) -> SlotMemory {
        let first = self.recurrent.skip(self.layers[memory.id].0).cast();
        SlotMemory { first, slot_floats: (self.recurrent_bytes / size_of::<f32>()) as i64 }
    }

    pub fn cells(&self, memory: Memory) -> CellCache {
        CellCache { pages: self.page_table, pages_per_slot: self.pages_per_slot as i32, ..self.layers[memory.id].1 }
    }

    /// Notes that a trunk pass takes `run`, and tells it what to replay first.
    pub fn advance(&mut self, run: &mut PassRun) {
        let replay = std::mem::take(&mut self.replay[run.slot as usize]);
        run.replay = if run.position == 0 { 0 } else { replay.into() };
        self.logged[run.slot as usize] = run.keep == 0;
    }

    pub fn commit(&mut self, slot: usize, rows: usize) {
        if std::mem::take(&mut self.logged[slot]) {
            self.replay[slot] = rows as u8;
        }
    }

    /// The slot's state as it lies in VRAM, and then its number of rows to replay.
    pub fn checkpoint(&self, stream: &Stream, slot: usize) -> Result<Vec<u8>> {
        if self.recurrent_bytes == 0 {
            return Ok(Vec::new());
        }
        let mut bytes = vec![0; self.recurrent_bytes + 1];
        stream
            .download(&mut bytes[..self.recurrent_bytes], self.recurrent.skip(slot * self.recurrent_bytes).address())?;
        bytes[self.recurrent_bytes] = self.replay[slot];
        Ok(bytes)
    }

    pub fn restore(&mut self, stream: &Stream, slot: usize, checkpoint: &[u8]) -> Result<()> {
        let (&replay, state) = checkpoint.split_last().unwrap_or((&0, &[]));
        ensure!(state.len() == self.recurrent_bytes, Internal, "the checkpoint belongs to another model");
        (self.replay[slot], self.logged[slot]) = (replay, false);
        stream.upload(self.recurrent.skip(slot * self.recurrent_bytes).address(), state)
    }

    fn slot_pages(&self, slot: usize) -> &[Ptr<u8>] {
        &self.pages[slot * self.pages_per_slot..][..self.pages_per_slot]
    }

    pub fn read_pages(&self, stream: &Stream, slot: usize, pages: Range<usize>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; pages.len() * self.page_bytes];
        let mut copies = bytes.chunks_mut(self.page_bytes.max(1)).zip(&self.slot_pages(slot)[pages]);
        copies.try_for_each(|(bytes, page)| stream.download(bytes, page.address()))?;
        Ok(bytes)
    }

    pub fn write_pages(&self, stream: &Stream, slot: usize, first_page: usize, bytes: &[u8]) -> Result<()> {
        let mut copies = bytes.chunks(self.page_bytes.max(1)).zip(&self.slot_pages(slot)[first_page..]);
        copies.try_for_each(|(bytes, page)| stream.upload(page.address(), bytes))
    }
}
