//! Files with keys and tensors beyond those that the architectures are known to need.

use super::repack::{Filled, extend};
use super::*;
use crate::gguf::Value;
use crate::gpu::tests::rig::Messages;

fn granite() -> PathBuf {
    fixture("released", "granite.gguf")
}

fn qwen(index: usize) -> PathBuf {
    fixture(FIXTURES[index], "model.gguf")
}

fn size(model: &Path, key: &str) -> usize {
    let gguf = Gguf::open(model).unwrap();
    gguf.require(&format!("{}.{key}", gguf.require::<String>("general.architecture").unwrap())).unwrap()
}

/// The name of a tensor of the MTP head.
fn in_draft(model: &Path, name: &str) -> String {
    format!("blk.{}.{name}", size(model, "block_count") - 1)
}

/// Declares an extended copy of a model, and returns what was logged.
fn declare(source: &Path, keys: &[(&str, Value)], tensors: &[Filled], want_draft: bool) -> Result<String> {
    let copy = extend(source, keys, tensors);
    let messages = Messages::default();
    let backend = CpuLoader::new(&cpu(), Capacity::new(1, PAGE), &messages.log())?;
    Model::declare(&Gguf::open(copy.path())?, None, want_draft, Box::new(backend), &messages.log())?;
    Ok(messages.text())
}

#[test]
fn a_tensor_that_nothing_binds_is_refused_by_name() {
    for name in [
        "blk.0.ffn_down_exps.scale",
        "blk.0.attn_output.bias",
        "output.bias",
        "rope_freqs.weight",
        "blk.0.exp_probs_b.bias",
        "blk.0.attn_sinks.weight",
        "blk.99.attn_norm.weight",
    ] {
        for model in [granite(), qwen(0), qwen(1)] {
            let message = declare(&model, &[], &[(name, &[1], 2.0)], true).unwrap_err().to_string();
            assert!(message.contains(name), "{message}");
        }
    }
}

#[test]
fn a_key_that_changes_the_arithmetic_is_refused_by_name() {
    for key in [
        ("rope.scaling.factor", (-4.0_f32).into()),
        ("rope.scaling.type", "dynamic".into()),
        ("rope.scaling.type", "longrope".into()),
        ("rope.scaling.alpha", 1000.0_f32.into()),
        ("rope.scaling.finetuned", false.into()),
        ("rope.dimension_sections", vec![1, 1, 1, 1].into()),
        ("final_logit_softcapping", 30.0_f32.into()),
        ("attn_logit_softcapping", 50.0_f32.into()),
        ("attention.sliding_window", 8_u32.into()),
        ("attention.causal", false.into()),
        ("attention.max_alibi_bias", 8.0_f32.into()),
        ("attention.clamp_kqv", 8.0_f32.into()),
        ("expert_gating_func", 2_u32.into()),
        ("expert_weights_scale", 2.5_f32.into()),
        ("expert_weights_norm", false.into()),
        ("expert_group_count", 2_u32.into()),
        ("swiglu_clamp_exp", vec![0.0_f32, 7.0].into()),
        ("hidden_activation", "gelu".into()),
        ("use_parallel_residual", true.into()),
    ] {
        let message = declare(&granite(), std::slice::from_ref(&key), &[], true).unwrap_err().to_string();
        assert!(message.contains(key.0), "{message}");
    }
    let message = declare(&qwen(1), &[("logit_scale", 6.0_f32.into())], &[], true).unwrap_err().to_string();
    assert!(message.contains("qwen35moe.logit_scale"), "{message}");
}

#[test]
fn keys_that_change_nothing_are_accepted_and_unknown_ones_are_named() {
    let neutral = [
        ("rope.scaling.type", "linear".into()),
        ("rope.scaling.factor", 1.0_f32.into()),
        ("rope.scaling.original_context_length", 8_u32.into()),
        ("attention.sliding_window", u32::MAX.into()),
        ("attention.causal", true.into()),
        ("final_logit_softcapping", 0.0_f32.into()),
        ("expert_gating_func", 1_u32.into()),
        ("expert_weights_norm", true.into()),
        ("expert_weights_scale", 1.0_f32.into()),
        ("nextn_shared_target_tensors", true.into()),
    ];
    for model in [granite(), qwen(0), qwen(1)] {
        assert_eq!(declare(&model, &neutral, &[], true).unwrap(), "");
    }
    let unscaled = [("rope.scaling.type", "none".into()), ("rope.scaling.factor", 4.0_f32.into())];
    assert_eq!(declare(&granite(), &unscaled, &[], true).unwrap(), "");
    assert!(declare(&granite(), &[("made_by", "me".into())], &[], true).unwrap().contains("granitemoe.made_by"));
}

#[test]
fn a_draft_head_is_judged_only_when_it_is_used() {
    for model in [qwen(0), qwen(1)] {
        let name = in_draft(&model, "attn_q.scale");
        let message = declare(&model, &[], &[(&name, &[1], 2.0)], true).unwrap_err().to_string();
        assert!(message.contains(&name) && message.contains("spec = 1"), "{message}");
        assert!(declare(&model, &[], &[(&name, &[1], 2.0)], false).unwrap().contains("draft head that is not in use"));
    }
}

#[test]
fn layers_that_attend_to_every_token_may_hold_an_indexer() {
    let mut ratios = vec![4_u32; size(&qwen(0), "block_count")];
    // As in the published draft files.
    *ratios.last_mut().unwrap() = 0;
    assert_eq!(declare(&qwen(0), &[("attention.compress_ratios", ratios.clone().into())], &[], true).unwrap(), "");
    ratios.fill(0);
    let warning = declare(&qwen(0), &[("attention.compress_ratios", ratios.into())], &[], true).unwrap();
    assert!(warning.contains("attends to every token"), "{warning}");
}

#[test]
fn a_draft_heads_own_embeddings_and_output_matrix_are_used() {
    for name in WITH_MTP {
        let source = fixture(name, "model.gguf");
        let tokens = &tokens(name)[..8];
        let mut plain = open(&cpu(), name);
        let shape = [size(&source, "embedding_length"), plain.vocabulary()];
        let mut drafts_with = |tensor: &str, value: f32| {
            let copy = extend(&source, &[], &[(&in_draft(&source, tensor), &shape, value)]);
            let mut model = open_files(&cpu(), copy.path(), None).unwrap();
            assert_close(&read(&mut model, 0, tokens, 0, 8), &read(&mut plain, 0, tokens, 0, 8), 0.0, name);
            read_drafts(&mut model, tokens, 8)
        };
        assert!(drafts_with("nextn.shared_head_head.weight", 0.0).iter().all(|&logit| logit == 0.0));
        assert_ne!(drafts_with("nextn.embed_tokens.weight", 1.0), drafts_with("nextn.embed_tokens.weight", -1.0));
    }
}
