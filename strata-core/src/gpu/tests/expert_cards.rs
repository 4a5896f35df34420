//! Further cards that hold only experts. Of `OneExpert`'s six, each card starts with the next two.

use std::thread;
use std::time::{Duration, Instant};

use strata_sim::{Knob, Simulator};

use super::rig::{FIXTURES, Rig};
use super::*;
use crate::ErrorKind;
use crate::gpu::driver::testing;

/// The simulator's numbers for the streams of each card's kernels, and for that of the second card's copies.
const FIRST_STREAM: i64 = 0;
const SECOND_STREAM: i64 = 4;
const SECOND_COPIES: i64 = 5;

fn two_cards() -> Simulator {
    let simulator = Simulator::default();
    simulator.set(Knob::SecondVramBytes, 1 << 30);
    simulator
}

fn with_card(index: usize, settings: Settings) -> Settings {
    Settings { expert_gpus: vec![index], expert_cache: Some(2), pcie_frac: Some(0.0), threads: Some(1), ..settings }
}

/// Two simulated cards, or the real one twice.
fn machines() -> Vec<Settings> {
    if strata_sim::is_real_gpu() || !strata_sim::can_simulate() {
        return gpus().into_iter().map(|gpu| with_card(0, gpu)).collect();
    }
    vec![with_card(1, testing::settings(&two_cards().settings()))]
}

fn delay(simulator: &Simulator, stream: i64, pause: Duration) {
    simulator.set(Knob::DelayedStream, stream);
    simulator.set(Knob::DelayMicroseconds, pause.as_micros() as i64);
}

/// A row for each of these experts.
fn choosing(experts: &[usize]) -> Vec<f32> {
    experts.iter().flat_map(|&expert| (0..OneExpert::COLUMNS).map(move |column| f32::from(column == expert))).collect()
}

fn run((bench, moe): &mut (Bench, Moe), input: &[f32]) -> Vec<f32> {
    let Bench { x, y, .. } = *bench;
    bench.run(input, |ops| ops.moe(y, x, moe))
}

#[test]
fn a_further_card_gives_the_reference_bits() {
    use Format::*;
    for settings in machines() {
        for formats in [[Q2_0; 3], [IQ3_S, IQ2_XS, IQ4_NL], [Q6_K, F16, BF16], [F16; 3]] {
            let layer = OneExpert::new(formats);
            let mut loaded = layer.load(&settings);
            for rows in [1, 4, 32, 4] {
                let (input, expected) = layer.case(rows);
                assert!(run(&mut loaded, &input) == expected, "{formats:?}, {rows} rows");
            }
            let Counters { routed_to_vram, routed_to_expert_gpus, routed_to_cpu, .. } = loaded.0.backend.counters();
            assert!((1..routed_to_vram).contains(&routed_to_expert_gpus), "{formats:?}: {routed_to_expert_gpus}");
            assert_eq!(routed_to_vram + routed_to_cpu, 41, "{formats:?}: more means that a window was computed again");
        }
    }
}

#[test]
fn prefill_chunks_of_any_length_are_as_on_one_card() {
    for settings in machines() {
        let layer = OneExpert::new([Format::Q8_0; 3]);
        let mut alone = layer.load(&Settings { expert_gpus: Vec::new(), ..settings.clone() });
        let mut loaded = layer.load(&settings);
        for rows in [5, 40, 5, SHORT_PROMPT + 1, 5] {
            let (input, _) = layer.case(rows);
            assert!(run(&mut loaded, &input) == run(&mut alone, &input), "{rows} rows");
        }
    }
}

#[test]
fn a_further_card_takes_in_the_experts_in_use_from_ram_or_the_files() {
    for (gpu, budget) in machines().iter().flat_map(|gpu| [(gpu, None), (gpu, Some(0.0))]) {
        let mut loaded =
            OneExpert::new([Format::Q8_0; 3]).load(&Settings { resident_budget_gib: budget, ..gpu.clone() });
        let input = choosing(&[0, 1, 4, 5]);
        let expected = run(&mut loaded, &input);
        let start = Instant::now();
        while loaded.0.backend.counters().routed_to_expert_gpus < 4 {
            assert!(run(&mut loaded, &input) == expected && start.elapsed() < Duration::from_secs(60));
        }
        assert_eq!(loaded.0.backend.counters().swaps, 2);
    }
}

