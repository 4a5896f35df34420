//! The host's side of the mailbox (`kernels/common/mailbox.h`), through which it talks with a running window.
//!
//! Either side may abandon a window that the host is late for. Its results are then worthless, but the GPU is free.

use std::array::from_fn;
use std::mem::offset_of;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use bytemuck::Pod;

use crate::Result;
use crate::error::ensure;
use crate::gpu::Context;
use crate::gpu::args::{ExpertGroup, Fetches, Flag, Mailbox, Placement};
use crate::gpu::mapped::Mapped;
use crate::gpu::micro_batch::{MICRO_BATCH_ROWS, MICRO_BATCHES};
use crate::gpu::pointer::{Cursor, Ptr};

/// A wait spins for about as long as a layer takes, then yields, and in the end asks whether the GPU has failed.
const SPIN: Duration = Duration::from_micros(300);
const SUSPICIOUS: Duration = Duration::from_millis(100);
/// Under a watchdog, the longest wait of a kernel and the longest time that a window's graph is served for. Together
/// they leave half of Windows's 2 seconds for the rest of the window.
pub const WATCHDOG_LIMIT: Duration = Duration::from_millis(500);

/// One expert layer of one micro-batch.
#[derive(Clone, Copy)]
pub struct Turn {
    pub micro_batch: usize,
    /// Counts the pass's expert layers from 1.
    pub number: u32,
    pub layer: usize,
    pub rows: usize,
}

pub struct Mailboxes {
    pub memory: Mapped,
    /// One for each micro-batch. A whole pass has the first.
    pub each: [Mailbox; MICRO_BATCHES],
    /// The one in the pass's header.
    pub sequence: u32,
}

impl Mailboxes {
    /// The CPU takes part in passes of up to `rows` rows. `slots` is the start of the experts' VRAM.
    pub fn new(context: &Context, rows: usize, slots: Ptr<u8>) -> Result<Self> {
        let used = context.declared.most(|layer| layer.used);
        let width = context.declared.most(|layer| layer.layout().columns);
        let timeout = Duration::from_millis(context.settings.gpu_timeout_ms as u64);
        let timeout = if context.gpu.device().has_watchdog { timeout.min(WATCHDOG_LIMIT) } else { timeout };
        let take = |cursor: &mut Cursor, rows: usize| Mailbox {
            groups: cursor.take(rows * used + 1),
            sources: cursor.take(rows * used),
            input_sent: cursor.take(rows + 1),
            inputs: cursor.take(rows * width),
            placements: cursor.take(rows * used + 1),
            slots,
            computed: cursor.take(1),
            outputs: cursor.take(rows * used * width),
            report: cursor.take(1),
            timeout_ns: timeout.as_nanos() as u64,
        };
        let (memory, each) = Mapped::new(&context.gpu, |cursor| {
            from_fn(|index| take(cursor, if index == 0 { rows } else { rows.min(MICRO_BATCH_ROWS) }))
        })?;
        Ok(Self { memory, each, sequence: 0 })
    }

    /// Whether the GPU has begun to post a turn's groups.
    pub fn is_posted(&self, turn: Turn) -> bool {
        self.has_come(self.each[turn.micro_batch].groups, offset_of!(ExpertGroup, is_fetched), turn)
    }

    /// Lists a turn's groups as they come. Tells whether all did, which they never do once the window is abandoned.
    pub fn receive_groups(&self, context: &Context, turn: Turn, groups: &mut Vec<ExpertGroup>) -> Result<bool> {
        groups.clear();
        loop {
            let entry = self.each[turn.micro_batch].groups.skip(groups.len());
            let has_come = || Ok(self.has_come(entry, offset_of!(ExpertGroup, is_fetched), turn));
            if !self.wait(context, has_come)? {
                return Ok(false);
            }
            match self.read(entry) {
                ExpertGroup { rows: 0, .. } => return Ok(true),
                group => groups.push(group),
            }
        }
    }

