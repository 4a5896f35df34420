//! Reading prompts: in which passes, and from how much of what earlier requests left behind.

mod cache;
mod chunking;
mod conversation;
mod parked;
mod residue;
mod scope;
mod transfer;

pub use cache::Cache;
pub use chunking::Chunking;
pub use conversation::Conversation;
pub use scope::Scope;
pub use transfer::{Export, Prefix};

use std::ops::Range;
use std::sync::atomic::AtomicBool;

use self::chunking::Kernels;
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
    most_checkpoints: usize,
}

impl Prefill {
    pub fn is_done(&self) -> bool {
        self.conversation.held == self.conversation.tokens.len()
    }

    /// Takes the next tokens through the target model and returns their positions. Those from `first_output` on get logits,
    /// up to a window of them. [`Prefill::remember`], or a drafter, must follow before any other pass.
    pub fn pass(
        &mut self,
        model: &mut Model,
        chunking: Chunking,
        first_output: usize,
        cancelled: Option<&AtomicBool>,
    ) -> Result<Range<usize>> {
        let conversation = &mut self.conversation;
        let start = conversation.held;
        if self.marks.pop_if(|&mut mark| mark == start).is_some() {
            conversation.take_checkpoint(model.backend(), self.most_checkpoints)?;
        }
        let stop = self.marks.last().copied().unwrap_or(conversation.tokens.len());
        // Where passes are cut follows from the VRAM and from other requests, so that must not choose the kernels.
        let kernels = chunking.kernels(if self.cached == 0 { conversation.tokens.len() } else { stop - start });
        let rows = chunking.rows(kernels, stop - start);
        let first = first_output.saturating_sub(start).min(rows);
        let slot = conversation.slot;
        let tentative = chunking.is_tentative(kernels, rows);
        let next_end = conversation.tokens.len().min(start + rows + chunking.most_rows());
        model.expect_later(&conversation.tokens[..next_end], start + rows);
        let run = Run { slot, tokens: &conversation.tokens[..start + rows], start, tentative };
        let outputs = first..rows.min(first + MAX_WINDOW);
        match kernels {
            Kernels::Windows => model.forward(&[run], outputs),
            Kernels::Chunks { is_short_prompt } => model.prefill(run, is_short_prompt, outputs, cancelled),
        }?;
        if tentative {
            model.backend().commit(slot, rows);
        }
        conversation.held += rows;
        if conversation.aligned == start {
            conversation.aligned = chunking.cut_before(conversation.held);
        }
        Ok(start..start + rows)
    }

    /// Computes the draft layer's KV for the pass that began at `start`.
    pub fn remember(&self, model: &mut Model, start: usize) -> Result<()> {
        let rows: Vec<_> = self.conversation.draft_rows(start, 0).collect();
        if model.has_draft() && !rows.is_empty() { model.draft(Stage::Draft, &rows, 0..0) } else { Ok(()) }
    }
}
