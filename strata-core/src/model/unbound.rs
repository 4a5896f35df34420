//! Judges the keys and tensors that binding a model left over. To run without one could give wrong answers silently.

use std::collections::HashSet;

use crate::error::{ensure, error};
use crate::gguf::Gguf;
use crate::{Log, Result};

/// Keys that only repeat what the tensors' shapes say, concern images or embeddings, or count only beside a key or a
/// tensor that is judged itself. One that ends in `.` or `_` stands for all that start with it.
const INERT_KEYS: &[&str] = &[
    "attention.compress_ratios",
    "attention.indexer.head_count",
    "attention.indexer.key_length",
    "attention.indexer.top_k",
    "attention.key_length_swa",
    "attention.layer_norm_epsilon",
    "attention.sliding_window_pattern",
    "attention.value_length_swa",
    "context_length",
    "deepstack_mapping",
    "embedding_length_out",
    "embedding_length_per_layer_input",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "n_deepstack_layers",
    "nextn_shared_target_tensors",
    "ple.conv_kernel",
    "ple.eos_token_id",
    "ple.head_",
    "ple.heads_per_ngram",
    "ple.image_token_id",
    "ple.layer_multipliers",
    "ple.layers",
    "ple.ngram_size",
    "pooling_type",
    "rope.dimension_count_swa",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_",
    "rope.section_order",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "tensor_data_layout",
    "vocab_size",
];

/// Any other key with one of these in its name changes the arithmetic, unless its value turns it off.
const ARITHMETIC: &[&str] = &[
    "activation",
    "attention.",
    "attn_",
    "capping",
    "clamp",
    "expert",
    "hyper_connection.",
    "loop",
    "moe_",
    "norm",
    "ple.",
    "residual",
    "rope.",
    "scale",
    "ssm.",
];

/// Files with these keys store their weights in a rotated basis.
const ROTATED_WEIGHTS: &str = "prism.hadamard.";

/// Refuses a file with a key that changes the arithmetic. `read` are those that the model took, less their prefix.
pub fn check_keys(gguf: &Gguf, architecture: &str, read: &HashSet<String>, log: &Log) -> Result<()> {
    let path = gguf.path().display();
    let prefix = format!("{architecture}.");
    let mut keys = Vec::from_iter(gguf.key_names());
    keys.sort_unstable();
    let mut unknown = Vec::new();
    for key in keys {
        let unsupported = || error!(File, "{path}: the key {key} asks for arithmetic that Strata does not have");
        match key.strip_prefix(&prefix) {
            Some(name) if read.contains(name) || is_inert(name) || is_neutral(gguf, architecture, name)? => {}
            Some(name) if ARITHMETIC.iter().any(|part| name.contains(part)) => return Err(unsupported()),
            Some(_) => unknown.push(key),
            None if key.starts_with(ROTATED_WEIGHTS) => return Err(unsupported()),
            None => {}
        }
    }
    if !unknown.is_empty() {
        log.warn(format_args!("{path}: Strata does not know or use the keys {:.500}", unknown.join(", ")));
    }
    Ok(())
}

fn is_inert(name: &str) -> bool {
    INERT_KEYS.iter().any(|&inert| name == inert || inert.ends_with(['.', '_']) && name.starts_with(inert))
}

/// Whether a key has a value with which the model computes what it would without the key.
fn is_neutral(gguf: &Gguf, architecture: &str, name: &str) -> Result<bool> {
    let full = |name: &str| format!("{architecture}.{name}");
    let key = &full(name);
    let is_one_of = |neutral: &[f32]| gguf.require::<f32>(key).map(|value| neutral.contains(&value));
    match name {
        "attention.sliding_window" => {
            let context = gguf.get(&full("context_length"))?.unwrap_or(usize::MAX);
            Ok(!(1..context).contains(&gguf.require(key)?))
        }
        "attention.causal" | "expert_weights_norm" => gguf.require(key),
        "attention.rope_pattern" => Ok(gguf.require::<Vec<bool>>(key).is_ok_and(|layers| !layers.contains(&false))),
        "hidden_activation" => Ok(["silu", "swiglu"].contains(&gguf.require::<String>(key)?.as_str())),
        // Unset, a softmax over all experts, or one over the chosen: they agree once the weights are normalised.
        "expert_gating_func" => is_one_of(&[0.0, 1.0, 3.0]),
        "expert_group_count" | "expert_group_used_count" => is_one_of(&[0.0, 1.0]),
        _ if name.ends_with("_scale") => is_one_of(&[0.0, 1.0]),
        _ => Ok(gguf.is_off(key)),
    }
}

/// Refuses a file with a tensor that `is_accounted_for` does not know.
pub fn check_tensors(gguf: &Gguf, is_accounted_for: impl Fn(&str) -> bool, remedy: &str) -> Result<()> {
    let mut unbound = Vec::from_iter(gguf.tensor_names().filter(|name| !is_accounted_for(name)));
    unbound.sort_unstable();
    let others = if unbound.len() > 1 { format!(" and {} more", unbound.len() - 1) } else { String::new() };
    ensure!(
        unbound.is_empty(),
        File,
        "{}: Strata cannot apply the tensor {:.100}{others}, and the results would be wrong without; {remedy}",
        gguf.path().display(),
        unbound[0]
    );
    Ok(())
}

/// The number of the block that a tensor belongs to.
pub fn block_of(tensor: &str) -> Option<usize> {
    tensor.strip_prefix("blk.")?.split_once('.')?.0.parse().ok()
}
