//! Gemma 4: windowed and full attention with heads of different widths, and a norm on both sides of each block.
//! The small models have per-layer embeddings and share keys and values. One has experts beside its dense networks.

use super::Architecture;
use crate::backend::{Activation, Attention, AttentionShape, MemoryShape, Moe, Norm, Pairing, Router};
use crate::error::ensure;
use crate::model::attention::{self, KvSource};
use crate::model::binder::Binder;
use crate::model::layer_embedding::{self, LayerEmbedding};
use crate::model::parallel::ParallelBlock;
use crate::model::transformer::{Block, Branch, Layer, Scales};
use crate::model::{feed_forward, rope};
use crate::{Log, Result};

pub const GEMMA4: Architecture = Architecture { check, scales, ..Architecture::new("gemma4", layer) };

/// Every sixth layer sees all positions.
const PERIOD: usize = 6;

fn check(binder: &Binder, _: &Log) -> Result<()> {
    let passes_more = layer_embedding::is_present(binder)? || layers_with_own_kv(binder)? < binder.layers()?;
    ensure!(
        !(passes_more && binder.loader.spans_devices()),
        Config,
        "the layers of this model share embeddings or keys and values, so they cannot be split; use one device"
    );
    Ok(())
}

fn scales(binder: &Binder) -> Result<Scales> {
    Ok(Scales {
        embedding: (binder.width()? as f32).sqrt(),
        logit_soft_cap: binder.optional("final_logit_softcapping")?.filter(|&cap| cap > 0.0),
        ..Scales::default()
    })
}

fn layer(binder: &mut Binder, index: usize) -> Result<Layer> {
    let attention = attention(binder, index)?;
    let feed_forward = feed_forward(binder)?;
    let scale = "layer_output_scale";
    Ok(Layer {
        embedding: layer_embedding::is_present(binder)?.then(|| LayerEmbedding::bind(binder, index)).transpose()?,
        scale: binder.has(scale)?.then(|| binder.values(scale, &[1])).transpose()?.map(|values| values[0]),
        ..Layer::new(
            between_norms(binder, ["attn_norm", "post_attention_norm"], attention)?,
            between_norms(binder, ["ffn_norm", "post_ffw_norm"], feed_forward)?,
        )
    })
}

fn between_norms(binder: &mut Binder, [before, after]: [&str; 2], block: Block) -> Result<Branch> {
    let output_norm = Some(binder.norm(after, binder.width()?, 1)?);
    Ok(Branch { output_norm, ..Branch::pre_norm(binder, before, block)? })
}

fn layers_with_own_kv(binder: &Binder) -> Result<usize> {
    Ok(binder.layers()?.saturating_sub(binder.optional("attention.shared_kv_layers")?.unwrap_or(0)))
}

fn shape(binder: &mut Binder, index: usize) -> Result<AttentionShape> {
    binder.within(Some(index), |binder| {
        let window = attention::window(binder, index, PERIOD)?;
        Ok(AttentionShape { window, ..attention::shape_of_kind(binder, if window.is_some() { "_swa" } else { "" })? })
    })
}

/// The layer whose keys and values a layer reads: itself, or the last of its kind that has its own.
fn kv_owner(binder: &mut Binder, index: usize) -> Result<usize> {
    let own = shape(binder, index)?;
    for owner in (0..layers_with_own_kv(binder)?.min(index + 1)).rev() {
        let other = shape(binder, owner)?;
        if other.window == own.window {
            binder.check(other == own, format_args!("layer {index} cannot share the other heads of layer {owner}"))?;
            return Ok(owner);
        }
    }
    Err(binder.fault(format_args!("attention.shared_kv_layers leaves layer {index} no keys and values to share")))
}

fn attention(binder: &mut Binder, index: usize) -> Result<Block> {
    let shape @ AttentionShape { key_width: width, window, .. } = shape(binder, index)?;
    let owner = kv_owner(binder, index)?;
    let (key_norm, has_values) = binder.within(Some(owner), |binder| -> Result<_> {
        Ok((binder.norm("attn_k_norm", width, 1)?, binder.has("attn_v")? || binder.has("attn_qkv")?))
    })?;
    if owner != index {
        // Published files have these, and nothing reads them.
        ["attn_k", "attn_v", "attn_k_norm"].iter().for_each(|name| binder.excuse(name));
    }
    let rope = match window {
        Some(_) => rope::unscaled(binder, "_swa", width, Pairing::Halves)?,
        None => rope::scaled(binder, width, Pairing::Halves.into())?,
    };
    // A layer stores what it borrows once more. In shared pages that changes nothing. A window needs a ring of its
    // own, because the owner's has lost a long chunk's first rows by then.
    let memory = binder.shared_memory(if window.is_some() { index } else { owner }, MemoryShape::Attention(shape));
    let layer = Attention {
        scale: 1.0,
        query_norm: Some(binder.norm("attn_q_norm", width, 1)?),
        key_norm: Some(key_norm),
        value_norm: Some(Norm { weight: None, ..key_norm }),
        ..Attention::new(shape, memory, rope)
    };
    let source = KvSource { keys_are_values: !has_values, is_borrowed: owner != index };
    attention::bind_from(binder, layer, source).map(Block::Attention)
}

fn feed_forward(binder: &mut Binder) -> Result<Block> {
    let hidden = binder.size("feed_forward_length")?;
    let dense = feed_forward::dense(binder, "", hidden, Activation::Gelu)?;
    if !binder.has("ffn_gate_inp")? {
        return Ok(Block::Ffn(dense));
    }
    let hidden = binder.size("expert_feed_forward_length")?;
    let moe = feed_forward::routed(binder, hidden, Activation::Gelu)?;
    let expert_scales = binder.optional_vector("ffn_down_exps.scale", moe.experts.count)?;
    let moe = Moe { router: Router { expert_scales, ..moe.router }, ..moe };
    ParallelBlock::bind(binder, dense, moe).map(Block::Parallel)
}
