//! gpt-oss: every second layer has a sliding window, every head a sink, and every matrix but the output one a bias.

use super::Architecture;
use crate::Result;
use crate::backend::{Activation, Attention, AttentionShape, Pairing};
use crate::model::binder::Binder;
use crate::model::rope::Convention;
use crate::model::transformer::{Block, Branch, Layer};
use crate::model::{attention, feed_forward};

pub const GPT_OSS: Architecture = Architecture::new("gpt-oss", layer);

const ACTIVATION: Activation = Activation::ClampedSwiglu { alpha: 1.702, limit: 7.0 };

fn layer(binder: &mut Binder, index: usize) -> Result<Layer> {
    let shape = AttentionShape { window: attention::window(binder, index, 2)?, ..attention::shape(binder)? };
    let attention = Attention {
        sinks: Some(binder.vector("attn_sinks", &[shape.heads])?),
        ..attention::describe(binder, shape, Convention { pairing: Pairing::Halves, truncates: false })?
    };
    let attention = Block::Attention(attention::bind(binder, attention)?);
    let hidden = binder.size("expert_feed_forward_length")?;
    let experts = Block::Moe(feed_forward::routed(binder, hidden, ACTIVATION)?);
    Ok(Layer::new(
        Branch::pre_norm(binder, "attn_norm", attention)?,
        Branch::pre_norm(binder, "post_attention_norm", experts)?,
    ))
}
