//! What each supported architecture's config and tensors are called in GGUF, and in which order their rows go.

use serde::Deserialize;
use serde_json::Value;

use super::safetensors::Checkpoint;
use super::{Survey, options};
use crate::Result;
use crate::error::{ensure, error};
use crate::gguf::{Rows, Writer};

/// How well a tensor bears rounding.
#[derive(Clone, Copy)]
pub enum Care {
    /// Norms and routers: small, and an error changes which experts run.
    Exact,
    /// Worth more bits than the rest.
    High,
    Normal,
}

/// Which source row each row of a GGUF tensor is.
#[derive(Clone, Copy)]
enum Order {
    Same,
    /// GGUF rotates neighbouring pairs of a head, where the checkpoint rotates its two halves against each other.
    RotaryPairs {
        head: usize,
    },
    /// The first or second `rows` rows of each matrix in a stack of matrices twice as tall.
    Half {
        rows: usize,
        second: bool,
    },
}

pub struct Tensor {
    pub name: String,
    /// Fastest axis first.
    pub shape: Vec<usize>,
    pub care: Care,
    /// One tensor, or one for each expert.
    sources: Vec<Rows>,
    order: Order,
}

impl Tensor {
    pub fn rows(&self) -> usize {
        self.shape[1..].iter().product()
    }

    /// The checkpoint's tensor with this row, and the row's number there.
    pub fn source(&self, row: usize) -> (&Rows, usize) {
        let row = match self.order {
            Order::Same => row,
            Order::RotaryPairs { head } => row / head * head + row % 2 * (head / 2) + row % head / 2,
            Order::Half { rows, second } => (2 * (row / rows) + usize::from(second)) * rows + row % rows,
        };
        let each = self.sources[0].count;
        (&self.sources[row / each], row % each)
    }
}

#[derive(Deserialize)]
struct Sizes {
    num_hidden_layers: u32,
    hidden_size: u32,
    intermediate_size: u32,
    num_attention_heads: u32,
    num_key_value_heads: Option<u32>,
    head_dim: Option<u32>,
    vocab_size: u32,
    max_position_embeddings: u32,
    rms_norm_eps: f32,
}

#[derive(Deserialize)]
struct Experts {
    #[serde(alias = "num_experts")]
    num_local_experts: u32,
    num_experts_per_tok: u32,
    moe_intermediate_size: Option<u32>,
}

#[derive(Deserialize)]
struct Granite {
    embedding_multiplier: f32,
    residual_multiplier: f32,
    attention_multiplier: f32,
    logits_scaling: f32,
}

/// A checkpoint's config.json, checked to describe a model that the GGUF architecture `name` computes.
pub struct Architecture {
    name: &'static str,
    sizes: Sizes,
    experts: Option<Experts>,
    granite: Option<Granite>,
    key_heads: u32,
    head_width: u32,
    /// The width of an expert's hidden layer, or else of the dense network's.
    hidden: u32,
    rope_base: f32,
    tied: bool,
}

impl Architecture {
    pub fn parse(config: &Value) -> Result<Self> {
        let malformed = |cause| error!(File, "{cause}");
        let name = match config["model_type"].as_str().ok_or_else(|| error!(File, "it has no model_type"))? {
            "llama" => "llama",
            "granitemoe" => "granitemoe",
            "qwen3" => "qwen3",
            "qwen3_moe" => "qwen3moe",
            other => {
                let known = "llama, granitemoe, qwen3 and qwen3_moe";
                return Err(error!(File, "the architecture {other} cannot be converted; {known} can"));
            }
        };
        let granite = (name == "granitemoe").then(|| Granite::deserialize(config).map_err(malformed)).transpose()?;
        let experts = name.ends_with("moe").then(|| Experts::deserialize(config).map_err(malformed)).transpose()?;
        ensure!(experts.as_ref().is_none_or(|experts| experts.num_local_experts > 0), File, "it has 0 experts");
        // transformers takes its absence for false.
        let is_renormalised = name != "qwen3moe" || config["norm_topk_prob"] == true;
        ensure!(is_renormalised, File, "norm_topk_prob is not true, which is not supported");
        options::check(config, granite.is_some())?;
        // transformers 5 moved the base into `rope_parameters`.
        let rope = if config["rope_parameters"].is_object() { "rope_parameters" } else { "rope_scaling" };
        let rope_base = config[rope]["rope_theta"].as_f64().or(config["rope_theta"].as_f64()).unwrap_or(1e4) as f32;
        let sizes = Sizes::deserialize(config).map_err(malformed)?;
        ensure!(sizes.num_attention_heads > 0, File, "num_attention_heads is 0");
        let key_heads = sizes.num_key_value_heads.unwrap_or(sizes.num_attention_heads);
        let head_width = sizes.head_dim.unwrap_or(sizes.hidden_size / sizes.num_attention_heads);
        ensure!(head_width.is_multiple_of(2), File, "the width of an attention head is odd");
        let hidden = experts.as_ref().and_then(|moe| moe.moe_intermediate_size).unwrap_or(sizes.intermediate_size);
        let tied = config["tie_word_embeddings"] == true;
        Ok(Self { name, sizes, experts, granite, key_heads, head_width, hidden, rope_base, tied })
    }

