//! One row of logits, read through its summary wherever that is enough.

use std::cmp::Ordering;

use crate::Result;
use crate::backend::{Backend, Candidate, Summary};
use crate::error::{ensure, error};

/// The logits after one token. Reading the whole row may cost a copy from the GPU.
pub trait Logits {
    fn summary(&self) -> Summary<'_>;
    fn whole(&mut self) -> Result<&[f32]>;
}

/// An output of the backend's last pass, known to be finite.
pub struct Output<'a> {
    backend: &'a mut dyn Backend,
    index: usize,
}

impl<'a> Output<'a> {
    pub fn new(backend: &'a mut dyn Backend, index: usize) -> Result<Self> {
        ensure!(
            backend.summary(index).log_sum_exp.is_finite(),
            Numeric,
            "the model produced a value that is not finite; its file may be damaged (dbg_nan = true finds the place)"
        );
        Ok(Self { backend, index })
    }
}

impl Logits for Output<'_> {
    fn summary(&self) -> Summary<'_> {
        self.backend.summary(self.index)
    }

    fn whole(&mut self) -> Result<&[f32]> {
        self.backend.logits(self.index)
    }
}

/// The order of a summary: the higher logit first, then the lower token.
pub fn rank(a: &Candidate, b: &Candidate) -> Ordering {
    b.logit.partial_cmp(&a.logit).unwrap_or(Ordering::Equal).then(a.token.cmp(&b.token))
}

/// Moves the `count` best candidates to the front, in order, and returns them.
pub fn rank_best(candidates: &mut [Candidate], count: usize) -> &[Candidate] {
    let count = count.min(candidates.len());
    if count < candidates.len() {
        candidates.select_nth_unstable_by(count, rank);
    }
    candidates[..count].sort_unstable_by(rank);
    &candidates[..count]
}

pub fn candidates(row: &[f32]) -> impl Iterator<Item = Candidate> {
    (0..).zip(row).map(|(token, &logit)| Candidate { token, logit })
}

/// The model's own log-probability of a token, before any sampling option.
pub fn log_probability(logits: &mut dyn Logits, token: u32) -> Result<f32> {
    let Summary { best, log_sum_exp } = logits.summary();
    let logit = match best.iter().find(|candidate| candidate.token == token) {
        Some(candidate) => candidate.logit,
        None => *logits.whole()?.get(token as usize).ok_or_else(|| error!(Internal, "token {token} has no logit"))?,
    };
    Ok((logit - log_sum_exp).min(0.0))
}

/// The `count` likeliest tokens with their log-probabilities.
pub fn likeliest(logits: &mut dyn Logits, count: usize) -> Result<Vec<(u32, f32)>> {
    let Summary { best, log_sum_exp } = logits.summary();
    let list = |best: &[Candidate]| best.iter().map(|one| (one.token, (one.logit - log_sum_exp).min(0.0))).collect();
    Ok(match best.get(..count) {
        Some(best) => list(best),
        None => list(rank_best(&mut candidates(logits.whole()?).collect::<Vec<_>>(), count)),
    })
}
