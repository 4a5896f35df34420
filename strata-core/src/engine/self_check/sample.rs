//! A tiny `qwen4exp` with random weights, which goes through every operation that the real one does.

use std::path::Path;

use crate::Result;
use crate::gguf::Writer;
use crate::quant::{Format, random_blocks, random_values};

pub const VOCABULARY: usize = 96;
pub const EXPERTS: usize = 6;
/// The shortest row that every format can hold.
const WIDTH: usize = 256;
const STREAMS: usize = 4;
const RANK: usize = 32;
const HEAD: usize = 64;
const HEADS: usize = WIDTH / HEAD;
const INDEX_HEAD: usize = 32;
const CONVOLUTION: usize = 4;
const NGRAM_ROWS: usize = 50;

#[derive(Default)]
struct Sample {
    writer: Writer,
    tensors: Vec<Vec<u8>>,
    /// What the names of the next tensors start with.
    scope: String,
}

/// Writes a model with one layer for each of `formats`. The layers take turns at DeltaNet and attention.
pub fn write(formats: &[Format], path: &Path) -> Result<()> {
    let mut sample = Sample::default();
    sample.add_keys(formats.len());
    sample.matrix("token_embd", &[WIDTH, VOCABULARY], formats[0]);
    sample.matrix("output", &[WIDTH, VOCABULARY], formats[formats.len() - 1]);
    sample.matrix("per_layer_token_embd", &[HEAD, HEADS * NGRAM_ROWS], Format::IQ4_NL);
    sample.add_mixer("output_hc");
    for (layer, &format) in formats.iter().enumerate() {
        sample.scope = format!("blk.{layer}.");
        sample.add_layer(layer, format);
    }
    let mut file = sample.writer.create(path)?;
    sample.tensors.iter().try_for_each(|bytes| file.write(bytes))?;
    file.finish()
}

impl Sample {
    fn add_keys(&mut self, layers: usize) {
        let sizes = [
            ("block_count", layers),
            ("context_length", 256),
            ("embedding_length", WIDTH),
            ("full_attention_interval", 2),
            ("hyper_connection.count", STREAMS),
            ("hyper_connection.low_rank", RANK),
            ("attention.head_count", HEADS),
            ("attention.head_count_kv", HEADS / 2),
            ("attention.key_length", HEAD),
            ("attention.value_length", HEAD),
            ("attention.indexer.head_count", HEADS),
            ("attention.indexer.key_length", INDEX_HEAD),
            ("attention.indexer.top_k", 56),
            ("rope.dimension_count", 16),
            ("expert_count", EXPERTS),
            ("expert_used_count", EXPERTS / 2),
            ("expert_feed_forward_length", WIDTH),
            ("expert_shared_feed_forward_length", WIDTH),
            ("ssm.group_count", HEADS / 2),
            ("ssm.time_step_rank", HEADS),
            ("ssm.state_size", HEAD),
            ("ssm.inner_size", WIDTH),
            ("ssm.conv_kernel", CONVOLUTION),
            ("ple.ngram_size", 3),
            ("ple.heads_per_ngram", HEADS / 2),
            ("ple.conv_kernel", CONVOLUTION),
            ("ple.eos_token_id", 0),
            ("embedding_length_per_layer_input", HEAD),
        ];
        let lists: [(&str, Vec<usize>); 5] = [
            ("attention.compress_ratios", (0..layers).map(|layer| layer % 2 * 4).collect()),
            ("ple.layers", vec![0]),
            ("ple.layer_multipliers", vec![1_000_003, 998_244_353, 2_147_483_647]),
            ("ple.head_vocab_sizes", vec![NGRAM_ROWS; HEADS]),
            ("ple.head_offsets", (0..HEADS).map(|head| head * NGRAM_ROWS).collect()),
        ];
        let writer = self.writer.key("general.architecture", "qwen4exp").key("general.name", "the sample");
        for (key, size) in sizes {
            writer.key(format!("qwen4exp.{key}"), size as u32);
        }
        for (key, list) in lists {
            writer.key(format!("qwen4exp.{key}"), Vec::from_iter(list.into_iter().map(|item| item as u64)));
        }
        writer.key("qwen4exp.rope.freq_base", 1e4f32).key("qwen4exp.attention.layer_norm_rms_epsilon", 1e-6f32);
        writer.key("tokenizer.ggml.model", "gpt2").key("tokenizer.ggml.pre", "qwen35");
        writer.key("tokenizer.ggml.tokens", Vec::from_iter((0..VOCABULARY).map(|id| id.to_string())));
        writer.key("tokenizer.ggml.merges", vec!["1 0"]).key("tokenizer.ggml.eos_token_id", 0u32);
    }