    pub fn vocabulary(&self) -> usize {
        self.sizes.vocab_size as usize
    }

    /// The sizes of the converted model, at `bits` a weight.
    pub fn survey(&self, bits: f64) -> Survey {
        let layers = f64::from(self.sizes.num_hidden_layers);
        let width = f64::from(self.sizes.hidden_size);
        let hidden = f64::from(self.hidden);
        let heads = f64::from(self.sizes.num_attention_heads);
        let key_heads = f64::from(self.key_heads);
        let head = f64::from(self.head_width);
        let bytes = |rows: f64| (rows * width * bits / 8.0) as u64;
        let (experts, dense) = self.experts.as_ref().map_or((0.0, 1.0), |moe| (moe.num_local_experts.into(), 0.0));
        let tables = f64::from(self.sizes.vocab_size) * if self.tied { 1.0 } else { 2.0 };
        Survey {
            expert_bytes: bytes(layers * experts * 3.0 * hidden),
            dense_bytes: bytes(tables + layers * (dense * 3.0 * hidden + 2.0 * (heads + key_heads) * head)),
            cache_values: (layers * 2.0 * key_heads * head) as u64,
            trained_context: self.sizes.max_position_embeddings.into(),
            ..Survey::default()
        }
    }

    pub fn write_keys(&self, writer: &mut Writer) {
        let Self { name, sizes, .. } = self;
        let mut counts = vec![
            ("block_count", sizes.num_hidden_layers),
            ("context_length", sizes.max_position_embeddings),
            ("embedding_length", sizes.hidden_size),
            ("feed_forward_length", sizes.intermediate_size),
            ("vocab_size", sizes.vocab_size),
            ("attention.head_count", sizes.num_attention_heads),
            ("attention.head_count_kv", self.key_heads),
            ("attention.key_length", self.head_width),
            ("attention.value_length", self.head_width),
            ("rope.dimension_count", self.head_width),
        ];
        let mut reals =
            vec![("rope.freq_base", self.rope_base), ("attention.layer_norm_rms_epsilon", sizes.rms_norm_eps)];
        if let Some(experts) = &self.experts {
            counts.push(("expert_count", experts.num_local_experts));
            counts.push(("expert_used_count", experts.num_experts_per_tok));
            counts.extend(experts.moe_intermediate_size.map(|width| ("expert_feed_forward_length", width)));
        }
        if let Some(granite) = &self.granite {
            reals.extend([
                ("embedding_scale", granite.embedding_multiplier),
                ("residual_scale", granite.residual_multiplier),
                ("attention.scale", granite.attention_multiplier),
                ("logit_scale", granite.logits_scaling),
            ]);
        }
        writer.key("general.architecture", *name);
        for (key, count) in counts {
            writer.key(format!("{name}.{key}"), count);
        }
        for (key, real) in reals {
            writer.key(format!("{name}.{key}"), real);
        }
    }

    /// Every tensor of the GGUF file, in the order that a forward pass reads them.
    pub fn tensors(&self, checkpoint: Checkpoint) -> Result<Vec<Tensor>> {
        let width = self.sizes.hidden_size as usize;
        let table = [width, self.vocabulary()];
        let mut list = List { checkpoint, tensors: Vec::new(), layer: None };
        let embedding_care = if self.tied { Care::High } else { Care::Normal };
        list.add("model.embed_tokens", "token_embd", &table, embedding_care, Order::Same)?;
        for layer in 0..self.sizes.num_hidden_layers {
            list.layer = Some(layer);
            self.add_attention(&mut list)?;
            self.add_feed_forward(&mut list, layer)?;
        }
        list.layer = None;
        list.add("model.norm", "output_norm", &[width], Care::Exact, Order::Same)?;
        if !self.tied || list.checkpoint.contains("lm_head.weight") {
            list.add("lm_head", "output", &table, Care::High, Order::Same)?;
        }
        list.checkpoint.finish().map(|()| list.tensors)
    }

