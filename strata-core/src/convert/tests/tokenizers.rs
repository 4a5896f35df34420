//! A converted tokenizer encodes as the checkpoint's does, and an unknown one is refused without the weights.

use super::*;
use crate::text::Tokenizer;

/// A checkpoint of 12 tokens that has no weights.
fn folder(model_type: &str, tokenizer: Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let config = json!({
        "model_type": model_type, "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 12,
        "num_attention_heads": 1, "max_position_embeddings": 99, "rms_norm_eps": 1e-6, "sliding_window": 99,
    });
    for (name, json) in [("config", config), ("tokenizer", tokenizer), ("tokenizer_config", json!({}))] {
        fs::write(folder.path().join(format!("{name}.json")), json.to_string()).unwrap();
    }
    folder
}

fn keys(folder: &TempDir) -> Gguf {
    let path = folder.path().join("keys.gguf");
    let mut writer = Writer::default();
    let config = Config::new(&read_json(&folder.path().join("config.json")).unwrap());
    vocabulary::write_keys(folder.path(), &config, 12, &mut writer).unwrap();
    writer.create(&path).unwrap().finish().unwrap();
    Gguf::open(&path).unwrap()
}

#[test]
fn sentencepiece_merges_in_the_checkpoints_order() {
    let spaces = json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"});
    let prefixed = json!({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]});
    for (model_type, normalizer, expected) in [("mistral", prefixed, &[9, 8, 3][..]), ("gemma4", spaces, &[5, 8, 3])] {
        let vocabulary = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", "a", "b", "ab", "bb", "▁a", "<|turn|>"];
        let vocabulary: HashMap<_, _> = vocabulary.into_iter().zip(0..).collect();
        let added = |id, content, special| json!({"id": id, "content": content, "special": special});
        let tokenizer = json!({
            "model": {"vocab": vocabulary, "merges": ["b b", "a b", ["▁", "a"]], "byte_fallback": true, "unk_token": "<unk>"},
            "added_tokens": [added(0, "<unk>", true), added(1, "<s>", true), added(2, "</s>", true), added(10, "<|turn|>", false)],
            "normalizer": normalizer,
        });
        let gguf = keys(&folder(model_type, tokenizer));
        assert_eq!(
            gguf.require::<Vec<u32>>("tokenizer.ggml.token_type").unwrap()[1..],
            [3, 3, 6, 1, 1, 1, 1, 1, 1, 3, 5]
        );
        assert_eq!(Tokenizer::from_gguf(&gguf).unwrap().encode("abb\n", false), expected, "{model_type}");
    }
}

#[test]
fn a_pre_tokenizer_is_named_by_its_patterns() {
    let tokenizer = |pattern: &str| {
        let words = json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"});
        json!({
            "model": {"vocab": {"a": 0, "<|user|>": 1}, "merges": [], "ignore_merges": true},
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, {"type": "ByteLevel", "use_regex": false}]},
        })
    };
    for (model_type, name, end_of_turn) in [("llama", "llama-bpe", None), ("glm4_moe", "glm4", Some(1))] {
        let gguf = keys(&folder(model_type, tokenizer(&pre_tokenizer::LLAMA3.replace(r"\n", "\n"))));
        assert_eq!(gguf.require::<String>("tokenizer.ggml.pre").unwrap(), name);
        assert_eq!(gguf.get::<u32>("tokenizer.ggml.eot_token_id").unwrap(), end_of_turn);
    }
    check_checkpoint(folder("llama", tokenizer(pre_tokenizer::LLAMA3)).path()).unwrap();
    let message = check_checkpoint(folder("llama", tokenizer(r"\w+")).path()).unwrap_err().to_string();
    assert!(message.contains("tokenizer.json: the pre-tokenizer"), "{message}");
}
