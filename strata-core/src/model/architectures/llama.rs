//! Llama and Mistral; Mixtral, which has experts; and Granite MoE, which also has four multipliers.

use super::Architecture;
use crate::backend::{Activation, Pairing};
use crate::model::binder::Binder;
use crate::model::transformer::{Block, Branch, Layer, Scales};
use crate::model::{attention, feed_forward};
use crate::{Log, Result};

pub const LLAMA: Architecture = Architecture { scales, ..Architecture::new("llama", layer) };
pub const GRANITE_MOE: Architecture = Architecture { name: "granitemoe", check: check_granite, ..LLAMA };

fn check_granite(binder: &Binder, _: &Log) -> Result<()> {
    let has_rope = binder.optional("rope.scaling.finetuned")?.unwrap_or(true);
    binder.check(has_rope, "granitemoe.rope.scaling.finetuned is false, but attention without RoPE is not supported")
}

fn scales(binder: &Binder) -> Result<Scales> {
    Ok(Scales {
        embedding: binder.scale_or("embedding_scale", 1.0)?,
        branch: binder.scale_or("residual_scale", 1.0)?,
        logits: binder.scale_or("logit_scale", 1.0)?.recip(),
        ..Scales::default()
    })
}

fn layer(binder: &mut Binder, _: usize) -> Result<Layer> {
    let shape = attention::shape(binder)?;
    let attention = attention::describe(binder, shape, Pairing::Neighbours)?;
    let attention = Block::Attention(attention::bind(binder, attention)?);
    let hidden = binder.size("feed_forward_length")?;
    let feed_forward = match binder.optional("expert_count")?.unwrap_or(0_usize) {
        0 => Block::Ffn(feed_forward::dense(binder, "", hidden, Activation::Silu)?),
        _ => Block::Moe(feed_forward::routed(binder, hidden, Activation::Silu)?),
    };
    Ok(Layer::new(
        Branch::pre_norm(binder, "attn_norm", attention)?,
        Branch::pre_norm(binder, "ffn_norm", feed_forward)?,
    ))
}