#[test]
fn either_card_computes_its_experts_while_the_other_is_held_up() {
    strata_sim::needs_simulator!();
    let simulator = two_cards();
    let settings = with_card(1, testing::settings(&simulator.settings()));
    let settings = Settings { micro_batches: Some(false), adapt_swaps: 0, ..settings };
    let layer = OneExpert::new([Format::Q8_0; 3]);
    // The kernels of one layer that have surely begun within a time, while a stream pauses before each of its own.
    let begun = |experts: [usize; 2], stream, pause, time| {
        let (Bench { mut backend, x, y, .. }, moe) = layer.load(&settings);
        let input = choosing(&experts);
        let mut run_pass = move || {
            let rows = [0, 1].map(|position| Row { position, ..Row::default() });
            let pass = Pass {
                stage: Stage::Target,
                rows: &rows,
                is_chunk: false,
                is_short_prompt: true,
                outputs: 0..0,
                embeddings: &&input[..],
                ngrams: &[],
                cancelled: None,
                meanwhile: None,
            };
            backend.run(&pass, &|ops| ops.embed(x).and_then(|()| ops.moe(y, x, &moe))).unwrap();
        };
        // The first pass also uploads a page table.
        run_pass();
        let before = simulator.get(Knob::Kernels);
        delay(&simulator, stream, pause);
        let start = Instant::now();
        let pass = thread::spawn(run_pass);
        let mut begun = 0;
        while let (has_ended, count, true) = (pass.is_finished(), simulator.get(Knob::Kernels), start.elapsed() < time)
        {
            begun = (count - before) as u32;
            if has_ended {
                break;
            }
            thread::sleep(Duration::from_millis(1));
        }
        delay(&simulator, stream, Duration::ZERO);
        pass.join().unwrap();
        begun
    };
    let [first, both] = [[0, 1], [0, 2]].map(|experts| begun(experts, FIRST_STREAM, Duration::ZERO, Duration::MAX));
    assert_eq!(both, first + 3, "the second card quantises, and computes two layers");

    // A busy machine may need longer pauses. None is so long that the window is abandoned and counted twice.
    let pauses = [50, 100, 200, 400, 400].map(Duration::from_millis);
    // All of the first card's kernels begin before any of the second's can.
    assert!(pauses.iter().any(|&pause| begun([0, 2], SECOND_STREAM, pause, pause) == first));
    // All of the second card's begin before the first can get to its last two: `ffn_output` and `combine`.
    assert!(pauses.iter().any(|&pause| begun([0, 2], FIRST_STREAM, pause, pause * (first - 1)) == both - 2));
}

#[test]
fn a_window_that_a_further_card_is_late_for_is_computed_again() {
    strata_sim::needs_simulator!();
    let simulator = two_cards();
    let layer = OneExpert::new([Format::Q8_0; 3]);
    for micro_batches in [false, true].map(Some) {
        let mut loaded = layer.load(&Settings {
            micro_batches,
            adapt_swaps: 0,
            ..with_card(1, testing::settings(&simulator.settings()))
        });
        let (input, expected) = layer.case(5);
        delay(&simulator, SECOND_STREAM, Duration::from_millis(250));
        assert!(run(&mut loaded, &input) == expected);
        assert_eq!(loaded.0.backend.counters().routed_to_expert_gpus, 2, "its one row is computed twice");
        delay(&simulator, SECOND_STREAM, Duration::ZERO);
        assert!(run(&mut loaded, &input) == expected);
    }
}

#[test]
fn a_failed_call_of_either_card_gives_an_error_or_the_right_answer_and_leaks_nothing() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(two_cards(), FIXTURES[0]);
    let work = || rig.answer(&rig.open(&[("expert_gpus", "1")])?, 2);
    let expected = work().unwrap();
    let counts = [Knob::Allocations, Knob::Calls].map(|counter| rig.simulator.get(counter));
    let mut named = 0;
    for (count, countdown) in counts.into_iter().zip([Knob::RefuseIn, Knob::FailIn]) {
        for point in (1..=count).step_by(count as usize / 16) {
            rig.simulator.set(countdown, point);
            match work() {
                Ok(answer) => assert_eq!(answer, expected, "{countdown:?} {point}"),
                Err(error) => {
                    assert!(error.to_string().contains(" failed: "), "{countdown:?} {point}: {error}");
                    named += usize::from(error.to_string().contains("GPU 1 of expert_gpus"));
                }
            }
            assert_eq!(rig.simulator.get(Knob::Objects), 0, "{countdown:?} {point}");
        }
        rig.simulator.set(countdown, 0);
    }
    assert!(named > 0);
}

#[test]
fn a_further_card_that_hangs_is_named_and_leaks_nothing() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(two_cards(), FIXTURES[0]);
    for stream in [SECOND_STREAM, SECOND_COPIES] {
        let engine = rig.open(&[("expert_gpus", "1"), ("gpu_timeout_ms", "1500")]).unwrap();
        delay(&rig.simulator, stream, Duration::from_secs(4));
        let error = rig.answer(&engine, 3).and_then(|_| engine.release_vram()).unwrap_err();
        assert!(error.kind() == ErrorKind::Device && error.to_string().contains("GPU 1 of expert_gpus"), "{error}");
        delay(&rig.simulator, stream, Duration::ZERO);
        drop(engine);
        let start = Instant::now();
        while rig.simulator.get(Knob::Objects) > 0 {
            assert!(start.elapsed() < Duration::from_secs(60), "objects are left");
            thread::sleep(Duration::from_millis(5));
        }
        assert_eq!(rig.simulator.get(Knob::FreedEarly), 0);
    }
}
