//! Picks a token from a row of logits.
//!
//! The order is bias and penalties, temperature, top-k, top-p, min-p. A pick walks down the ranking, so a prefix of the
//! ranking either gives the very pick of the whole row or shows that it is too short. The random number is a function
//! of the seed and the position alone, so drafts cannot change the text.
//!
//! If that pick is among the best few, they decide it again by Gumbel-max, with noise that is a function of the token
//! too. This keeps the distribution. A draft that is drawn with the same noise is then right far more often than the
//! draft head's best token would be, since a small error in the logits seldom changes the winner.

use std::collections::{HashMap, VecDeque};

use super::logits::{Logits, candidates, rank, rank_best};
use crate::Result;
use crate::backend::{Candidate, Summary};
use crate::error::{ensure, error};

/// Covers the rounding of a summary's `log_sum_exp`, as a share of the total.
const SLACK: f64 = 2e-4;
/// The best tokens that are picked among by Gumbel-max. A summary must hold this many, even after penalties.
const CONTENDERS: usize = 16;

/// The random numbers of one pick.
#[derive(Clone, Copy)]
struct Draw {
    seed: u64,
    counter: u64,
}

impl Draw {
    fn uniform(self) -> f64 {
        uniform(self.seed, self.counter)
    }

    /// The exponential of a token's Gumbel noise.
    fn boost(self, token: u32) -> f64 {
        -1.0 / uniform(self.uniform().to_bits(), token.into()).ln()
    }
}

/// How a request's tokens are picked.
#[derive(Debug, Clone)]
pub struct Sampling {
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: usize,
    pub top_p: f32,
    pub min_p: f32,
    /// Divides the logits of tokens in the prompt or the answer.
    pub repetition_penalty: f32,
    /// Subtracted for tokens in the answer: once, and for each use.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// With this, all three penalties count the last so many tokens of the prompt and the answer, as in llama.cpp.
    pub penalty_window: Option<usize>,
    pub bias: Vec<(u32, f32)>,
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            penalty_window: None,
            bias: Vec::new(),
            seed: 0,
        }
    }
}

impl Sampling {
    fn penalises(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// Whether a token outside a summary could climb into it.
    fn can_raise(&self) -> bool {
        self.repetition_penalty < 1.0
            || self.presence_penalty < 0.0
            || self.frequency_penalty < 0.0
            || self.bias.iter().any(|&(_, bias)| bias > 0.0)
    }

    /// Whether a pick depends on the weight of the whole row.
    fn needs_total(&self) -> bool {
        self.temperature > 0.0 && self.top_k == 0 && (self.top_p < 1.0 || self.min_p == 0.0)
    }

    fn weight(&self, logit: f32, best: f32) -> f64 {
        ((f64::from(logit) - f64::from(best)) / f64::from(self.temperature)).exp()
    }

    /// A bound on the weight of the tokens outside a summary. Cooling shrinks each at least as much as the last inside.
    fn most_outside(&self, summary: Summary, best: f32) -> Option<f64> {
        let last = summary.best.last().filter(|_| self.temperature <= 1.0)?.logit;
        let relative = |logit: f32| (f64::from(logit) - f64::from(last)).exp();
        let inside: f64 = summary.best.iter().map(|candidate| relative(candidate.logit)).sum();
        let outside = relative(summary.log_sum_exp) * (1.0 + SLACK) - inside;
        Some(self.weight(last, best) * outside.max(0.0)).filter(|bound| bound.is_finite())
    }

    /// Picks from the head of the ranking, or returns `None` if the pick may lie further down. `complete` says that
    /// there is nothing further down; `total` is the weight of all that top-k keeps, if known.
    fn choose(&self, ranked: &[Candidate], complete: bool, mut total: Option<f64>, draw: Draw) -> Option<u32> {
        let best = ranked.first()?;
        if self.temperature == 0.0 {
            return Some(best.token);
        }
        let weight = |candidate: &Candidate| self.weight(candidate.logit, best.logit);
        let reach = |kept: &[Candidate], target: f64| {
            let mut sum = 0.0;
            kept.iter().position(|candidate| {
                sum += weight(candidate);
                sum >= target
            })
        };
        let mut kept = ranked;
        let mut closed = complete;
        if self.top_k > 0 && (complete || ranked.len() >= self.top_k) {
            kept = &ranked[..self.top_k.min(ranked.len())];
            (closed, total) = (true, Some(kept.iter().map(weight).sum()));
        }
        if self.top_p < 1.0
            && let Some(last) = reach(kept, f64::from(self.top_p) * total?)
        {
            (kept, closed) = (&kept[..=last], true);
        }
        if let Some(end) = kept.iter().position(|candidate| weight(candidate) < f64::from(self.min_p)) {
            (kept, closed) = (&kept[..end], true);
        }
        if self.top_p < 1.0 || self.min_p > 0.0 {
            total = closed.then(|| kept.iter().map(weight).sum());
        }
        let index = reach(kept, draw.uniform() * total?).or(closed.then_some(kept.len() - 1))?;
        if index >= CONTENDERS {
            return Some(kept[index].token);
        }
        let contenders = kept.get(..CONTENDERS).or(closed.then_some(kept))?.iter();
        let scores = contenders.map(|candidate| (candidate.token, weight(candidate) * draw.boost(candidate.token)));
        scores.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(token, _)| token)
    }
}

