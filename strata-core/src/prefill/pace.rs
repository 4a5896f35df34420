//! How many layers of a chunk fit in the time that other requests can wait.
//!
//! A shorter chunk would hardly be quicker, as it reads nearly all the experts too. So a chunk keeps its rows, and
//! pauses between two layers.

use std::time::Duration;

/// Layers differ, so a few of them say little about many more than this many times as many.
const MOST_GROWTH: usize = 4;

#[derive(Default)]
pub(super) struct Pace {
    pub layer_time: Duration,
    /// The rows that it is for.
    rows: usize,
    /// The most layers that have been timed together.
    timed: usize,
}

impl Pace {
    /// At least one.
    pub fn layers_within(&self, time: Duration, rows: usize) -> usize {
        let growth = (rows as f32 / self.rows as f32).max(1.0);
        ((time.div_duration_f32(self.layer_time) / growth) as usize).min(MOST_GROWTH * self.timed).max(1)
    }

    pub fn measure(&mut self, layers: usize, rows: usize, time: Duration) {
        // A quick layer must not make it forget a slow one.
        let recent = time / layers as u32;
        self.layer_time = recent.max((recent + self.layer_time) / 2);
        self.rows = rows;
        self.timed = self.timed.max(layers);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_uneven_layers_keep_near_their_time_and_are_few() {
        let allowed = Duration::from_millis(180);
        // Milliseconds of most layers, and of every fourth.
        for (quick, slow) in [(1, 1), (12, 14), (5, 30), (10, 60), (100, 120)] {
            let mut layers = (1..=20 * 48).map(|layer| if layer % 4 == 0 { slow } else { quick }).peekable();
            let mut pace = Pace::default();
            let mut times = Vec::new();
            while layers.peek().is_some() {
                let count = pace.layers_within(allowed, 4096);
                times.push(layers.by_ref().take(count).sum::<u64>());
                pace.measure(count, 4096, Duration::from_millis(times[times.len() - 1]));
            }
            let mean = times.iter().sum::<u64>() / times.len() as u64;
            assert!(times.iter().all(|&time| time <= 250) && mean >= 90, "{quick} and {slow} ms: {times:?}");
        }
    }

    #[test]
    fn a_short_chunk_does_not_vouch_for_a_long_one() {
        let mut pace = Pace::default();
        pace.measure(48, 128, Duration::from_millis(48));
        assert_eq!([64, 128, 8192].map(|rows| pace.layers_within(Duration::from_micros(180_500), rows)), [180, 180, 2]);
    }
}
