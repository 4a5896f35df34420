//! What a slot holds, and the earlier points that it can return to.

use std::rc::Rc;
use std::time::Instant;

use super::Scope;
use super::checkpoint::Checkpoint;
use crate::backend::Row;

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
    pub(super) checkpoints: Vec<Rc<Checkpoint>>,
    /// When its request left it.
    pub(super) idle_since: Option<Instant>,
    /// Whether its answer waits for memory, and will go on from its very end.
    pub(super) is_suspended: bool,
}

impl Conversation {
    /// Forgets everything, for when the slot's state cannot be trusted.
    pub fn clear(&mut self) {
        *self = Self { slot: self.slot, ..Self::default() };
    }

    /// The draft layer's inputs for the held positions from `start`, which was row `first_row` of the last target pass.
    pub fn draft_rows(&self, start: usize, first_row: usize) -> impl Iterator<Item = (Row, u32)> {
        let rows = (start..self.held).zip(first_row..);
        let rows = rows.map(|(position, source)| Row { slot: self.slot, position, source, ..Row::default() });
        rows.zip(self.tokens.iter().copied().skip(start + 1))
    }

    /// How many of its tokens the prompt begins with. Nothing else compares prompts, so this keeps scopes apart.
    pub(super) fn common_with(&self, scope: Scope, prompt: &[u32]) -> usize {
        let own = if scope == self.scope { &self.tokens[..] } else { &[] };
        own.iter().zip(prompt).take_while(|(own, new)| own == new).count()
    }

    /// The same for the tokens that it holds.
    pub(super) fn shared_with(&self, scope: Scope, prompt: &[u32]) -> usize {
        self.common_with(scope, prompt).min(self.held)
    }

    pub(super) fn last_checkpoint(&self) -> usize {
        self.checkpoints.last().map_or(0, |checkpoint| checkpoint.position)
    }

    /// Adds a checkpoint of the present state, and keeps at most `most`.
    pub(super) fn add_checkpoint(&mut self, checkpoint: Rc<Checkpoint>, most: usize) {
        self.checkpoints.iter().for_each(|earlier| earlier.is_superseded.set(true));
        self.checkpoints.push(checkpoint);
        if self.checkpoints.len() > most {
            self.thin_checkpoints();
        }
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
