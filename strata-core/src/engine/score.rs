//! Prefills given tokens and reports what the model thought of them.

use std::io::Write;
use std::ops::Range;
use std::sync::mpsc::SyncSender;

use crate::Result;
use crate::backend::{MAX_WINDOW, Row, Stage};
use crate::decode::{Logits, Output, log_probability};
use crate::error::error;
use crate::model::Model;
use crate::prefill::{Prefill, Share};

/// The last rows of the MTP head read the draft layer's own output, as they do when it makes several drafts.
const CHAINED_ROWS: usize = 3;

/// What [`Engine::score_with`](crate::Engine::score_with) computes. Logits are written as little-endian f32 rows,
/// on the engine's thread.
#[derive(Default)]
#[non_exhaustive]
pub struct ScoreOptions {
    /// The first position to score. The tokens before it are only prefilled, or found in the cache.
    pub first: usize,
    /// Takes the logits after each scored token.
    pub logits: Option<Box<dyn Write + Send>>,
    /// Takes the draft head's logits at each scored token but the last, given the token after it. The last three rows
    /// are chained: each reads the draft layer's previous output in place of the model's state.
    pub draft_logits: Option<Box<dyn Write + Send>>,
}

/// What the model thought of some tokens.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// After each scored token but the last, the log-probability of the token that follows.
    pub logprobs: Vec<f32>,
    /// At the same places, the likeliest token.
    pub top: Vec<u32>,
    /// The logits after the last token.
    pub last_logits: Vec<f32>,
}

impl Scores {
    /// The perplexity over `logprobs`; not a number if there are none.
    pub fn perplexity(&self) -> f64 {
        (-self.logprobs.iter().copied().map(f64::from).sum::<f64>() / self.logprobs.len() as f64).exp()
    }
}

pub struct Scoring {
    pub options: ScoreOptions,
    scores: Scores,
    reply: SyncSender<Result<Scores>>,
}

impl Scoring {
    pub fn new(options: ScoreOptions, reply: SyncSender<Result<Scores>>) -> Self {
        Self { options, scores: Scores::default(), reply }
    }

    /// Takes in the target model's last pass, which had no other prompt.
    pub fn follow(&mut self, model: &mut Model, prefill: &Prefill, share: &Share) -> Result<()> {
        let tokens = &prefill.conversation.tokens;
        let pass = share.positions.clone();
        let first = pass.start.max(self.options.first);
        for position in first..pass.end {
            let output = (position - first) % MAX_WINDOW;
            if output == 0 && position > first {
                model.more_logits(position - pass.start..pass.len().min(position - pass.start + MAX_WINDOW))?;
            }
            let mut logits = Output::new(model.backend(), output)?;
            match tokens.get(position + 1) {
                Some(&next) => {
                    self.scores.top.extend(logits.summary().best.first().map(|best| best.token));
                    self.scores.logprobs.push(log_probability(&mut logits, next)?);
                }
                None => self.scores.last_logits = logits.whole()?.to_vec(),
            }
            if let Some(sink) = &mut self.options.logits {
                write_row(sink, &mut logits)?;
            }
        }
        match &mut self.options.draft_logits {
            Some(sink) => write_drafts(sink, model, prefill, pass, self.options.first),
            None => prefill.remember(model, share),
        }
    }

    pub fn end(mut self, outcome: Result<()>) {
        let mut sinks = [self.options.logits.take(), self.options.draft_logits.take()].into_iter().flatten();
        let flushed = sinks.try_for_each(|mut sink| sink.flush().map_err(cannot_write));
        // The caller waits for this, unless its thread has died.
        self.reply.send(outcome.and(flushed).map(|()| self.scores)).ok();
    }
}

fn write_drafts(
    sink: &mut dyn Write,
    model: &mut Model,
    prefill: &Prefill,
    pass: Range<usize>,
    first: usize,
) -> Result<()> {
    let conversation = &prefill.conversation;
    let all = conversation.tokens.len() - 1;
    let unchained = all.saturating_sub(CHAINED_ROWS).max(1);
    let mut run = |stage, rows: &[(Row, u32)]| {
        model.draft(stage, rows, 0..rows.len())?;
        let mut scored = rows.iter().enumerate().filter(|(_, (row, _))| row.position >= first);
        scored.try_for_each(|(output, _)| write_row(sink, &mut Output::new(model.backend(), output)?))
    };
    let rows: Vec<_> = conversation.draft_rows(pass.start, 0).filter(|(row, _)| row.position < unchained).collect();
    rows.chunks(MAX_WINDOW).try_for_each(|rows| run(Stage::Draft, rows))?;
    if rows.last().is_some_and(|(row, _)| row.position + 1 == unchained) {
        let mut source = (rows.len() - 1) % MAX_WINDOW;
        for position in unchained..all {
            let row = Row { slot: conversation.slot, position, source: std::mem::take(&mut source), ..Row::default() };
            run(Stage::Chain, &[(row, conversation.tokens[position + 1])])?;
        }
    }
    Ok(())
}

fn write_row(sink: &mut dyn Write, logits: &mut Output) -> Result<()> {
    sink.write_all(bytemuck::cast_slice(logits.whole()?)).map_err(cannot_write)
}

fn cannot_write(cause: std::io::Error) -> crate::Error {
    error!(File, "cannot write the logits: {cause}")
}
