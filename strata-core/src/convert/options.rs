//! Refuses a config.json that asks for arithmetic which the converted model would lack.

use serde_json::Value;

use super::config::Config;
use crate::Result;
use crate::error::ensure;

/// Options that do nothing when they are null, false or 0.
const SWITCHES: &[&str] = &[
    "alibi",
    "attention_chunk_size",
    "attn_logit_softcapping",
    "clip_qkv",
    "dim_model_base",
    "final_logit_softcapping",
    "mlp_bias",
    "rope_interleaved",
    "router_logit_softcapping",
    "scale_depth",
    "shared_intermediate_size",
    "use_bidirectional_attention",
    "use_parallel_residual",
    "use_qk_norm",
];

/// Options that do nothing when they are 1.
const FACTORS: &[&str] = &[
    "decoder_sparse_step",
    "embedding_multiplier",
    "logit_scale",
    "logits_scaling",
    "residual_multiplier",
    "rotary_pct",
    "routed_scaling_factor",
    "scale_emb",
];

/// Judges the keys that the checkpoint's family has not read.
pub fn check(config: &Config) -> Result<()> {
    let is_one = |value: &Value| value.as_f64() == Some(1.0);
    let is_neutral = |key: &str, value: &Value| match key {
        _ if value.is_null() => true,
        _ if SWITCHES.contains(&key) => *value == false || value.as_f64() == Some(0.0),
        _ if FACTORS.contains(&key) => is_one(value),
        "attention_multiplier" => false,
        "quantization_config" => fp8_block(config).is_some(),
        "hidden_act" | "hidden_activation" => value == "silu" || value == "swish",
        "is_causal" | "norm_topk_prob" => *value == true,
        "mlp_only_layers" => value.as_array().is_some_and(Vec::is_empty),
        "scoring_func" => value == "softmax",
        "position_embedding_type" => value == "rope",
        "layer_types" => value.as_array().is_some_and(|layers| layers.iter().all(|kind| kind == "full_attention")),
        "no_rope_layers" => value.as_array().is_some_and(|layers| layers.iter().all(is_one)),
        "sliding_window" => {
            *config.peek("use_sliding_window") == false
                || value.as_u64() >= config.peek("max_position_embeddings").as_u64()
        }
        _ => true,
    };
    for (key, value) in config.unread() {
        ensure!(is_neutral(key, value), File, "{key} is {:.200}, which is not supported", value.to_string());
    }
    Ok(())
}

/// The rows and columns that share a scale, if the weights are FP8 in blocks.
pub fn fp8_block(config: &Config) -> Option<[usize; 2]> {
    let quantisation = config.peek("quantization_config");
    let block: [usize; 2] = serde_json::from_value(quantisation["weight_block_size"].clone()).ok()?;
    (quantisation["quant_method"] == "fp8" && !block.contains(&0)).then_some(block)
}
