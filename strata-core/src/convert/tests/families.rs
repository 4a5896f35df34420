//! Each family's checkpoint becomes what llama.cpp's converter makes of it. `fixtures/make_converter_cases.py` records that.

use std::collections::BTreeSet;

use super::*;
use crate::backend::read_values;

fn weights(name: &str, dtype: Dtype, count: usize) -> Vec<u8> {
    let seed: usize = (1..).zip(name.bytes()).map(|(place, byte)| place * usize::from(byte)).sum();
    let codes = (0..count).map(|index| ((31 * index * index + seed * (index + 1)) % 251) as u8);
    match dtype {
        Dtype::F32 => codes.flat_map(|code| ((f32::from(code) - 125.0) / 128.0).to_le_bytes()).collect(),
        Dtype::U8 => codes.collect(),
        _ => codes.map(|code| code % 127).collect(),
    }
}

fn case(name: &str) -> Value {
    let path = strata_sim::repository().join("fixtures/converter").join(name);
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn write_checkpoint(case: &Value) -> TempDir {
    let tensors = Vec::from_iter(case["checkpoint"].as_object().unwrap().iter().map(|(name, entry)| {
        let dtype = serde_json::from_value(entry[0].clone()).unwrap();
        let shape = Vec::from_iter(entry.as_array().unwrap()[1..].iter().map(|size| size.as_u64().unwrap() as usize));
        (name, dtype, weights(name, dtype, shape.iter().product()), shape)
    }));
    let views = tensors
        .iter()
        .map(|(name, dtype, bytes, shape)| (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap()));
    let folder = tempfile::tempdir().unwrap();
    serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    let tokenizer = json!({"model": {"vocab": {"a": 0}, "merges": []}, "pre_tokenizer": {"type": "ByteLevel"}});
    for (name, json) in [("config", &case["config"]), ("tokenizer", &tokenizer), ("tokenizer_config", &json!({}))] {
        fs::write(folder.path().join(format!("{name}.json")), json.to_string()).unwrap();
    }
    folder
}

/// The sum of the values under factors that differ from place to place, and the size that such a sum usually has.
fn checksum(rows: &Rows) -> (f64, f64) {
    let mut bytes = vec![0; rows.bytes()];
    rows.read(0, &mut bytes).unwrap();
    let values = if rows.format == Format::MXFP4 {
        bytes.into_iter().map(f32::from).collect()
    } else {
        read_values(rows).unwrap()
    };
    let terms = (0_i64..).zip(values).map(|(index, value)| f64::from(value) * (index * 7919 % 1009 - 504) as f64);
    (terms.clone().sum(), terms.map(|term| term * term).sum::<f64>().sqrt())
}

#[test]
fn every_family_converts_as_in_llama_cpp() {
    let files = Vec::from_iter(fs::read_dir(strata_sim::repository().join("fixtures/converter")).unwrap());
    assert!(files.len() > 10);
    for name in files.into_iter().map(|file| file.unwrap().file_name().into_string().unwrap()) {
        let case = case(&name);
        let gguf =
            converted(&write_checkpoint(&case), Precision::F16).unwrap_or_else(|error| panic!("{name}: {error}"));
        let keys: HashMap<_, _> = gguf.keys().map(|(key, value)| (key, value.to_json(usize::MAX))).collect();
        for (key, expected) in case["keys"].as_object().unwrap() {
            let found = keys.get(key.as_str()).unwrap_or(&Value::Null);
            let is_close = |(found, expected): (f64, f64)| (found - expected).abs() <= 1e-6 * expected.abs();
            assert!(
                found == expected || found.as_f64().zip(expected.as_f64()).is_some_and(is_close),
                "{name}: {key} is {found}"
            );
        }
        let tensors = case["tensors"].as_object().unwrap();
        assert_eq!(BTreeSet::from_iter(gguf.tensor_names()), tensors.keys().map(String::as_str).collect(), "{name}");
        for (tensor, expected) in tensors {
            let found = gguf.tensor(tensor).unwrap().unwrap();
            let mut shape: Vec<usize> = serde_json::from_value(expected[0].clone()).unwrap();
            while shape.pop_if(|size| *size == 1).is_some() {}
            assert_eq!(found.shape, shape, "{name}: {tensor}");
            let (sum, size) = checksum(&found.rows);
            assert!((sum - expected[1].as_f64().unwrap()).abs() <= 1e-3 * size, "{name}: {tensor} sums to {sum}");
        }
    }
}

#[test]
fn a_config_alone_tells_the_size_of_the_cache() {
    for (name, values) in
        [("deepseek2", 2 * 80), ("gemma4", 64), ("gemma4moe", 576), ("gpt-oss", 64), ("qwen3next", 64)]
    {
        let case = case(&format!("{name}.json"));
        let survey = Survey::of_checkpoint(&case["config"].to_string(), Precision::F16).unwrap();
        assert_eq!(survey.cache_values, values, "{name}");
        let folder = write_checkpoint(&case);
        let of_file = Survey::of_gguf(converted(&folder, Precision::F16).unwrap().path()).unwrap();
        assert_eq!(of_file.cache_values, values << u8::from(of_file.draft_head), "{name}");
    }
}

#[test]
fn what_a_family_would_compute_wrongly_is_refused_by_the_config_alone() {
    for (name, key, value, cause) in [
        ("gpt-oss", "swiglu_limit", json!(5), "swiglu_limit is 5"),
        ("gpt-oss", "layer_types", json!(["full_attention", "sliding_attention"]), "layer_types does not start"),
        ("gemma4", "use_bidirectional_attention", json!("all"), "use_bidirectional_attention is"),
        ("gemma4", "per_layer_config", json!({"2": {"head_dim": 32, "sliding_window": 3}}), "per_layer_config"),
        ("qwen3next", "layer_types", json!(["mamba", "full_attention"]), "the layer type mamba"),
        ("qwen3next", "linear_num_key_heads", json!(4), "6 value heads cannot share 4"),
        ("deepseek2", "rope_interleave", json!(false), "rope_interleave is false"),
        ("deepseek2", "rope_scaling", json!({"type": "yarn", "factor": 2, "mscale": 1}), "mscale and mscale_all_dim"),
        ("llama3", "quantization_config", json!({"quant_method": "awq"}), "quantization_config is"),
        ("llama3", "hidden_size", json!(1_u64 << 40), "hidden_size is 1099511627776, and the limit"),
    ] {
        let mut config = case(&format!("{name}.json"))["config"].take();
        config[key] = value;
        let message = Survey::of_checkpoint(&config.to_string(), Precision::F16).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_tensor_that_the_family_lacks_is_refused() {
    let mut case = case("llama3.json");
    case["checkpoint"]["model.layers.1.self_attn.q_norm.weight"] = json!(["F32", 16]);
    let message = converted(&write_checkpoint(&case), Precision::F16).unwrap_err().to_string();
    assert!(message.contains("q_norm.weight has no place in this architecture"), "{message}");
}

#[test]
fn a_transposed_matrix_is_the_same_however_its_rows_are_shared_out() {
    let case = case("gpt-oss.json");
    let folder = write_checkpoint(&case);
    let config = Config::new(&case["config"]);
    let layout = lay_out(&config, Some(Checkpoint::open(folder.path(), None).unwrap())).unwrap();
    let tensor = layout.tensors.iter().find(|tensor| tensor.name == "blk.1.ffn_up_exps.weight").unwrap();
    let [whole, shared] = [1, 7].map(|threads| {
        let mut out = vec![0; Format::F32.bytes(tensor.shape.iter().product())];
        convert_batch(tensor, Format::F32, 0, &mut out, threads).map(|()| out).unwrap()
    });
    assert!(whole == shared);
}
