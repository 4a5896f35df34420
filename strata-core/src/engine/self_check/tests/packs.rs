//! Every tensor role in every format that the published packs of Qwen3.8-Flash-Next and its draft files use for it.

use super::builtin::mixer;
use super::sample::{self, Sizes, VOCABULARY};
use super::*;
use crate::backend::{DeltaShape, Gate, Row, Stage};
use crate::config::KvChoice;
use crate::model::tests::{cpu, open_files};
use crate::model::{Model, Run};
use crate::quant::Format::{self, *};

/// As many as the role with the most formats has.
const PACKS: usize = 12;
const DENSE: &[Format] = &[Q2_0, Q3_K, Q4_K, Q5_K, Q6_K, Q8_0, IQ3_S, IQ4_XS];

fn published_formats(role: &str) -> &'static [Format] {
    match role {
        "ffn_gate_exps" | "ffn_up_exps" => {
            &[Q2_0, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_XS, Q4_K, Q5_K, Q8_0]
        }
        "ffn_down_exps" => &[Q2_0, IQ4_NL, Q5_0, Q5_1, Q8_0],
        "ffn_down_shexp" => &[Q2_0, Q4_0, Q5_0, Q8_0, IQ4_NL],
        "ffn_gate_inp" | "ffn_gate_inp_shexp" | "ssm_alpha" | "ssm_beta" => &[BF16, F32],
        "indexer.q_proj" | "indexer.k_proj" => &[BF16],
        "ple_key" => &[BF16, Q8_0, Q2_0],
        "ple_value" => &[BF16, Q8_0],
        "ple_conv1d" => &[F16, F32],
        "per_layer_token_embd" => &[IQ4_NL, F8_E4M3],
        _ if role.ends_with("_down") => &[BF16, Q8_0, Q4_K, Q6_K],
        _ if role.ends_with("_up") => &[BF16, Q8_0, Q5_0, Q8_0],
        _ if role.ends_with("_inject") => &[BF16, F32, Q4_K, Q6_K, F32, Q8_0],
        _ => DENSE,
    }
}

/// The first packs have one format for all dense matrices, and the last mix formats within a launch.
fn write_pack(path: &Path, sizes: Sizes, pack: usize) {
    sample::write(path, sizes, &|role| {
        let formats = published_formats(role);
        let is_mixed = formats == DENSE && pack >= DENSE.len();
        formats[(pack + if is_mixed { role.bytes().map(usize::from).sum() } else { 0 }) % formats.len()]
    });
}

fn check(operations: &[Operation], settings: &Settings, extent: Extent) {
    check_operations(operations.into(), settings, extent, &Log::new(|_, finding| println!("{finding}"))).unwrap();
}

#[test]
fn every_operation_of_every_pack_agrees_with_the_cpu() {
    let file = strata_sim::TempFile::default();
    // The simulator is slow, and other tests take it through the tiles and the FP16 route.
    let is_real = strata_sim::is_real_gpu();
    let mut operations = Vec::new();
    for pack in 0..PACKS {
        write_pack(file.path(), if is_real { Sizes::REAL } else { Sizes::SMALL }, pack);
        operations.extend(survey(file.path()));
    }
    operations.retain(|operation| is_real || !matches!(operation, Operation::Tiles(..)));
    for gpu in testing::gpus() {
        check(&operations, &gpu, if is_real { Extent::Full } else { Extent::Brief });
        if is_real {
            check(&operations, &Settings { dense_mmq: false, ..gpu }, Extent::Full);
        }
    }
}

#[test]
fn mixers_of_the_real_size_agree_with_the_cpu_and_so_do_those_whose_streams_cut_blocks() {
    let mixers = [
        mixer(2560, 4, 320, [Q8_0, Q8_0], Some(F32)),
        mixer(2560, 4, 320, [Q4_K, Q5_0], Some(Q6_K)),
        mixer(1216, 4, 32, [Q6_K, Q8_0], Some(BF16)),
        mixer(96, 3, 32, [Q8_0, F16], Some(Q4_0)),
        mixer(160, 2, 64, [F32, Q2_0], Some(Q2_0)),
        mixer(64, 6, 32, [BF16, BF16], Some(BF16)),
    ];
    testing::gpus().iter().for_each(|gpu| check(&mixers, gpu, Extent::Brief));
}

#[test]
fn a_delta_net_agrees_with_the_cpu_whatever_its_taps() {
    let shape =
        |taps, head_width| DeltaShape { key_heads: 1, value_heads: 2, head_width, taps, neighbours_share: false };
    let layers =
        [shape(1, 32), shape(3, 48), shape(5, 16), shape(8, 32)].map(|shape| Operation::DeltaNet(shape, Gate::Silu));
    testing::gpus().iter().for_each(|gpu| check(&layers, gpu, Extent::Full));
}

/// The logits of the target and of the MTP head, in a prompt chunk and then in a decode window.
fn logits(path: &Path, settings: Settings) -> Reading {
    let mut model = open_files(&Settings { kv: KvChoice::Fp16, ..settings }, path, None).unwrap();
    let tokens: Vec<_> = (0..38).map(|at| (31 * at * at + at + 5) % VOCABULARY as u32).collect();
    let mut logits = Vec::new();
    let mut keep = |model: &mut Model| (0..3).for_each(|row| logits.extend(model.backend().logits(row).unwrap()));
    for (start, end) in [(0, 34), (34, 37)] {
        let outputs = end - start - 3..end - start;
        model.forward(&[Run { slot: 0, tokens: &tokens[..end], start, tentative: false }], outputs.clone()).unwrap();
        keep(&mut model);
        let row = |position| (Row { position, source: position - start, ..Row::default() }, tokens[position + 1]);
        model.draft(Stage::Draft, &(start..end).map(row).collect::<Vec<_>>(), outputs).unwrap();
        keep(&mut model);
    }
    Reading { width: VOCABULARY, values: logits, ..Reading::default() }
}

#[test]
fn every_pack_gives_the_cpus_logits_from_its_target_and_its_draft_layer() {
    let file = strata_sim::TempFile::default();
    for (gpu, pack) in testing::gpus().iter().flat_map(|gpu| (0..PACKS).map(move |pack| (gpu, pack))) {
        write_pack(file.path(), Sizes::SMALL, pack);
        let found = logits(file.path(), Settings { expert_cache: Some(4), threads: Some(2), ..gpu.clone() });
        // After a few matmuls, the two backends' roundings to 8 bits no longer have anything in common.
        let error = found.error(&logits(file.path(), cpu()));
        println!("pack {pack}: {error}");
        assert!(error < 0.04, "pack {pack}: {error}");
    }
}
