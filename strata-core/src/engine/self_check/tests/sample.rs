//! A `qwen4exp` with random weights: a DeltaNet layer, an attention layer and an MTP head.

use std::path::Path;

use crate::gguf::Writer;
use crate::model::tests::repack::{self, Tensor};
use crate::quant::{Format, random_blocks, random_values};

pub const VOCABULARY: usize = 96;
/// A token uses them all, and attends to all tokens of a short text. So no near tie can part two backends.
const EXPERTS: usize = 3;
const ATTENDED: usize = 2048;
const STREAMS: usize = 4;
const RANK: usize = 320;
const CONVOLUTION: usize = 4;
const NGRAM_ROWS: usize = 50;
/// A large matrix repeats after this many blocks.
const PERIOD: usize = 4099;

#[derive(Clone, Copy)]
pub struct Sizes {
    width: usize,
    hidden: usize,
    /// Of queries, of keys, and their width. The same for a DeltaNet's values and keys.
    heads: [usize; 3],
    delta_heads: [usize; 3],
    index_head: usize,
    ngram_head: usize,
}

impl Sizes {
    /// Those of Qwen3.8-Flash-Next.
    pub const REAL: Self = Self {
        width: 2560,
        hidden: 640,
        heads: [24, 2, 256],
        delta_heads: [48, 16, 128],
        index_head: 128,
        ngram_head: 160,
    };

    /// Each row holds whole blocks of the same formats as the real one.
    pub const SMALL: Self =
        Self { width: 256, hidden: 128, heads: [4, 2, 64], delta_heads: [4, 2, 64], index_head: 32, ngram_head: 32 };
}

/// `format_of` is given each matrix's name, less its layer and its ending.
pub fn write(path: &Path, sizes: Sizes, format_of: &dyn Fn(&str) -> Format) {
    let mut tensors = Vec::new();
    for (scope, role, shape) in shapes(sizes) {
        let seed = tensors.len() as u64;
        let count = shape.iter().product();
        let around = |middle: f32, spread: f32| {
            let values = random_values(count, seed).into_iter();
            (Format::F32, values.flat_map(|value| (middle + spread * value).to_le_bytes()).collect())
        };
        let (format, bytes) = match role.as_str() {
            "ssm_a" => around(-0.3, 0.2),
            "ssm_conv1d" | "ssm_dt.bias" => around(0.0, 0.5),
            _ if role.contains("norm") => around(1.0, 0.2),
            _ => {
                let format = format_of(&role);
                assert!(shape[0].is_multiple_of(format.block_values()), "{role} cannot be {format:?}");
                let blocks = random_blocks(format, PERIOD * format.block_values(), seed);
                (format, blocks.repeat(format.bytes(count).div_ceil(blocks.len()))[..format.bytes(count)].to_vec())
            }
        };
        let ending = if ["ssm_a", "ssm_dt.bias"].contains(&role.as_str()) { "" } else { ".weight" };
        tensors.push(Tensor { name: format!("{scope}{role}{ending}"), shape, format, bytes });
    }
    repack::write(path, keys(sizes), &tensors);
}

fn keys(sizes: Sizes) -> Writer {
    let Sizes { width, hidden, heads, delta_heads, index_head, ngram_head } = sizes;
    let ngram_heads = width / ngram_head;
    let sizes = [
        ("block_count", 3),
        ("nextn_predict_layers", 1),
        ("context_length", 256),
        ("embedding_length", width),
        ("full_attention_interval", 2),
        ("hyper_connection.count", STREAMS),
        ("hyper_connection.low_rank", RANK),
        ("attention.head_count", heads[0]),
        ("attention.head_count_kv", heads[1]),
        ("attention.key_length", heads[2]),
        ("attention.indexer.head_count", 4),
        ("attention.indexer.key_length", index_head),
        ("attention.indexer.top_k", ATTENDED),
        ("rope.dimension_count", heads[2] / 4),
        ("expert_count", EXPERTS),
        ("expert_used_count", EXPERTS),
        ("expert_feed_forward_length", hidden),
        ("expert_shared_feed_forward_length", hidden),
        ("ssm.time_step_rank", delta_heads[0]),
        ("ssm.group_count", delta_heads[1]),
        ("ssm.state_size", delta_heads[2]),
        ("ssm.conv_kernel", CONVOLUTION),
        ("ple.ngram_size", 3),
        ("ple.heads_per_ngram", ngram_heads / 2),
        ("ple.conv_kernel", CONVOLUTION),
        ("ple.eos_token_id", 0),
        ("embedding_length_per_layer_input", ngram_head),
    ];
    let lists: [(&str, Vec<usize>); 5] = [
        ("attention.compress_ratios", vec![0, 4, 4]),
        ("ple.layers", vec![0]),
        ("ple.layer_multipliers", vec![1_000_003, 998_244_353, 2_147_483_647]),
        ("ple.head_vocab_sizes", vec![NGRAM_ROWS; ngram_heads]),
        ("ple.head_offsets", (0..ngram_heads).map(|head| head * NGRAM_ROWS).collect()),
    ];
    let mut writer = Writer::default();
    writer.key("general.architecture", "qwen4exp");
    for (key, size) in sizes {
        writer.key(format!("qwen4exp.{key}"), size as u32);
    }
    for (key, list) in lists {
        writer.key(format!("qwen4exp.{key}"), Vec::from_iter(list.into_iter().map(|item| item as u64)));
    }
    writer.key("qwen4exp.rope.freq_base", 1e7f32).key("qwen4exp.attention.layer_norm_rms_epsilon", 1e-6f32);
    writer
}

