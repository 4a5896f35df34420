//! Small made-up checkpoints, converted and read back.

mod encoder;
mod families;
mod tokenizers;

use std::collections::HashMap;
use std::fs;

use ::safetensors::tensor::{Dtype, TensorView, serialize_to_file};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::*;
use crate::gguf::{Gguf, Rows};
use crate::quant::decode;

/// Roughly normal values.
fn weights(count: usize, seed: usize) -> Vec<f32> {
    let mut state = seed as u64 + 1;
    let mut uniform = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 24) as f32 - 0.5
    };
    (0..count).map(|_| (0..12).map(|_| uniform()).sum::<f32>() * 0.02).collect()
}

fn round_trip(format: Format, values: &[f32]) -> Vec<f32> {
    let (mut bytes, mut back) = (vec![0xff; format.bytes(values.len())], vec![0.0; values.len()]);
    encode::encode(format, values, &mut bytes);
    decode(format, &bytes, &mut back);
    back
}

fn relative_error(values: &[f32], back: &[f32]) -> f32 {
    let misses: f32 = values.iter().zip(back).map(|(a, b)| (a - b).powi(2)).sum();
    (misses / values.iter().map(|a| a * a).sum::<f32>()).sqrt()
}

#[test]
fn quantisers_beat_rounding_between_the_extremes() {
    // Plain rounding errs by a step over the root of 12, and 32 normal values span 4.14 and peak at 2.35 deviations.
    let plain = |step: f32| step / 12f32.sqrt();
    let values = weights(1 << 16, 0);
    for (format, bound) in [
        (Format::Q4_K, plain(4.14 / 15.0) * 0.95),
        (Format::Q5_0, plain(2.35 / 16.0)),
        (Format::Q6_K, plain(2.08 / 32.0)),
        (Format::Q8_0, plain(2.35 / 127.0) * 1.02),
    ] {
        let error = relative_error(&values, &round_trip(format, &values));
        assert!(error < bound, "{format:?}: {error} against {bound}");
    }
}

#[test]
fn quantisers_keep_flat_lopsided_and_tiny_blocks() {
    let spike: Vec<_> = (0..256).map(|index| if index == 77 { -3.0 } else { 0.0 }).collect();
    let positive: Vec<_> = weights(256, 1).iter().map(|value| value + 1.0).collect();
    for format in [Format::Q4_K, Format::Q5_0, Format::Q6_K, Format::Q8_0] {
        for values in [&[0.5; 256][..], &[-0.5; 256], &spike, &positive] {
            assert!(relative_error(values, &round_trip(format, values)) < 0.025, "{format:?} {}", values[77]);
        }
        for value in [0.0, 1e-40] {
            assert_eq!(round_trip(format, &[value; 256]), [0.0; 256], "{format:?}");
        }
    }
}

const WIDTH: usize = 256;
const FFN: usize = 32;

