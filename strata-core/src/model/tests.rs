//! The models against the oracle, and against themselves, on every backend.

mod families;
mod gpu;
mod images;
pub mod repack;
mod unbound;

use std::path::{Path, PathBuf};

use super::*;
use crate::backend::{Capacity, Norm, PAGE, WIDEST_WINDOW};
use crate::config::{BackendChoice, Prefill, Settings};
use crate::cpu::{Compute, CpuLoader};
use crate::gpu::GpuLoader;
use crate::gpu::driver::testing::gpus;

pub const FIXTURES: [&str; 5] = ["qwen4exp-tiny", "qwen35moe-tiny", "qwen35-tiny", "qwen3moe-tiny", "qwen3-tiny"];
const WITH_MTP: [&str; 3] = [FIXTURES[0], FIXTURES[1], FIXTURES[2]];
const WITH_EXPERTS: [&str; 3] = [FIXTURES[0], FIXTURES[1], FIXTURES[3]];
/// Those that llama.cpp's converter wrote.
const CONVERTED: [&str; 14] = [
    "granite-tiny",
    "qwen3-converted-tiny",
    "qwen3moe-converted-tiny",
    "qwen35-converted-tiny",
    "qwen35moe-converted-tiny",
    "llama3-tiny",
    "mixtral-tiny",
    "glm4moe-tiny",
    "gpt-oss-tiny",
    "qwen3next-tiny",
    "gemma4-tiny",
    "gemma4moe-tiny",
    "deepseek2-tiny",
    "glm47flash-tiny",
];
const CONVERTED_WITH_MTP: [&str; 5] =
    ["qwen35-converted-tiny", "qwen35moe-converted-tiny", "glm4moe-tiny", "qwen3next-tiny", "glm47flash-tiny"];
/// The oracle's last MTP rows read the MTP head's own output.
const CHAINED: usize = 3;

pub fn cpu() -> Settings {
    Settings { backend: BackendChoice::Cpu, threads: Some(2), ..Settings::default() }
}

/// The CPU, and each GPU with some of the experts in VRAM.
fn backends() -> Vec<Settings> {
    let gpus = gpus().into_iter().map(|gpu| Settings { expert_cache: Some(12), threads: Some(2), ..gpu });
    [cpu()].into_iter().chain(gpus).collect()
}

/// The oracle's bounds: for f32 arithmetic, and with an f16 cache.
fn tolerance(settings: &Settings) -> f32 {
    if settings.backend == BackendChoice::Cpu { 5e-4 } else { 2e-2 }
}

pub fn fixture(name: &str, file: &str) -> PathBuf {
    strata_sim::repository().join("fixtures").join(name).join(file)
}

fn tokens(name: &str) -> Vec<u32> {
    std::fs::read_to_string(fixture(name, "tokens.txt")).unwrap().lines().map(|id| id.parse().unwrap()).collect()
}

fn expected(name: &str, file: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&std::fs::read(fixture(name, file)).unwrap())
}

type Unloaded = Model<Box<dyn Loader>>;

pub fn declare_within(settings: &Settings, context: usize, model: &Path, draft: Option<&Path>) -> Result<Unloaded> {
    declare_for(settings, Capacity::new(2, context), model, draft)
}

fn declare_for(settings: &Settings, capacity: Capacity, model: &Path, draft: Option<&Path>) -> Result<Unloaded> {
    let log = Log::default();
    let backend: Box<dyn Loader> = match settings.backend {
        BackendChoice::Cpu => Box::new(CpuLoader::new(settings, capacity, &log)?),
        _ => Box::new(GpuLoader::open(settings, capacity, &log, Compute::new)?),
    };
    let draft = draft.map(Gguf::open).transpose()?;
    Model::declare(&Gguf::open(model)?, draft.as_ref(), true, backend, &log)
}

pub fn open_files(settings: &Settings, model: &Path, draft: Option<&Path>) -> Result<Model> {
    declare_within(settings, 2 * PAGE, model, draft)?.load(&|_, _| Ok(()))
}

pub fn open(settings: &Settings, name: &str) -> Model {
    open_files(settings, &fixture(name, "model.gguf"), None).unwrap()
}

fn append_logits(model: &mut Model, outputs: usize, logits: &mut Vec<f32>) {
    (0..outputs).for_each(|output| logits.extend_from_slice(model.backend().logits(output).unwrap()));
}

