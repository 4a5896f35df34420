//! Recognises how a tokenizer.json prepares text. GGUF names a pre-tokenizer instead of describing it.

use serde_json::Value;

use crate::Result;
use crate::error::{ensure, error};

/// How Qwen2 and Qwen3 split text into words.
pub const QWEN2: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const QWEN35: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
);
pub const LLAMA3: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*",
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK3: &str = concat!(
    r##"[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"##,
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const HAN_AND_KANA: &str = "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+";

/// Stand for the steps that have no pattern.
const DIGITS: &str = "digits";
const BYTES: &str = "bytes";
const GPT2_AND_BYTES: &str = "GPT-2's words, and bytes";

/// The steps of a `Sequence`, or the one step that `stage` is, or none.
pub fn steps<'a>(stage: &'a Value, list: &str) -> impl Iterator<Item = &'a Value> + Clone + use<'a> {
    stage[list].as_array().map_or(std::slice::from_ref(stage), Vec::as_slice).iter().filter(|step| !step.is_null())
}

fn summarise(step: &Value) -> String {
    match (step["type"].as_str(), step["pattern"]["Regex"].as_str()) {
        (Some("Digits"), _) if step["individual_digits"] == true => DIGITS.into(),
        (Some("ByteLevel"), _) if step["add_prefix_space"] != true => {
            if step["use_regex"] == false { BYTES } else { GPT2_AND_BYTES }.into()
        }
        (Some("Split"), Some(pattern)) if step["behavior"] == "Isolated" && step["invert"] != true => {
            pattern.replace('\r', r"\r").replace('\n', r"\n")
        }
        _ => String::new(),
    }
}

/// For a byte-level BPE.
pub fn name(normalizer: &Value, pre_tokenizer: &Value) -> Result<&'static str> {
    let is_plain = steps(normalizer, "normalizers").all(|step| step["type"] == "NFC");
    ensure!(is_plain, File, "the normalizer {:.200} is not supported", normalizer.to_string());
    let summaries = Vec::from_iter(steps(pre_tokenizer, "pretokenizers").map(summarise));
    match Vec::from_iter(summaries.iter().map(String::as_str))[..] {
        [GPT2_AND_BYTES] => Ok("gpt-2"),
        [DIGITS, GPT2_AND_BYTES] => Ok("smollm"),
        [QWEN2, BYTES] => Ok("qwen2"),
        [QWEN35, BYTES] => Ok("qwen35"),
        [LLAMA3, BYTES] => Ok("llama-bpe"),
        [TEKKEN, BYTES] => Ok("tekken"),
        [GPT4O, BYTES] => Ok("gpt-4o"),
        [r"\p{N}{1,3}", HAN_AND_KANA, DEEPSEEK3, BYTES] => Ok("deepseek-v3"),
        // The patterns left out are long lists of characters.
        [r"[\r\n]", letters, _, r"\s+$", _, DIGITS, BYTES] if letters.starts_with(r"\s?[A-Za-z") => Ok("deepseek-llm"),
        _ => Err(error!(File, "the pre-tokenizer {:.500} is not supported", pre_tokenizer.to_string())),
    }
}

/// Whether a SentencePiece tokenizer puts a space before the text. Beyond that it may only respell spaces.
pub fn adds_space(normalizer: &Value, pre_tokenizer: &Value) -> Result<bool> {
    let mut adds_space = false;
    for step in steps(normalizer, "normalizers").chain(steps(pre_tokenizer, "pretokenizers")) {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == "▁" => adds_space = true,
            Some("Metaspace") if step["split"] != true => adds_space |= step["prepend_scheme"] != "never",
            Some("Replace" | "Split") if step["pattern"]["String"] == " " => {}
            _ => return Err(error!(File, "the tokenizer's step {:.200} is not supported", step.to_string())),
        }
    }
    Ok(adds_space)
}
