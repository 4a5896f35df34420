//! Where in host memory the GPU finds a pass's header and embeddings.

use std::cell::Cell;

use super::args::WINDOW;
use super::driver::Gpu;
use super::mapped::Mapped;
use super::pointer::Ptr;
use crate::Result;
use crate::backend::{Embeddings, Pass};

/// Room for a pass's two kinds of embeddings.
struct Room {
    memory: Mapped,
    first: Ptr<f32>,
    floats: usize,
}

impl Room {
    fn new(gpu: &Gpu, floats: usize) -> Result<Self> {
        Mapped::new(gpu, |cursor| cursor.take(floats)).map(|(memory, first)| Self { memory, first, floats })
    }
}

/// Graphs hold the addresses of a window's room. A chunk's is made when the embeddings' width is known.
pub struct Rooms {
    window: Room,
    chunk: Option<Room>,
    max_rows: usize,
    is_unfilled: Cell<bool>,
}

impl Rooms {
    pub fn new(gpu: &Gpu, widest: usize, max_rows: usize) -> Result<Self> {
        Ok(Self { window: Room::new(gpu, 2 * WINDOW * widest)?, chunk: None, max_rows, is_unfilled: Cell::new(false) })
    }

    /// Whether the last pass ended because its embeddings could not be read.
    pub fn take_failure(&self) -> bool {
        self.is_unfilled.take()
    }

    pub fn inputs(&mut self, gpu: &Gpu, header: Ptr<f32>, pass: &Pass) -> Result<Inputs<'_>> {
        let (rows, floats) = (pass.rows.len(), pass.embeddings.floats());
        let room = if rows <= WINDOW {
            &self.window
        } else {
            let needed = (floats + pass.ngrams.floats()) / rows * self.max_rows;
            let kept = self.chunk.take().filter(|room| room.floats >= needed);
            self.chunk.insert(kept.map_or_else(|| Room::new(gpu, needed), Ok)?)
        };
        let (memory, is_unfilled) = (&room.memory, &self.is_unfilled);
        Ok(Inputs { memory, is_unfilled, header, embeddings: room.first, ngrams: room.first.skip(floats) })
    }
}

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    memory: &'a Mapped,
    is_unfilled: &'a Cell<bool>,
    pub header: Ptr<f32>,
    pub embeddings: Ptr<f32>,
    pub ngrams: Ptr<f32>,
}

impl Inputs<'_> {
    /// # Safety
    /// No kernel that reads `place` is queued or running.
    pub unsafe fn write(&self, place: Ptr<f32>, embeddings: &dyn Embeddings) -> Result<()> {
        // SAFETY: the caller vouches for the GPU, and the host has no other slice of this memory.
        let out = unsafe { self.memory.slice_mut(place, embeddings.floats()) };
        embeddings.write(out).inspect_err(|_| self.is_unfilled.set(true))
    }
}
