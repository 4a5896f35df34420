//! Cuts a decode window into micro-batches, so that some compute while others wait for their missed experts.
//!
//! Each has its own stream, graph and mailbox. It needs the KV and the recurrent state of the one before, so the host
//! keeps it a layer behind that. The price is that each reads the dense weights, so it is measured how many pay.

use std::ops::Range;
use std::time::Duration;

use super::Context;
use super::driver::Stream;

/// With the stream for copies, theirs take the four hardware queues that HIP has.
pub const MICRO_BATCHES: usize = 3;
/// The most rows in a micro-batch. Wider windows spend nearly all their time on misses anyway.
pub const MICRO_BATCH_ROWS: usize = 8;

/// Windows that each way is tried on before they are compared, and that its cost is a mean over.
const SAMPLES: u32 = 6;
/// A slower way is tried again once it has been passed over for so long that a try costs this share of the time.
const PROBING_COST: f32 = 0.004;
const LEAST_PROBE_PERIOD: u32 = 8;
/// So many windows take far longer than an abandoned one has cost.
const PAUSE: u32 = 10_000;

/// What one graph computes of a pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Part {
    Whole,
    MicroBatch {
        index: usize,
        of: usize,
    },
    /// The logits of all micro-batches, which read the output matrix once.
    Head,
}

impl Part {
    /// Those of a pass that is cut into `count`, without the head.
    pub fn each(count: usize) -> impl Iterator<Item = Self> + Clone {
        (0..count).map(move |index| if count == 1 { Self::Whole } else { Self::MicroBatch { index, of: count } })
    }

    pub fn micro_batch(self) -> usize {
        if let Self::MicroBatch { index, .. } = self { index } else { 0 }
    }

    pub fn stream(self, context: &Context) -> &Stream {
        context.stream_of(self.micro_batch())
    }

    /// Its rows of a pass that has `all`.
    pub fn rows(self, all: usize) -> Range<usize> {
        match self {
            Self::Whole | Self::Head => 0..all,
            Self::MicroBatch { index, of } => (all * index).div_ceil(of)..(all * (index + 1)).div_ceil(of),
        }
    }
}

impl Context {
    pub fn stream_of(&self, micro_batch: usize) -> &Stream {
        micro_batch.checked_sub(1).map_or(&self.stream, |later| &self.sides[later])
    }
}

/// How windows have fared with one limit on their micro-batches.
#[derive(Default, Clone, Copy)]
struct Way {
    /// Their time against what was to be expected.
    cost: f32,
    samples: u32,
    passed_over: u32,
}

/// The controller behind `micro_batches = auto`.
#[derive(Default)]
pub struct Splitter {
    ways: [Way; MICRO_BATCHES],
    /// The limit of a window that has yet to be measured.
    latest: Option<usize>,
    /// What a window's time is expected to be without its misses. All ways share it, so it need only be roughly right.
    base_seconds: Option<f32>,
    /// The windows that stay whole after a split one was abandoned.
    paused: u32,
}

impl Splitter {
    /// The most micro-batches for the next window. `setting` is `micro_batches`.
    pub fn limit(&mut self, setting: Option<bool>) -> usize {
        self.paused = self.paused.saturating_sub(1);
        let limit = match setting {
            _ if self.paused > 0 => 1,
            Some(false) => 1,
            Some(true) => MICRO_BATCHES,
            None => 1 + self.way_to_try(),
        };
        *self.latest.insert(limit)
    }

    pub fn pause(&mut self) {
        self.paused = PAUSE;
    }

    fn way_to_try(&mut self) -> usize {
        let ways = &mut self.ways;
        let all = 0..MICRO_BATCHES;
        if let Some(untried) =
            all.clone().filter(|&way| ways[way].samples < SAMPLES).min_by_key(|&way| ways[way].samples)
        {
            return untried;
        }
        let best = all.clone().min_by(|&a, &b| ways[a].cost.total_cmp(&ways[b].cost)).unwrap_or(0);
        let period = |way: usize| ((ways[way].cost / ways[best].cost - 1.0) / PROBING_COST) as u32;
        let is_due = |&way: &usize| ways[way].passed_over >= period(way).max(LEAST_PROBE_PERIOD);
        let chosen = all.clone().find(is_due).unwrap_or(best);
        ways.iter_mut().for_each(|way| way.passed_over += 1);
        ways[chosen].passed_over = 0;
        chosen
    }

    /// Ends a pass, and learns from its time if it got a limit. `misses` is the least time that its misses needed.
    pub fn measure(&mut self, time: Option<Duration>, misses: Duration) {
        let Some((limit, time)) = self.latest.take().zip(time) else { return };
        let (time, misses) = (time.as_secs_f32(), misses.as_secs_f32());
        let base = *self.base_seconds.get_or_insert((time - misses).max(time / 4.0));
        let Way { cost, samples, .. } = &mut self.ways[limit - 1];
        // One stall of the machine must not decide.
        let measured = (time / (base + misses)).min(if *samples > 0 { 1.5 * *cost } else { f32::MAX });
        *samples = SAMPLES.min(*samples + 1);
        *cost += (measured - *cost) / *samples as f32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of 1,000 windows that got each limit. A further micro-batch costs `dense` milliseconds, and the misses'
    /// time is divided among them.
    fn shares(splitter: &mut Splitter, dense: f32, misses: f32) -> [f32; MICRO_BATCHES] {
        let mut random = fastrand::Rng::with_seed(1);
        let mut shares = [0.0; MICRO_BATCHES];
        for _ in 0..1000 {
            let misses = misses * (0.5 + random.f32());
            let count = splitter.limit(None);
            let time = (4.0 + dense * (count - 1) as f32 + misses / count as f32) * (0.95 + 0.1 * random.f32());
            splitter.measure(Some(Duration::from_secs_f32(time / 1e3)), Duration::from_secs_f32(misses / 1e3));
            shares[count - 1] += 1e-3;
        }
        shares
    }

    #[test]
    fn windows_are_cut_into_as_many_micro_batches_as_is_fastest() {
        let mut splitter = Splitter::default();
        assert!(shares(&mut splitter, 0.2, 10.0)[2] > 0.85);
        assert!(shares(&mut splitter, 1.0, 0.2)[0] > 0.8);
        assert!(shares(&mut splitter, 2.7, 8.0)[1] > 0.7);
        assert!(shares(&mut Splitter::default(), 6.0, 6.0)[0] > 0.95);
    }

    #[test]
    fn micro_batches_cover_a_window_and_the_first_is_the_largest() {
        for (rows, count) in (2..=16).flat_map(|rows| (2..=rows.min(MICRO_BATCHES)).map(move |count| (rows, count))) {
            let ranges = Vec::from_iter(Part::each(count).map(|part| part.rows(rows)));
            assert!(ranges.iter().all(|range| (1..=ranges[0].len().min(MICRO_BATCH_ROWS)).contains(&range.len())));
            assert!(ranges.into_iter().flatten().eq(0..rows));
        }
    }
}