/// The logits of `tokens[start..]`, read in passes of `step` rows.
pub fn read(model: &mut Model, slot: usize, tokens: &[u32], start: usize, step: usize) -> Vec<f32> {
    let mut logits = Vec::new();
    for start in (start..tokens.len()).step_by(step) {
        let rows = step.min(tokens.len() - start);
        let run = Run { slot, tokens: &tokens[..start + rows], start, tentative: false };
        for first in (0..rows).step_by(MAX_WINDOW) {
            let outputs = first..rows.min(first + MAX_WINDOW);
            if first == 0 { model.forward(&[run], outputs.clone()) } else { model.more_logits(outputs.clone()) }
                .unwrap();
            append_logits(model, outputs.len(), &mut logits);
        }
    }
    logits
}

/// The MTP head's logits as the oracle lays them out.
fn read_drafts(model: &mut Model, tokens: &[u32], step: usize) -> Vec<f32> {
    let row = |position: usize, source| (Row { position, source, ..Row::default() }, tokens[position + 1]);
    let fed_by_target = tokens.len() - 1 - CHAINED;
    let mut logits = Vec::new();
    let mut last = 0;
    for start in (0..fed_by_target).step_by(step) {
        let end = fed_by_target.min(start + step);
        model.forward(&[Run { slot: 0, tokens: &tokens[..end], start, tentative: false }], 0..0).unwrap();
        let rows: Vec<_> = (start..end).map(|position| row(position, position - start)).collect();
        model.draft(Stage::Draft, &rows, 0..rows.len()).unwrap();
        append_logits(model, rows.len(), &mut logits);
        last = rows.len() - 1;
    }
    for position in fed_by_target..tokens.len() - 1 {
        model.draft(Stage::Chain, &[row(position, std::mem::take(&mut last))], 0..1).unwrap();
        append_logits(model, 1, &mut logits);
    }
    logits
}

#[track_caller]
pub fn assert_close(found: &[f32], expected: &[f32], tolerance: f32, what: impl std::fmt::Debug) {
    assert_eq!(found.len(), expected.len(), "{what:?}");
    for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
        assert!((found - expected).abs() <= tolerance, "{what:?}: value {index} is {found}, not {expected}");
    }
}

fn on_every_backend(fixtures: &[&str], test: impl Fn(&Settings, &str)) {
    backends().iter().for_each(|settings| fixtures.iter().for_each(|name| test(settings, name)));
}

#[test]
fn logits_match_the_oracle_however_the_tokens_are_cut() {
    on_every_backend(&FIXTURES, |settings, name| {
        let mut model = open(settings, name);
        let tokens = tokens(name);
        let single = read(&mut model, 0, &tokens, 0, 1);
        assert_close(&single, &expected(name, "logits.f32"), tolerance(settings), (name, settings.backend));
        for step in [7, MAX_WINDOW] {
            assert_close(&read(&mut model, 0, &tokens, 0, step), &single, 0.0, (name, settings.backend, step));
        }
    });
}

#[test]
fn draft_logits_match_the_oracle() {
    on_every_backend(&WITH_MTP, |settings, name| {
        let logits = read_drafts(&mut open(settings, name), &tokens(name), 5);
        assert_close(&logits, &expected(name, "mtp_logits.f32"), tolerance(settings), (name, settings.backend));
    });
}

#[test]
fn rejected_rows_leave_no_trace() {
    on_every_backend(&FIXTURES, |settings, name| {
        let mut model = open(settings, name);
        let tokens = &tokens(name)[..40];
        let plain = read(&mut model, 0, tokens, 0, MAX_WINDOW);
        let mut logits = Vec::new();
        let mut start = 0;
        for (rows, kept) in [(8, 1), (4, 4), (1, 1), (8, 8), (5, 2), (2, 1), (8, 7), (3, 0), (8, 5), (8, 3), (8, 8)] {
            let mut guessed = tokens[..start + kept].to_vec();
            guessed.resize(start + rows, 77);
            model.forward(&[Run { slot: 1, tokens: &guessed, start, tentative: true }], 0..rows).unwrap();
            append_logits(&mut model, kept, &mut logits);
            model.backend().commit(1, kept);
            start += kept;
        }
        assert_close(&logits, &plain, 0.0, (name, settings.backend));
    });
}

