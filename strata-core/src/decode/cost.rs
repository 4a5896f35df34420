//! Decides how many drafts are worth making and verifying, from what earlier windows cost and gave.
//!
//! While the engine makes `r` tokens a second and one more row takes `b` seconds, a row costs `r * b` tokens. So a
//! draft joins the window exactly when its chance of being kept is above that. None of this can change the text.

use std::time::Duration;

use super::suffix::SHORTEST;
use crate::backend::{MAX_WINDOW, WIDEST_WINDOW};

/// Drafts from the draft head fall into classes by its probability, and copied ones by the length of their match.
const HEAD_CLASSES: usize = 16;
const SUFFIX_PRIORS: [f32; 5] = [0.35, 0.55, 0.75, 0.85, 0.92];
/// Until windows of several sizes have been timed, a row is taken to cost this share of a conversation's first.
const PRIOR_ROW_COST: f32 = 0.25;
/// The spread of window sizes, as a variance, at which recent measurements and the earlier estimate count alike.
const PRIOR_VARIANCE: f32 = 0.25;
/// Windows of one size say nothing about the cost of a row, so then one in this many takes another size.
const PROBE_PERIOD: usize = 4;

/// A guessed token.
#[derive(Debug, Clone, Copy)]
pub struct Draft {
    pub token: u32,
    class: usize,
}

impl Draft {
    pub fn from_head(token: u32, probability: f32) -> Self {
        Self { token, class: ((probability * HEAD_CLASSES as f32) as usize).min(HEAD_CLASSES - 1) }
    }

    pub fn from_suffix(token: u32, matched: usize) -> Self {
        let doublings = (matched / SHORTEST).max(1).ilog2() as usize;
        Self { token, class: HEAD_CLASSES + doublings.min(SUFFIX_PRIORS.len() - 1) }
    }
}

/// A mean that forgets: exact at first, then over about the last `memory` samples.
#[derive(Debug, Clone, Copy)]
struct Mean {
    value: f32,
    samples: f32,
    memory: f32,
}

impl Mean {
    /// Starts as if `samples` of `value` had been seen.
    const fn new(value: f32, samples: f32, memory: f32) -> Self {
        Self { value, samples, memory }
    }

    fn add(&mut self, sample: f32) {
        self.samples = (self.samples + 1.0).min(self.memory);
        self.value += (sample - self.value) / self.samples;
    }
}

/// The line that best fits the seconds of recent windows against their rows, for one number of conversations.
///
/// A conversation costs far more than a further row of one, so a line through all windows would overrate drafts' rows.
struct Cost {
    conversations: f32,
    rows: Mean,
    seconds: Mean,
    rows_squared: Mean,
    rows_times_seconds: Mean,
    /// The seconds for a row, as estimated so far.
    slope: Mean,
    step_seconds: Mean,
    round_tokens: Mean,
    round_seconds: Mean,
}

impl Cost {
    fn new(conversations: usize) -> Self {
        let (slow, fast) = (Mean::new(1.0, 0.0, 96.0), Mean::new(1.0, 0.0, 32.0));
        Self {
            conversations: conversations as f32,
            rows: Mean { value: conversations as f32, ..slow },
            seconds: slow,
            rows_squared: slow,
            rows_times_seconds: Mean { value: conversations as f32, ..slow },
            slope: fast,
            step_seconds: Mean { value: 0.0, ..fast },
            round_tokens: Mean { value: conversations as f32, ..fast },
            round_seconds: fast,
        }
    }

    /// Returns the seconds as they were counted.
    fn add(&mut self, rows: usize, seconds: f32) -> f32 {
        let rows = rows as f32;
        // One stall of the machine must not bend the line for long.
        let expected = self.seconds.value + self.per_row() * (rows - self.rows.value).max(0.0);
        let seconds = if self.rows.samples > 0.0 { seconds.min(2.0 * expected) } else { seconds };
        self.rows.add(rows);
        self.seconds.add(seconds);
        self.rows_squared.add(rows * rows);
        self.rows_times_seconds.add(rows * seconds);
        self.slope.add(self.per_row());
        seconds
    }

    fn variance(&self) -> f32 {
        (self.rows_squared.value - self.rows.value.powi(2)).max(0.0)
    }

    fn per_row(&self) -> f32 {
        let (rows, seconds) = (self.rows.value, self.seconds.value);
        let guess = seconds * PRIOR_ROW_COST / (self.conversations + PRIOR_ROW_COST * (rows - self.conversations));
        let prior = if self.slope.samples > 0.0 { self.slope.value } else { guess };
        let slope = (self.rows_times_seconds.value - rows * seconds + PRIOR_VARIANCE * prior)
            / (self.variance() + PRIOR_VARIANCE);
        slope.max(0.1 * guess).min(seconds / rows)
    }
}

