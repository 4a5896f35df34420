//! Where in host memory the GPU finds a pass's header and embeddings.

use super::Context;
use super::args::PassHeader;
use super::driver::Gpu;
use super::mapped::Mapped;
use super::micro_batch::MICRO_BATCHES;
use super::pointer::Ptr;
use crate::Result;
use crate::backend::{Embeddings, Pass};
use crate::pool::Pool;

/// Holds a pass's two kinds of embeddings.
struct InputBuffer {
    memory: Mapped,
    first: Ptr<f32>,
    floats: usize,
}

impl InputBuffer {
    fn new(gpu: &Gpu, floats: usize) -> Result<Self> {
        Mapped::new(gpu, |cursor| cursor.take(floats)).map(|(memory, first)| Self { memory, first, floats })
    }
}

/// Graphs hold the addresses of a window's buffer. A chunk's grows if its embeddings are wider than was declared.
pub struct InputBuffers {
    window: InputBuffer,
    chunk: Option<InputBuffer>,
    window_rows: usize,
    max_rows: usize,
}

impl InputBuffers {
    /// A chunk's buffer is made now too, because the experts may take all the memory that is left to pin.
    pub fn new(context: &Context, max_rows: usize) -> Result<Self> {
        let Context { gpu, declared, .. } = context;
        let window_rows = context.capacity.window_rows;
        let widest = declared.buffer_widths.iter().max().unwrap_or(&0);
        let chunk =
            (max_rows > window_rows).then(|| InputBuffer::new(gpu, declared.input_width * max_rows)).transpose()?;
        Ok(Self { window: InputBuffer::new(gpu, 2 * window_rows * widest)?, chunk, window_rows, max_rows })
    }

    pub fn inputs(&mut self, gpu: &Gpu, headers: [Ptr<PassHeader>; MICRO_BATCHES], pass: &Pass) -> Result<Inputs<'_>> {
        let rows = pass.rows.len();
        let floats = pass.embeddings.floats();
        let buffer = if rows <= self.window_rows {
            &self.window
        } else {
            let needed = (floats + pass.ngrams.floats()) / rows * self.max_rows;
            let kept = self.chunk.take().filter(|buffer| buffer.floats >= needed);
            self.chunk.insert(kept.map_or_else(|| InputBuffer::new(gpu, needed), Ok)?)
        };
        Ok(Inputs { memory: &buffer.memory, headers, embeddings: buffer.first, ngrams: buffer.first.skip(floats) })
    }
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    memory: &'a Mapped,
    /// One for each micro-batch.
    pub headers: [Ptr<PassHeader>; MICRO_BATCHES],
    pub embeddings: Ptr<f32>,
    pub ngrams: Ptr<f32>,
}

impl Inputs<'_> {
    /// # Safety
    /// No kernel that reads `place` is queued or running.
    pub unsafe fn write(&self, place: Ptr<f32>, embeddings: &dyn Embeddings, pool: &mut Pool) -> Result<()> {
        // SAFETY: the caller vouches for the GPU, and the host has no other slice of this memory.
        let out = unsafe { self.memory.slice_mut(place, embeddings.floats()) };
        embeddings.write(out, pool)
    }
}
