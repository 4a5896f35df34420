//! What a model's headers say about the memory it needs, before any weight is read or downloaded.

use std::path::Path;

use crate::Result;
use crate::gguf::Gguf;
use crate::model::Encoder;

/// The matrices whose outputs go into the KV cache.
const CACHED: [&str; 3] = [".attn_k.weight", ".attn_v.weight", ".attn_kv_a_mqa.weight"];

/// The sizes that decide whether a model suits a machine.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Survey {
    /// Bytes of routed experts, which may lie in VRAM, in RAM or on disk.
    pub expert_bytes: u64,
    /// Bytes of the weights that every token needs. The n-gram table stays on disk, and is not counted.
    pub dense_bytes: u64,
    /// The part of those in dense feed-forward networks, which a GPU can leave in RAM.
    pub feed_forward_bytes: u64,
    /// The keys and values that one position adds to the cache, over all layers that have no sliding window.
    pub cache_values: u64,
    /// Positions that the model was trained for.
    pub trained_context: u64,
    /// Whether the file holds a draft head.
    pub draft_head: bool,
    /// Whether it has a chat template.
    pub chat: bool,
    /// Whether Strata runs a vision encoder with this architecture, and for a checkpoint whether it has one.
    pub takes_images: bool,
}

impl Survey {
    /// Reads the headers of a GGUF model, given its only file or any shard.
    pub fn of_gguf(path: &Path) -> Result<Self> {
        let gguf = Gguf::open(path)?;
        let architecture: String = gguf.require("general.architecture")?;
        let mut survey = Self {
            trained_context: gguf.get(&format!("{architecture}.context_length"))?.unwrap_or(0),
            chat: gguf.has("tokenizer.chat_template"),
            takes_images: Encoder::ARCHITECTURES.contains(&architecture.as_str()),
            ..Self::default()
        };
        let pattern =
            gguf.get::<Vec<bool>>(&format!("{architecture}.attention.sliding_window_pattern")).unwrap_or(None);
        let has_window = |name: &str| {
            let layer = name.split('.').nth(1).and_then(|layer| layer.parse::<usize>().ok()).unwrap_or(0);
            pattern.as_ref().map_or(architecture == "gpt-oss" && layer.is_multiple_of(2), |pattern| {
                pattern.get(layer) == Some(&true)
            })
        };
        for name in gguf.tensor_names() {
            // A format that Strata does not read is an error only for a tensor that the model uses.
            let Ok(Some(tensor)) = gguf.tensor(name) else { continue };
            survey.count(name, tensor.rows.bytes() as u64);
            // Without a matrix of its own, a value is as wide as its key.
            let is_both = name.ends_with(".attn_k.weight")
                && gguf.tensor(&name.replace("_k.", "_v.")).is_ok_and(|values| values.is_none());
            if CACHED.iter().any(|ending| name.ends_with(ending)) && !has_window(name) {
                survey.cache_values += (tensor.rows.count as u64) << u8::from(is_both);
            }
        }
        // Where q, k and v are stacked, only the keys tell their sizes. A DeltaNet has no `attn_output`.
        let size = |key: &str| gguf.get::<u64>(&format!("{architecture}.{key}"));
        if survey.cache_values == 0
            && let (Some(heads), Some(width)) = (size("attention.head_count_kv")?, size("attention.key_length")?)
        {
            let layers = gguf.tensor_names().filter(|name| name.ends_with(".attn_output.weight")).count() as u64;
            survey.cache_values = (2 * layers).saturating_mul(heads).saturating_mul(width);
        }
        Ok(survey)
    }

    pub(super) fn count(&mut self, name: &str, bytes: u64) {
        let add = |total: &mut u64| *total = total.saturating_add(bytes);
        match name.rsplit('.').nth(1).unwrap_or_default() {
            "per_layer_token_embd" => {}
            kind if kind.ends_with("_exps") => add(&mut self.expert_bytes),
            kind => {
                add(&mut self.dense_bytes);
                self.draft_head |= kind == "eh_proj";
                if ["ffn_gate", "ffn_up", "ffn_down"].contains(&kind) {
                    add(&mut self.feed_forward_bytes);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn experts_dense_weights_and_the_table_are_told_apart() {
        let mut survey = Survey::default();
        for (name, rows) in [
            ("per_layer_token_embd.weight", 1000),
            ("blk.3.ffn_up_exps.weight", 50),
            ("blk.3.attn_k.weight", 4),
            ("blk.3.ffn_up.weight", 2),
            ("blk.3.attn_k_norm.weight", 1),
            ("blk.4.nextn.eh_proj.weight", 8),
        ] {
            survey.count(name, 10 * rows);
        }
        assert_eq!(
            survey,
            Survey {
                expert_bytes: 500,
                dense_bytes: 150,
                feed_forward_bytes: 20,
                draft_head: true,
                ..Survey::default()
            }
        );
    }
}
