//! Qwen3-Next, 3.5 and 3.6, dense or with experts: DeltaNet layers between gated attention layers, and an MTP head.

use super::Architecture;
use super::qwen3::{self, BindFeedForward};
use crate::Result;
use crate::backend::{Activation, Attention, Gate, Moe, SharedExpert};
use crate::model::binder::Binder;
use crate::model::delta_net::DeltaBlock;
use crate::model::transformer::{Block, Branch, Input, Layer};
use crate::model::{attention, delta_net, feed_forward};

pub const DENSE: Architecture = Architecture {
    mtp: Some(|binder, _| mtp(binder, qwen3::dense)),
    ..Architecture::new("qwen35", |binder, index| layer(binder, index, delta_net::bind, qwen3::dense))
};
pub const MOE: Architecture = Architecture {
    mtp: Some(|binder, _| mtp(binder, experts)),
    ..Architecture::new("qwen35moe", |binder, index| layer(binder, index, delta_net::bind, experts))
};
pub const NEXT: Architecture = Architecture {
    name: "qwen3next",
    layer: |binder, index| layer(binder, index, delta_net::bind_grouped, experts),
    ..MOE
};

type BindDeltaNet = fn(&mut Binder, Gate) -> Result<Box<DeltaBlock>>;

/// Whether a layer is a DeltaNet.
pub fn is_recurrent(binder: &Binder, index: usize) -> Result<bool> {
    let listed: Vec<bool> = binder.optional("attention.recurrent_layers")?.unwrap_or_default();
    let interval = binder.size_or("full_attention_interval", 4)?;
    Ok(listed.get(index).copied().unwrap_or(!(index + 1).is_multiple_of(interval)))
}

fn layer(binder: &mut Binder, index: usize, delta_net: BindDeltaNet, feed_forward: BindFeedForward) -> Result<Layer> {
    let sequence = match is_recurrent(binder, index)? {
        true => Block::DeltaNet(delta_net(binder, Gate::Silu)?),
        false => gated_attention(binder)?,
    };
    branches(binder, sequence, feed_forward)
}

fn gated_attention(binder: &mut Binder) -> Result<Block> {
    let shape = attention::shape(binder)?;
    let attention = Attention { gated: true, ..qwen3::describe_attention(binder, shape)? };
    attention::bind(binder, attention).map(Block::Attention)
}

fn branches(binder: &mut Binder, sequence: Block, feed_forward: BindFeedForward) -> Result<Layer> {
    let feed_forward = feed_forward(binder)?;
    Ok(Layer::new(
        Branch::pre_norm(binder, "attn_norm", sequence)?,
        Branch::pre_norm(binder, "post_attention_norm", feed_forward)?,
    ))
}

fn mtp(binder: &mut Binder, feed_forward: BindFeedForward) -> Result<(Layer, Input)> {
    let attention = gated_attention(binder)?;
    Ok((branches(binder, attention, feed_forward)?, Input::draft_norm(binder)?))
}

/// Routed experts beside a gated shared expert.
pub fn experts(binder: &mut Binder) -> Result<Block> {
    let hidden = binder.size("expert_feed_forward_length")?;
    let shared_hidden = binder.size("expert_shared_feed_forward_length")?;
    let routed = feed_forward::routed(binder, hidden, Activation::Silu)?;
    let shared = SharedExpert {
        ffn: feed_forward::dense(binder, "_shexp", shared_hidden, Activation::Silu)?,
        gate: Some(binder.matrix("ffn_gate_inp_shexp", binder.width()?, 1)?),
    };
    Ok(Block::Moe(Moe { shared: Some(shared), ..routed }))
}
