//! DeepSeek V2 and V3, GLM-4.7-Flash and Kimi K2: latent attention, the experts of GLM-4.5, and perhaps an MTP head.

use super::{Architecture, glm4moe};
use crate::Result;
use crate::model::binder::Binder;
use crate::model::latent_attention;
use crate::model::transformer::{Block, Branch, Input, Layer};

pub const DEEPSEEK2: Architecture = Architecture {
    mtp: Some(|binder, index| Ok((layer(binder, index)?, Input::draft_norm(binder)?))),
    ..Architecture::new("deepseek2", layer)
};

fn layer(binder: &mut Binder, index: usize) -> Result<Layer> {
    let attention = Block::LatentAttention(latent_attention::bind(binder)?);
    let feed_forward = glm4moe::dense_or_experts(binder, index)?;
    Ok(Layer::new(
        Branch::pre_norm(binder, "attn_norm", attention)?,
        Branch::pre_norm(binder, "ffn_norm", feed_forward)?,
    ))
}