#[test]
fn conversations_in_one_window_do_not_meet() {
    on_every_backend(&FIXTURES, |settings, name| {
        let mut model = open(settings, name);
        let tokens = tokens(name);
        let first = &tokens[..30];
        let second = &tokens[50..68];
        let alone = [first, second].map(|tokens| read(&mut model, 0, tokens, 0, MAX_WINDOW));
        let mut together = [Vec::new(), Vec::new()];
        for step in 0..6 {
            let runs = [
                Run { slot: 1, tokens: &first[..5 * step + 5], start: 5 * step, tentative: false },
                Run { slot: 0, tokens: &second[..3 * step + 3], start: 3 * step, tentative: true },
            ];
            model.forward(&runs, 0..8).unwrap();
            (0..8).for_each(|row| together[row / 5].extend_from_slice(model.backend().logits(row).unwrap()));
            model.backend().commit(0, 3);
        }
        assert_close(&together.concat(), &alone.concat(), 0.0, (name, settings.backend));
    });
}

#[test]
fn a_row_of_the_widest_window_has_the_bits_that_it_has_alone() {
    const RUN: usize = WIDEST_WINDOW / MAX_WINDOW;
    let capacity = Capacity { window_rows: WIDEST_WINDOW, ..Capacity::new(MAX_WINDOW, PAGE) };
    on_every_backend(&FIXTURES[..1], |settings, name| {
        // The least chunk is narrower than this window, and both the CPU and PCIe take misses.
        let settings = Settings { prefill: Prefill::Fixed(40), pcie_frac: Some(0.5), ..settings.clone() };
        let model = declare_for(&settings, capacity, &fixture(name, "model.gguf"), None).unwrap();
        let mut model = model.load(&|_, _| Ok(())).unwrap();
        let tokens = tokens(name);
        // The logits of the target and of the draft head.
        let mut read_together = |slots: Range<usize>| {
            let text = |slot: usize| &tokens[slot % 3..];
            let run = |slot| Run { slot, tokens: &text(slot)[..RUN], start: 0, tentative: true };
            let rows = RUN * slots.len();
            let [mut target, mut draft] = [const { Vec::new() }; 2];
            model.forward(&Vec::from_iter(slots.clone().map(run)), 0..rows).unwrap();
            append_logits(&mut model, rows, &mut target);
            let draft_row = |source| {
                let (slot, position) = (slots.start + source / RUN, source % RUN);
                (Row { slot, position, tentative: false, source, lags: Default::default() }, text(slot)[position + 1])
            };
            model.draft(Stage::Draft, &Vec::from_iter((0..rows).map(draft_row)), 0..rows).unwrap();
            append_logits(&mut model, rows, &mut draft);
            [target, draft]
        };
        let alone = [0, 1, 2].map(|slot| read_together(slot..slot + 1));
        for (stage, together) in read_together(0..MAX_WINDOW).iter().enumerate() {
            let expected = Vec::from_iter((0..MAX_WINDOW).flat_map(|slot| &alone[slot % 3][stage]).copied());
            assert_close(together, &expected, 0.0, (stage, settings.backend));
        }
    });
}

#[test]
fn a_parked_conversation_resumes_in_another_slot() {
    on_every_backend(&FIXTURES, |settings, name| {
        let mut model = open(settings, name);
        let tokens = &tokens(name)[..48];
        read(&mut model, 0, &tokens[..25], 0, MAX_WINDOW);
        model.forward(&[Run { slot: 0, tokens: &tokens[..33], start: 25, tentative: true }], 0..0).unwrap();
        model.backend().commit(0, 5);
        let checkpoint = model.backend().checkpoint(0).unwrap();
        let pages = model.backend().read_pages(0, 0..1).unwrap();
        let continued = read(&mut model, 0, tokens, 30, 9);
        model.backend().write_pages(1, 0, &pages).unwrap();
        model.backend().restore(1, &checkpoint).unwrap();
        assert_close(&read(&mut model, 1, tokens, 30, 9), &continued, 0.0, (name, settings.backend));
    });
}

#[test]
fn too_little_ram_for_the_experts_changes_no_logit() {
    on_every_backend(&WITH_EXPERTS, |settings, name| {
        // The CPU's share of a chunk rounds differently, and would follow the timing.
        let settings = Settings { prefill_cpu_share: Some(0.0), ..settings.clone() };
        let outcome = |settings: &Settings| {
            let mut model = open(settings, name);
            let tokens = &tokens(name)[..52];
            let logits = [read(&mut model, 0, &tokens[..40], 0, 40), read(&mut model, 0, tokens, 40, 4)].concat();
            (logits, model.backend.footprint().ram)
        };
        let (expected, all) = outcome(&settings);
        let mut rationed = vec![Settings { resident_budget_gib: Some(0.0), ..settings.clone() }];
        if settings.backend != BackendChoice::Cpu {
            rationed.push(Settings { resident_experts: true, ..settings });
        }
        for settings in rationed {
            let (logits, ram) = outcome(&settings);
            assert_close(&logits, &expected, 0.0, (name, settings.backend));
            assert!(ram < all, "{name}: {ram} of {all} bytes");
        }
    });
}

