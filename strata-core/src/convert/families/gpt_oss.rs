//! gpt-oss. Its published experts are in MXFP4, and are copied without loss whatever the precision.

use crate::Result;
use crate::convert::blocks::{Attention, Experts};
use crate::convert::layout::{Care, Layout};
use crate::convert::rope::Rope;
use crate::convert::source::Source;
use crate::error::ensure;

pub fn describe(layout: &mut Layout) -> Result<()> {
    let config = layout.config;
    config.expect("swiglu_limit", 7.0)?;
    config.expect("swiglu_alpha", 1.702)?;
    let is_even = |layer: usize| layer.is_multiple_of(2);
    let sliding = config.layers_of_type("sliding_attention", is_even)?;
    let alternates = (0..).zip(sliding).all(|(layer, slides)| slides == is_even(layer));
    ensure!(alternates, File, "layer_types does not start with a sliding window and alternate, which is not supported");
    let is_mxfp4 = config.peek("quantization_config")["quant_method"] == "mxfp4";
    if is_mxfp4 {
        config.optional::<serde_json::Value>("quantization_config")?;
    }

    layout.size("sliding_window", "attention.sliding_window")?;
    layout.size("intermediate_size", "feed_forward_length")?;
    let hidden = layout.size("intermediate_size", "expert_feed_forward_length")?;
    let experts = Experts::new(layout, "num_local_experts", "num_experts_per_tok", hidden)?;
    let attention = Attention::new(layout)?;
    Rope::of(layout)?.write_whole(layout, attention.head_width)?;
    if layout.keys.contains_key("rope.scaling.original_context_length") {
        // What a config means by leaving this out is not what this architecture's files do.
        layout.keys.entry("rope.scaling.yarn_truncate").or_insert(true.into());
    }
    layout.decoder(|layout, layer| {
        Attention { has_window: is_even(layer), ..attention }.add(layout)?;
        layout.exact("self_attn.sinks", "attn_sinks.weight", &[attention.heads])?;
        layout.norm("post_attention_layernorm", "post_attention_norm", layout.width)?;
        experts.add_router(layout, "mlp.router")?;
        layout.exact("mlp.router.bias", "ffn_gate_inp.bias", &[experts.count])?;
        let matrices = matrices(layout, experts, is_mxfp4)?;
        experts.push(layout, matrices, layer);
        add_biases(layout, experts)
    })
}

/// Gate and up take turns, value by value. Unless they are in MXFP4, all three are stored transposed.
fn matrices(layout: &mut Layout, Experts { count, hidden }: Experts, is_mxfp4: bool) -> Result<[Source; 3]> {
    let width = layout.width;
    if is_mxfp4 {
        let [gate, up] = layout.take_mxfp4("mlp.experts.gate_up_proj", [width, hidden, count])?;
        let [down] = layout.take_mxfp4("mlp.experts.down_proj", [hidden, width, count])?;
        return Ok([gate, up, down]);
    }
    let both = layout.take("mlp.experts.gate_up_proj", &[2 * hidden, width, count])?;
    let half = |first: usize| both.clone().columns(move |column| first + 2 * column).transposed(hidden);
    let down = layout.take("mlp.experts.down_proj", &[width, hidden, count])?.transposed(width);
    Ok([half(0), half(1), down].map(Source::from))
}

fn add_biases(layout: &mut Layout, Experts { count, hidden }: Experts) -> Result<()> {
    let both = layout.take("mlp.experts.gate_up_proj_bias", &[2 * hidden, count])?;
    for (first, name) in ["ffn_gate_exps.bias", "ffn_up_exps.bias"].into_iter().enumerate() {
        layout.push(name, &[hidden, count], Care::Exact, both.clone().columns(move |column| first + 2 * column));
    }
    layout.exact("mlp.experts.down_proj_bias", "ffn_down_exps.bias", &[layout.width, count])
}
