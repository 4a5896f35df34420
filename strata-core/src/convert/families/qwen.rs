//! Qwen3, and the hybrids with DeltaNet layers: Qwen3-Next and Qwen3.5. Each is dense or has experts.

use crate::Result;
use crate::convert::blocks::{Attention, Experts, PROJECTIONS};
use crate::convert::layout::{Care, Layout};
use crate::convert::rope::Rope;
use crate::error::ensure;

#[derive(Clone, Copy)]
enum FeedForward {
    Dense(usize),
    /// With the hidden layer of any shared expert.
    Routed(Experts, Option<usize>),
}

impl FeedForward {
    fn new(layout: &mut Layout) -> Result<Self> {
        let config = layout.config;
        if ["qwen3", "qwen35"].contains(&layout.architecture) {
            return layout.size("intermediate_size", "feed_forward_length").map(Self::Dense);
        }
        if !config.peek("intermediate_size").is_null() {
            layout.size("intermediate_size", "feed_forward_length")?;
        }
        let is_hybrid = layout.architecture != "qwen3moe";
        // Only in Qwen3 does transformers take its absence for false.
        let is_renormalised = config.optional("norm_topk_prob")?.unwrap_or(is_hybrid);
        ensure!(is_renormalised, File, "norm_topk_prob is not true, which is not supported");
        let hidden = layout.size("moe_intermediate_size", "expert_feed_forward_length")?;
        let count = if config.peek("num_experts").is_null() { "num_local_experts" } else { "num_experts" };
        let experts = Experts::new(layout, count, "num_experts_per_tok", hidden)?;
        let shared =
            is_hybrid.then(|| layout.size("shared_expert_intermediate_size", "expert_shared_feed_forward_length"));
        Ok(Self::Routed(experts, shared.transpose()?))
    }

    fn add(self, layout: &mut Layout, norm: &str, layer: usize) -> Result<()> {
        layout.norm("post_attention_layernorm", norm, layout.width)?;
        let (experts, shared) = match self {
            Self::Dense(hidden) => return layout.ffn("mlp", "", hidden, layer),
            Self::Routed(experts, shared) => (experts, shared),
        };
        experts.add_router(layout, "mlp.gate")?;
        if let Some(hidden) = shared {
            layout.weight("mlp.shared_expert_gate", "ffn_gate_inp_shexp", &[layout.width, 1], Care::Exact)?;
            layout.ffn("mlp.shared_expert", "_shexp", hidden, layer)?;
        }
        experts.add(layout, "mlp.experts", PROJECTIONS, layer)
    }
}

pub fn qwen3(layout: &mut Layout) -> Result<()> {
    let feed_forward = FeedForward::new(layout)?;
    let attention = Attention { has_norms: true, ..Attention::new(layout)? };
    Rope::of(layout)?.write_whole(layout, attention.head_width)?;
    layout.decoder(|layout, layer| attention.add(layout).and_then(|()| feed_forward.add(layout, "ffn_norm", layer)))
}

pub fn hybrid(layout: &mut Layout) -> Result<()> {
    let config = layout.config;
    layout.norms_add_one = true;
    config.expect("attn_output_gate", true)?;
    let feed_forward = FeedForward::new(layout)?;
    let attention = Attention { has_norms: true, is_gated: true, ..Attention::new(layout)? };
    let delta_net = DeltaNet::new(layout)?;
    let rope = Rope::of(layout)?;
    rope.write(layout, attention.head_width, 0.25)?;
    if layout.architecture != "qwen3next" {
        let mut sections = rope.mrope_section.unwrap_or(vec![11, 11, 10]);
        sections.resize(4, 0);
        layout.key("rope.dimension_sections", sections);
    }
    let interval = config.size_or("full_attention_interval", 4)?;
    let mut recurrent = config.layers_of_type("linear_attention", |layer| !(layer + 1).is_multiple_of(interval))?;
    let has_draft = layout.has("mtp.fc.weight");
    recurrent.extend(has_draft.then_some(false));
    layout.count("full_attention_interval", interval);
    layout.key("attention.recurrent_layers", recurrent.clone());

    let add_layer = |layout: &mut Layout, layer: usize| {
        if recurrent[layer] { delta_net.add(layout) } else { attention.add(layout) }?;
        feed_forward.add(layout, "post_attention_norm", layer)
    };
    layout.decoder(add_layer)?;
    if !has_draft {
        return Ok(());
    }
    let Layout { layers, width, .. } = *layout;
    layout.count_draft();
    layout.block("mtp.layers.0", layers, |layout| add_layer(layout, layers))?;
    layout.block("mtp", layers, |layout| {
        layout.norm("pre_fc_norm_embedding", "nextn.enorm", width)?;
        layout.norm("pre_fc_norm_hidden", "nextn.hnorm", width)?;
        layout.norm("norm", "nextn.shared_head_norm", width)?;
        layout.weight("fc", "nextn.eh_proj", &[2 * width, width], Care::High)
    })
}

