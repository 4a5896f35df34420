//! GLM-4.5 to 4.7: a few dense layers, then experts that are chosen by biased scores, and an MTP head.

use super::Architecture;
use crate::Result;
use crate::backend::{Activation, ExpertGroups, Moe, Pairing, Router, Scoring, SharedExpert};
use crate::model::binder::Binder;
use crate::model::transformer::{Block, Branch, Input, Layer};
use crate::model::{attention, feed_forward};

pub const GLM4_MOE: Architecture = Architecture {
    mtp: Some(|binder, index| Ok((layer(binder, index)?, Input::draft_norm(binder)?))),
    ..Architecture::new("glm4moe", layer)
};

fn layer(binder: &mut Binder, index: usize) -> Result<Layer> {
    let shape = attention::shape(binder)?;
    let mut attention = attention::describe(binder, shape, Pairing::Halves)?;
    if binder.has("attn_q_norm")? {
        attention.query_norm = Some(binder.norm("attn_q_norm", shape.key_width, 1)?);
        attention.key_norm = Some(binder.norm("attn_k_norm", shape.key_width, 1)?);
    }
    let attention = Block::Attention(attention::bind(binder, attention)?);
    let feed_forward = dense_or_experts(binder, index)?;
    Ok(Layer::new(
        Branch::pre_norm(binder, "attn_norm", attention)?,
        Branch::pre_norm(binder, "post_attention_norm", feed_forward)?,
    ))
}

/// A dense network in the leading layers, and then routed experts beside a shared one with no gate.
pub fn dense_or_experts(binder: &mut Binder, index: usize) -> Result<Block> {
    if index < binder.optional("leading_dense_block_count")?.unwrap_or(0) {
        let hidden = binder.size("feed_forward_length")?;
        return feed_forward::dense(binder, "", hidden, Activation::Silu).map(Block::Ffn);
    }
    let hidden = binder.size("expert_feed_forward_length")?;
    let routed = feed_forward::routed(binder, hidden, Activation::Silu)?;
    let shared = match binder.optional("expert_shared_count")?.unwrap_or(0_usize) {
        0 => None,
        _ => {
            Some(feed_forward::dense(binder, "_shexp", hidden * binder.size("expert_shared_count")?, Activation::Silu)?)
        }
    };
    let shared = shared.map(|ffn| SharedExpert { ffn, gate: None });
    Ok(Block::Moe(Moe { router: router(binder, routed.router)?, shared, ..routed }))
}

fn router(binder: &mut Binder, plain: Router) -> Result<Router> {
    let choice_bias = binder.optional_vector("exp_probs_b.bias", plain.logits.matrix.rows)?;
    let scoring = match binder.optional("expert_gating_func")?.unwrap_or(0_usize) {
        // Files of GLM-4.7-Flash and DeepSeek-V2 do not say. Only models with sigmoid scores have the bias.
        0 if choice_bias.is_some() => Scoring::Sigmoid,
        0 | 1 => Scoring::Softmax,
        2 => Scoring::Sigmoid,
        other => return Err(binder.fault(format_args!("expert_gating_func is {other}, which is not supported"))),
    };
    Ok(Router {
        scoring,
        choice_bias,
        groups: groups(binder, &plain, scoring)?,
        renormalise: binder.optional("expert_weights_norm")?.unwrap_or(false),
        scale: binder.scale_or("expert_weights_scale", 1.0)?,
        ..plain
    })
}

fn groups(binder: &Binder, router: &Router, scoring: Scoring) -> Result<Option<ExpertGroups>> {
    let count = binder.optional("expert_group_count")?.unwrap_or(0_usize);
    let used = binder.optional("expert_group_used_count")?.unwrap_or(count);
    if count <= 1 || used >= count {
        return Ok(None);
    }
    let experts = router.logits.matrix.rows;
    let size = experts / count;
    binder.check(
        experts.is_multiple_of(count) && used * size >= router.used,
        format_args!("{} of {experts} experts cannot be chosen from {used} of {count} equal groups", router.used),
    )?;
    Ok(Some(ExpertGroups { count, used, ranked_by: if scoring == Scoring::Sigmoid { size.min(2) } else { 1 } }))
}
