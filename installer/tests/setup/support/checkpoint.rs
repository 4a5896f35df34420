//! A safetensors checkpoint that converts in a moment, and runs.

use std::path::Path;

use safetensors::tensor::{Dtype, TensorView, serialize_to_file};
use serde_json::json;

use super::write;

const WIDTH: usize = 64;

/// Writes a `llama` of one layer, whose embeddings have `vocabulary` rows.
pub fn write_checkpoint(folder: &Path, vocabulary: usize) {
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": WIDTH, "intermediate_size": WIDTH,
        "num_attention_heads": 2, "vocab_size": vocabulary, "max_position_embeddings": 256, "rms_norm_eps": 1e-6,
        "tie_word_embeddings": true, "eos_token_id": 0,
    });
    let tokenizer = json!({
        "model": {"vocab": {"a": 0, "e": 1, "n": 2, "en": 3}, "merges": ["e n"]}, "pre_tokenizer": {"type": "ByteLevel"},
    });
    for (name, text) in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", json!({}))] {
        write(&folder.join(format!("{name}.json")), text.to_string());
    }
    let norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"];
    let matrices = ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"];
    let tensors = (norms.map(|name| (name.to_owned(), vec![WIDTH])).into_iter())
        .chain(matrices.map(|name| (format!("layers.0.{name}_proj"), vec![WIDTH, WIDTH])))
        .chain([("embed_tokens".into(), vec![vocabulary, WIDTH])]);
    let data = 0.01_f32.to_le_bytes().repeat(WIDTH * WIDTH.max(vocabulary));
    let views = tensors.map(|(name, shape)| {
        let bytes = &data[..4 * shape.iter().product::<usize>()];
        (format!("model.{name}.weight"), TensorView::new(Dtype::F32, shape, bytes).unwrap())
    });
    serialize_to_file(views, None, &folder.join("model.safetensors")).unwrap();
}
