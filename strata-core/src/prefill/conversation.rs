//! What a slot holds, and the earlier points that it can return to.

use std::sync::Arc;

use super::Scope;
use crate::Result;
use crate::backend::{Backend, Row};

/// The recurrent state after `position` tokens. Branches of a conversation share it.
#[derive(Clone)]
pub(super) struct Checkpoint {
    pub position: usize,
    pub state: Arc<Vec<u8>>,
}

#[derive(Clone, Default)]
pub struct Conversation {
    pub slot: usize,
    pub tokens: Vec<u32>,
    /// How many of the tokens the slot's state covers.
    pub held: usize,
    /// To a prompt of any other scope, the conversation has no token in common with it.
    pub scope: Scope,
    /// How many were read as a prompt from the start, as `reproducible` would read them again.
    pub(super) aligned: usize,
    /// A prompt that shares this many tokens carries the conversation on. Any other is a branch or a stranger.
    pub(super) anchor: usize,
    /// Whether it is likely to be continued, and so worth the time that checkpoints and parking take.
    pub(super) promising: bool,
    /// In rising order of position.
    pub(super) checkpoints: Vec<Checkpoint>,
    /// The tokens that it had when it was cleared.
    pub(super) forgotten: usize,
}

impl Conversation {
    /// Forgets everything, for when the slot's state cannot be trusted.
    pub fn clear(&mut self) {
        *self = Self { slot: self.slot, forgotten: self.tokens.len().max(self.forgotten), ..Self::default() };
    }

    /// The draft layer's inputs for the held positions from `start`, which was row `first_row` of the last target pass.
    pub fn draft_rows(&self, start: usize, first_row: usize) -> impl Iterator<Item = (Row, u32)> {
        let rows = (start..self.held).zip(first_row..);
        let rows = rows.map(|(position, source)| Row { slot: self.slot, position, tentative: false, source });
        rows.zip(self.tokens.iter().copied().skip(start + 1))
    }

    /// How many of the held tokens the prompt begins with. Nothing else compares prompts, so this keeps scopes apart.
    pub(super) fn shared_with(&self, scope: Scope, prompt: &[u32]) -> usize {
        let held = if scope == self.scope { &self.tokens[..self.held] } else { &[] };
        held.iter().zip(prompt).take_while(|(held, new)| held == new).count()
    }

    pub(super) fn last_checkpoint(&self) -> usize {
        self.checkpoints.last().map_or(0, |checkpoint| checkpoint.position)
    }

    /// Saves the present state, and keeps at most `most` checkpoints.
    pub(super) fn take_checkpoint(&mut self, backend: &mut dyn Backend, most: usize) -> Result<()> {
        self.checkpoints.push(Checkpoint { position: self.held, state: Arc::new(backend.checkpoint(self.slot)?) });
        if self.checkpoints.len() > most {
            self.thin_checkpoints();
        }
        Ok(())
    }

    /// Drops the checkpoint that leaves the smallest gap for its age, so that they lie closest near the end.
    pub(super) fn thin_checkpoints(&mut self) {
        let position = |index: usize| self.checkpoints[index].position as f64;
        let relative_gap = |index: usize| {
            let before = index.checked_sub(1).map_or(0.0, position);
            (position(index + 1) - before) / (self.held as f64 - before)
        };
        let spare = (0..self.checkpoints.len() - 1).min_by(|&a, &b| relative_gap(a).total_cmp(&relative_gap(b)));
        self.checkpoints.remove(spare.unwrap_or(0));
    }
}
