//! Decoding in verify windows.
//!
//! A window holds each conversation's last token and some drafts after it. A draft is kept while it equals the token
//! that the model itself picks at that place, so drafts change the speed and never the text.

mod cost;
mod drafter;
mod logits;
mod sampler;
mod suffix;
#[cfg(test)]
mod tests;

pub use logits::{Logits, Output, likeliest, log_probability};
pub use sampler::{Sampler, Sampling};

use std::ops::Range;
use std::time::{Duration, Instant};

use self::cost::CostModel;
use self::drafter::{Drafter, Drafts};
use crate::Result;
use crate::backend::{Backend, MAX_WINDOW, WIDEST_WINDOW};
use crate::config::Settings;
use crate::model::{Model, Run};
use crate::prefill::Conversation;

/// A wide window's rows are a multiple of this. Each size has a graph of its own, and matmuls take rows in such batches.
const WIDE_STEP: usize = 8;

/// The most rows in an engine's windows. Their memory is fixed, so only one for many conversations has wide ones.
pub fn window_rows(settings: &Settings) -> usize {
    (settings.parallel * settings.spec.min(WIDEST_WINDOW / MAX_WINDOW)).max(MAX_WINDOW)
}

/// Shortens the longest runs of a wide window until its rows are whole steps.
fn trim_to_step(runs: &mut [usize]) {
    let rows: usize = runs.iter().sum();
    for _ in 0..if rows > MAX_WINDOW { rows % WIDE_STEP } else { 0 } {
        runs.iter_mut().max().into_iter().for_each(|longest| *longest -= 1);
    }
}

/// What turns a conversation's logits into its answer.
pub trait Writer {
    /// Picks the token for `position` and adds it to the answer.
    fn write(&mut self, logits: &mut dyn Logits, position: usize) -> Result<u32>;
    /// What picks the tokens, and so also draws the drafts.
    fn sampler(&mut self) -> &mut Sampler;
    /// The most tokens that may still be written; 0 once the answer has ended.
    fn remaining(&self) -> usize;
    /// Passes on what was written. It is called once for each window.
    fn flush(&mut self);
}

/// What one answer's windows did, and the time that they took, also where they were shared.
#[derive(Debug, Clone, Copy, Default)]
pub struct Tally {
    pub windows: usize,
    pub drafts_offered: usize,
    pub drafts_accepted: usize,
    pub verifying: Duration,
    pub sampling: Duration,
    pub drafting: Duration,
}

/// A conversation that is being answered. Between windows, its slot holds every token but the last.
pub struct Sequence<W> {
    pub conversation: Conversation,
    pub writer: W,
    pub tally: Tally,
    /// An error of this answer alone. The others in its window go on.
    pub outcome: Result<()>,
    drafts: Drafts,
    /// The rows of the last target pass that became part of the conversation.
    kept: Range<usize>,
}

impl<W: Writer> Sequence<W> {
    pub fn new(conversation: Conversation, writer: W) -> Self {
        Self { conversation, writer, tally: Tally::default(), outcome: Ok(()), drafts: Drafts::default(), kept: 0..0 }
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_err() || self.writer.remaining() == 0
    }

    /// Writes the first token from the first output. The prompt ended with these `rows` of the last target pass.
    pub fn write_first(&mut self, backend: &mut dyn Backend, rows: Range<usize>) {
        if self.write(backend, 0).is_some() {
            self.writer.flush();
            self.kept = rows;
        }
    }

    fn write(&mut self, backend: &mut dyn Backend, output: usize) -> Option<u32> {
        let position = self.conversation.tokens.len();
        let token = Output::new(backend, output).and_then(|mut logits| self.writer.write(&mut logits, position));
        let token = token.map_err(|error| self.outcome = Err(error)).ok()?;
        self.conversation.tokens.push(token);
        Some(token)
    }