    fn push(&mut self, name: &str, shape: &[usize], format: Format, bytes: Vec<u8>) {
        self.writer.tensor(format!("{}{name}", self.scope), shape, format);
        self.tensors.push(bytes);
    }

    fn matrix(&mut self, name: &str, shape: &[usize], format: Format) {
        let bytes = random_blocks(format, shape.iter().product(), self.tensors.len() as u64);
        self.push(&format!("{name}.weight"), shape, format, bytes);
    }

    /// Values within `spread` of `middle`.
    fn values(&mut self, name: &str, shape: &[usize], middle: f32, spread: f32) {
        let values = random_values(shape.iter().product(), self.tensors.len() as u64);
        let bytes = values.iter().flat_map(|value| (middle + spread * value).to_le_bytes()).collect();
        self.push(name, shape, Format::F32, bytes);
    }

    fn norm(&mut self, name: &str, width: usize) {
        self.values(&format!("{name}.weight"), &[width], 1.0, 0.2);
    }

    /// A matrix of gates or scores. Large ones would amplify rounding, which is not what is being looked for.
    fn gentle(&mut self, name: &str, shape: &[usize]) {
        self.values(&format!("{name}.weight"), shape, 0.0, 1.0 / (shape[0] as f32).sqrt());
    }

    fn add_mixer(&mut self, name: &str) {
        self.norm(&format!("{name}_norm"), STREAMS * WIDTH);
        self.gentle(&format!("{name}_down"), &[STREAMS * WIDTH, RANK]);
        self.matrix(&format!("{name}_up"), &[RANK, STREAMS * WIDTH], Format::BF16);
    }

    fn add_layer(&mut self, layer: usize, format: Format) {
        for name in ["hc_attn", "hc_ffn"] {
            self.add_mixer(name);
            self.gentle(&format!("{name}_inject"), &[STREAMS * WIDTH, STREAMS]);
        }
        self.gentle("ffn_gate_inp", &[WIDTH, EXPERTS]);
        self.gentle("ffn_gate_inp_shexp", &[WIDTH]);
        for part in ["gate", "up", "down"] {
            self.matrix(&format!("ffn_{part}_exps"), &[WIDTH, WIDTH, EXPERTS], format);
            self.matrix(&format!("ffn_{part}_shexp"), &[WIDTH, WIDTH], format);
        }
        if layer == 0 {
            self.add_ngrams();
        }
        if layer.is_multiple_of(2) { self.add_delta_net(format) } else { self.add_attention(format) }
    }

    fn add_ngrams(&mut self) {
        self.matrix("ple_key", &[WIDTH, STREAMS * WIDTH], Format::Q8_0);
        self.matrix("ple_value", &[WIDTH, WIDTH], Format::Q8_0);
        ["ple_norm_key", "ple_norm_query", "ple_norm_conv"].iter().for_each(|name| self.norm(name, STREAMS * WIDTH));
        self.gentle("ple_conv1d", &[CONVOLUTION, STREAMS * WIDTH]);
    }

    fn add_delta_net(&mut self, format: Format) {
        for (name, rows) in [("attn_qkv", 2 * WIDTH), ("attn_gate", WIDTH), ("ssm_out", WIDTH)] {
            self.matrix(name, &[WIDTH, rows], format);
        }
        self.gentle("ssm_conv1d", &[CONVOLUTION, 2 * WIDTH]);
        self.gentle("ssm_alpha", &[WIDTH, HEADS]);
        self.gentle("ssm_beta", &[WIDTH, HEADS]);
        self.norm("ssm_norm", HEAD);
        self.values("ssm_a", &[HEADS], -0.3, 0.2);
        self.values("ssm_dt.bias", &[HEADS], 0.0, 0.5);
    }

    fn add_attention(&mut self, format: Format) {
        for (name, rows) in
            [("attn_q", 2 * WIDTH), ("attn_k", WIDTH / 2), ("attn_v", WIDTH / 2), ("attn_output", WIDTH)]
        {
            self.matrix(name, &[WIDTH, rows], format);
        }
        self.matrix("indexer.q_proj", &[WIDTH, HEADS * INDEX_HEAD], Format::BF16);
        self.matrix("indexer.k_proj", &[WIDTH, INDEX_HEAD], Format::BF16);
        ["attn_q_norm", "attn_k_norm"].iter().for_each(|name| self.norm(name, HEAD));
        ["indexer.q_norm", "indexer.k_norm"].iter().for_each(|name| self.norm(name, INDEX_HEAD));
    }
}