/// What an engine has learned about its drafts and its windows.
pub struct CostModel {
    /// For each class, how often a draft is right when those before it were.
    chances: [Mean; HEAD_CLASSES + SUFFIX_PRIORS.len()],
    /// How often the draft head's drafts fall into each of its classes.
    shares: [Mean; HEAD_CLASSES],
    /// For each number of conversations from 1, and the place of the present one.
    costs: [Cost; MAX_WINDOW],
    present: usize,
    /// A size's first window also pays for recording its graph, and is left out.
    seen: [bool; WIDEST_WINDOW + 1],
    rounds: usize,
}

impl Default for CostModel {
    fn default() -> Self {
        let prior = |class: usize| match class.checked_sub(HEAD_CLASSES) {
            Some(suffix) => SUFFIX_PRIORS[suffix],
            None => (class as f32 + 0.5) / HEAD_CLASSES as f32,
        };
        Self {
            chances: std::array::from_fn(|class| Mean::new(prior(class), 6.0, 64.0)),
            shares: [Mean::new(1.0 / HEAD_CLASSES as f32, 4.0, 64.0); HEAD_CLASSES],
            costs: std::array::from_fn(|index| Cost::new(index + 1)),
            present: 0,
            seen: [false; WIDEST_WINDOW + 1],
            rounds: 0,
        }
    }
}

impl CostModel {
    /// Says how many conversations share the windows from now on.
    pub fn set_conversations(&mut self, count: usize) {
        self.present = count - 1;
    }

    /// The chance that a draft is right if those before it are.
    pub fn chance(&self, draft: Draft) -> f32 {
        self.chances[draft.class].value
    }

    /// The chance of a draft that the head has yet to make.
    pub fn head_chance(&self) -> f32 {
        self.head_classes().map(|(share, chance)| share * chance).sum()
    }

    /// How many of these drafts should join the next window.
    pub fn worth_verifying(&self, drafts: &[Draft]) -> usize {
        let price = self.row_price();
        let mut survival = 1.0;
        let pays = |&&draft: &&Draft| {
            survival *= self.chance(draft);
            survival > price
        };
        let count = drafts.iter().take_while(pays).count();
        let probes = self.rounds % PROBE_PERIOD == 1 && self.cost().variance() < PRIOR_VARIANCE / 8.0;
        if probes { count.checked_sub(1).unwrap_or(drafts.len().min(1)) } else { count }
    }

    /// The tokens that one more draft from the head is expected to gain after these, net of its row.
    pub fn of_extending(&self, drafts: &[Draft]) -> f32 {
        let price = self.row_price();
        let survival = drafts.iter().map(|&draft| self.chance(draft)).product::<f32>();
        self.head_classes().map(|(share, chance)| share * (survival * chance - price).max(0.0)).sum()
    }

    /// The tokens that the time of one draft step would otherwise make.
    pub fn step_price(&self) -> f32 {
        self.rate() * self.cost().step_seconds.value
    }

    /// Notes the model's own token at a draft's place, whether or not the draft was in the window.
    pub fn observe_draft(&mut self, draft: Draft, token: u32) {
        self.chances[draft.class].add(f32::from(draft.token == token));
        if draft.class < HEAD_CLASSES {
            self.shares.iter_mut().enumerate().for_each(|(class, share)| share.add(f32::from(class == draft.class)));
        }
    }

    /// Notes a window and the drafting after it, which took `steps` passes of the draft head.
    pub fn observe_round(&mut self, rows: usize, tokens: usize, window: Duration, drafting: Duration, steps: usize) {
        self.rounds += 1;
        if !std::mem::replace(&mut self.seen[rows], true) {
            return;
        }
        let cost = &mut self.costs[self.present];
        let window = cost.add(rows, window.as_secs_f32());
        let drafting = drafting.as_secs_f32().min(window);
        cost.round_tokens.add(tokens as f32);
        cost.round_seconds.add(window + drafting);
        if steps > 0 {
            cost.step_seconds.add(drafting / steps as f32);
        }
    }

    fn cost(&self) -> &Cost {
        &self.costs[self.present]
    }

    fn head_classes(&self) -> impl Iterator<Item = (f32, f32)> {
        self.shares.iter().zip(&self.chances).map(|(share, chance)| (share.value, chance.value))
    }

    fn rate(&self) -> f32 {
        self.cost().round_tokens.value / self.cost().round_seconds.value
    }

    fn row_price(&self) -> f32 {
        self.rate() * self.cost().per_row()
    }
}
