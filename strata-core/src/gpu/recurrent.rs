//! Each conversation's recurrent state: DeltaNet matrices, the KV of sliding windows, and the latest inputs of
//! convolutions and the indexer.

use super::Context;
use super::args::{DELTA_WIDTH, PassRun, SlotMemory, TENTATIVE};
use super::kv_cache::{kv_bytes, ring_positions};
use super::pointer::{Cursor, Ptr};
use crate::backend::{AttentionShape, DeltaShape, Memory, MemoryShape};

/// The matrix (32 values for each of 4 threads to a column), the log and the ring of `kernels/delta_net.cu`.
pub fn delta_head_floats(shape: &DeltaShape) -> usize {
    let ring = 3 * shape.head_width * (shape.taps - 1 + TENTATIVE);
    DELTA_WIDTH * shape.head_width + TENTATIVE * (2 * DELTA_WIDTH + 4) + ring
}

fn recurrent_floats(context: &Context, shape: &MemoryShape) -> usize {
    match shape {
        MemoryShape::DeltaNet(shape) => shape.value_heads * delta_head_floats(shape),
        MemoryShape::Attention(shape @ AttentionShape { window: Some(window), .. }) => {
            ring_positions(context, *window) * kv_bytes(context, shape) / size_of::<f32>()
        }
        MemoryShape::Attention(shape) => {
            shape.indexer.map_or(0, |indexer| (indexer.block + TENTATIVE) * indexer.head_width)
        }
        MemoryShape::Ngram { width, history } => (history + TENTATIVE) * width,
    }
}

pub struct Recurrent {
    /// For each declared memory, its offset in a slot's state.
    offsets: Vec<usize>,
    /// In VRAM: where each slot's state lies.
    pub table: Ptr<Ptr<u8>>,
    slot_bytes: usize,
    /// For each slot, the committed rows that its DeltaNet matrices still lack.
    replay: Vec<u8>,
    /// Whether the slot's last run was logged, not kept.
    logged: Vec<bool>,
}

impl Recurrent {
    pub fn new(cursor: &mut Cursor, context: &Context) -> Self {
        let slots = context.capacity.slots;
        let mut slot = Cursor::at(0);
        let place = |shape| slot.take::<f32>(recurrent_floats(context, shape)).address() as usize;
        Self {
            offsets: context.declared.memories.iter().map(place).collect(),
            table: cursor.take(slots),
            slot_bytes: slot.taken(),
            replay: vec![0; slots],
            logged: vec![false; slots],
        }
    }

    pub fn layer(&self, memory: Memory) -> SlotMemory {
        SlotMemory { states: self.table, offset: self.offsets[memory.id] as i64 }
    }

    pub fn slot_bytes(&self) -> usize {
        self.slot_bytes
    }

    /// Notes that a target pass takes `run`, and tells it what to replay first. With `prefers_log`, rows that are to be
    /// kept are logged and committed where they fit, which gives the same state.
    pub fn advance(&mut self, run: &mut PassRun, prefers_log: bool) {
        let slot = run.slot as usize;
        let replay = std::mem::take(&mut self.replay[slot]);
        run.replay = if run.position == 0 { 0 } else { replay.into() };
        self.logged[slot] = run.keep == 0;
        if prefers_log && run.keep != 0 && run.rows as usize <= TENTATIVE {
            run.keep = 0;
            self.replay[slot] = run.rows as u8;
        }
    }

    /// Whether a run leaves the state that it starts from, once replayed, so that it can be computed again.
    pub fn can_repeat(&self, run: &PassRun) -> bool {
        self.slot_bytes == 0 || run.position == 0 || run.keep == 0
    }

    pub fn commit(&mut self, slot: usize, rows: usize) {
        if std::mem::take(&mut self.logged[slot]) {
            self.replay[slot] = rows as u8;
        }
    }

    pub fn replay(&self, slot: usize) -> u8 {
        self.replay[slot]
    }

    /// For a slot whose state has been replaced.
    pub fn set_replay(&mut self, slot: usize, rows: u8) {
        self.replay[slot] = rows;
        self.logged[slot] = false;
    }
}
