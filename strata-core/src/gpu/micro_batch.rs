//! Cuts a decode window into two micro-batches, so that one computes while the other waits for its missed experts.
//!
//! Each has its own stream, graph and mailbox. The second needs the KV and the recurrent state of the first, so the
//! host keeps it a layer behind. The price is that the dense weights are read twice, so it is measured whether this
//! pays.

use std::ops::Range;
use std::time::Duration;

use super::Context;
use super::driver::Stream;

/// The most rows in a micro-batch. Wider windows spend nearly all their time on misses anyway.
pub const MICRO_BATCH_ROWS: usize = 8;

/// Windows that each way is tried on before they are compared, and that its cost is a mean over.
const SAMPLES: u32 = 6;
/// The slower way is tried again once it has been passed over for so long that a try costs this share of the time.
const PROBING_COST: f32 = 0.004;
const LEAST_PROBE_PERIOD: u32 = 8;
/// So many windows take far longer than an abandoned one has cost.
const PAUSE: u32 = 10_000;

/// What one graph computes of a pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    First,
    Second,
    /// The logits of both micro-batches, which read the output matrix once.
    Head,
}

impl Part {
    pub fn micro_batch(self) -> usize {
        usize::from(self == Self::Second)
    }

    pub fn stream(self, context: &Context) -> &Stream {
        context.stream_of(self.micro_batch())
    }

    /// Its rows of a pass that has `all`.
    pub fn rows(self, all: usize) -> Range<usize> {
        match self {
            Self::Whole | Self::Head => 0..all,
            Self::First => 0..all.div_ceil(2),
            Self::Second => all.div_ceil(2)..all,
        }
    }
}

impl Context {
    pub fn stream_of(&self, micro_batch: usize) -> &Stream {
        [&self.stream, &self.side][micro_batch]
    }
}

/// The controller behind `micro_batches = auto`.
#[derive(Default)]
pub struct Splitter {
    /// For whole and for split windows: their time against what was to be expected, and how many were seen.
    costs: [(f32, u32); 2],
    /// What a window's time is expected to be without its misses. Both ways share it, so it need only be roughly right.
    base_seconds: Option<f32>,
    passed_over: u32,
    /// The windows that stay whole after a split one was abandoned.
    paused: u32,
}

impl Splitter {
    /// Whether to split the next window. `setting` is `micro_batches`.
    pub fn splits(&mut self, setting: Option<bool>) -> bool {
        self.paused = self.paused.saturating_sub(1);
        self.paused == 0 && setting.unwrap_or_else(|| self.seems_faster())
    }

    pub fn pause(&mut self) {
        self.paused = PAUSE;
    }

    fn seems_faster(&mut self) -> bool {
        let [(whole, whole_samples), (split, split_samples)] = self.costs;
        if whole_samples.min(split_samples) < SAMPLES {
            return split_samples < whole_samples;
        }
        let period = ((whole - split).abs() / whole.min(split) / PROBING_COST) as u32;
        let probes = self.passed_over >= period.max(LEAST_PROBE_PERIOD);
        self.passed_over = if probes { 0 } else { self.passed_over + 1 };
        (split < whole) != probes
    }

    /// `misses` is the least time that the window's misses needed.
    pub fn measure(&mut self, was_split: bool, time: Duration, misses: Duration) {
        let (time, misses) = (time.as_secs_f32(), misses.as_secs_f32());
        let base = *self.base_seconds.get_or_insert((time - misses).max(time / 4.0));
        let (cost, samples) = &mut self.costs[usize::from(was_split)];
        // One stall of the machine must not decide.
        let measured = (time / (base + misses)).min(if *samples > 0 { 1.5 * *cost } else { f32::MAX });
        *samples = SAMPLES.min(*samples + 1);
        *cost += (measured - *cost) / *samples as f32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 1,000 windows that were split, if a split one takes `dense` milliseconds and hides half its misses.
    fn share_split(splitter: &mut Splitter, dense: f32, misses: f32) -> f32 {
        let mut random = fastrand::Rng::with_seed(1);
        let window = |_: &u32| {
            let misses = misses * (0.5 + random.f32());
            let splits = splitter.splits(None);
            let time = if splits { dense + misses / 2.0 } else { 4.0 + misses } * (0.95 + 0.1 * random.f32());
            splitter.measure(splits, Duration::from_secs_f32(time / 1e3), Duration::from_secs_f32(misses / 1e3));
            splits
        };
        (0..1000).filter(window).count() as f32 / 1000.0
    }

    #[test]
    fn windows_are_split_while_that_is_faster() {
        let mut splitter = Splitter::default();
        assert!(share_split(&mut splitter, 5.0, 8.0) > 0.95);
        assert!(share_split(&mut splitter, 5.0, 0.2) < 0.1);
        assert!(share_split(&mut splitter, 5.0, 8.0) > 0.8);
        assert!(share_split(&mut Splitter::default(), 9.0, 6.0) < 0.05);
    }
}