/// What is known of a token whose logit a request changes.
#[derive(Default, Clone, Copy)]
struct Adjustment {
    bias: f32,
    seen: bool,
    uses: u32,
}

/// One request's sampler.
pub struct Sampler {
    options: Sampling,
    can_raise: bool,
    adjustments: HashMap<u32, Adjustment>,
    /// The tokens within the penalties' window, if there is one.
    recent: VecDeque<u32>,
    ranked: Vec<Candidate>,
}

impl Sampler {
    pub fn new(options: Sampling, prompt: &[u32]) -> Self {
        let mut adjustments = HashMap::<u32, Adjustment>::new();
        options.bias.iter().for_each(|&(token, bias)| adjustments.entry(token).or_default().bias += bias);
        let window = options.penalty_window;
        if options.repetition_penalty != 1.0 && window.is_none() {
            prompt.iter().for_each(|&token| adjustments.entry(token).or_default().seen = true);
        }
        let can_raise = options.can_raise();
        let mut sampler = Self { can_raise, options, adjustments, recent: VecDeque::new(), ranked: Vec::new() };
        prompt[prompt.len().saturating_sub(window.unwrap_or(0))..].iter().for_each(|&token| sampler.accept(token));
        sampler
    }

    /// Notes a token of the answer, for the penalties.
    pub fn accept(&mut self, token: u32) {
        if self.options.penalises() {
            let adjustment = self.adjustments.entry(token).or_default();
            adjustment.seen = true;
            adjustment.uses += 1;
            self.recent.extend(self.options.penalty_window.map(|_| token));
        }
        if self.options.penalty_window.is_some_and(|window| self.recent.len() > window)
            && let Some(adjustment) = self.recent.pop_front().and_then(|oldest| self.adjustments.get_mut(&oldest))
        {
            adjustment.uses -= 1;
            adjustment.seen = adjustment.uses > 0;
        }
    }

    /// The token for `position`.
    pub fn pick(&mut self, logits: &mut dyn Logits, position: usize) -> Result<u32> {
        let draw = self.draw(position, 0);
        let summary = logits.summary();
        // Untouched logits have their total in the summary. Both ways must use the same one.
        let untouched = self.adjustments.is_empty() && self.options.temperature == 1.0 && self.options.top_k == 0;
        let total = summary.best.first().filter(|_| untouched);
        let total = total.map(|best| self.options.weight(summary.log_sum_exp, best.logit));
        match self.pick_from_summary(summary, total, draw) {
            Some(token) => Ok(token),
            None => self.pick_from_row(logits.whole()?, &|_| true, total, draw),
        }
    }

    /// Draws again among the allowed tokens, after the first pick was refused. Together the two draws follow the
    /// model's distribution over those tokens.
    pub fn pick_among(
        &mut self,
        logits: &mut dyn Logits,
        position: usize,
        allowed: &dyn Fn(u32) -> bool,
    ) -> Result<u32> {
        self.pick_from_row(logits.whole()?, allowed, None, self.draw(position, 1))
    }

    /// What [`Sampler::pick`] would give at `position` if a draft's logits were the model's, after the `pending`
    /// drafts. With it comes a measure of how likely that is to hold, from 0 to 1.
    pub fn guess(
        &mut self,
        Summary { best, log_sum_exp }: Summary,
        position: usize,
        pending: impl Iterator<Item = u32> + Clone,
    ) -> Option<(u32, f32)> {
        let draw = self.draw(position, 0);
        let (options, ranked) = (&self.options, &mut self.ranked);
        ranked.clear();
        ranked.extend(best.iter().map(|&Candidate { token, logit }| {
            let mut adjustment = self.adjustments.get(&token).copied().unwrap_or_default();
            adjustment.uses += pending.clone().filter(|&draft| draft == token).count() as u32;
            adjustment.seen |= adjustment.uses > 0;
            Candidate { token, logit: adjustment.apply(logit, options) }
        }));
        ranked.retain(|candidate| candidate.logit.is_finite() && log_sum_exp.is_finite());
        ranked.sort_unstable_by(rank);
        let top = ranked.first()?.logit;
        let total = ranked.iter().map(|candidate| options.weight(candidate.logit, top)).sum();
        let token = options.choose(ranked, true, Some(total), draw)?;

        // The winner's lead among the contenders, times how much of the draft's belief those have.
        let noise = |token| draw.boost(token).powf(options.temperature.into());
        let score = |candidate: &Candidate| f64::from(candidate.logit - top).exp() * noise(candidate.token);
        let contenders = ranked.iter().take(CONTENDERS);
        let own = contenders.clone().find(|candidate| candidate.token == token).map_or(0.0, score);
        let belief: f32 = best.iter().take(CONTENDERS).map(|candidate| (candidate.logit - log_sum_exp).exp()).sum();
        Some((token, (own / contenders.map(score).sum::<f64>()) as f32 * belief))
    }

