//! A request that resumes no prefix gives the same bits, whatever the card holds and whatever else it does.

use std::path::Path;

use strata_sim::{Knob, Simulator};

use super::rig::FIXTURES;
use super::*;
use crate::gguf::{Gguf, Tensor, Writer};
use crate::gpu::driver::testing;
use crate::quant::reference_matmul_by;
use crate::{Config, Engine, Event, Input, Request, Stream};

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
    for formats in [[Q2_0; 3], [IQ3_S, IQ2_XS, IQ4_NL], [Q4_K, Q6_K, Q5_1], [Q2_K, Q8_0, BF16]] {
        let layer = OneExpert::new(formats);
        let has_mmq = !formats.contains(&BF16);
        let (input, reference) = layer.case_by(Summation::Running, 45);
        let mut expected = has_mmq.then_some(reference);
        for settings in gpus().into_iter().flat_map(placements) {
            let (mut bench, moe) = layer.load(&settings);
            let Bench { x, y, .. } = bench;
            let found = bench.run(&input, |ops| ops.moe(y, x, &moe));
            assert!(
                found == *expected.get_or_insert_with(|| found.clone()),
                "{formats:?}, {:?}",
                settings.expert_cache
            );
            if settings.prefill_cpu_share == Some(1.0) {
                assert_eq!(bench.backend.counters().routed_to_cpu > 0, has_mmq, "{formats:?}");
            }
        }
    }
}

/// Copies the fixture that has every kind of layer, with quantised experts, which the CPU can help with.
fn write_model(path: &Path) {
    let gguf = Gguf::open(&strata_sim::repository().join("fixtures").join(FIXTURES[0]).join("model.gguf")).unwrap();
    let mut writer = Writer::default();
    let mut data = Vec::new();
    let (keys, tensors) = gguf.contents();
    keys.iter().for_each(|(name, value)| _ = writer.key(name, value.clone()));
    for name in tensors {
        let Tensor { shape, rows } = gguf.tensor(name).unwrap().unwrap();
        let mut bytes = vec![0; rows.bytes()];
        let mut format = rows.format;
        rows.read(0, &mut bytes).unwrap();
        if name.contains("_exps") {
            format = Format::Q2_0;
            bytes = random_blocks(format, rows.count * rows.columns, data.len() as u64);
        }
        writer.tensor(name, &shape, format);
        data.extend(bytes);
    }
    let mut file = writer.create(path).unwrap();
    file.write(&data).and_then(|()| file.finish()).unwrap();
}

fn open(gpu: &strata_sim::GpuSettings, model: &Path, settings: &str) -> crate::Result<Engine> {
    let mut config = Config::new();
    config.set("model", model.to_str().unwrap())?;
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

fn submit(engine: &Engine, prompt: &[u32], max_tokens: usize) -> Stream {
    let mut request = Request::new(Input::Tokens(prompt.to_vec()));
    request.max_tokens = Some(max_tokens);
    request.ignore_eos = true;
    request.seed = Some(7);
    request.logprobs = Some(0);
    engine.submit(&request).unwrap()
}

/// Each token and its log-probability, which any other rounding would change.
fn read(stream: &Stream) -> Vec<(u32, f32)> {
    let mut answer = Vec::new();
    let done = stream.read_all(|event| -> crate::Result<()> {
        if let Event::Token(token) = event {
            answer.push((token.id, token.logprob));
        }
        Ok(())
    });
    assert_eq!(done.unwrap().usage.cached_tokens, 0);
    answer
}

#[test]
fn an_answer_ignores_the_cache_the_cuts_and_other_requests() {
    let folder = tempfile::tempdir().unwrap();
    let model = &folder.path().join("model.gguf");
    write_model(model);
    for gpu in &strata_sim::gpus() {
        // Its last pass is shorter than a window wherever passes are short, and the indexer leaves positions out.
        let tokens = &prompt(1, 133);
        let expected = read(&submit(&open(gpu, model, "").unwrap(), tokens, 4));
        for settings in ["expert_cache=5 prefill=40 prefill_cpu_share=1 threads=2", "expert_cache=0 prefill=70"] {
            assert_eq!(read(&submit(&open(gpu, model, settings).unwrap(), tokens, 4)), expected, "{settings}");
        }

        // An earlier prompt that parts from this one asks for a checkpoint there, and an answer shortens the passes.
        let engine = open(gpu, model, "expert_cache=12 parallel=2 prefill=200").unwrap();
        read(&submit(&engine, &[&tokens[..107], &prompt(2, 3)].concat(), 1));
        let other = submit(&engine, &prompt(3, 5), 12);
        assert_eq!(read(&submit(&engine, tokens, 4)), expected);
        assert_eq!(read(&other), read(&submit(&open(gpu, model, "").unwrap(), &prompt(3, 5), 12)));
    }
}

#[test]
fn the_smallest_card_that_takes_a_model_gives_the_same_answer() {
    strata_sim::needs_simulator!();
    let folder = tempfile::tempdir().unwrap();
    let model = &folder.path().join("model.gguf");
    write_model(model);
    let simulator = Simulator::default();
    let tokens = prompt(1, 100);
    let open = || open(&simulator.settings(), model, "vram_reserve_mib=0 expert_cache=5");
    let expected = read(&submit(&open().unwrap(), &tokens, 3));

    let mut too_small = 0;
    let mut enough = open().unwrap().plan().vram_bytes as i64;
    while enough - too_small > 64 << 10 {
        let bytes = too_small.midpoint(enough);
        simulator.set(Knob::VramBytes, bytes);
        if open().is_ok() { enough = bytes } else { too_small = bytes }
    }
    simulator.set(Knob::VramBytes, enough);
    assert_eq!(read(&submit(&open().unwrap(), &tokens, 3)), expected);
}
