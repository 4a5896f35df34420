//! Reading prompts: in which passes, and from how much of what earlier requests left behind.

mod batch;
mod cache;
mod checkpoint;
mod chunking;
mod conversation;
mod pace;
mod parked;
mod scope;
#[cfg(test)]
mod tests;

pub use batch::{Batch, Share, SharedChunk};
pub use cache::{Archive, Cache, Export, Prefix, Prompt, Suspension};
pub use chunking::Chunking;
pub use conversation::Conversation;
pub use scope::Scope;

use std::ops::Range;
use std::time::Duration;

use self::chunking::Kernels;
use self::pace::Pace;
use crate::Result;
use crate::backend::Stage;
use crate::model::Model;

/// A conversation whose prompt is being read.
pub struct Prefill {
    pub conversation: Conversation,
    /// Tokens that the slot already held.
    pub cached: usize,
    /// Where checkpoints are due, the last first.
    marks: Vec<usize>,
    /// How many of the last tokens are those of a suspended answer. Windows read them, as windows wrote them.
    answered: usize,
    /// The layers that a paused chunk has been through.
    layers_done: usize,
    pace: Pace,
}

impl Prefill {
    fn new(conversation: Conversation, marks: Vec<usize>) -> Self {
        Self { cached: conversation.held, conversation, marks, answered: 0, layers_done: 0, pace: Pace::default() }
    }

    pub fn is_done(&self) -> bool {
        self.conversation.held == self.conversation.tokens.len()
    }

    /// Whether a chunk is part of the way through the layers. Until it goes on, only windows of other slots may run.
    pub fn is_paused(&self) -> bool {
        self.layers_done > 0
    }

    /// The least that the next [`Batch::pass`] that it leads is expected to take.
    pub fn least_time(&self) -> Duration {
        self.pace.layer_time
    }

    fn prompt_tokens(&self) -> usize {
        self.conversation.tokens.len() - self.answered
    }

    /// The kernels and the positions of the next pass.
    fn next_pass(&self, chunking: Chunking) -> (Kernels, Range<usize>) {
        let (start, prompt) = (self.conversation.held, self.prompt_tokens());
        // Where passes are cut follows from the VRAM and from other requests, so that must not choose the kernels.
        let (kernels, stop) = if start < prompt {
            let stop = self.marks.iter().copied().rfind(|&mark| mark > start).unwrap_or(prompt);
            (chunking.kernels(if self.cached == 0 { prompt } else { stop - start }), stop)
        } else {
            (Kernels::Windows, self.conversation.tokens.len())
        };
        (kernels, start..start + chunking.rows(kernels, stop - start))
    }

    pub fn ends_in_next_pass(&self, chunking: Chunking) -> bool {
        self.next_pass(chunking).1.end == self.conversation.tokens.len()
    }

    /// Notes that the slot now holds the positions before `end`.
    fn advance(&mut self, chunking: Chunking, end: usize) {
        let start = std::mem::replace(&mut self.conversation.held, end);
        if self.conversation.aligned == start && start < self.prompt_tokens() {
            self.conversation.aligned = chunking.cut_before(end);
        }
    }

    /// Computes the draft layer's KV for its share of the last pass.
    pub fn remember(&self, model: &mut Model, share: &Share) -> Result<()> {
        let rows: Vec<_> = self.conversation.draft_rows(share.positions.start, share.rows.start).collect();
        if model.has_draft() && !rows.is_empty() { model.draft(Stage::Draft, &rows, 0..0) } else { Ok(()) }
    }
}
