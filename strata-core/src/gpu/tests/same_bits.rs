//! A request that resumes no prefix gives the same bits, whatever the card holds and whatever else it does.

use strata_sim::TempFile;
use strata_sim::{Knob, Simulator};

use super::rig::{Answer, FIXTURES, greedy, read};
use super::*;
use crate::gpu::driver::testing;
use crate::model::tests::{fixture, repack};
use crate::quant::reference_matmul_by;
use crate::{Config, Engine, Request};

#[test]
fn mmq_gives_the_reference_bits_in_every_format_and_form() {
    for settings in testing::gpus_in_every_form() {
        let settings = Settings { dense_mmq: true, ..settings };
        multiply_every_format(&settings, (32, 160), &[35], |format, bytes, x, found| {
            let mut expected = vec![0.0; found.len()];
            reference_matmul_by(Summation::Running, format, bytes, x.len() / 35, x, &mut expected);
            let has_mmq = format.is_quantised() && format != Format::Q2_K;
            assert!(!has_mmq || found == expected, "{format:?}, {:?}", settings.kernel_dir);
        });
    }
}

#[test]
fn a_chunks_expert_gives_the_same_bits_wherever_it_is_computed() {
    use Format::*;
    for formats in [[Q2_0; 3], [IQ3_S, IQ2_XS, IQ4_NL], [Q4_K, Q6_K, Q5_1], [NVFP4, MXFP4, NVFP4], [Q2_K, Q8_0, BF16]] {
        let layer = OneExpert::new(formats);
        let has_mmq = !formats.contains(&BF16);
        let (input, reference) = layer.case_by(Summation::Running, 45);
        let mut expected = has_mmq.then_some(reference);
        for settings in gpus().into_iter().flat_map(placements) {
            let (mut bench, moe) = layer.load(&settings);
            let Bench { x, y, .. } = bench;
            let found = bench.run(&input, |ops| ops.moe(y, x, &moe));
            let expected = expected.get_or_insert_with(|| found.clone());
            assert!(found == *expected, "{formats:?}, {:?}", settings.expert_cache);
            if settings.prefill_cpu_share == Some(1.0) {
                assert_eq!(bench.backend.counters().routed_to_cpu > 0, has_mmq, "{formats:?}");
            }
        }
    }
}

/// A copy of the fixture that has every kind of layer, with quantised experts, which the CPU can help with.
fn quantised_model() -> TempFile {
    repack::edit(&fixture(FIXTURES[0], "model.gguf"), |_, _, tensors| {
        for (seed, tensor) in (0..).zip(tensors).filter(|(_, tensor)| tensor.name.contains("_exps")) {
            tensor.format = Format::Q2_0;
            tensor.bytes = random_blocks(tensor.format, tensor.shape.iter().product(), seed);
        }
    })
}

fn open(gpu: &strata_sim::GpuSettings, model: &TempFile, settings: &str) -> crate::Result<Engine> {
    let mut config = Config::new();
    config.set("model", model.path().to_str().unwrap())?;
    gpu.iter().try_for_each(|(key, value)| config.set(key, value))?;
    for setting in format!("threads=1 max_context=256 {settings}").split_whitespace() {
        let (key, value) = setting.split_once('=').unwrap();
        config.set(key, value)?;
    }
    Engine::open(&config)
}

fn prompt(seed: u64, tokens: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..tokens).map(|_| random.u32(100..290)).collect()
}

fn seeded(prompt: &[u32], tokens: usize) -> Request {
    Request { temperature: None, seed: Some(7), ..greedy(prompt, tokens) }
}

fn answer(engine: &Engine, prompt: &[u32], tokens: usize) -> Answer {
    read(&engine.submit(&seeded(prompt, tokens)).unwrap()).unwrap()
}

#[test]
fn an_answer_ignores_the_cache_the_cuts_and_other_requests() {
    let model = &quantised_model();
    for gpu in &strata_sim::gpus() {
        // Its last pass is shorter than a window wherever passes are short, and the indexer leaves positions out.
        let tokens = &prompt(1, 133);
        let expected = answer(&open(gpu, model, "").unwrap(), tokens, 4);
        for settings in ["expert_cache=5 prefill=40 prefill_cpu_share=1 threads=2", "expert_cache=0 prefill=70"] {
            assert_eq!(answer(&open(gpu, model, settings).unwrap(), tokens, 4), expected, "{settings}");
        }

        // An earlier prompt that parts from this one asks for a checkpoint there, and an answer shortens the passes.
        let engine = open(gpu, model, "expert_cache=12 parallel=2 prefill=200").unwrap();
        answer(&engine, &[&tokens[..107], &prompt(2, 3)].concat(), 1);
        let other = engine.submit(&seeded(&prompt(3, 5), 12)).unwrap();
        assert_eq!(answer(&engine, tokens, 4), expected);
        assert_eq!(read(&other).unwrap(), answer(&open(gpu, model, "").unwrap(), &prompt(3, 5), 12));
    }
}

#[test]
fn the_smallest_card_that_takes_a_model_gives_the_same_answer() {
    strata_sim::needs_simulator!();
    let model = &quantised_model();
    let simulator = Simulator::default();
    let tokens = prompt(1, 100);
    let open = || open(&simulator.settings(), model, "vram_reserve_mib=0 expert_cache=5");
    let expected = answer(&open().unwrap(), &tokens, 3);

    let mut too_small = 0;
    let mut enough = open().unwrap().plan().vram_bytes as i64;
    while enough - too_small > 64 << 10 {
        let bytes = too_small.midpoint(enough);
        simulator.set(Knob::VramBytes, bytes);
        if open().is_ok() { enough = bytes } else { too_small = bytes }
    }
    simulator.set(Knob::VramBytes, enough);
    assert_eq!(answer(&open().unwrap(), &tokens, 3), expected);
}