    /// Writes tokens from this sequence's rows of a window for as long as the drafts were right.
    fn verify(&mut self, backend: &mut dyn Backend, rows: Range<usize>, cost: &mut CostModel) {
        self.conversation.tokens.truncate(self.conversation.held + 1);
        self.kept = rows.start..rows.start;
        for (index, row) in rows.clone().enumerate() {
            let Some(token) = self.write(backend, row) else { break };
            self.kept.end += 1;
            if !self.drafts.check(index, token, cost) || self.has_ended() {
                break;
            }
        }
        self.conversation.held += self.kept.len();
        self.tally.windows += 1;
        self.tally.drafts_offered += rows.len() - 1;
        self.tally.drafts_accepted += self.kept.len().saturating_sub(1);
    }
}

/// Runs an engine's windows.
pub struct Decoder {
    largest_window: usize,
    window_rows: usize,
    one_token_commit: bool,
    drafter: Drafter,
    cost: CostModel,
}

impl Decoder {
    pub fn new(settings: &Settings) -> Self {
        Self {
            largest_window: settings.spec,
            window_rows: window_rows(settings),
            one_token_commit: settings.one_token_commit,
            drafter: Drafter::new(settings.spec_min_p),
            cost: CostModel::default(),
        }
    }

    /// Makes the first drafts, after [`Sequence::write_first`] and before the next target pass.
    pub fn begin<W: Writer>(&mut self, model: &mut Model, sequence: &mut Sequence<W>) -> Result<()> {
        if !sequence.kept.is_empty() {
            self.drafter.draft(model, std::slice::from_mut(sequence), self.largest_window - 1, &self.cost)?;
        }
        Ok(())
    }

    /// Takes every sequence at least one token further in one pass over the weights. None of them may have ended.
    pub fn window<W: Writer>(&mut self, model: &mut Model, sequences: &mut [Sequence<W>]) -> Result<()> {
        let began = Instant::now();
        self.cost.set_conversations(sequences.len());
        let most_drafts = self.largest_window.min(self.window_rows / sequences.len()) - 1;
        let lengths = &mut [0; MAX_WINDOW][..sequences.len()];
        for (rows, Sequence { drafts, .. }) in lengths.iter_mut().zip(&*sequences) {
            *rows = 1 + drafts.worth_verifying(&self.cost).take(most_drafts).count();
        }
        trim_to_step(lengths);
        let is_tentative = |rows: usize| rows > 1 || !self.one_token_commit;
        let mut runs = [Run { slot: 0, tokens: &[], start: 0, tentative: false }; MAX_WINDOW];
        for ((run, &rows), Sequence { conversation, drafts, .. }) in runs.iter_mut().zip(&*lengths).zip(&mut *sequences)
        {
            conversation.tokens.extend(drafts.worth_verifying(&self.cost).take(rows - 1));
            let Conversation { slot, held: start, .. } = *conversation;
            *run = Run { slot, tokens: &conversation.tokens, start, tentative: is_tentative(rows) };
        }
        let all_rows = lengths.iter().sum();
        model.forward(&runs[..lengths.len()], 0..all_rows)?;
        let verified = Instant::now();

        let (mut first, mut tokens) = (0, 0);
        for sequence in sequences.iter_mut() {
            let rows = sequence.conversation.tokens.len() - sequence.conversation.held;
            sequence.verify(model.backend(), first..first + rows, &mut self.cost);
            if is_tentative(rows) {
                model.backend().commit(sequence.conversation.slot, sequence.kept.len());
            }
            sequence.writer.flush();
            first += rows;
            tokens += sequence.kept.len();
        }
        let sampled = Instant::now();

        let steps = self.drafter.draft(model, sequences, most_drafts, &self.cost)?;
        let drafting = sampled.elapsed();
        self.cost.observe_round(all_rows, tokens, sampled - began, drafting, steps);
        for Sequence { tally, .. } in sequences {
            tally.verifying += verified - began;
            tally.sampling += sampled - verified;
            tally.drafting += drafting;
        }
        Ok(())
    }
}