/// Each tensor's layer, role and shape.
fn shapes(sizes: Sizes) -> Vec<(&'static str, String, Vec<usize>)> {
    let Sizes { width, hidden, heads: [heads, kv_heads, head], index_head, ngram_head, .. } = sizes;
    let [value_heads, key_heads, delta_head] = sizes.delta_heads;
    let channels = (value_heads + 2 * key_heads) * delta_head;
    let wide = STREAMS * width;
    let mut all = Vec::new();
    let mut add = |scopes: &[&'static str], roles: &str, shape: &[usize]| {
        for role in roles.split(' ') {
            all.extend(scopes.iter().map(|&scope| (scope, role.to_owned(), shape.to_vec())));
        }
    };
    let model = &[""][..];
    let layers = &["blk.0.", "blk.1.", "blk.2."][..];
    let [delta, attention, draft] = [&layers[..1], &layers[1..], &layers[2..]];

    add(model, "token_embd output", &[width, VOCABULARY]);
    add(model, "per_layer_token_embd", &[ngram_head, width / ngram_head * NGRAM_ROWS]);
    for (scopes, mixer) in [(model, "output_hc"), (layers, "hc_attn"), (layers, "hc_ffn"), (draft, "nextn.hc_head")] {
        add(scopes, &format!("{mixer}_norm"), &[wide]);
        add(scopes, &format!("{mixer}_down"), &[wide, RANK]);
        add(scopes, &format!("{mixer}_up"), &[RANK, wide]);
    }
    add(layers, "hc_attn_inject hc_ffn_inject", &[wide, STREAMS]);
    add(layers, "ffn_gate_inp", &[width, EXPERTS]);
    add(layers, "ffn_gate_inp_shexp", &[width]);
    add(layers, "ffn_gate_exps ffn_up_exps", &[width, hidden, EXPERTS]);
    add(layers, "ffn_down_exps", &[hidden, width, EXPERTS]);
    add(layers, "ffn_gate_shexp ffn_up_shexp", &[width, hidden]);
    add(layers, "ffn_down_shexp", &[hidden, width]);

    add(delta, "ple_key", &[width, wide]);
    add(delta, "ple_value", &[width, width]);
    add(delta, "ple_norm_key ple_norm_query ple_norm_conv", &[wide]);
    add(delta, "ple_conv1d", &[CONVOLUTION, wide]);
    add(delta, "attn_qkv", &[width, channels]);
    add(delta, "attn_gate", &[width, value_heads * delta_head]);
    add(delta, "ssm_alpha ssm_beta", &[width, value_heads]);
    add(delta, "ssm_out", &[value_heads * delta_head, width]);
    add(delta, "ssm_conv1d", &[CONVOLUTION, channels]);
    add(delta, "ssm_norm", &[delta_head]);
    add(delta, "ssm_a ssm_dt.bias", &[value_heads]);

    add(attention, "attn_q", &[width, 2 * heads * head]);
    add(attention, "attn_k attn_v", &[width, kv_heads * head]);
    add(attention, "attn_output", &[heads * head, width]);
    add(attention, "attn_q_norm attn_k_norm", &[head]);
    add(attention, "indexer.q_proj", &[width, 4 * index_head]);
    add(attention, "indexer.k_proj", &[width, index_head]);
    add(attention, "indexer.q_norm indexer.k_norm", &[index_head]);

    add(draft, "nextn.eh_proj", &[2 * width, width]);
    add(draft, "nextn.enorm", &[width]);
    add(draft, "nextn.hnorm", &[wide]);
    all
}
