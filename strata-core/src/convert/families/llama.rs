//! Llama, Mistral, Mixtral and Granite MoE.

use crate::Result;
use crate::convert::blocks::{Attention, Experts};
use crate::convert::layout::Layout;
use crate::convert::rope::Rope;

pub fn dense(layout: &mut Layout) -> Result<()> {
    let hidden = layout.size("intermediate_size", "feed_forward_length")?;
    decoder(layout, |layout, layer| layout.ffn("mlp", "", hidden, layer))
}

pub fn mixtral(layout: &mut Layout) -> Result<()> {
    let experts = experts(layout)?;
    decoder(layout, |layout, layer| {
        experts.add_router(layout, "block_sparse_moe.gate")?;
        experts.add(layout, "block_sparse_moe.experts", ["w1", "w3", "w2"], layer)
    })
}

pub fn granite(layout: &mut Layout) -> Result<()> {
    for (from, to) in [
        ("embedding_multiplier", "embedding_scale"),
        ("residual_multiplier", "residual_scale"),
        ("attention_multiplier", "attention.scale"),
        ("logits_scaling", "logit_scale"),
    ] {
        layout.key(to, layout.config.require::<f32>(from)?);
    }
    let experts = experts(layout)?;
    decoder(layout, |layout, layer| {
        experts.add_router(layout, "block_sparse_moe.router.layer")?;
        experts.add_stacked(
            layout,
            "block_sparse_moe.input_linear.weight",
            "block_sparse_moe.output_linear.weight",
            layer,
        )
    })
}

fn experts(layout: &mut Layout) -> Result<Experts> {
    let hidden = layout.size("intermediate_size", "feed_forward_length")?;
    Experts::new(layout, "num_local_experts", "num_experts_per_tok", hidden)
}

fn decoder(layout: &mut Layout, feed_forward: impl Fn(&mut Layout, usize) -> Result<()>) -> Result<()> {
    let attention = Attention { pairs_neighbours: true, ..Attention::new(layout)? };
    Rope::of(layout)?.write_whole(layout, attention.head_width)?;
    // The first Mistral has a sliding window, and the architecture has none. Within that window the two agree.
    if layout.config.peek("model_type") == "mistral" {
        let context: u32 = layout.config.require("max_position_embeddings")?;
        layout.key("context_length", context.min(layout.config.optional("sliding_window")?.unwrap_or(context)));
    }
    layout.decoder(|layout, layer| {
        attention.add(layout)?;
        layout.norm("post_attention_layernorm", "ffn_norm", layout.width)?;
        feed_forward(layout, layer)
    })
}
