//! Makes the drafts for the next window, with the model's draft head and by suffix matching.

use super::cost::{CostModel, Draft};
use super::suffix::SuffixIndex;
use super::{Sequence, Writer};
use crate::Result;
use crate::backend::{Row, Stage};
use crate::model::Model;

/// Rows whose outputs cost more than a further pass.
const MANY_ROWS: usize = 12;

/// One sequence's guesses at its next tokens.
#[derive(Default)]
pub struct Drafts {
    chain: Vec<Draft>,
    /// The most that `chain` may grow to.
    limit: usize,
    /// While the draft head can extend the chain: this sequence's last row in the head's last pass.
    head_row: Option<usize>,
    /// The first draft of the drafter that was not followed. It is still judged, so that it can win later.
    passed_over: Option<Draft>,
    suffixes: SuffixIndex,
}

impl Drafts {
    pub fn worth_verifying(&self, cost: &CostModel) -> impl Iterator<Item = u32> {
        self.chain[..cost.worth_verifying(&self.chain)].iter().map(|draft| draft.token)
    }

    /// Whether draft `index` guessed `token`, given that those before it were right.
    pub fn check(&mut self, index: usize, token: u32, cost: &mut CostModel) -> bool {
        let draft = self.chain.get(index).copied();
        draft.into_iter().chain(self.passed_over.take()).for_each(|draft| cost.observe_draft(draft, token));
        draft.is_some_and(|draft| draft.token == token)
    }

    /// Follows an earlier match in the conversation instead of the draft head, if that promises more.
    fn weigh_suffix(&mut self, tokens: &[u32], cost: &CostModel) {
        let copies = self.suffixes.continuation(tokens).take(self.limit);
        let mut copies = copies.map(|(token, matched)| Draft::from_suffix(token, matched)).peekable();
        let Some(&copy) = copies.peek() else { return };
        let rival = self.chain.first().copied();
        let to_beat = match rival {
            Some(draft) if draft.token == copy.token => cost.head_chance(),
            Some(draft) => cost.chance(draft),
            None => 0.0,
        };
        if cost.chance(copy) > to_beat {
            (self.passed_over, self.head_row) = (rival, None);
            self.chain.clear();
            self.chain.extend(copies);
        } else {
            self.passed_over = Some(copy);
        }
    }
}

pub struct Drafter {
    min_probability: f32,
    rows: Vec<(Row, u32)>,
}

impl Drafter {
    pub fn new(min_probability: f32) -> Self {
        Self { min_probability, rows: Vec::new() }
    }

    /// Gives each sequence up to `most` drafts, right after a target pass. Returns the draft head's steps.
    pub fn draft<W: Writer>(
        &mut self,
        model: &mut Model,
        sequences: &mut [Sequence<W>],
        most: usize,
        cost: &CostModel,
    ) -> Result<usize> {
        for sequence in sequences.iter_mut() {
            sequence.drafts.chain.clear();
            sequence.drafts.limit = if sequence.has_ended() { 0 } else { most.min(sequence.writer.remaining() - 1) };
        }
        if model.has_draft() {
            self.catch_up(model, sequences)?;
        }
        for Sequence { drafts, conversation, .. } in sequences.iter_mut().filter(|sequence| sequence.drafts.limit > 0) {
            drafts.weigh_suffix(&conversation.tokens, cost);
        }
        let mut steps = usize::from(model.has_draft());
        while self.extend(model, sequences, cost)? {
            steps += 1;
        }
        Ok(steps)
    }

    /// Computes the draft layer's KV of the rows just kept. The last of each sequence gives its first draft.
    fn catch_up<W: Writer>(&mut self, model: &mut Model, sequences: &mut [Sequence<W>]) -> Result<()> {
        // A pass with outputs runs the whole layer and the head for each row. So where many rows give no draft, as
        // those of a prompt or of many answers, they first take a pass that only stores their KV.
        let kept: usize = sequences.iter().map(|sequence| sequence.kept.len()).sum();
        let is_split = kept >= sequences.len() + MANY_ROWS;
        self.rows.clear();
        for Sequence { conversation, kept, .. } in sequences.iter().filter(|_| is_split) {
            let rows = conversation.draft_rows(conversation.held - kept.len(), kept.start);
            self.rows.extend(rows.take(kept.len().saturating_sub(1)));
        }
        if !self.rows.is_empty() {
            model.draft(Stage::Draft, &self.rows, 0..0)?;
        }
        self.rows.clear();
        for Sequence { conversation, kept, drafts, .. } in sequences.iter_mut() {
            let rows = conversation.draft_rows(conversation.held - kept.len(), kept.start);
            self.rows.extend(rows.skip(if is_split { kept.len().saturating_sub(1) } else { 0 }));
            drafts.head_row = (drafts.limit > 0).then(|| self.rows.len() - 1);
        }
        if self.rows.is_empty() { Ok(()) } else { self.step(model, Stage::Draft, sequences) }
    }

    /// Adds a draft to each chain that the head can extend, if that is worth a step.
    fn extend<W: Writer>(
        &mut self,
        model: &mut Model,
        sequences: &mut [Sequence<W>],
        cost: &CostModel,
    ) -> Result<bool> {
        self.rows.clear();
        let mut expected = 0.0;
        for Sequence { conversation, drafts, .. } in sequences.iter_mut() {
            let (Some(source), Some(last)) = (drafts.head_row.take(), drafts.chain.last()) else { continue };
            let tokens = cost.of_extending(&drafts.chain);
            if drafts.chain.len() < drafts.limit && tokens > 0.0 {
                let position = conversation.held + drafts.chain.len() - 1;
                drafts.head_row = Some(self.rows.len());
                self.rows.push((Row { slot: conversation.slot, position, source, ..Row::default() }, last.token));
                expected += tokens;
            }
        }
        let pays = expected > cost.step_price();
        if pays {
            self.step(model, Stage::Chain, sequences)?;
        }
        Ok(pays)
    }

    /// Runs the draft head over `rows` and appends its guess to the chain of each sequence with a `head_row`.
    fn step<W: Writer>(&self, model: &mut Model, stage: Stage, sequences: &mut [Sequence<W>]) -> Result<()> {
        let mut wanted = sequences.iter().filter_map(|sequence| sequence.drafts.head_row);
        // Several outputs are taken as all, which keeps the kinds of pass, and so the graphs, few.
        let outputs = match (wanted.next(), wanted.next()) {
            (None, _) => 0..0,
            (Some(row), None) if row + 1 == self.rows.len() => row..row + 1,
            _ => 0..self.rows.len(),
        };
        for Sequence { conversation, drafts, .. } in
            sequences.iter().filter(|sequence| sequence.drafts.head_row.is_some())
        {
            model.expect(conversation.tokens.iter().copied().chain(drafts.chain.iter().map(|draft| draft.token)).rev());
        }
        model.draft(stage, &self.rows, outputs.clone())?;
        for Sequence { conversation, writer, drafts, .. } in sequences {
            let Some(row) = drafts.head_row else { continue };
            let summary = model.backend().summary(row - outputs.start);
            let position = conversation.tokens.len() + drafts.chain.len();
            match writer.sampler().guess(summary, position, drafts.chain.iter().map(|draft| draft.token)) {
                Some((token, probability)) if probability >= self.min_probability => {
                    drafts.chain.push(Draft::from_head(token, probability));
                }
                _ => drafts.head_row = None,
            }
        }
        Ok(())
    }
}
