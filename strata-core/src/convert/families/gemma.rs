//! Gemma 4: dense, with experts beside the dense network, or with an input for each layer.

use std::collections::BTreeMap;

use crate::Result;
use crate::convert::blocks::{Attention, Experts};
use crate::convert::config::Config;
use crate::convert::layout::{Care, Layout};
use crate::convert::rope::Rope;
use crate::convert::source::Source;
use crate::error::ensure;

/// RoPE's frequencies are divided by this where a pair does not turn.
const STILL: f32 = 1e30;

pub fn describe(layout: &mut Layout) -> Result<()> {
    let Layout { config, layers, width, .. } = *layout;
    config.expect("hidden_activation", "gelu_pytorch_tanh")?;
    config.expect("use_bidirectional_attention", "vision")?;
    config.expect("attention_bias", false)?;
    layout.real("final_logit_softcapping", "final_logit_softcapping")?;
    layout.size("sliding_window", "attention.sliding_window")?;

    let sliding = config.layers_of_type("sliding_attention", |layer| (layer + 1) % 6 != 0 && layer + 1 != layers)?;
    let keys_are_values = config.optional("attention_k_eq_v")?.unwrap_or(false);
    let windowed = Attention { has_norms: true, has_window: true, ..Attention::new(layout)? };
    let full = full_attention(config, windowed, &sliding, keys_are_values)?;
    let attention = |layer: usize| if sliding[layer] { windowed } else { full };
    layout.key("attention.sliding_window_pattern", sliding.clone());
    each_layer(layout, "attention.head_count_kv", |layer| attention(layer).kv_heads);
    describe_heads(layout, windowed.head_width, full.head_width)?;

    let shared_layers = config.count("num_kv_shared_layers")?;
    let has_own_kv = |layer: usize| layer + shared_layers < layers;
    layout.count("attention.shared_kv_layers", shared_layers);
    let usual_hidden = config.size("intermediate_size")?;
    let doubles = config.optional("use_double_wide_mlp")?.unwrap_or(false);
    let hidden = |layer| if doubles && !has_own_kv(layer) { 2 * usual_hidden } else { usual_hidden };
    each_layer(layout, "feed_forward_length", hidden);
    let experts = config.optional("enable_moe_block")?.unwrap_or(false).then(|| {
        let key = if config.peek("moe_intermediate_size").is_null() {
            "expert_intermediate_size"
        } else {
            "moe_intermediate_size"
        };
        let hidden = layout.size(key, "expert_feed_forward_length")?;
        Experts::new(layout, "num_experts", "top_k_experts", hidden)
    });
    let experts = experts.transpose()?;

    let input_width = config.count("hidden_size_per_layer_input")?;
    layout.count("embedding_length_per_layer_input", input_width);
    if input_width > 0 {
        config.expect("vocab_size_per_layer_input", layout.vocabulary)?;
        let all = layers * input_width;
        layout.weight(
            "model.embed_tokens_per_layer",
            "per_layer_token_embd",
            &[all, layout.vocabulary],
            Care::Normal,
        )?;
        layout.weight("model.per_layer_model_projection", "per_layer_model_proj", &[width, all], Care::High)?;
        layout.norm("model.per_layer_projection_norm", "per_layer_proj_norm", input_width)?;
    }

    layout.decoder(|layout, layer| {
        let attention = attention(layer);
        layout.norm("input_layernorm", "attn_norm", width)?;
        attention.add_queries(layout)?;
        if !has_own_kv(layer) {
            // Published checkpoints have these, and nothing reads them.
            ["self_attn.k_", "self_attn.v_"].into_iter().for_each(|start| layout.discard(start));
        } else {
            attention.add_keys(layout)?;
            if sliding[layer] || !keys_are_values {
                attention.add_values(layout)?;
            }
        }
        attention.add_output(layout)?;
        layout.norm("post_attention_layernorm", "post_attention_norm", width)?;
        layout.norm("pre_feedforward_layernorm", "ffn_norm", width)?;
        layout.ffn("mlp", "", hidden(layer), layer)?;
        experts.map_or(Ok(()), |experts| add_experts(layout, experts, layer))?;
        layout.norm("post_feedforward_layernorm", "post_ffw_norm", width)?;
        if input_width > 0 {
            layout.weight("per_layer_input_gate", "inp_gate", &[width, input_width], Care::High)?;
            layout.weight("per_layer_projection", "proj", &[input_width, width], Care::High)?;
            layout.norm("post_per_layer_input_norm", "post_norm", width)?;
        }
        layout.exact("layer_scalar", "layer_output_scale.weight", &[1])
    })
}

