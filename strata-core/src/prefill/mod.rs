//! Reading prompts: in which passes, and from how much of what earlier requests left behind.

mod cache;
mod checkpoint;
mod chunking;
mod conversation;
mod pace;
mod parked;
mod scope;
#[cfg(test)]
mod tests;

pub use cache::{Archive, Cache, Export, Prefix, Prompt, Suspension};
pub use chunking::Chunking;
pub use conversation::Conversation;
pub use scope::Scope;

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use self::chunking::Kernels;
use self::pace::Pace;
use crate::Result;
use crate::backend::{MAX_WINDOW, Stage};
use crate::model::{Model, Run};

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

    /// The least that the next call of [`Prefill::pass`] is expected to take.
    pub fn least_time(&self) -> Duration {
        self.pace.layer_time
    }

    fn prompt_tokens(&self) -> usize {
        self.conversation.tokens.len() - self.answered
    }

    /// Takes the next tokens through the target model and returns their positions. Those from `first_output` on get logits,
    /// up to a window of them. [`Prefill::remember`], or a drafter, must follow before any other pass.
    ///
    /// If others wait, a chunk may take only the layers that fit in the `time` that they allow, and return nothing.
    pub fn pass(
        &mut self,
        model: &mut Model,
        chunking: Chunking,
        first_output: usize,
        cancelled: Option<&AtomicBool>,
        time: Option<Duration>,
    ) -> Result<Option<Range<usize>>> {
        let prompt = self.prompt_tokens();
        let conversation = &mut self.conversation;
        let start = conversation.held;
        // Where passes are cut follows from the VRAM and from other requests, so that must not choose the kernels.
        let (kernels, stop) = if start < prompt {
            let stop = self.marks.last().copied().unwrap_or(prompt);
            (chunking.kernels(if self.cached == 0 { prompt } else { stop - start }), stop)
        } else {
            (Kernels::Windows, conversation.tokens.len())
        };
        let rows = chunking.rows(kernels, stop - start);
        let first = first_output.saturating_sub(start).min(rows);
        let slot = conversation.slot;
        let tentative = chunking.is_tentative(kernels, rows);
        if self.layers_done == 0 {
            let next_end = conversation.tokens.len().min(start + rows + chunking.most_rows());
            model.expect_later(&conversation.tokens[..next_end], start + rows);
        }
        let run = Run { slot, tokens: &conversation.tokens[..start + rows], start, tentative };
        let outputs = first..rows.min(first + MAX_WINDOW);
        if let Kernels::Chunks { is_short_prompt } = kernels {
            let left = model.layers() - self.layers_done;
            let count = time.map_or(left, |time| self.pace.layers_within(time).min(left));
            let began = Instant::now();
            model.prefill(run, self.layers_done..self.layers_done + count, is_short_prompt, outputs, cancelled)?;
            self.pace.measure(count, began.elapsed());
            self.layers_done = (self.layers_done + count) % model.layers();
            if count < left {
                return Ok(None);
            }
        } else {
            model.forward(&[run], outputs)?;
        }
        if tentative {
            model.backend().commit(slot, rows);
        }
        conversation.held += rows;
        if conversation.aligned == start && start < prompt {
            conversation.aligned = chunking.cut_before(conversation.held);
        }
        Ok(Some(start..start + rows))
    }

    /// Computes the draft layer's KV for the pass that began at `start`.
    pub fn remember(&self, model: &mut Model, start: usize) -> Result<()> {
        let rows: Vec<_> = self.conversation.draft_rows(start, 0).collect();
        if model.has_draft() && !rows.is_empty() { model.draft(Stage::Draft, &rows, 0..0) } else { Ok(()) }
    }
}