#[derive(Clone, Copy)]
struct DeltaNet {
    key_heads: usize,
    value_heads: usize,
    head_width: usize,
    taps: usize,
    /// Qwen3.5's files deal the value heads out to the key heads in turn. In a checkpoint, neighbours share a key head.
    is_dealt: bool,
}

impl DeltaNet {
    fn new(layout: &mut Layout) -> Result<Self> {
        let key_heads = layout.size("linear_num_key_heads", "ssm.group_count")?;
        let value_heads = layout.size("linear_num_value_heads", "ssm.time_step_rank")?;
        let head_width = layout.size("linear_key_head_dim", "ssm.state_size")?;
        let taps = layout.size("linear_conv_kernel_dim", "ssm.conv_kernel")?;
        layout.config.expect("linear_value_head_dim", head_width)?;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            File,
            "{value_heads} value heads cannot share {key_heads} key heads"
        );
        layout.count("ssm.inner_size", value_heads * head_width);
        Ok(Self { key_heads, value_heads, head_width, taps, is_dealt: layout.architecture != "qwen3next" })
    }

    /// The checkpoint's place for one of a list that has `each` items for each value head, after `others`.
    fn source(self, others: usize, each: usize) -> impl Fn(usize) -> usize + Copy {
        move |index| match index.checked_sub(others).filter(|_| self.is_dealt) {
            None => index,
            Some(index) => {
                let head = index / each;
                let head = head % self.key_heads * (self.value_heads / self.key_heads) + head / self.key_heads;
                others + head * each + index % each
            }
        }
    }

    fn add(self, layout: &mut Layout) -> Result<()> {
        let Self { value_heads, head_width, taps, .. } = self;
        let keys = self.key_heads * head_width;
        let values = value_heads * head_width;
        let channels = 2 * keys + values;
        layout.norm("input_layernorm", "attn_norm", layout.width)?;
        if self.is_dealt { self.add_inputs(layout) } else { self.add_fused_inputs(layout) }?;

        let convolution = layout.take("linear_attn.conv1d.weight", &[taps, 1, channels])?;
        layout.push(
            "ssm_conv1d.weight",
            &[taps, channels],
            Care::Exact,
            convolution.rows(self.source(2 * keys, head_width)),
        );
        let decay = layout.take("linear_attn.A_log", &[value_heads])?.values(|logarithm| -logarithm.exp());
        layout.push("ssm_a", &[value_heads], Care::Exact, decay.columns(self.source(0, 1)));
        let bias = layout.take("linear_attn.dt_bias", &[value_heads])?;
        layout.push("ssm_dt.bias", &[value_heads], Care::Exact, bias.columns(self.source(0, 1)));
        // This is the one norm that does not add one.
        layout.weight("linear_attn.norm", "ssm_norm", &[head_width], Care::Exact)?;
        let shape = [values, layout.width];
        let out = layout.take("linear_attn.out_proj.weight", &shape)?.columns(self.source(0, head_width));
        layout.push("ssm_out.weight", &shape, layout.care_of_dense(), out);
        Ok(())
    }

    fn add_inputs(self, layout: &mut Layout) -> Result<()> {
        let Self { key_heads, value_heads, head_width, .. } = self;
        for (from, to, others, each, care) in [
            ("qkv", "attn_qkv", 2 * key_heads * head_width, head_width, layout.care_of_dense()),
            ("z", "attn_gate", 0, head_width, layout.care_of_dense()),
            ("b", "ssm_beta", 0, 1, Care::High),
            ("a", "ssm_alpha", 0, 1, Care::High),
        ] {
            let shape = [layout.width, others + value_heads * each];
            let matrix = layout.take(&format!("linear_attn.in_proj_{from}.weight"), &shape)?;
            layout.push(&format!("{to}.weight"), &shape, care, matrix.rows(self.source(others, each)));
        }
        Ok(())
    }

    /// Qwen3-Next has one matrix, with the query, key, values and gates of one key head after those of another.
    fn add_fused_inputs(self, layout: &mut Layout) -> Result<()> {
        let Self { key_heads, value_heads, head_width: head, .. } = self;
        let keys = key_heads * head;
        let values = value_heads * head;
        let own_values = values / key_heads;
        let place =
            move |first: usize, each: usize, row: usize| row / each * 2 * (head + own_values) + first + row % each;
        let qkv_row = move |row: usize| match row / keys {
            0 => place(0, head, row),
            1 => place(head, head, row - keys),
            _ => place(2 * head, own_values, row - 2 * keys),
        };
        let Layout { width, .. } = *layout;
        let care = layout.care_of_dense();
        let all = layout.take("linear_attn.in_proj_qkvz.weight", &[width, 2 * (keys + values)])?;
        layout.push("attn_qkv.weight", &[width, 2 * keys + values], care, all.clone().rows(qkv_row));
        let gates = all.rows(move |row| place(2 * head + own_values, own_values, row));
        layout.push("attn_gate.weight", &[width, values], care, gates);
        layout.weight("linear_attn.in_proj_ba", "ssm_ba", &[width, 2 * value_heads], Care::High)
    }
}
