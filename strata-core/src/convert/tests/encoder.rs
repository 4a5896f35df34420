//! A vision encoder, from the checkpoint that a fixture's `mmproj` was written from.

use super::*;
use crate::backend::read_values;
use crate::model::tests::fixture;

/// transformers' names for the parts of GGUF's.
const NAMES: [(&str, &str); 12] = [
    ("v.patch_embd", "patch_embed.proj"),
    ("v.position_embd", "pos_embed"),
    ("v.post_ln", "merger.norm"),
    ("mm.0", "merger.linear_fc1"),
    ("mm.2", "merger.linear_fc2"),
    ("v.blk", "blocks"),
    ("ln1", "norm1"),
    ("ln2", "norm2"),
    ("attn_qkv", "attn.qkv"),
    ("attn_out", "attn.proj"),
    ("ffn_up", "mlp.linear_fc1"),
    ("ffn_down", "mlp.linear_fc2"),
];

#[test]
fn a_checkpoints_encoder_becomes_the_file_that_the_oracle_has() {
    let original = Gguf::open(&fixture("qwen4exp-tiny", "mmproj.gguf")).unwrap();
    let read = |file: &Gguf, name: &str| {
        let tensor = file.tensor(name).unwrap().unwrap();
        (tensor.shape, read_values(&tensor.rows).unwrap())
    };
    let mut tensors = vec![("model.language_model.norm.weight".to_owned(), vec![1], vec![1.0])];
    for name in original.tensor_names().filter(|name| !name.ends_with(".1")) {
        let (mut shape, mut values) = read(&original, name);
        if name == "v.patch_embd.weight" {
            let (_, second) = read(&original, "v.patch_embd.weight.1");
            values = values.chunks(256).zip(second.chunks(256)).flat_map(|(a, b)| [a, b].concat()).collect();
            shape.insert(2, 2);
        }
        shape.reverse();
        let name = NAMES.iter().fold(name.to_owned(), |name, (ours, theirs)| name.replace(ours, theirs));
        tensors.push((format!("model.visual.{name}"), shape, values));
    }
    let folder = tempfile::tempdir().unwrap();
    let views = tensors.iter().map(|(name, shape, values)| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let preprocessor = json!({"image_mean": [0.5, 0.45, 0.4], "image_std": [0.5, 0.3, 0.25]});
    fs::write(folder.path().join("preprocessor_config.json"), preprocessor.to_string()).unwrap();
    let output = folder.path().join("mmproj.gguf");
    let convert_with = |depth: usize, activation: &str| {
        let vision = json!({
            "hidden_size": 64, "intermediate_size": 112, "num_heads": 2, "depth": depth, "patch_size": 16,
            "spatial_merge_size": 2, "out_hidden_size": 256, "num_position_embeddings": 25, "hidden_act": activation,
        });
        fs::write(folder.path().join("config.json"), json!({"vision_config": vision}).to_string()).unwrap();
        convert_encoder(folder.path(), &output, |_, _| {}).map_err(|error| error.to_string())
    };

    assert!(convert_with(1, "gelu_pytorch_tanh").unwrap_err().contains("blocks.1.attn.proj.bias has no place"));
    assert!(convert_with(2, "silu").unwrap_err().contains("hidden_act is silu"));
    convert_with(2, "gelu_pytorch_tanh").unwrap();
    let converted = Gguf::open(&output).unwrap();
    original.tensor_names().for_each(|name| assert!(read(&converted, name) == read(&original, name), "{name}"));
    original.keys().for_each(|key| assert!(converted.keys().any(|other| other == key), "{key:?}"));
}