/// A one-layer Granite in two shards, and its tensors by their place in the list.
fn checkpoint(edit: impl FnOnce(&mut Value)) -> (TempDir, Vec<Vec<f32>>) {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, json: Value| fs::write(folder.path().join(name), format!("\u{feff}{json}")).unwrap();
    let mut config = json!({
        "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": WIDTH, "intermediate_size": FFN,
        "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 5, "max_position_embeddings": 99,
        "rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "default", "rope_theta": 500.0}, "eos_token_id": [3],
        "num_local_experts": 3, "num_experts_per_tok": 2, "tie_word_embeddings": true, "embedding_multiplier": 12,
        "residual_multiplier": 0.2, "attention_multiplier": 0.1, "logits_scaling": 6,
    });
    edit(&mut config);
    write("config.json", config);
    write("tokenizer_config.json", json!({"chat_template": [{"name": "default", "template": "{{ messages }}"}]}));
    let tokenizer = json!({
        "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 3, "content": "<end>", "special": true}],
        "pre_tokenizer": {"type": "ByteLevel"},
    });
    write("tokenizer.json", tokenizer);
    let tensors: [(&str, &[usize]); 11] = [
        ("layers.0.self_attn.k_proj", &[128, WIDTH]),
        ("layers.0.block_sparse_moe.input_linear", &[3, 2 * FFN, WIDTH]),
        ("layers.0.block_sparse_moe.output_linear", &[3, WIDTH, FFN]),
        ("layers.0.block_sparse_moe.router.layer", &[3, WIDTH]),
        ("layers.0.self_attn.q_proj", &[WIDTH, WIDTH]),
        ("layers.0.self_attn.v_proj", &[128, WIDTH]),
        ("layers.0.self_attn.o_proj", &[WIDTH, WIDTH]),
        ("layers.0.input_layernorm", &[WIDTH]),
        ("layers.0.post_attention_layernorm", &[WIDTH]),
        ("embed_tokens", &[5, WIDTH]),
        ("norm", &[WIDTH]),
    ];
    let all = Vec::from_iter(tensors.iter().zip(0..).map(|((_, shape), seed)| weights(shape.iter().product(), seed)));
    let mut index = json!({});
    for (shard, (tensors, values)) in tensors.chunks(6).zip(all.chunks(6)).enumerate() {
        let file = format!("{shard}.safetensors");
        let views = tensors.iter().zip(values).map(|((name, shape), values)| {
            let name = format!("model.{name}.weight");
            index[&name] = json!(file);
            (name, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values)).unwrap())
        });
        serialize_to_file(views, None, &folder.path().join(&file)).unwrap();
    }
    write("model.safetensors.index.json", json!({"weight_map": index}));
    (folder, all)
}

fn converted(folder: &TempDir, precision: Precision) -> Result<Gguf> {
    let output = folder.path().join("model.gguf");
    convert(folder.path(), &output, precision, |_, _| ())?;
    Gguf::open(&output)
}

#[test]
fn rows_keys_and_tokens_land_where_gguf_expects_them() {
    let (folder, source) = checkpoint(|_| ());
    let gguf = converted(&folder, Precision::F16).unwrap();
    for (name, row, tensor, source_row) in [
        ("attn_k", 64 + 2 * 5 + 1, 0, 64 + 5 + 32),
        ("ffn_gate_exps", 2 * FFN + 7, 1, 4 * FFN + 7),
        ("ffn_up_exps", FFN + 7, 1, 3 * FFN + 7),
        ("attn_v", 75, 5, 75),
    ] {
        let rows = gguf.tensor(&format!("blk.0.{name}.weight")).unwrap().unwrap().rows;
        let (mut bytes, mut values) = (vec![0; rows.row_bytes()], vec![0.0; WIDTH]);
        rows.read(row, &mut bytes).unwrap();
        decode(rows.format, &bytes, &mut values);
        assert!(relative_error(&source[tensor][source_row * WIDTH..][..WIDTH], &values) < 1e-3, "{name}");
    }
    assert_eq!(gguf.require::<f32>("granitemoe.rope.freq_base").unwrap(), 500.0);
    assert_eq!(gguf.require::<Vec<String>>("tokenizer.ggml.tokens").unwrap(), ["a", "b", "ab", "<end>", "[PAD4]"]);
    assert_eq!(gguf.require::<Vec<u32>>("tokenizer.ggml.token_type").unwrap(), [1, 1, 1, 3, 5]);
    assert_eq!(gguf.require::<Vec<String>>("tokenizer.ggml.merges").unwrap(), ["a b"]);
    assert_eq!(gguf.require::<u32>("tokenizer.ggml.eos_token_id").unwrap(), 3);
    assert_eq!(gguf.require::<String>("tokenizer.chat_template").unwrap(), "{{ messages }}");
}

#[test]
fn short_rows_fall_back_to_a_finer_format() {
    let gguf = converted(&checkpoint(|_| ()).0, Precision::Q4K).unwrap();
    let format = |name| gguf.tensor(&format!("blk.0.{name}.weight")).unwrap().unwrap().rows.format;
    let formats = ["ffn_up_exps", "attn_v", "ffn_down_exps", "ffn_gate_inp"].map(format);
    assert_eq!(formats, [Format::Q4_K, Format::Q6_K, Format::Q8_0, Format::F32]);
}

