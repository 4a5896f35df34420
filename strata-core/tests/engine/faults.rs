//! Planning, loading, and what is left after something goes wrong.

use std::path::Path;

use strata_core::{Config, Device, Engine, ErrorKind, Log, Plan};

use crate::support::*;

on_every_backend!(a_nan_is_an_error_and_the_next_request_is_clean, the_plan_is_what_loads_and_a_load_can_be_cancelled);

/// Copies a fixture with NaN in one token's embedding. The embeddings are its first tensor, in F16.
fn poison(name: &str, token: usize, copy: &Path) {
    let mut bytes = std::fs::read(fixture(name, "model.gguf")).unwrap();
    let number = |at: usize| u32::from_le_bytes(bytes[at..at + 4].try_into().unwrap()) as usize;
    let first = b"token_embd.weight";
    let mut at = bytes.windows(first.len()).position(|window| window == first).unwrap() - 8;
    let width = number(at + 8 + first.len() + 4);
    for _ in 0..number(8) {
        at += 8 + number(at);
        at += 4 + 8 * number(at) + 4 + 8;
    }
    bytes[at.next_multiple_of(32) + 2 * width * token..][..2 * width].fill(0xff);
    std::fs::write(copy, bytes).unwrap();
}

fn a_nan_is_an_error_and_the_next_request_is_clean(machine: &Machine) {
    for name in FIXTURES {
        let file = strata_sim::TempFile::default();
        poison(name, 77, file.path());
        let (engine, healthy) = (machine.open_file(file.path(), "short_read=0"), greedy(&tokens(1, 6), 4));
        let before = ask(&engine, &healthy);

        let mut in_answer = greedy(&tokens(1, 8), 4);
        in_answer.logit_bias = vec![(77, 100.0)];
        let in_prompt = greedy(&[tokens(1, 7), vec![77], tokens(2, 30)].concat(), 4);
        for request in [in_answer, in_prompt] {
            assert_eq!(Answer::read(&engine.submit(&request).unwrap()).unwrap_err().kind(), ErrorKind::Numeric);
            let after = ask(&engine, &healthy);
            assert_eq!(after.cached(), 0);
            assert_eq!(after, before, "{name}");
        }
        assert!(engine.health().is_ok());
        assert_eq!(engine.statistics().failures, 2);
    }
}

fn the_plan_is_what_loads_and_a_load_can_be_cancelled(machine: &Machine) {
    let config = machine.qwen4("parallel=2");
    let cancelled = Engine::open_with(&config, Log::default(), |_, _| false);
    assert_eq!(cancelled.err().map(|error| error.kind()), Some(ErrorKind::Cancelled));

    let (plan, mut reports) = (Plan::new(&config, &Log::default()).unwrap(), Vec::new());
    let engine = Engine::open_with(&config, Log::default(), |done, total| {
        reports.push((done, total));
        true
    });
    assert_eq!(*engine.unwrap().plan(), plan);
    assert!(reports.is_sorted() && reports.last().is_some_and(|(done, total)| done == total), "{reports:?}");
    assert_eq!((plan.context, plan.parallel, plan.draft_head, plan.experts), (512, 2, true, 48));
    let selected = Device::list(&config).unwrap().into_iter().find(|device| device.selected);
    assert_eq!(selected.is_some_and(|device| plan.device.contains(&device.name)), plan.on_gpu);
}

/// An engine, and what it logged as it opened.
fn open_logged(config: &Config) -> (Engine, Vec<String>) {
    let (tell, lines) = std::sync::mpsc::channel();
    let engine = Engine::open_with(config, Log::new(move |_, line| _ = tell.send(line.to_owned())), |_, _| true);
    (engine.unwrap(), lines.try_iter().collect())
}

#[test]
fn auto_falls_back_to_the_cpu_with_a_reason_and_a_demanded_gpu_does_not() {
    let (engine, lines) = open_logged(&Machine::cpu().qwen4("backend=auto gpu=200"));
    let reason = engine.plan().fallback.clone().unwrap();
    assert!(!engine.plan().on_gpu && lines.concat().contains(&reason), "{reason}");
    let demanded = Engine::open(&Machine::cpu().qwen4("backend=cuda gpu=200"));
    assert_eq!(demanded.err().map(|error| error.kind()), Some(ErrorKind::Config));
}

#[test]
fn a_download_that_has_its_length_but_not_its_end_draws_a_warning() {
    let file = strata_sim::TempFile::default();
    let mut bytes = std::fs::read(fixture(QWEN4, "model.gguf")).unwrap();
    let warnings = |bytes: &[u8]| {
        std::fs::write(&file, bytes).unwrap();
        let (_, lines) = open_logged(&Machine::cpu().config(file.path(), ""));
        lines.iter().filter(|line| line.contains("has not finished")).count()
    };
    assert_eq!(warnings(&bytes), 0);
    let received = bytes.len() * 3 / 4;
    bytes[received..].fill(0);
    assert_eq!(warnings(&bytes), 1);
}

#[test]
fn a_prompt_that_does_not_fit_is_refused_with_both_numbers() {
    let engine = Machine::cpu().open(QWEN4, "max_context=50");
    for length in [50, 73] {
        let error = engine.submit(&greedy(&tokens(1, length), 1)).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::ContextFull);
        assert!(error.to_string().contains(&format!("{length} tokens")) && error.to_string().contains("of 50"));
    }
    assert_eq!(ask(&engine, &greedy(&tokens(1, 49), 9)).tokens.len(), 1);
}

#[test]
fn an_idle_engine_gives_its_vram_back_when_told_to() {
    let engine = Machine::cpu().open(QWEN4, "release_after_s=1");
    let before = ask(&engine, &greedy(&tokens(1, 5), 3));
    while !engine.statistics().vram_released {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    engine.reclaim_vram().unwrap();
    assert_eq!(ask(&engine, &greedy(&tokens(1, 5), 3)), before);
}
