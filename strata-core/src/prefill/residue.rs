//! Zeroes what a slot still holds of one scope when it passes to another.
//!
//! No pass reads those remains. But pages and checkpoints are copied whole, so they would reach a saved conversation.

use super::Scope;
use crate::Result;
use crate::backend::{Backend, MAX_WINDOW, PAGE};

#[derive(Clone, Copy)]
struct Residue {
    /// `None` while a slot is being handed over.
    scope: Option<Scope>,
    /// The most that the slot has held since it was zeroed.
    positions: usize,
}

pub struct Residues {
    slots: Vec<Residue>,
    context: usize,
    page_bytes: usize,
    state_bytes: usize,
}

impl Residues {
    pub fn new(slots: usize, context: usize, page_bytes: usize, state_bytes: usize) -> Self {
        let slots = vec![Residue { scope: Some(Scope::default()), positions: 0 }; slots];
        Self { slots, context, page_bytes, state_bytes }
    }

    /// Notes that a slot has held so many tokens, and perhaps drafts after them.
    pub fn note(&mut self, slot: usize, tokens: usize) {
        let positions = &mut self.slots[slot].positions;
        *positions = (tokens + MAX_WINDOW).clamp(*positions, self.context);
    }

    /// Comes before a slot is filled with the first `held` positions of a conversation.
    pub fn begin_filling(&mut self, slot: usize, scope: Scope, held: usize) {
        self.note(slot, held);
        self.slots[slot].scope.take_if(|old| *old != scope);
    }

    /// Comes after that, and zeroes whatever else the slot holds if it was another scope's.
    pub fn end_filling(&mut self, backend: &mut dyn Backend, slot: usize, scope: Scope, held: usize) -> Result<()> {
        let old = self.slots[slot];
        if old.scope.is_some() {
            return Ok(());
        }
        let zeros = vec![0; self.page_bytes.max(self.state_bytes)];
        for page in held.div_ceil(PAGE)..old.positions.div_ceil(PAGE) {
            backend.write_pages(slot, page, &zeros[..self.page_bytes])?;
        }
        if held == 0 && self.state_bytes > 0 {
            backend.restore(slot, &zeros[..self.state_bytes])?;
        }
        self.slots[slot] = Residue { scope: Some(scope), positions: held };
        Ok(())
    }
}
