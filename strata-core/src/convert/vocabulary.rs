//! Carries a checkpoint's tokenizer and chat template over to GGUF keys.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::config::Config;
use super::pre_tokenizer::{self, steps};
use super::safetensors::{read_json, read_text};
use crate::Result;
use crate::error::ensure;
use crate::gguf::Writer;

const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// Gemma 4 marks its replies with these. They are written as text, so that llama.cpp can parse the replies.
const GEMMA_MARKERS: [&str; 7] =
    ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>"];
/// GLM has no token that ends a turn, but goes straight on to the next.
const GLM_ROLES: [(&str, &str); 3] = [("bos", "[gMASK]"), ("eot", "<|user|>"), ("eom", "<|observation|>")];

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Value,
    #[serde(default)]
    pre_tokenizer: Value,
    #[serde(default)]
    post_processor: Value,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    /// Whether it is SentencePiece's, which merges characters and not bytes.
    #[serde(default)]
    byte_fallback: bool,
    #[serde(default)]
    ignore_merges: bool,
    unk_token: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair(String, String),
}

impl Merge {
    fn join(&self, separator: &str) -> String {
        match self {
            Self::Joined(merge) => merge.replacen(' ', separator, 1),
            Self::Pair(left, right) => format!("{left}{separator}{right}"),
        }
    }
}

#[derive(Deserialize)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
}

/// Writes the `tokenizer.*` keys for a model with `size` embedding rows.
pub fn write_keys(folder: &Path, config: &Config, size: usize, writer: &mut Writer) -> Result<()> {
    let path = folder.join("tokenizer.json");
    let tokenizer: Tokenizer = read_json(&path)?;
    let settings: Value = read_json(&folder.join("tokenizer_config.json"))?;
    let family: String = config.require("model_type")?;
    let is_glm = family.starts_with("glm");
    let is_gemma = family.starts_with("gemma");
    let in_file = |error: crate::Error| error.about(path.display());
    let (tokens, types) = tokenizer.tokens(size, is_gemma).map_err(in_file)?;
    let merges = || Vec::from_iter(tokenizer.model.merges.iter().map(|merge| merge.join(" ")));
    let Tokenizer { model, normalizer, pre_tokenizer, .. } = &tokenizer;
    if !model.byte_fallback {
        let pre = match pre_tokenizer::name(normalizer, pre_tokenizer).map_err(in_file)? {
            "llama-bpe" if is_glm => "glm4",
            "llama-bpe" if !model.ignore_merges => "smaug-bpe",
            name => name,
        };
        writer
            .key("tokenizer.ggml.model", "gpt2")
            .key("tokenizer.ggml.pre", pre)
            .key("tokenizer.ggml.merges", merges());
        if steps(normalizer, "normalizers").any(|step| step["type"] == "NFC") {
            writer.key("tokenizer.ggml.normalizer.nfc", true);
        }
    } else {
        let adds_space = pre_tokenizer::adds_space(normalizer, pre_tokenizer).map_err(in_file)?;
        writer.key("tokenizer.ggml.add_space_prefix", settings["add_prefix_space"].as_bool().unwrap_or(adds_space));
        if is_gemma {
            writer.key("tokenizer.ggml.model", "gemma4").key("tokenizer.ggml.merges", merges());
        } else {
            writer.key("tokenizer.ggml.model", "llama").key("tokenizer.ggml.pre", "default");
            writer.key("tokenizer.ggml.scores", model.scores(size));
        }
    }

    let find = |text: &str| tokens.iter().position(|token| token == text).map(|id| id as u64);
    let mut roles = BTreeMap::new();
    for (role, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
        let named = &settings[format!("{role}_token")];
        let text = named.as_str().or(named["content"].as_str());
        let numbered = config.peek(&format!("{role}_token_id"));
        roles.extend(text.and_then(find).or(numbered.as_u64()).or(numbered[0].as_u64()).map(|id| (key, id)));
    }
    roles.extend(GLM_ROLES.into_iter().filter(|_| is_glm).filter_map(|(key, text)| Some((key, find(text)?))));
    for (key, id) in roles.into_iter().filter(|&(_, id)| id < size as u64) {
        writer.key(format!("tokenizer.ggml.{key}_token_id"), id as u32);
    }
    let adds_bos =
        steps(&tokenizer.post_processor, "processors").any(|step| step["single"][0]["SpecialToken"].is_object());
    writer.key("tokenizer.ggml.add_bos_token", is_gemma || settings["add_bos_token"].as_bool().unwrap_or(adds_bos));

    writer.key("tokenizer.ggml.tokens", tokens).key("tokenizer.ggml.token_type", types);
    if let Some(template) = chat_template(folder, &settings["chat_template"])? {
        writer.key("tokenizer.chat_template", template);
    }
    Ok(())
}

/// Newer checkpoints keep the template in a file of its own; older ones inline, alone or in a list of named ones.
fn chat_template(folder: &Path, inline: &Value) -> Result<Option<String>> {
    let file = folder.join("chat_template.jinja");
    if file.exists() {
        return read_text(&file).map(Some);
    }
    let default = inline.as_array().and_then(|named| named.iter().find(|entry| entry["name"] == "default"));
    Ok(default.map_or(inline, |entry| &entry["template"]).as_str().map(str::to_owned))
}

impl Bpe {
    /// SentencePiece makes the token with the highest score first, where `merges` lists the pairs in that order.
    fn scores(&self, size: usize) -> Vec<f32> {
        let mut scores = vec![-(self.merges.len() as f32); size];
        for (rank, merge) in self.merges.iter().enumerate().rev() {
            self.vocab.get(&merge.join("")).inspect(|&&id| scores[id] = -(rank as f32));
        }
        scores
    }

    fn kind(&self, text: &str) -> i32 {
        let is_byte = text.len() == "<0xFF>".len() && text.starts_with("<0x") && text.ends_with('>');
        if self.byte_fallback && is_byte { BYTE } else { NORMAL }
    }
}

impl Tokenizer {
    /// Every token's text and type. Embedding rows that no token names become padding.
    fn tokens(&self, size: usize, is_gemma: bool) -> Result<(Vec<String>, Vec<i32>)> {
        let mut tokens: Vec<_> = (0..size).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        let normal = self.model.vocab.iter().map(|(text, &id)| (id, text, self.model.kind(text)));
        let kind = |AddedToken { content, special, .. }: &AddedToken| match content.as_str() {
            text if is_gemma && GEMMA_MARKERS.contains(&text) => USER_DEFINED,
            text if !is_gemma && self.model.byte_fallback && self.model.unk_token.as_deref() == Some(text) => UNKNOWN,
            // Some checkpoints do not call the tokens of their turns special.
            text if *special || ['|', '｜'].iter().any(|&bar| is_between(text, bar)) => CONTROL,
            _ => USER_DEFINED,
        };
        let added = self.added_tokens.iter().map(|token| (token.id, &token.content, kind(token)));
        for (id, text, kind) in normal.chain(added) {
            ensure!(id < size, File, "the token {text:?} has id {id}, but the model has only {size} tokens");
            tokens[id] = (text.clone(), kind);
        }
        Ok(tokens.into_iter().unzip())
    }
}

/// Whether a token has the form `<|name|>`, with this bar.
fn is_between(text: &str, bar: char) -> bool {
    let inner = text.strip_prefix('<').and_then(|text| text.strip_suffix('>'));
    inner.is_some_and(|inner| inner.starts_with(bar) && inner.ends_with(bar))
}
