//! DeepSeek V2 and V3, and GLM, which has V3's experts beside either kind of attention.

use crate::Result;
use crate::convert::blocks::{Attention, Experts, PROJECTIONS};
use crate::convert::layout::{Care, Layout};
use crate::convert::rope::Rope;
use crate::error::ensure;

/// Values of `expert_gating_func`.
const SOFTMAX: u32 = 1;
const SIGMOID: u32 = 2;

pub fn v2(layout: &mut Layout) -> Result<()> {
    let feed_forward = FeedForward::new(layout, SOFTMAX)?;
    let attention = LatentAttention::new(layout)?;
    decoder(layout, feed_forward, "ffn_norm", |layout| attention.add(layout))
}

pub fn v3(layout: &mut Layout) -> Result<()> {
    let feed_forward = FeedForward::new(layout, SIGMOID)?;
    let attention = LatentAttention::new(layout)?;
    decoder(layout, feed_forward, "ffn_norm", |layout| attention.add(layout))
}

pub fn glm(layout: &mut Layout) -> Result<()> {
    let feed_forward = FeedForward::new(layout, SIGMOID)?;
    let has_norms = layout.config.optional("use_qk_norm")?.unwrap_or(false);
    let attention = Attention { has_norms, ..Attention::new(layout)? };
    Rope::of(layout)?.write(layout, attention.head_width, 0.5)?;
    decoder(layout, feed_forward, "post_attention_norm", |layout| attention.add(layout))
}

/// A draft head is stored as one more layer.
fn decoder(
    layout: &mut Layout,
    feed_forward: FeedForward,
    norm: &str,
    attention: impl Fn(&mut Layout) -> Result<()>,
) -> Result<()> {
    let add_layer = |layout: &mut Layout, layer| {
        attention(layout)?;
        layout.norm("post_attention_layernorm", norm, layout.width)?;
        feed_forward.add(layout, layer)
    };
    layout.decoder(add_layer)?;
    let Layout { layers, width, vocabulary, .. } = *layout;
    let scope = format!("model.layers.{layers}");
    if !layout.has(&format!("{scope}.eh_proj.weight")) {
        return Ok(());
    }
    layout.count_draft();
    layout.block(&scope, layers, |layout| {
        add_layer(layout, layers)?;
        layout.norm("enorm", "nextn.enorm", width)?;
        layout.norm("hnorm", "nextn.hnorm", width)?;
        layout.norm("shared_head.norm", "nextn.shared_head_norm", width)?;
        for (from, to) in [("embed_tokens", "nextn.embed_tokens"), ("shared_head.head", "nextn.shared_head_head")] {
            if layout.has(&format!("{from}.weight")) {
                layout.weight(from, to, &[width, vocabulary], Care::High)?;
            }
        }
        layout.weight("eh_proj", "nextn.eh_proj", &[2 * width, width], Care::High)
    })
}

#[derive(Clone, Copy)]
struct FeedForward {
    dense_layers: usize,
    dense_hidden: usize,
    experts: Experts,
    shared_experts: usize,
    has_choice_bias: bool,
}

impl FeedForward {
    fn new(layout: &mut Layout, scoring: u32) -> Result<Self> {
        let config = layout.config;
        let is_sigmoid = scoring == SIGMOID;
        config.expect("moe_layer_freq", 1)?;
        config.expect("scoring_func", if is_sigmoid { "sigmoid" } else { "softmax" })?;
        layout.key("expert_gating_func", scoring);
        layout.key("expert_weights_norm", config.optional("norm_topk_prob")?.unwrap_or(is_sigmoid));
        layout.key("expert_weights_scale", config.require::<f32>("routed_scaling_factor")?);

        let [plain, grouped] = if is_sigmoid { ["noaux_tc"; 2] } else { ["greedy", "group_limited_greedy"] };
        let is_grouped = is_sigmoid || config.peek("topk_method") == grouped;
        config.expect("topk_method", if is_grouped { grouped } else { plain })?;
        if is_grouped {
            layout.size("n_group", "expert_group_count")?;
            layout.size("topk_group", "expert_group_used_count")?;
        }

        let kinds: Option<Vec<String>> = config.optional("mlp_layer_types")?;
        let dense_layers = match &kinds {
            Some(kinds) => kinds.iter().take_while(|kind| *kind == "dense").count(),
            None => config.count("first_k_dense_replace")?,
        };
        let only_lead = kinds.iter().flatten().skip(dense_layers).all(|kind| kind == "sparse");
        ensure!(only_lead, File, "mlp_layer_types has a dense layer after a sparse one, which is not supported");
        layout.count("leading_dense_block_count", dense_layers);

        let hidden = layout.size("moe_intermediate_size", "expert_feed_forward_length")?;
        Ok(Self {
            dense_layers,
            dense_hidden: layout.size("intermediate_size", "feed_forward_length")?,
            experts: Experts::new(layout, "n_routed_experts", "num_experts_per_tok", hidden)?,
            shared_experts: layout.size("n_shared_experts", "expert_shared_count")?,
            has_choice_bias: is_sigmoid,
        })
    }