    /// What the GPU has said of a micro-batch's last turn.
    pub fn report(&self, micro_batch: usize) -> Fetches {
        self.read(self.each[micro_batch].report)
    }

    /// Answers for one group, or after the last gives the fetches' delay.
    pub fn send_placement(&self, turn: Turn, group: usize, from: Ptr<u8>, slot: u32) {
        let entry = self.each[turn.micro_batch].placements.skip(group);
        let words: [u32; 4] = bytemuck::cast(Placement { from, slot, sequence: self.sequence_of(turn) });
        // The sequence number is the last word, so the GPU sees the others if it sees that.
        (0..).step_by(4).zip(words).for_each(|(offset, word)| self.word(entry, offset).store(word, Ordering::Release));
    }

    /// Tells whether the rows' inputs and the outputs' sources have come.
    pub fn await_inputs(&self, context: &Context, turn: Turn) -> Result<bool> {
        let flags = self.each[turn.micro_batch].input_sent;
        self.wait(context, || {
            Ok((0..=turn.rows).all(|row| self.has_come(flags.skip(row), offset_of!(Flag, sequence), turn)))
        })
    }

    /// The row that an output is for, once the inputs have come.
    pub fn source(&self, micro_batch: usize, output: usize) -> usize {
        self.word(self.each[micro_batch].sources.skip(output), 0).load(Ordering::Relaxed) as usize
    }

    pub fn announce_outputs(&self, turn: Turn) {
        let flag = self.each[turn.micro_batch].computed;
        self.word(flag, offset_of!(Flag, sequence)).store(self.sequence_of(turn), Ordering::Release);
    }

    /// Ends every wait of the GPU's, or allows them again.
    pub fn set_abandoned(&self, is_abandoned: bool) {
        self.abandoned().iter().for_each(|word| word.store(is_abandoned.into(), Ordering::Release));
    }

    pub fn is_abandoned(&self) -> bool {
        self.abandoned().iter().any(|word| word.load(Ordering::Acquire) != 0)
    }

    /// Tells whether `is_ready` came true before the window was abandoned.
    pub fn wait(&self, context: &Context, is_ready: impl Fn() -> Result<bool>) -> Result<bool> {
        let mut start = None;
        while !is_ready()? {
            match start.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN => std::hint::spin_loop(),
                _ if self.is_abandoned() => return Ok(false),
                waited if waited < SUSPICIOUS => std::thread::yield_now(),
                _ => {
                    let is_settled = || Ok(is_ready()? || self.is_abandoned());
                    let is_idle = || {
                        (0..MICRO_BATCHES)
                            .try_fold(true, |all, index| context.stream_of(index).is_idle().map(|idle| all && idle))
                    };
                    context.gpu.wait_until(|| Ok(is_settled()? || is_idle()?))?;
                    ensure!(is_settled()?, Device, "the GPU ended a window without asking for its experts");
                }
            }
        }
        Ok(true)
    }

    fn sequence_of(&self, turn: Turn) -> u32 {
        self.sequence.wrapping_add(turn.number)
    }

    /// Whether an entry has the turn's sequence number at this offset.
    fn has_come<Entry>(&self, entry: Ptr<Entry>, offset: usize, turn: Turn) -> bool {
        self.word(entry, offset).load(Ordering::Acquire) == self.sequence_of(turn)
    }

    fn abandoned(&self) -> [&AtomicU32; MICRO_BATCHES] {
        self.each.map(|mailbox| self.word(mailbox.computed, offset_of!(Flag, abandoned)))
    }

    fn word<Entry>(&self, entry: Ptr<Entry>, offset: usize) -> &AtomicU32 {
        self.memory.atomic(entry.cast::<u8>().skip(offset).cast())
    }

    /// An entry of four words, which the GPU writes in one piece.
    fn read<Entry: Pod>(&self, entry: Ptr<Entry>) -> Entry {
        bytemuck::cast([0, 4, 8, 12].map(|offset| self.word(entry, offset).load(Ordering::Relaxed)))
    }
}
