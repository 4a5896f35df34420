//! Finds the fastest kernel that computes one matmul rightly.

use std::fmt::Display;

use crate::Result;
use crate::error::ensure;
use crate::gpu::driver::{Event, Gpu, Stream};

/// Outputs are filled with these bytes first. They make NaNs, so an output that is left unwritten shows too.
pub const CANARY: u8 = 0xff;
/// Values on each side of the outputs that no kernel may touch.
pub const GUARD: usize = 1 << 16;
/// Every candidate is timed once, and this many of the fastest again with care.
const FINALISTS: usize = 8;
/// Finalists take turns with the default, so that a drifting clock favours none. Each one's best round counts.
const ROUNDS: usize = 3;
const RUNS: u32 = 3;

/// One matmul on made-up inputs. A choice of `None` is the default kernel.
pub trait Trial {
    type Choice: Copy + Display;

    fn stream(&self) -> &Stream;
    /// Later calls are about this many tokens, which are no more than the trial was made for.
    fn set_tokens(&mut self, tokens: usize) -> Result<()>;
    /// The kernels besides the default.
    fn candidates(&mut self) -> Result<Vec<Self::Choice>>;
    /// Whether the kernel accepts the matmul.
    fn queue(&mut self, choice: Option<Self::Choice>) -> Result<bool>;
    /// Computes the matmul into `outputs`. False if the kernel refuses, or writes anywhere else.
    fn compute(&mut self, choice: Option<Self::Choice>, outputs: &mut Vec<f32>) -> Result<bool>;
    fn agree(outputs: &[f32], reference: &[f32]) -> bool;
}

pub struct Judge {
    /// How many times faster than the default a winner is.
    min_gain: f64,
    events: [Event; 2],
    // These are large, and so kept from one trial to the next.
    reference: Vec<f32>,
    outputs: Vec<f32>,
}

impl Judge {
    pub fn new(gpu: &Gpu, min_gain: f64) -> Result<Self> {
        let events = [Event::timed(gpu)?, Event::timed(gpu)?];
        Ok(Self { min_gain, events, reference: Vec::new(), outputs: Vec::new() })
    }

    /// The last field of a table's row for this many tokens, with the times as its comment.
    pub fn choose<T: Trial>(&mut self, trial: &mut T, tokens: usize) -> Result<String> {
        trial.set_tokens(tokens)?;
        let mut ranked = Vec::new();
        for choice in trial.candidates()? {
            ranked.push((self.time(trial, Some(choice), 1)?, choice));
        }
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));
        ranked.truncate(FINALISTS);

        let mut default = f64::INFINITY;
        ranked.iter_mut().for_each(|(best, _)| *best = f64::INFINITY);
        for _ in 0..ROUNDS {
            default = default.min(self.time(trial, None, RUNS)?);
            for (best, choice) in &mut ranked {
                *best = best.min(self.time(trial, Some(*choice), RUNS)?);
            }
        }
        ranked.sort_by(|a, b| a.0.total_cmp(&b.0));

        for (milliseconds, choice) in ranked {
            if milliseconds * self.min_gain <= default && self.is_right(trial, choice, tokens)? {
                return Ok(format!("{choice}  # default {default:.3} ms, tuned {milliseconds:.3} ms"));
            }
        }
        Ok(format!("default  # default {default:.3} ms"))
    }

    /// The mean milliseconds of `runs` after one more. A kernel that refuses takes for ever.
    fn time<T: Trial>(&self, trial: &mut T, choice: Option<T::Choice>, runs: u32) -> Result<f64> {
        for run in 0..=runs {
            if !trial.queue(choice)? {
                return Ok(f64::INFINITY);
            }
            if run == 0 {
                trial.stream().record(&self.events[0])?;
            }
        }
        trial.stream().record(&self.events[1])?;
        self.events[1].synchronize()?;
        Ok(self.events[1].since(&self.events[0])?.as_secs_f64() * 1e3 / f64::from(runs))
    }

    /// Whether a kernel agrees with the default, also for the ragged numbers of tokens that will be sent its way.
    pub fn is_right<T: Trial>(&mut self, trial: &mut T, choice: T::Choice, tokens: usize) -> Result<bool> {
        let counts = [0, 1, 37, 63].map(|fewer| tokens.saturating_sub(fewer)).into_iter().chain([tokens / 2 + 1]);
        for count in counts.filter(|&count| count > 0) {
            trial.set_tokens(count)?;
            let is_sound = trial.compute(None, &mut self.reference)?
                && self.reference.iter().fold(true, |all, value| all & value.is_finite());
            ensure!(is_sound, Device, "the default kernel is faulty at {count} tokens");
            if !(trial.compute(Some(choice), &mut self.outputs)? && T::agree(&self.outputs, &self.reference)) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
