//! Seeded property tests, which `scripts/fuzz` runs for longer.

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use fastrand::Rng;

/// Runs a seeded property test `cases` times, or with fresh seeds for as long as `FUZZ_SECONDS` says.
/// `scripts/fuzz` finds such tests by the `fuzz_` in their names. `FUZZ_SEED` repeats the case that failed.
pub fn fuzz(cases: u64, mut case: impl FnMut(&mut Rng)) {
    let number = |name| env::var(name).ok().map(|value| value.parse::<u64>().expect(name));
    let (started, seconds) = (Instant::now(), number("FUZZ_SECONDS"));
    let seeds = match (number("FUZZ_SEED"), seconds) {
        (Some(seed), _) => seed..seed + 1,
        (None, Some(_)) => fastrand::u64(..1 << 63)..u64::MAX,
        (None, None) => 0..cases,
    };
    let run = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed))));
        assert!(outcome.is_ok(), "FUZZ_SEED={seed} repeats this");
    };
    let has_time = |_: &u64| seconds.is_none_or(|seconds| started.elapsed().as_secs() < seconds);
    eprintln!("{} cases", seeds.take_while(has_time).inspect(run).count());
}

/// Overwrites a few bytes, most of them with the values at which parsers go wrong.
pub fn damage(bytes: &mut [u8], random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let start = random.usize(..bytes.len());
        let value = [0, 1, 8, 9, 127, 128, 255, bytes[start].wrapping_add(1), random.u8(..)][random.usize(..9)];
        bytes[start..].iter_mut().take([1, 1, 1, 4, 8][random.usize(..5)]).for_each(|byte| *byte = value);
    }
}
