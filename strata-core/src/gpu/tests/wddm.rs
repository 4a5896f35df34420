//! What Windows and WSL ask of an engine: launches wait for a flush, little can be pinned, and no kernel waits long.

use strata_sim::{Knob, Simulator};

use super::rig::{Answer, FIXTURES, Rig, greedy, read};
use crate::{Engine, Result};

/// The prompt is read in two windows, and the second changes the recurrent state for good.
const IN_WINDOWS: (&str, &str) = ("prefill", "10");
const PROMPT_TOKENS: usize = 20;

fn answer(rig: &Rig, engine: &Engine) -> Result<Answer> {
    read(&engine.submit(&greedy(&rig.prompt()[..PROMPT_TOKENS], 4))?)
}

/// An undisturbed answer, and the number of steps in its graphs.
fn count_steps(rig: &Rig, engine: &Engine) -> (Answer, i64) {
    rig.simulator.set(Knob::StopHostIn, i64::MAX);
    (answer(rig, engine).unwrap(), i64::MAX - rig.simulator.get(Knob::StopHostIn))
}

#[test]
fn a_stopped_host_trips_no_watchdog_and_changes_no_bit() {
    strata_sim::needs_simulator!();
    const STOPS: i64 = 5;
    let linux = Rig::new(Simulator::default(), FIXTURES[0]);
    let expected = answer(&linux, &linux.open(&[IN_WINDOWS]).unwrap()).unwrap();
    // Windows with drafts whose misses the CPU shares, whole and cut, and lone rows whose misses all enter the cache.
    for settings in
        [&[IN_WINDOWS][..], &[IN_WINDOWS, ("micro_batches", "true")], &[IN_WINDOWS, ("spec", "1"), ("pcie_frac", "1")]]
    {
        let rig = Rig::new(Simulator::under_wddm(), FIXTURES[0]);
        let engine = rig.open(settings).unwrap();
        let (undisturbed, steps) = count_steps(&rig, &engine);
        assert_eq!(undisturbed, expected, "{settings:?}");
        for step in (0..STOPS).map(|stop| 1 + stop * steps / STOPS) {
            rig.simulator.set(Knob::StopHostIn, step);
            assert_eq!(answer(&rig, &engine).unwrap(), expected, "{settings:?}, stopped at {step}");
        }
        assert!(rig.messages.text().contains("a window is computed again"), "{settings:?}");
    }
}

#[test]
#[cfg(unix)]
fn without_a_watchdog_a_host_that_is_stopped_past_the_timeout_loses_at_most_a_request() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let engine = rig.open(&[IN_WINDOWS, ("spec", "1"), ("gpu_timeout_ms", "3000")]).unwrap();
    let (expected, steps) = count_steps(&rig, &engine);
    // Of five windows, the third is a lone row that enters the recurrent state at once.
    rig.simulator.set(Knob::StopHostIn, steps * 9 / 20);
    let error = answer(&rig, &engine).unwrap_err();
    assert!(error.kind() != crate::ErrorKind::Device && error.to_string().contains("gpu_timeout_ms"), "{error}");
    assert_eq!(answer(&rig, &engine).unwrap(), expected);
}

#[test]
fn experts_get_only_the_pinned_memory_that_nothing_else_needs() {
    strata_sim::needs_simulator!();
    for settings in [&[][..], &[("resident_experts", "true")], &[("gpu", "0,1"), ("kv_resident", "32")]] {
        let rig = Rig::new(Simulator::under_wddm(), FIXTURES[0]);
        let simulator = &rig.simulator;
        simulator.set(Knob::SecondVramBytes, simulator.get(Knob::VramBytes));
        let run = || {
            let engine = rig.open(settings).unwrap();
            engine.release_vram().and_then(|()| engine.reclaim_vram()).unwrap();
            let pinned = simulator.get(Knob::PinnedBytes);
            let answer = rig.answer(&engine, 2).unwrap();
            assert_eq!(simulator.get(Knob::PinnedBytes), pinned, "a request pins nothing more");
            (answer, pinned)
        };
        simulator.set(Knob::RefusePinning, 1);
        let (expected, without_experts) = run();
        let needed = simulator.get(Knob::MostPinnedBytes);
        simulator.set(Knob::RefusePinning, 0);
        let experts = run().1 - without_experts;

        for share in [0, experts / 2] {
            // Where Windows tells the budget, a part of it is left to the driver.
            let spare = if cfg!(windows) { (needed + share) / 31 } else { 0 };
            simulator.set(Knob::PinningBudget, needed + share + spare);
            let (found, pinned) = run();
            assert_eq!(found, expected, "{settings:?}");
            assert!(pinned > without_experts || share == 0, "{settings:?}: no expert is pinned");
        }
    }
}

#[test]
#[cfg(windows)]
fn the_expert_cache_follows_the_budget_for_vram() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::under_wddm(), FIXTURES[0]);
    let simulator = &rig.simulator;
    let open = |cache| rig.open(&[IN_WINDOWS, ("expert_cache", cache), ("vram_reserve_mib", "1"), ("parallel", "1")]);
    let measure =
        |cache| open(cache).map(|engine| (answer(&rig, &engine).unwrap(), simulator.get(Knob::VramUsed))).unwrap();
    let (expected, least) = measure("0");
    let most = measure("auto").1;
    let reloads = || rig.messages.text().matches("filled anew").count();

    // The card has room for all experts throughout, and the driver would give it.
    let budget_for = |quarters| least + (most - least) * quarters / 4 + (1 << 20);
    simulator.set(Knob::VramBudget, budget_for(3));
    let engine = open("auto").unwrap();
    let used_under = |budget| {
        simulator.set(Knob::VramBudget, budget);
        assert_eq!(answer(&rig, &engine).unwrap(), expected);
        simulator.get(Knob::VramUsed)
    };
    for (quarters, expected_reloads) in [(3, 0), (1, 1), (1, 1)] {
        let budget = budget_for(quarters);
        assert!(used_under(budget) <= budget, "{quarters}");
        assert_eq!(reloads(), expected_reloads, "{quarters}");
    }
    assert!(used_under(least / 2) > least && rig.messages.text().contains("Windows pages it") && reloads() == 1);
    assert_eq!((used_under(2 * most), used_under(4 * most), reloads()), (most, most, 2));
}