/// Writes one count if all layers have the same, and otherwise a list.
fn each_layer(layout: &mut Layout, key: &'static str, count: impl Fn(usize) -> usize) {
    let counts = Vec::from_iter((0..layout.layers).map(|layer| count(layer) as i32));
    if counts.iter().all(|&own| own == counts[0]) { layout.count(key, count(0)) } else { layout.key(key, counts) }
}

/// Published configs name the full layers' sizes, and transformers saves them for each such layer.
fn full_attention(config: &Config, windowed: Attention, sliding: &[bool], keys_are_values: bool) -> Result<Attention> {
    let Attention { kv_heads, head_width, .. } = windowed;
    let full = |head_width, kv_heads| Attention { head_width, kv_heads, has_window: false, ..windowed };
    let Some(listed) = config.optional::<BTreeMap<String, serde_json::Value>>("per_layer_config")? else {
        let kv_heads = if keys_are_values { config.size_or("num_global_key_value_heads", kv_heads)? } else { kv_heads };
        return Ok(full(config.size_or("global_head_dim", 512)?, kv_heads));
    };
    let first = listed.values().next().cloned().unwrap_or_default();
    let is_full = |layer: &String| layer.parse().is_ok_and(|layer: usize| sliding.get(layer) == Some(&false));
    let is_alike = listed.iter().all(|(layer, own)| is_full(layer) && *own == first);
    let own = Config::new(&first);
    let attention = full(own.size_or("head_dim", head_width)?, own.size_or("num_key_value_heads", kv_heads)?);
    ensure!(is_alike && own.unread().next().is_none(), File, "this per_layer_config is not supported");
    Ok(attention)
}

/// A full layer's frequencies are those of a whole head, of which only the first pairs turn.
fn describe_heads(layout: &mut Layout, windowed_width: usize, full_width: usize) -> Result<()> {
    let parameters = layout.config.peek("rope_parameters");
    let [windowed, full] = ["sliding_attention", "full_attention"].map(|kind| Rope::parse(kind, &parameters[kind]));
    let [windowed, full] = [windowed?, full?];
    let is_usual = windowed.kind() == "default" && windowed.partial_rotary_factor.is_none_or(|part| part == 1.0);
    ensure!(is_usual && full.kind() == "proportional", File, "these rope_parameters are not supported");
    layout.key("rope.freq_base", full.rope_theta.unwrap_or(1e6) as f32);
    layout.key("rope.freq_base_swa", windowed.rope_theta.unwrap_or(1e4) as f32);
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        layout.count(key, full_width);
    }
    for key in ["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"] {
        layout.count(key, windowed_width);
    }
    let turned_pairs = (full_width as f64 * full.partial_rotary_factor.unwrap_or(1.0) / 2.0) as usize;
    let divisors = (0..full_width / 2).map(|pair| if pair < turned_pairs { 1.0 } else { STILL }).collect();
    layout.push("rope_freqs.weight", &[full_width / 2], Care::Exact, Source::Computed(divisors));
    Ok(())
}

fn add_experts(layout: &mut Layout, experts: Experts, layer: usize) -> Result<()> {
    let Experts { count, hidden } = experts;
    let width = layout.width;
    layout.norm("post_feedforward_layernorm_1", "post_ffw_norm_1", width)?;
    layout.norm("pre_feedforward_layernorm_2", "pre_ffw_norm_2", width)?;
    layout.exact("router.scale", "ffn_gate_inp.scale", &[width])?;
    experts.add_router(layout, "router.proj")?;
    let both = layout.take("experts.gate_up_proj", &[width, 2 * hidden, count])?;
    layout.push("ffn_gate_up_exps.weight", &[width, 2 * hidden, count], Care::Normal, both);
    let down = layout.take("experts.down_proj", &[hidden, width, count])?;
    layout.push("ffn_down_exps.weight", &[hidden, width, count], layout.care_of_down(layer), down);
    layout.exact("router.per_expert_scale", "ffn_down_exps.scale", &[count])?;
    layout.norm("post_feedforward_layernorm_2", "post_ffw_norm_2", width)
}