    fn add(self, layout: &mut Layout, layer: usize) -> Result<()> {
        let experts = self.experts;
        if layer < self.dense_layers {
            return layout.ffn("mlp", "", self.dense_hidden, layer);
        }
        experts.add_router(layout, "mlp.gate")?;
        if self.has_choice_bias {
            layout.exact("mlp.gate.e_score_correction_bias", "exp_probs_b.bias", &[experts.count])?;
        }
        layout.ffn("mlp.shared_experts", "_shexp", self.shared_experts * experts.hidden, layer)?;
        experts.add(layout, "mlp.experts", PROJECTIONS, layer)
    }
}

/// MLA.
#[derive(Clone, Copy)]
struct LatentAttention {
    heads: usize,
    /// 0 if the queries come from one matrix.
    query_rank: usize,
    rank: usize,
    /// The values of a head's key that RoPE leaves alone, and those that it turns.
    fixed: usize,
    turned: usize,
    value_width: usize,
}

impl LatentAttention {
    fn new(layout: &mut Layout) -> Result<Self> {
        let config = layout.config;
        config.expect("attention_bias", false)?;
        config.expect("rope_interleave", true)?;
        let attention = Self {
            heads: layout.size("num_attention_heads", "attention.head_count")?,
            query_rank: config.count("q_lora_rank")?,
            rank: layout.size("kv_lora_rank", "attention.kv_lora_rank")?,
            fixed: config.size("qk_nope_head_dim")?,
            turned: config.size("qk_rope_head_dim")?,
            value_width: layout.size("v_head_dim", "attention.value_length_mla")?,
        };
        let Self { query_rank, rank, fixed, turned, .. } = attention;
        // The cache is that of one KV head, whose key and value are the latent.
        layout.count("attention.head_count_kv", 1);
        layout.count("attention.key_length", rank + turned);
        layout.count("attention.value_length", rank);
        layout.count("attention.key_length_mla", fixed + turned);
        layout.count("attention.q_lora_rank", query_rank);
        Rope::of(layout)?.write_whole(layout, turned).map(|()| attention)
    }

    fn add(self, layout: &mut Layout) -> Result<()> {
        let Self { heads, query_rank, rank, fixed, turned, value_width } = self;
        let width = layout.width;
        let queries = heads * (fixed + turned);
        layout.cache_values += rank + turned;
        layout.norm("input_layernorm", "attn_norm", width)?;
        if query_rank == 0 {
            layout.weight("self_attn.q_proj", "attn_q", &[width, queries], Care::High)?;
        } else {
            layout.weight("self_attn.q_a_proj", "attn_q_a", &[width, query_rank], Care::High)?;
            layout.norm("self_attn.q_a_layernorm", "attn_q_a_norm", query_rank)?;
            layout.weight("self_attn.q_b_proj", "attn_q_b", &[query_rank, queries], Care::High)?;
        }
        layout.weight("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa", &[width, rank + turned], Care::High)?;
        layout.norm("self_attn.kv_a_layernorm", "attn_kv_a_norm", rank)?;

        // Each head's keys are followed by its values. The keys' matrix is applied to the queries, and so transposed.
        let head = fixed + value_width;
        let both = layout.take("self_attn.kv_b_proj.weight", &[rank, heads * head])?;
        let keys = both.clone().rows(move |row| row / fixed * head + row % fixed).transposed(rank);
        layout.push("attn_k_b.weight", &[fixed, rank, heads], Care::High, keys);
        let values = both.rows(move |row| row / value_width * head + fixed + row % value_width);
        layout.push("attn_v_b.weight", &[rank, value_width, heads], Care::High, values);
        layout.weight("self_attn.o_proj", "attn_output", &[heads * value_width, width], Care::High)
    }
}
