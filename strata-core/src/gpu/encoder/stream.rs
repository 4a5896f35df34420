//! Streams a vision encoder's matrices from their file to VRAM, as plain rows of halves, while earlier ones multiply.

use std::cell::RefCell;

use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use crate::Result;
use crate::gguf::Rows;
use crate::gpu::Context;
use crate::gpu::driver::{Event, Gpu, PinnedMemory};
use crate::gpu::pointer::Ptr;
use crate::pool::Pool;
use crate::quant::{Format, decode};

/// The matrices that VRAM holds at once. The host is ahead by all but one.
pub const SLOTS: usize = 3;
/// The halves in each of the two pinned buffers.
const PIECE: usize = 6 << 20;
/// About how many a thread converts at a time.
const TASK: usize = 64 << 10;

pub struct MatrixStream {
    /// Each with the event that follows its last copy.
    buffers: [(PinnedMemory, Event); 2],
    /// For each slot, the event that follows the last kernel to read it.
    used: [Event; SLOTS],
    /// The slot that is filled next.
    turn: usize,
}

impl MatrixStream {
    /// For matrices of up to `halves` values.
    pub fn new(gpu: &Gpu, halves: usize) -> Result<Self> {
        let buffer = || Ok((PinnedMemory::new(gpu, size_of::<u16>() * halves.min(PIECE))?, Event::new(gpu)?));
        Ok(Self {
            buffers: [buffer()?, buffer()?],
            used: [Event::new(gpu)?, Event::new(gpu)?, Event::new(gpu)?],
            turn: 0,
        })
    }

    /// Brings a matrix to one of the slots, with its rows padded to `columns`, and has `queue` use it there.
    pub fn with_matrix(
        &mut self,
        Context { stream, copies, .. }: &Context,
        pool: &mut Pool,
        slots: &[Ptr<u16>; SLOTS],
        (source, columns): (&Rows, usize),
        queue: impl FnOnce(Ptr<u16>) -> Result<()>,
    ) -> Result<()> {
        let (slot, used) = (slots[self.turn], &self.used[self.turn]);
        self.turn = (self.turn + 1) % SLOTS;
        copies.wait(used)?;
        let piece_rows = self.buffers[0].0.len() / size_of::<u16>() / columns;
        for first in (0..source.count).step_by(piece_rows) {
            let piece = source.slice(first..source.count.min(first + piece_rows));
            self.buffers.swap(0, 1);
            let (buffer, copied) = &self.buffers[0];
            copied.synchronize()?;
            // SAFETY: the buffer is ours alone and holds `piece_rows`, and its last copy has ended.
            let halves = unsafe { std::slice::from_raw_parts_mut(buffer.as_ptr().cast(), piece.count * columns) };
            read_halves(pool, &piece, columns, halves)?;
            // SAFETY: the buffer is pinned, and is left alone until `copied`. The slot is in VRAM.
            unsafe {
                copies.copy_to_device(slot.skip(first * columns).address(), buffer.as_ptr(), size_of_val(halves))
            }?;
            copies.record(copied)?;
            copies.flush()?;
        }
        stream.wait(&self.buffers[0].1)?;
        queue(slot)?;
        stream.record(used)?;
        stream.flush()
    }
}

fn read_halves(pool: &mut Pool, source: &Rows, columns: usize, out: &mut [u16]) -> Result<()> {
    let rows = TASK.div_ceil(columns);
    pool.try_for_each_chunk(out, rows * columns, |task, out| read_rows(source, task * rows, columns, out))
}

/// Fills `out` with the rows from `first` on.
fn read_rows(source: &Rows, first: usize, columns: usize, out: &mut [u16]) -> Result<()> {
    thread_local!(static SCRATCH: RefCell<(Vec<u8>, Vec<f32>)> = const { RefCell::new((Vec::new(), Vec::new())) });
    if source.format == Format::F16 && source.columns == columns {
        return source.read(first, bytemuck::cast_slice_mut(out));
    }
    SCRATCH.with_borrow_mut(|(bytes, values)| {
        bytes.resize(out.len() / columns * source.row_bytes(), 0);
        values.resize(source.columns, 0.0);
        source.read(first, bytes)?;
        for (row, out) in bytes.chunks_exact(source.row_bytes()).zip(out.chunks_exact_mut(columns)) {
            let (own, padding) = out.split_at_mut(source.columns);
            if source.format == Format::F16 {
                bytemuck::cast_slice_mut(own).copy_from_slice(row);
            } else {
                decode(source.format, row, values);
                own.reinterpret_cast_mut::<f16>().convert_from_f32_slice(values);
            }
            padding.fill(0);
        }
        Ok(())
    })
}
