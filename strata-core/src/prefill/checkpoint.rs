//! Recurrent states that a conversation can return to.
//!
//! On a GPU a checkpoint is first copied into a spare slot, which takes a fraction of a millisecond. It moves to RAM
//! later, when no first token waits for that.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::Result;
use crate::backend::Backend;

enum Location {
    Slot(usize),
    Ram(Vec<u8>),
}

/// The state after `position` tokens. Branches of a conversation share it.
pub(super) struct Checkpoint {
    pub position: usize,
    /// Whether its conversation has a later one, so that the next turn will hardly need it.
    pub is_superseded: Cell<bool>,
    location: RefCell<Location>,
}

impl Checkpoint {
    fn new(position: usize, location: Location) -> Rc<Self> {
        Rc::new(Self { position, is_superseded: Cell::new(false), location: RefCell::new(location) })
    }

    pub fn in_slot(position: usize, slot: usize) -> Rc<Self> {
        Self::new(position, Location::Slot(slot))
    }

    pub fn in_ram(position: usize, state: Vec<u8>) -> Rc<Self> {
        Self::new(position, Location::Ram(state))
    }

    pub fn restore(&self, backend: &mut dyn Backend, slot: usize) -> Result<()> {
        match &*self.location.borrow() {
            Location::Slot(own) => backend.copy_state(*own, slot),
            Location::Ram(state) => backend.restore(slot, state),
        }
    }

    /// Hands its bytes to `take`.
    pub fn copy(&self, backend: &mut dyn Backend, take: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        match &*self.location.borrow() {
            Location::Slot(slot) => take(&backend.checkpoint(*slot)?),
            Location::Ram(state) => take(state),
        }
    }

    /// Moves it to RAM. Its slot is then for the cache to free.
    pub fn download(&self, backend: &mut dyn Backend) -> Result<()> {
        let mut location = self.location.borrow_mut();
        if let Location::Slot(slot) = *location {
            *location = Location::Ram(backend.checkpoint(slot)?);
        }
        Ok(())
    }

    /// Whether it is in a slot, and a conversation has it beside the cache.
    pub fn needs_slot(self: &Rc<Self>) -> bool {
        matches!(*self.location.borrow(), Location::Slot(_)) && Rc::strong_count(self) > 1
    }
}