    fn add_attention(&self, list: &mut List) -> Result<()> {
        let width = self.sizes.hidden_size as usize;
        let head = self.head_width as usize;
        let queries = self.sizes.num_attention_heads as usize * head;
        let keys = self.key_heads as usize * head;
        // Beside a stack of experts, attention is a small part of the file that every token goes through.
        let care = if self.experts.is_some() { Care::High } else { Care::Normal };
        list.add("input_layernorm", "attn_norm", &[width], Care::Exact, Order::Same)?;
        let mut order = Order::RotaryPairs { head };
        if self.name.starts_with("qwen3") {
            order = Order::Same;
            list.add("self_attn.q_norm", "attn_q_norm", &[head], Care::Exact, Order::Same)?;
            list.add("self_attn.k_norm", "attn_k_norm", &[head], Care::Exact, Order::Same)?;
        }
        list.add("self_attn.q_proj", "attn_q", &[width, queries], care, order)?;
        list.add("self_attn.k_proj", "attn_k", &[width, keys], care, order)?;
        list.add("self_attn.v_proj", "attn_v", &[width, keys], Care::High, Order::Same)?;
        list.add("self_attn.o_proj", "attn_output", &[queries, width], care, Order::Same)
    }

    fn add_feed_forward(&self, list: &mut List, layer: u32) -> Result<()> {
        let width = self.sizes.hidden_size as usize;
        let rows = self.hidden as usize;
        // The first and last layers' outputs hold the largest activations.
        let edge = self.sizes.num_hidden_layers.div_ceil(8);
        let down_care =
            if (edge..self.sizes.num_hidden_layers - edge).contains(&layer) { Care::Normal } else { Care::High };
        list.add("post_attention_layernorm", "ffn_norm", &[width], Care::Exact, Order::Same)?;
        let matrices = [
            ("gate", [width, rows], Care::Normal),
            ("up", [width, rows], Care::Normal),
            ("down", [rows, width], down_care),
        ];
        let Some(experts) = self.experts.as_ref().map(|experts| experts.num_local_experts as usize) else {
            return matrices.into_iter().try_for_each(|(part, shape, care)| {
                list.add(&format!("mlp.{part}_proj"), &format!("ffn_{part}"), &shape, care, Order::Same)
            });
        };
        if self.granite.is_none() {
            list.add("mlp.gate", "ffn_gate_inp", &[width, experts], Care::Exact, Order::Same)?;
            return matrices.into_iter().try_for_each(|(part, [columns, rows], care)| {
                let own = |expert| list.take(&format!("mlp.experts.{expert}.{part}_proj"), &[columns, rows]);
                let sources = (0..experts).map(own).collect::<Result<_>>()?;
                list.push(sources, &format!("ffn_{part}_exps"), &[columns, rows, experts], care, Order::Same);
                Ok(())
            });
        }
        list.add("block_sparse_moe.router.layer", "ffn_gate_inp", &[width, experts], Care::Exact, Order::Same)?;
        let both = list.take("block_sparse_moe.input_linear", &[width, 2 * rows, experts])?;
        for (name, second) in [("ffn_gate_exps", false), ("ffn_up_exps", true)] {
            list.push(vec![both.clone()], name, &[width, rows, experts], Care::Normal, Order::Half { rows, second });
        }
        list.add("block_sparse_moe.output_linear", "ffn_down_exps", &[rows, width, experts], down_care, Order::Same)
    }
}

/// Moves tensors from a checkpoint to the GGUF list. Names are relative to `layer`, and shapes in GGUF's order.
struct List {
    checkpoint: Checkpoint,
    tensors: Vec<Tensor>,
    layer: Option<u32>,
}

impl List {
    fn add(&mut self, from: &str, to: &str, shape: &[usize], care: Care, order: Order) -> Result<()> {
        let source = self.take(from, shape)?;
        self.push(vec![source], to, shape, care, order);
        Ok(())
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Rows> {
        let layer = self.layer.map(|layer| format!("model.layers.{layer}.")).unwrap_or_default();
        self.checkpoint.take(&format!("{layer}{name}.weight"), &shape.iter().rev().copied().collect::<Vec<_>>())
    }

    fn push(&mut self, sources: Vec<Rows>, name: &str, shape: &[usize], care: Care, order: Order) {
        let layer = self.layer.map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        let name = format!("{layer}{name}.weight");
        self.tensors.push(Tensor { name, shape: shape.to_vec(), care, sources, order });
    }
}
