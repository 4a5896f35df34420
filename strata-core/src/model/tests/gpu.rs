//! What only a GPU can get wrong: where experts live, the exact switches, an 8-bit KV cache and prompt chunks.

use super::*;
use crate::config::KvChoice;

/// A chunk rounds activations to FP16, which the oracle's bounds leave out. Rounding them to BF16 gives it 0.15.
pub const CHUNK_TOLERANCE: f32 = 0.15 / 2.0;

fn on_every_gpu(fixtures: &[&str], test: impl Fn(&Settings, &str)) {
    for gpu in gpus() {
        fixtures.iter().for_each(|name| test(&Settings { threads: Some(2), ..gpu.clone() }, name));
    }
}

#[test]
fn logits_match_the_oracle_and_each_other_with_none_some_and_all_experts_in_vram() {
    on_every_gpu(&WITH_EXPERTS, |gpu, name| {
        let tokens = tokens(name);
        let all = read(&mut open(gpu, name), 0, &tokens, 0, 1);
        assert_close(&all, &expected(name, "logits.f32"), tolerance(gpu), name);
        for (experts, pcie_frac) in [(0, Some(0.0)), (0, Some(1.0)), (9, None)] {
            let mut model = open(&Settings { expert_cache: Some(experts), pcie_frac, ..gpu.clone() }, name);
            let step = if pcie_frac == Some(1.0) { 8 } else { 1 };
            assert_close(&read(&mut model, 0, &tokens, 0, step), &all, 0.0, (name, experts, pcie_frac));
            assert_eq!(model.backend.footprint().experts_in_vram, experts);
        }
    });
}

#[test]
fn no_exact_switch_changes_a_bit() {
    type Flip = fn(&mut Settings);
    let switches: [(&str, Flip); 8] = [
        ("micro_batches", |settings| settings.micro_batches = Some(true)),
        ("head_mix_multi", |settings| settings.head_mix_multi = false),
        ("one_token_commit", |settings| settings.one_token_commit = false),
        ("mtp_shared_branch", |settings| settings.mtp_shared_branch = false),
        ("sh_stream", |settings| settings.sh_stream = false),
        ("graphs", |settings| settings.graphs = false),
        ("stepped", |settings| settings.stepped = true),
        ("dbg_nan", |settings| settings.dbg_nan = true),
    ];
    on_every_gpu(&WITH_MTP, |gpu, name| {
        let logits = |settings: &Settings| {
            let mut model = open(settings, name);
            let tokens = &tokens(name)[..10];
            let mut logits = read_drafts(&mut model, tokens, 3);
            for (start, rows) in [(0, 1), (1, 1), (2, 3), (5, 1)] {
                model
                    .forward(&[Run { slot: 1, tokens: &tokens[..start + rows], start, tentative: true }], 0..rows)
                    .unwrap();
                append_logits(&mut model, rows, &mut logits);
                model.backend().commit(1, rows);
            }
            logits
        };
        let usual = Settings { expert_cache: Some(12), micro_batches: Some(false), ..gpu.clone() };
        let expected = logits(&usual);
        for (switch, flip) in switches {
            let mut settings = usual.clone();
            flip(&mut settings);
            assert_close(&logits(&settings), &expected, 0.0, (name, switch));
        }
    });
}

#[test]
fn micro_batches_change_no_bit_wherever_they_cut_a_window() {
    on_every_gpu(&WITH_EXPERTS, |gpu, name| {
        let tokens = tokens(name);
        let logits = |micro_batches, kv_resident| {
            let settings = Settings { expert_cache: Some(9), pcie_frac: Some(0.6), kv_resident, ..gpu.clone() };
            let mut model = open(&Settings { micro_batches: Some(micro_batches), ..settings }, name);
            let mut logits = Vec::new();
            let mut held = [0; 2];
            // For each slot, the rows of a window and those that are kept.
            for window in [[(5, 3), (0, 0)], [(8, 8), (2, 1)], [(2, 2), (8, 6)], [(3, 1), (3, 3)], [(1, 1), (1, 1)]] {
                let run = |slot: usize| Run {
                    slot,
                    tokens: &tokens[..held[slot] + window[slot].0],
                    start: held[slot],
                    tentative: true,
                };
                let runs = Vec::from_iter((0..2).filter(|&slot| window[slot].0 > 0).map(run));
                let rows = window[0].0 + window[1].0;
                model.forward(&runs, 0..rows).unwrap();
                append_logits(&mut model, rows, &mut logits);
                for Run { slot, .. } in runs {
                    model.backend().commit(slot, window[slot].1);
                    held[slot] += window[slot].1;
                }
            }
            logits
        };
        let expected = logits(false, 0);
        [0, 7].into_iter().for_each(|lines| assert_close(&logits(true, lines), &expected, 0.0, (name, lines)));
    });
}

#[test]
fn any_chunking_agrees_with_the_oracle() {
    on_every_gpu(&FIXTURES, |gpu, name| {
        let tokens = tokens(name);
        let expected = expected(name, "logits.f32");
        for (step, expert_cache) in [(tokens.len(), None), (37, Some(12))] {
            let logits = read(&mut open(&Settings { expert_cache, ..gpu.clone() }, name), 1, &tokens, 0, step);
            assert_close(&logits, &expected, CHUNK_TOLERANCE, (name, step));
        }
    });
}

