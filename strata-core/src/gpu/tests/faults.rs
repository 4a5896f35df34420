//! A GPU that fails at any point gives an error or a right answer, leaks nothing, and serves a new engine afterwards.
//!
//! The tests take evenly spread points. `TEST_EVERY_FAULT` takes them all.

use std::time::{Duration, Instant};

use strata_sim::{Knob, Simulator};

use super::rig::{Answer, FIXTURES, Rig};
use crate::{ErrorKind, Result};

/// Loads the model, reads a prompt chunk, and verifies drafts in a window.
fn work(rig: &Rig, settings: &[(&str, &str)]) -> Result<Answer> {
    rig.answer(&rig.open(settings)?, 2)
}

/// About `usual` of the numbers from 1 to `count`.
fn points(count: i64, usual: i64) -> impl Iterator<Item = i64> {
    let step = if std::env::var_os("TEST_EVERY_FAULT").is_some() { 1 } else { (count / usual).max(1) };
    (1..=count).step_by(step as usize)
}

/// Fails each of the calls that `counter` counts, by way of `countdown`.
fn fail_in_turn(counter: Knob, countdown: Knob, usual: i64) {
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let expected = work(&rig, &[]).unwrap();
    let mut failures = 0;
    for point in points(rig.simulator.get(counter), usual) {
        rig.simulator.set(countdown, point);
        match work(&rig, &[]) {
            Ok(answer) => assert_eq!(answer, expected, "{counter:?} {point}"),
            Err(error) => {
                assert!(error.to_string().contains(" failed: "), "{counter:?} {point}: {error}");
                assert_ne!(error.kind(), ErrorKind::Internal, "{counter:?} {point}: {error}");
                failures += 1;
            }
        }
        assert_eq!(rig.simulator.get(Knob::Objects), 0, "{counter:?} {point}");
    }
    assert!(failures > 0);
    rig.simulator.set(countdown, 0);
    assert_eq!(work(&rig, &[]).unwrap(), expected);
}

#[test]
fn every_allocation_may_fail() {
    strata_sim::needs_simulator!();
    fail_in_turn(Knob::Allocations, Knob::RefuseIn, i64::MAX);
}

#[test]
fn any_launch_or_copy_may_fail() {
    strata_sim::needs_simulator!();
    fail_in_turn(Knob::Calls, Knob::FailIn, 60);
}

#[test]
fn an_open_engine_answers_again_after_a_failed_call_or_says_that_it_is_dead() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    for (counter, countdown) in [(Knob::Allocations, Knob::RefuseIn), (Knob::Calls, Knob::FailIn)] {
        let engine = rig.open(&[]).unwrap();
        let before = rig.simulator.get(counter);
        let expected = rig.answer(&engine, 2).unwrap();
        for point in points(rig.simulator.get(counter) - before, 5) {
            let engine = rig.open(&[]).unwrap();
            rig.simulator.set(countdown, point);
            let first = rig.answer(&engine, 2);
            rig.simulator.set(countdown, 0);
            match (first, rig.answer(&engine, 2)) {
                (Err(first), Err(second)) => {
                    assert!(matches!(counter, Knob::Calls) && first.kind() == ErrorKind::Device, "{point}: {first}");
                    assert!(engine.health().is_err() && second.to_string().contains(&first.to_string()), "{second}");
                }
                (_, second) => assert_eq!(second.unwrap(), expected, "{counter:?} {point}"),
            }
        }
    }
}

#[test]
fn any_kernel_may_hang() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let expected = work(&rig, &[]).unwrap();
    for point in points(rig.simulator.get(Knob::Kernels), 4) {
        rig.simulator.set(Knob::HangIn, point);
        // The GPU is not reset until the engine has both failed and closed.
        let error = work(&rig, &[("gpu_timeout_ms", "1500")]).unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("gpu_timeout_ms"), "{point}: {error}");
        rig.simulator.set(Knob::HangIn, 0);
        let start = Instant::now();
        while rig.simulator.get(Knob::Objects) > 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "{point}: objects are left");
            rig.simulator.set(Knob::Hanging, 0);
            std::thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(rig.simulator.get(Knob::FreedEarly), 0, "{point}");
    }
    assert_eq!(work(&rig, &[]).unwrap(), expected);
}
