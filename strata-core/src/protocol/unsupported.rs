//! Fields that change the answer at OpenAI, Anthropic, llama.cpp or vLLM, and that Strata lacks. Clients send many
//! of them with a value that asks for nothing, so only another value is refused.

use serde_json::{Value, json};

use super::json::read;
use crate::Result;
use crate::error::ensure;

/// Whether a value other than null asks for nothing.
type IsNeutral = fn(&Value) -> bool;

const UNSUPPORTED: &[(IsNeutral, &[&str])] = &[
    (is_empty, &["audio", "background", "conversation", "moderation", "suffix"]),
    (is_empty, &["compaction", "container", "mcp_servers"]),
    (is_empty, &["dry_multiplier", "dynatemp_range", "grammar_lazy", "lora", "mirostat", "n_indent"]),
    (is_empty, &["post_sampling_probs", "return_tokens", "samplers", "top_a", "xtc_probability"]),
    (is_empty, &["allowed_token_ids", "bad_words", "chat_template", "guided_whitespace_pattern"]),
    (is_empty, &["logits_processors", "logprob_token_ids", "prompt_embeds", "repetition_detection"]),
    (is_empty, &["return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"]),
    (is_empty, &["structural_tag", "truncate_prompt_tokens", "use_beam_search"]),
    (|_| false, &["max_tool_calls", "prompt_logprobs", "web_search_options"]),
    (|value| read("", value).is_ok_and(|flag: bool| flag), &["skip_special_tokens"]),
    (|value| number(value) == Some(1.0), &["length_penalty", "tfs_z", "typical_p"]),
    (|value| number(value).is_some_and(|number| number <= 0.0), &["t_max_predict_ms", "top_n_sigma"]),
    (|value| *value == json!(["text"]), &["modalities"]),
    (|value| value == "disabled", &["truncation"]),
];

pub fn refuse_unsupported(request: &Value) -> Result<()> {
    for &(is_neutral, names) in UNSUPPORTED {
        for name in names {
            let value = &request[name];
            ensure!(value.is_null() || is_neutral(value), InvalidInput, "{name} is not supported; leave it out");
        }
    }
    Ok(())
}

fn number(value: &Value) -> Option<f32> {
    read("", value).ok()
}

/// False, 0, or an empty string, list or object.
fn is_empty(value: &Value) -> bool {
    let is_false = read("", value).is_ok_and(|flag: bool| !flag);
    is_false || number(value) == Some(0.0) || [json!(""), json!([]), json!({})].contains(value)
}