#[test]
fn a_paged_kv_cache_changes_no_bit() {
    on_every_gpu(&FIXTURES, |gpu, name| {
        let outcome = |kv_resident| {
            let mut model = open(&Settings { kv_resident, ..gpu.clone() }, name);
            let tokens = tokens(name);
            // Other text leaves its KV entries in the lines of both slots, to be replaced by rows and by parked pages.
            (0..2).for_each(|slot| drop(read(&mut model, slot, &tokens[50..66], 0, 8)));
            let mut logits = read(&mut model, 0, &tokens[..4], 0, 4);
            logits.extend(read(&mut model, 0, &tokens[..44], 4, 40));
            let backend = model.backend();
            let checkpoint = backend.checkpoint(0).unwrap();
            let pages = backend.read_pages(0, 0..1).unwrap();
            backend.write_pages(1, 0, &pages).unwrap();
            backend.restore(1, &checkpoint).unwrap();
            (0..2).for_each(|slot| logits.extend(read(&mut model, slot, &tokens[..56], 44, 3 + slot)));
            (logits, model.backend.footprint())
        };
        let (expected, whole) = outcome(0);
        for kv_resident in [7, 100] {
            let (logits, paged) = outcome(kv_resident);
            assert_close(&logits, &expected, 0.0, (name, kv_resident));
            assert!(paged.ram > whole.ram, "{name}");
        }
    });
}

#[test]
fn drafts_follow_a_chunk() {
    on_every_gpu(&WITH_MTP, |gpu, name| {
        let mut model = open(gpu, name);
        let tokens = tokens(name);
        let rows = 40;
        let row = |position| (Row { position, source: position, ..Row::default() }, tokens[position + 1]);
        model.forward(&[Run { slot: 0, tokens: &tokens[..rows], start: 0, tentative: false }], 0..0).unwrap();
        model.draft(Stage::Draft, &(0..rows - 1).map(row).collect::<Vec<_>>(), 0..0).unwrap();
        model.draft(Stage::Draft, &[row(rows - 1)], 0..1).unwrap();
        let expected = expected(name, "mtp_logits.f32");
        let vocabulary = model.vocabulary();
        let expected = &expected[(rows - 1) * vocabulary..][..vocabulary];
        assert_close(model.backend().logits(0).unwrap(), expected, tolerance(gpu), name);
    });
}

#[test]
fn an_eight_bit_kv_cache_follows_the_cpus() {
    on_every_gpu(&FIXTURES, |gpu, name| {
        let logits = |settings: &Settings| {
            read(&mut open(&Settings { kv: KvChoice::Int8, ..settings.clone() }, name), 0, &tokens(name), 0, 16)
        };
        let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let on_cpu = logits(&cpu());
        let apart = distance(&logits(gpu), &on_cpu);
        let cost = distance(&on_cpu, &expected(name, "logits.f32"));
        // A value on the edge between two codes may fall either way, so the two cannot agree closely.
        assert!(apart < cost / 2.0, "{name}: {apart} from the CPU, which is {cost} from the oracle");
    });
}

#[test]
fn a_four_bit_kv_cache_follows_the_cpus_in_windows_and_in_ram() {
    on_every_gpu(&FIXTURES[..2], |gpu, name| {
        let tokens = &tokens(name)[..48];
        let logits = |settings: &Settings, step| {
            read(&mut open(&Settings { kv: KvChoice::Int4, ..settings.clone() }, name), 0, tokens, 0, step)
        };
        let distance = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>().sqrt();
        let (on_cpu, on_gpu) = (logits(&cpu(), 16), logits(gpu, 16));
        let oracle = expected(name, "logits.f32");
        let (apart, cost) = (distance(&on_gpu, &on_cpu), distance(&on_cpu, &oracle));
        assert!(apart < cost / 2.0, "{name}: {apart} from the CPU, which is {cost} from the oracle");
        assert_close(&logits(&Settings { kv_resident: 7, ..gpu.clone() }, 12), &on_gpu, 0.0, name);
    });
}

#[test]
fn skipping_the_tail_trades_misses_for_a_change_and_does_nothing_without_misses() {
    for gpu in gpus() {
        let outcome = |settings: &Settings| {
            let mut model = open(settings, FIXTURES[0]);
            let logits = read(&mut model, 0, &tokens(FIXTURES[0])[..12], 0, 2);
            (logits, model.backend().counters().routed_to_cpu)
        };
        let fixed = Settings { pcie_frac: Some(0.0), adapt_swaps: 0, threads: Some(2), ..gpu };
        let tiered = Settings { expert_cache: Some(12), ..fixed.clone() };
        let (exact, misses) = outcome(&tiered);
        let (logits, fewer) = outcome(&Settings { route_tail_skip: 1, ..tiered });
        assert!(fewer < misses && logits != exact && logits.iter().all(|logit| logit.is_finite()));
        assert_eq!(outcome(&Settings { route_tail_skip: 1, ..fixed }), (exact, 0));
    }
}

#[test]
fn released_vram_comes_back_with_the_same_logits() {
    for (gpu, expert_cache) in gpus().iter().flat_map(|gpu| [(gpu, None), (gpu, Some(12))]) {
        let mut model = open(&Settings { expert_cache, ..gpu.clone() }, FIXTURES[0]);
        let tokens = tokens(FIXTURES[0]);
        let before = read(&mut model, 0, &tokens[..16], 0, 8);
        let counters = model.backend().counters();
        model.backend().release_vram().unwrap();
        assert_eq!(model.backend().counters(), counters);
        model.backend().reclaim_vram().unwrap();
        assert_close(&read(&mut model, 0, &tokens[..16], 0, 8), &before, 0.0, expert_cache);
    }
}
