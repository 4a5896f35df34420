//! Fields that change the answer at OpenAI, Anthropic, llama.cpp or vLLM, and that Strata lacks. Clients send many
//! of them with a value that asks for nothing, so only another value is refused.

use serde_json::Value;

use super::json::read;
use crate::Result;
use crate::error::ensure;

/// What asks for nothing.
#[derive(Clone, Copy)]
enum Neutral {
    /// False, 0, or an empty string, list or object.
    Empty,
    /// Only null.
    Unset,
    True,
    One,
    NotPositive,
    Json(&'static str),
}

const UNSUPPORTED: &[(Neutral, &[&str])] = &[
    (Neutral::Empty, &["audio", "background", "conversation", "moderation", "suffix"]),
    (Neutral::Empty, &["compaction", "container", "mcp_servers"]),
    (Neutral::Empty, &["dry_multiplier", "dynatemp_range", "grammar_lazy", "lora", "mirostat", "n_indent"]),
    (Neutral::Empty, &["post_sampling_probs", "return_tokens", "samplers", "top_a", "xtc_probability"]),
    (Neutral::Empty, &["allowed_token_ids", "bad_words", "chat_template", "guided_whitespace_pattern"]),
    (Neutral::Empty, &["logits_processors", "logprob_token_ids", "prompt_embeds", "repetition_detection"]),
    (Neutral::Empty, &["return_prompt_text", "return_token_ids", "return_tokens_as_token_ids"]),
    (Neutral::Empty, &["structural_tag", "truncate_prompt_tokens", "use_beam_search"]),
    (Neutral::Unset, &["max_tool_calls", "prompt_logprobs", "web_search_options"]),
    (Neutral::True, &["skip_special_tokens"]),
    (Neutral::One, &["length_penalty", "tfs_z", "typical_p"]),
    (Neutral::NotPositive, &["t_max_predict_ms", "top_n_sigma"]),
    (Neutral::Json(r#"["text"]"#), &["modalities"]),
    (Neutral::Json(r#""disabled""#), &["truncation"]),
];

pub fn refuse_unsupported(request: &Value) -> Result<()> {
    for &(neutral, names) in UNSUPPORTED {
        for name in names {
            let value = &request[name];
            ensure!(value.is_null() || neutral.is(value), InvalidInput, "{name} is not supported; leave it out");
        }
    }
    Ok(())
}

impl Neutral {
    fn is(self, value: &Value) -> bool {
        let number = read::<f32>("", value).ok();
        let flag = read::<bool>("", value).ok();
        match self {
            Self::Empty => {
                let is_empty = value == "" || value.as_array().is_some_and(Vec::is_empty);
                is_empty
                    || value.as_object().is_some_and(|fields| fields.is_empty())
                    || number == Some(0.0)
                    || flag == Some(false)
            }
            Self::Unset => false,
            Self::True => flag == Some(true),
            Self::One => number == Some(1.0),
            Self::NotPositive => number.is_some_and(|number| number <= 0.0),
            Self::Json(text) => text.parse::<Value>().is_ok_and(|neutral| neutral == *value),
        }
    }
}
