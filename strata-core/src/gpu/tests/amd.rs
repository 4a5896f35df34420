//! What differs between GPUs: each form of the kernels, rocBLAS, and the ways in which experts reach VRAM.

use strata_sim::{FORMS, Knob, ROCBLAS_VERSION, Simulator};

use super::rig::{FIXTURES, Rig};
use super::*;
use crate::Engine;
use crate::gpu::driver::testing;

const ANSWER_TOKENS: usize = 6;
/// A prompt chunk's distance from the oracle, as in `model/tests/gpu.rs`.
const TOLERANCE: f32 = 0.15 / 2.0;

#[track_caller]
fn assert_follows_the_oracle(rig: &Rig, engine: &Engine, what: impl std::fmt::Debug) {
    let logits = engine.logits(&rig.prompt()).unwrap();
    let mut errors = logits.iter().zip(rig.expected_logits(logits.len())).map(|(found, expected)| found - expected);
    assert_eq!(errors.find(|error| error.is_nan() || error.abs() > TOLERANCE), None, "{what:?}");
}

#[test]
fn both_models_run_in_every_form_with_each_switch_on_and_off() {
    strata_sim::needs_simulator!();
    let switches = ["head_mix_multi", "one_token_commit", "sh_stream", "mtp_shared_branch", "hip_adapt_kernel_copy"];
    for (form, fixture) in FORMS.iter().flat_map(|form| FIXTURES.map(|fixture| (form, fixture))) {
        let rig = Rig::new(Simulator::of_form(form), fixture);
        let [on, off] = ["true", "false"].map(|value| {
            let engine = rig.open(&switches.map(|switch| (switch, value))).unwrap();
            let answer = rig.answer(&engine, ANSWER_TOKENS).unwrap();
            let statistics = engine.statistics();
            assert!(statistics.expert_swaps > 0 && statistics.drafts_offered > 0, "{form}, {fixture}: {statistics:?}");
            answer
        });
        assert_eq!(on, off, "{form}, {fixture}");
        let has_wmma = crate::Architecture(form).has_wmma();
        for wmma in ["true"].into_iter().chain(has_wmma.then_some("false")) {
            assert_follows_the_oracle(&rig, &rig.open(&[("hip_wmma", wmma)]).unwrap(), (form, fixture, wmma));
        }
    }
}

#[test]
fn no_kernel_reaches_past_an_allocation() {
    strata_sim::needs_simulator!();
    strata_sim::under_address_sanitizer(|| {
        let rig = Rig::new(Simulator::of_form("gfx1201"), FIXTURES[0]);
        rig.answer(&rig.open(&[]).unwrap(), ANSWER_TOKENS).unwrap();
    });
}

#[test]
fn a_slow_stream_changes_nothing() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let answer = |settings| rig.answer(&rig.open(settings).unwrap(), ANSWER_TOKENS).unwrap();
    let expected = answer(&[]);
    // The main stream has a hundred times the work of the side stream and of the copies.
    for (stream, microseconds) in [(0, 200), (1, 5000), (3, 5000)] {
        rig.simulator.set(Knob::DelayedStream, stream);
        rig.simulator.set(Knob::DelayMicroseconds, microseconds);
        assert_eq!(answer(&[("graphs", "false")]), expected, "stream {stream}");
    }
}

#[test]
fn without_pinning_the_engine_says_so_and_gives_the_same_answer() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let answer = || rig.answer(&rig.open(&[("hip_adapt_kernel_copy", "true")]).unwrap(), ANSWER_TOKENS).unwrap();
    let pinned = answer();
    assert!(!rig.messages.text().contains("unpinned"));
    rig.simulator.set(Knob::RefusePinning, 1);
    assert_eq!(answer(), pinned);
    assert!(rig.messages.text().contains("unpinned"), "{}", rig.messages.text());
}

#[test]
fn an_apu_holds_each_expert_once() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(Simulator::default(), FIXTURES[0]);
    let expected = rig.answer(&rig.open(&[]).unwrap(), ANSWER_TOKENS).unwrap();
    rig.simulator.set(Knob::Integrated, 1);
    for expert_cache in ["auto", "12"] {
        let engine = rig.open(&[("expert_cache", expert_cache), ("pcie_frac", "auto")]).unwrap();
        let plan = engine.plan();
        assert_eq!(plan.experts_in_vram, if expert_cache == "auto" { plan.experts } else { 0 });
        assert_eq!(rig.answer(&engine, ANSWER_TOKENS).unwrap(), expected, "{expert_cache}");
    }
}

pub fn with_rocblas() -> (Simulator, Settings) {
    let simulator = Simulator::of_form("gfx1030");
    simulator.install_rocblas();
    let settings = Settings { hip_prompt_f16: true, ..testing::settings(&simulator.settings()) };
    (simulator, settings)
}

#[test]
fn products_in_every_form_are_close_to_the_decoded_ones() {
    for form in testing::gpus_in_every_form() {
        assert_chunks_are_close(&Settings { prefill_mmq: true, ..form.clone() }, (64, 160), 35, 1e-2);
        assert_chunks_are_close(&Settings { prefill_mmq: false, ..form }, (64, 160), 35, 1e-3);
    }
}

#[test]
fn rocblas_multiplies_every_format() {
    strata_sim::needs_simulator!();
    let (simulator, settings) = with_rocblas();
    simulator.set(Knob::BlasSolution, 1);
    assert_chunks_are_close(&settings, (288, 160), 35, 1e-3);
    assert_eq!(simulator.get(Knob::BlasSolution), 0);
}

#[test]
fn an_engine_uses_rocblas_and_its_table_and_can_do_without() {
    strata_sim::needs_simulator!();
    let rig = Rig::new(with_rocblas().0, FIXTURES[0]);
    let folder = tempfile::tempdir().unwrap();
    let sizes = || (1..=16).map(|size| 32 * size);
    let rows: String = sizes().flat_map(|n| sizes().map(move |k| format!("f16o {n} {k} {n} 64 -101\n"))).collect();
    let table = format!("STRATA_ROCBLAS_TUNING_V1 gfx1030 {ROCBLAS_VERSION}\n{rows}");
    std::fs::write(folder.path().join(format!("gfx1030-rocblas-{ROCBLAS_VERSION}.txt")), table).unwrap();
    let settings = [("hip_prompt_f16", "true"), ("rocblas_tuning", folder.path().to_str().unwrap())];

    assert_follows_the_oracle(&rig, &rig.open(&settings).unwrap(), "tuned");
    assert!(rig.simulator.get(Knob::TunedProducts) > 0, "{}", rig.messages.text());
    rig.simulator.set(Knob::RefuseProducts, 1);
    assert_follows_the_oracle(&rig, &rig.open(&settings).unwrap(), "refused");
    assert_eq!(rig.messages.text().matches("own kernels").count(), 1, "{}", rig.messages.text());
}