#[test]
fn a_summary_holds_the_best_logits_and_their_total() {
    on_every_backend(&FIXTURES, |settings, name| {
        let mut model = open(settings, name);
        let logits = read(&mut model, 0, &tokens(name)[..3], 0, 3);
        for (output, row) in logits.chunks(model.vocabulary()).enumerate() {
            let mut ranked: Vec<_> = (0..).zip(row.iter().copied()).collect();
            ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
            let summary = model.backend().summary(output);
            let best: Vec<_> = summary.best.iter().map(|best| (best.token, best.logit)).collect();
            assert!(!best.is_empty() && ranked.starts_with(&best), "{name}: {best:?}");
            assert_close(&[summary.log_sum_exp], &[row.iter().map(|logit| logit.exp()).sum::<f32>().ln()], 1e-4, name);
        }
    });
}

#[test]
fn stacked_and_split_files_with_a_side_draft_head_give_the_same_logits() {
    for name in WITH_MTP {
        let settings = &cpu();
        let folder = tempfile::tempdir().unwrap();
        let tokens = tokens(name);
        let (shards, side) = repack::stack_and_split(&fixture(name, "model.gguf"), folder.path());
        let mut plain = open(settings, name);
        let mut repacked = open_files(settings, &shards[1], Some(&side)).unwrap();
        assert_close(&read(&mut repacked, 0, &tokens, 0, 32), &read(&mut plain, 0, &tokens, 0, 32), 0.0, name);
        assert_close(&read_drafts(&mut repacked, &tokens, 32), &read_drafts(&mut plain, &tokens, 32), 0.0, name);
        assert!(!open_files(settings, &shards[0], None).unwrap().has_draft());
    }
}

#[test]
fn a_convolution_of_one_tap_equals_one_whose_other_taps_are_zero() {
    let tokens = tokens(FIXTURES[0]);
    let files = [true, false].map(|alone| repack::keep_last_tap(&fixture(FIXTURES[0], "model.gguf"), alone));
    for settings in backends() {
        let settings = Settings { prefill_cpu_share: Some(0.0), ..settings };
        let [alone, padded] = files.each_ref().map(|file| {
            let mut model = open_files(&settings, file.path(), None).unwrap();
            [read(&mut model, 0, &tokens[..36], 0, 36), read(&mut model, 0, &tokens[..42], 36, 3)].concat()
        });
        assert_close(&alone, &padded, 0.0, settings.backend);
    }
}

#[test]
fn another_models_draft_head_is_refused_by_name() {
    let [model, other, _] = WITH_MTP.map(|name| fixture(name, "model.gguf"));
    let message = open_files(&cpu(), &model, Some(&other)).err().unwrap().to_string();
    assert!(message.contains("qwen35moe-tiny") && message.contains("no draft head for a qwen4exp model"), "{message}");
}

#[test]
fn a_norm_after_a_branch_applies_before_the_branchs_scale() {
    let name = "qwen3-tiny";
    for settings in backends() {
        let mut model = declare_within(&settings, 2 * PAGE, &fixture(name, "model.gguf"), None).unwrap();
        let target = &mut model.bound.target;
        let width = target.residual.width;
        // Beside so large an epsilon, a norm only divides by its root. This one then halves, and the scale doubles.
        let norm = Norm::rms(model.backend.declare_vector(vec![5e5; width]), width, 1e12);
        target.normed = Some(model.backend.declare_buffer(width));
        target.branch_scale = 2.0;
        let branches = target.layers.iter_mut().flat_map(|layer| [&mut layer.sequence, &mut layer.feed_forward]);
        branches.for_each(|branch| branch.output_norm = Some(norm));
        let logits = read(&mut model.load(&|_, _| Ok(())).unwrap(), 0, &tokens(name), 0, MAX_WINDOW);
        assert_close(&logits, &expected(name, "logits.f32"), tolerance(&settings), settings.backend);
    }
}