    fn draw(&self, position: usize, attempt: u64) -> Draw {
        Draw { seed: self.options.seed, counter: 2 * position as u64 + attempt }
    }

    fn pick_from_summary(&mut self, summary: Summary, total: Option<f64>, draw: Draw) -> Option<u32> {
        let Self { options, adjustments, ranked, can_raise, .. } = self;
        let last = summary.best.last().filter(|_| !*can_raise)?;
        ranked.clear();
        ranked.extend(summary.best.iter().map(|&Candidate { token, logit }| Candidate {
            token,
            logit: adjustments.get(&token).map_or(logit, |change| change.apply(logit, options)),
        }));
        ranked.sort_unstable_by(rank);
        // Every token outside the summary ranks after its last, so those still at or before it are the true head.
        let head = &ranked[..ranked.partition_point(|candidate| rank(candidate, last).is_le())];
        let unknown = if options.temperature > 0.0 { options.top_k.saturating_sub(head.len()) } else { 0 };
        if unknown == 0 && (total.is_some() || !options.needs_total()) {
            return options.choose(head, false, total, draw);
        }
        // A larger total never picks a better token. So if both its bounds give one pick, the total itself does.
        let best = head.first()?.logit;
        let weight =
            |some: &[Candidate]| some.iter().map(|candidate| options.weight(candidate.logit, best)).sum::<f64>();
        let (known, most_unknown) = match unknown {
            0 => (weight(ranked), options.most_outside(summary, best)?),
            _ => (weight(head), unknown as f64 * options.weight(last.logit, best)),
        };
        let bounds = [known * (1.0 - SLACK), (known + most_unknown) * (1.0 + SLACK)];
        let [low, high] = bounds.map(|total| options.choose(head, false, Some(total), draw));
        low.filter(|_| low == high)
    }

    fn pick_from_row(
        &mut self,
        row: &[f32],
        allowed: &dyn Fn(u32) -> bool,
        total: Option<f64>,
        draw: Draw,
    ) -> Result<u32> {
        let Self { options, adjustments, ranked, .. } = self;
        ranked.clear();
        ranked.extend(candidates(row));
        for (&token, adjustment) in adjustments.iter() {
            if let Some(candidate) = ranked.get_mut(token as usize) {
                candidate.logit = adjustment.apply(candidate.logit, options);
            }
        }
        ranked.retain(|candidate| candidate.logit > f32::NEG_INFINITY && allowed(candidate.token));
        ensure!(!ranked.is_empty(), InvalidInput, "the request's format and logit_bias leave no token to pick");

        let total = total.or_else(|| {
            let best = ranked.iter().fold(f32::NEG_INFINITY, |best, candidate| best.max(candidate.logit));
            options.needs_total().then(|| ranked.iter().map(|candidate| options.weight(candidate.logit, best)).sum())
        });
        let all = ranked.len();
        let token = [256, 4096, all].into_iter().find_map(|count| {
            let head = rank_best(ranked, count);
            options.choose(head, head.len() == all, total, draw)
        });
        token.ok_or_else(|| error!(Internal, "sampling found no token"))
    }
}

impl Adjustment {
    fn apply(&self, mut logit: f32, options: &Sampling) -> f32 {
        if self.seen {
            logit = if logit > 0.0 { logit / options.repetition_penalty } else { logit * options.repetition_penalty };
        }
        if self.uses > 0 {
            logit -= options.presence_penalty + options.frequency_penalty * self.uses as f32;
        }
        logit + self.bias
    }
}

/// Number `counter` of the SplitMix64 sequence that the seed selects, in [0, 1).
pub fn uniform(seed: u64, counter: u64) -> f64 {
    fn mix(mut bits: u64) -> u64 {
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }
    let bits = mix(mix(seed).wrapping_add((counter + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}