#[test]
fn a_checkpoint_that_would_convert_wrongly_is_refused_by_name() {
    let refusal = |folder: &TempDir| converted(folder, Precision::Q8_0).unwrap_err().to_string();
    for (key, value, expected) in [
        ("model_type", json!("gpt2"), "config.json: the architecture gpt2 cannot be converted"),
        ("rope_parameters", json!({"rope_type": "dynamic"}), "the RoPE scaling dynamic is not supported"),
        ("rope_scaling", json!({"type": "linear"}), "the RoPE scaling linear has no positive factor"),
        ("rope_scaling", json!({"factor": 2}), "rope_scaling.factor is not supported"),
        ("rope_parameters", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor is 0.5"),
        ("partial_rotary_factor", json!(0.5), "partial_rotary_factor is 0.5"),
        ("sliding_window", json!(16), "sliding_window is 16"),
        ("final_logit_softcapping", json!(30.0), "final_logit_softcapping is 30"),
        ("quantization_config", json!({"quant_method": "fp8"}), "quantization_config is"),
        ("hidden_act", json!("gelu"), "hidden_act is \"gelu\""),
        ("position_embedding_type", json!("nope"), "position_embedding_type is"),
        ("model_type", json!("llama"), "embedding_multiplier is 12"),
        ("intermediate_size", json!(64), "input_linear.weight has shape [3, 64, 256], but config.json implies"),
        ("num_hidden_layers", json!(2), "model.layers.1.input_layernorm.weight is missing"),
        ("num_hidden_layers", json!(0), "num_hidden_layers is 0"),
    ] {
        let message = refusal(&checkpoint(|config| config[key] = value).0);
        assert!(message.contains(expected), "{message}");
    }

    let (folder, _) = checkpoint(|_| ());
    let shard = folder.path().join("1.safetensors");
    let mut bytes = fs::read(&shard).unwrap();
    bytes.truncate(bytes.len() - 4);
    fs::write(&shard, &bytes).unwrap();
    assert!(refusal(&folder).contains("1.safetensors: cut short: 4 bytes are missing"));
    bytes.extend(f32::NAN.to_le_bytes());
    fs::write(&shard, &bytes).unwrap();
    assert!(refusal(&folder).contains("output_norm.weight has a weight that is not finite"));

    // As after `git clone` without LFS.
    for name in ["0.safetensors", "tokenizer.json"] {
        fs::write(folder.path().join(name), "version https://git-lfs.github.com/spec/v1\nsize 9\n").unwrap();
        assert!(refusal(&folder).contains(&format!("{name}: this is a Git LFS pointer")), "{}", refusal(&folder));
    }
}

#[test]
fn options_that_change_nothing_are_accepted() {
    let neutral = json!({
        "rope_scaling": null, "rope_interleaved": false, "sliding_window": 99, "partial_rotary_factor": 1.0,
        "attention_bias": false, "hidden_act": "silu", "pretraining_tp": 2, "layer_types": ["full_attention"],
    });
    let (folder, _) = checkpoint(|config| config.as_object_mut().unwrap().extend(neutral.as_object().unwrap().clone()));
    assert!(converted(&folder, Precision::F16).unwrap().has("granitemoe.block_count"));
}

/// On Windows nobody can.
#[test]
#[cfg(unix)]
fn a_checkpoint_that_is_overwritten_meanwhile_fails_the_conversion() {
    let (folder, _) = checkpoint(|_| ());
    let shard = folder.path().join("0.safetensors");
    let zeros = vec![0; shard.metadata().unwrap().len() as usize];
    let overwrite = |_, _| fs::write(&shard, &zeros).unwrap();
    let error = convert(folder.path(), &folder.path().join("model.gguf"), Precision::F16, overwrite).unwrap_err();
    assert!(error.to_string().contains("0.safetensors: the file was changed"), "{error}");
}

/// A Qwen3 tensor's name in a checkpoint, less `.weight`.
fn checkpoint_name(name: &str, expert: usize) -> String {
    match name.trim_end_matches(".weight").split(['.', '_']).collect::<Vec<_>>()[..] {
        ["blk", layer, ref rest @ ..] => format!("model.layers.{layer}.{}", checkpoint_name(&rest.join("_"), expert)),
        ["token", "embd"] => "model.embed_tokens".into(),
        ["output", "norm"] => "model.norm".into(),
        ["output"] => "lm_head".into(),
        ["attn", "norm"] => "input_layernorm".into(),
        ["ffn", "norm"] => "post_attention_layernorm".into(),
        ["attn", part, "norm"] => format!("self_attn.{part}_norm"),
        ["attn", part] => format!("self_attn.{}_proj", &part[..1]),
        ["ffn", "gate", "inp"] => "mlp.gate".into(),
        ["ffn", part, "exps"] => format!("mlp.experts.{expert}.{part}_proj"),
        ["ffn", part] => format!("mlp.{part}_proj"),
        _ => panic!("{name}"),
    }
}

#[test]
fn qwen3_checkpoints_convert_to_the_files_that_the_oracle_checks() {
    let contents = |gguf: &Gguf, name: &str| {
        let tensor = gguf.tensor(name).unwrap().unwrap();
        let mut bytes = vec![0; tensor.rows.bytes()];
        tensor.rows.read(0, &mut bytes).unwrap();
        (tensor.rows.format, tensor.shape.to_vec(), bytes)
    };
    for (name, model_type) in [("qwen3", "qwen3"), ("qwen3moe", "qwen3_moe")] {
        let oracle = Gguf::open(&strata_sim::repository().join(format!("fixtures/{name}-tiny/model.gguf"))).unwrap();
        let tensors = Vec::from_iter(oracle.tensor_names().map(|tensor| (tensor, contents(&oracle, tensor))));
        let views = tensors.iter().flat_map(|(tensor, (format, shape, bytes))| {
            let dtype = if *format == Format::F32 { Dtype::F32 } else { Dtype::F16 };
            bytes.chunks(bytes.len() / shape.get(2).unwrap_or(&1)).enumerate().map(move |(expert, bytes)| {
                let view = TensorView::new(dtype, shape.iter().take(2).rev().copied().collect(), bytes).unwrap();
                (checkpoint_name(tensor, expert) + ".weight", view)
            })
        });
        let folder = tempfile::tempdir().unwrap();
        serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
        let mut config = json!({
            "model_type": model_type, "num_hidden_layers": 3, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32,
            "num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 320, "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-6, "rope_theta": 1e6, "num_experts": 8, "num_experts_per_tok": 3,
            "moe_intermediate_size": 32, "norm_topk_prob": true, "mlp_only_layers": [], "decoder_sparse_step": 1,
        });
        let words = json!({"type": "Split", "pattern": {"Regex": pre_tokenizer::QWEN2}, "behavior": "Isolated"});
        let tokenizer = json!({
            "model": {"vocab": {"a": 0}, "merges": []},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, {"type": "ByteLevel", "use_regex": false}]},
        });
        for (name, json) in [("config", &config), ("tokenizer", &tokenizer), ("tokenizer_config", &json!({}))] {
            fs::write(folder.path().join(format!("{name}.json")), json.to_string()).unwrap();
        }

        let gguf = converted(&folder, Precision::F16).unwrap();
        for tensor in oracle.tensor_names().chain(gguf.tensor_names()) {
            assert!(contents(&gguf, tensor) == contents(&oracle, tensor), "{tensor}");
        }
        for key in oracle.key_names().filter(|key| key.starts_with(name)) {
            assert_eq!(gguf.require::<f32>(key).unwrap(), oracle.require::<f32>(key).unwrap(), "{key}");
        }
        assert_eq!(gguf.require::<String>("general.architecture").unwrap(), name);
        assert_eq!(gguf.require::<String>("tokenizer.ggml.pre").unwrap(), "qwen2");

        config["norm_topk_prob"] = Value::Null;
        assert_eq!(Survey::of_checkpoint(&config.to_string(), Precision::F16).is_ok(), name == "qwen3");
    }
}
