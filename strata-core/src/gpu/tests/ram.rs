//! The modes for less RAM than experts.

use strata_sim::{Knob, Simulator};

use super::rig::{FIXTURES, Rig};
use super::*;

#[test]
fn every_mode_is_logged_and_gives_the_same_answer_while_copies_lag() {
    strata_sim::needs_simulator!();
    let run = |settings: &[(&str, &str)]| {
        let rig = Rig::new(Simulator::default(), FIXTURES[0]);
        rig.simulator.set(Knob::DelayedStream, 3);
        rig.simulator.set(Knob::DelayMicroseconds, 300);
        let engine = rig.open(settings).unwrap();
        let answers = [(); 2].map(|()| rig.answer(&engine, 10).unwrap());
        assert!(engine.statistics().expert_swaps > 0, "{settings:?}");
        (answers, engine.plan().expert_ram_bytes, rig.messages.text())
    };
    let (expected, all, log) = run(&[]);
    assert!(!log.contains("RAM holds"), "{log}");
    let third = (all as f64 / 3.0 / f64::from(1 << 30)).to_string();
    for (settings, said, most_ram) in [
        (&[("resident_experts", "true")][..], "all that VRAM lacks", all - 1),
        (&[("resident_experts", "true"), ("hip_adapt_kernel_copy", "true")], "all that VRAM lacks", all - 1),
        (&[("resident_budget_gib", &third)], "the most used", all / 3),
        (&[("mmap_experts", "true")], "files are mapped", 0),
    ] {
        let (answers, ram, log) = run(settings);
        assert!(answers == expected && ram <= most_ram && log.contains(said), "{settings:?}: {ram} of {all}, {log}");
    }
}

#[test]
fn chunks_of_any_length_give_the_same_bits_in_every_mode() {
    let layer = OneExpert::new([Format::Q2_0; 3]);
    for gpu in gpus() {
        let usual = Settings { expert_cache: Some(2), prefill_cpu_share: Some(0.5), threads: Some(2), ..gpu };
        let run = |settings: Settings| {
            let (mut bench, moe) = layer.load(&settings);
            let Bench { x, y, .. } = bench;
            let outputs = [1030, 40].map(|rows| bench.run(&layer.case(rows).0, |ops| ops.moe(y, x, &moe)));
            (outputs, bench.backend.counters().bytes_from_files)
        };
        let expected = run(usual.clone()).0;
        assert!(run(Settings { resident_experts: true, ..usual.clone() }) == (expected.clone(), 0));
        for budget in [0.0, 1e-4] {
            let (outputs, read) = run(Settings { resident_budget_gib: Some(budget), ..usual.clone() });
            assert!(outputs == expected && read > 0, "{budget}");
        }
    }
}

#[test]
fn a_victim_of_a_swap_moves_to_ram_and_is_not_read_again() {
    let layer = OneExpert::new([Format::Q2_0; 3]);
    for gpu in gpus() {
        // RAM for the four experts that VRAM lacks, and one more.
        let budget = 5.5 * layer.files[0].iter().map(Vec::len).sum::<usize>() as f32 / (1 << 30) as f32;
        let settings = Settings { expert_cache: Some(2), resident_budget_gib: Some(budget), adapt_decay: 0.5, ..gpu };
        let (mut bench, moe) = layer.load(&settings);
        let Bench { x, y, .. } = bench;
        for rows in (0..3 * OneExpert::EXPERTS).flat_map(|turn| [1 + turn % OneExpert::EXPERTS; 4]) {
            let (input, expected) = layer.case(rows);
            assert!(bench.run(&input[..x.width], |ops| ops.moe(y, x, &moe)) == expected[..y.width]);
        }
        let Counters { swaps, bytes_from_files, .. } = bench.backend.counters();
        assert!(swaps > 6 && bytes_from_files == 0, "{swaps} swaps, {bytes_from_files} bytes");
    }
}
