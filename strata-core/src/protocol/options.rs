//! How to answer: the fields that mean the same on every route, under the names that any of the servers gives them.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::fields::{AnswerFormat, OneOrMany, limit, new_id};
use super::json::{check_spelling, parse_json, read};
use super::unsupported::refuse_unsupported;
use crate::error::{ensure, error};
use crate::{Constraint, NextTurn, Request, Result};

/// llama.cpp's default for `repeat_last_n`, which goes with its name for the penalty.
const REPEAT_WINDOW: usize = 64;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Options {
    max_completion_tokens: Option<i128>,
    max_output_tokens: Option<i128>,
    max_tokens: Option<i128>,
    n_predict: Option<i128>,
    min_tokens: Option<i128>,
    stop: OneOrMany<String>,
    stop_sequences: OneOrMany<String>,
    stop_token_ids: Vec<u32>,
    include_stop_str_in_output: bool,
    ignore_eos: bool,

    temperature: Option<f32>,
    top_k: Option<i128>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    repeat_penalty: Option<f32>,
    repeat_last_n: Option<i128>,
    presence_penalty: Option<f32>,
    frequency_penalty: Option<f32>,
    logit_bias: Option<Value>,
    seed: Option<i128>,

    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    parallel_tool_calls: Option<bool>,
    chat_template_kwargs: TemplateVariables,
    documents: Option<Value>,
    cache_salt: Option<String>,
    cache_prompt: Option<bool>,
    pcie_frac: Option<f32>,

    enable_thinking: Option<bool>,
    thinking: Option<Thinking>,
    reasoning: Option<Thinking>,
    reasoning_effort: Option<String>,
    reasoning_budget: Option<i128>,
    thinking_budget: Option<i128>,
    thinking_budget_tokens: Option<i128>,
    thinking_token_budget: Option<i128>,
    include_reasoning: Option<bool>,
}

#[derive(Default, Deserialize)]
struct TemplateVariables {
    enable_thinking: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

#[derive(Deserialize)]
enum Thinking {
    #[serde(rename = "a flag")]
    Enabled(bool),
    #[serde(rename = "an object")]
    Config(ThinkingConfig),
}

/// Anthropic's `thinking`, and the `reasoning` of OpenAI and of OpenRouter.
#[derive(Default, Deserialize)]
struct ThinkingConfig {
    r#type: Option<String>,
    enabled: Option<bool>,
    effort: Option<String>,
    budget_tokens: Option<i128>,
    max_tokens: Option<i128>,
    exclude: Option<bool>,
}

impl ThinkingConfig {
    fn of(field: Option<Thinking>) -> Self {
        match field {
            None => Self::default(),
            Some(Thinking::Enabled(enabled)) => Self { enabled: Some(enabled), ..Self::default() },
            Some(Thinking::Config(config)) => Self {
                enabled: config.enabled.or(config.r#type.as_ref().map(|kind| kind != "disabled")),
                budget_tokens: config.budget_tokens.or(config.max_tokens),
                ..config
            },
        }
    }
}

/// The fields that hold the answer to a form.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Forms {
    response_format: Option<AnswerFormat>,
    output_format: Option<AnswerFormat>,
    output_config: HasFormat,
    text: HasFormat,
    json_schema: Option<Value>,
    regex: Option<String>,
    grammar: Option<String>,
    guided_json: Option<Value>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    structured_outputs: StructuredOutputs,
}

#[derive(Default, Deserialize)]
struct HasFormat {
    format: Option<AnswerFormat>,
}

#[derive(Default, Deserialize)]
struct StructuredOutputs {
    json: Option<Value>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
    structural_tag: Option<IgnoredAny>,
}

/// A request with all but its input and its tools.
pub fn options(json: &Value) -> Result<Request> {
    let wire: Options = read("", json)?;
    // These do not bear on the answer, but a slip for one is still pointed out.
    check_spelling(json, &["model", "stream", "stream_options"]).map_err(|error| error.about("the request"))?;
    refuse_unsupported(json)?;
    let thinking = ThinkingConfig::of(wire.thinking);
    let reasoning = ThinkingConfig::of(wire.reasoning);
    let effort = wire.reasoning_effort.or(reasoning.effort).or(thinking.effort);
    let switches =
        [wire.enable_thinking, wire.chat_template_kwargs.enable_thinking, thinking.enabled, reasoning.enabled];
    let budgets =
        [wire.reasoning_budget, wire.thinking_budget, wire.thinking_budget_tokens, wire.thinking_token_budget];
    let lengths = [wire.max_completion_tokens, wire.max_output_tokens, wire.max_tokens, wire.n_predict];
    let mut template_variables = wire.chat_template_kwargs.others;
    template_variables.extend(wire.documents.map(|documents| ("documents".into(), documents)));
    Ok(Request {
        next_turn: next_turn(wire.continue_final_message, wire.add_generation_prompt)?,
        max_tokens: limit(first(lengths)),
        min_tokens: limit(wire.min_tokens).unwrap_or(0),
        stop: [wire.stop, wire.stop_sequences].into_iter().flat_map(OneOrMany::into_vec).collect(),
        stop_tokens: wire.stop_token_ids,
        keep_stop: wire.include_stop_str_in_output,
        ignore_eos: wire.ignore_eos,
        temperature: wire.temperature,
        // A negative count keeps all tokens, as 0 does.
        top_k: wire.top_k.map(|count| count.try_into().unwrap_or(0)),
        top_p: wire.top_p,
        min_p: wire.min_p,
        repetition_penalty: wire.repetition_penalty.or(wire.repeat_penalty),
        presence_penalty: wire.presence_penalty,
        frequency_penalty: wire.frequency_penalty,
        penalty_window: match wire.repeat_last_n {
            Some(_) => limit(wire.repeat_last_n).or(Some(usize::MAX)),
            None => (wire.repeat_penalty.is_some() && wire.repetition_penalty.is_none()).then_some(REPEAT_WINDOW),
        },
        logit_bias: wire.logit_bias.map_or(Ok(Vec::new()), logit_bias)?,
        // -1 asks for a random one.
        seed: wire.seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
        single_tool_call: wire.parallel_tool_calls == Some(false),
        constraint: constraint(read("", json)?)?,
        thinking: first(switches).or(effort.as_ref().map(|effort| effort != "none")),
        reasoning_effort: effort,
        reasoning_budget: limit(first(budgets).or(thinking.budget_tokens).or(reasoning.budget_tokens)),
        hide_reasoning: reasoning.exclude == Some(true) || wire.include_reasoning == Some(false),
        template_variables,
        // No earlier prompt has a fresh salt.
        cache_salt: if wire.cache_prompt == Some(false) { Some(new_id()) } else { wire.cache_salt },
        pcie_frac: wire.pcie_frac,
        ..Request::default()
    })
}

/// The first of a field's names that is set.
fn first<T, const N: usize>(values: [Option<T>; N]) -> Option<T> {
    values.into_iter().flatten().next()
}

fn next_turn(continues: Option<bool>, adds_generation_prompt: Option<bool>) -> Result<NextTurn> {
    Ok(match (continues, adds_generation_prompt) {
        (Some(true), Some(true)) => {
            return Err(error!(InvalidInput, "continue_final_message and add_generation_prompt cannot both be true"));
        }
        (Some(true), _) => NextTurn::Continue,
        (_, Some(false)) => NextTurn::Unopened,
        (None, None) => NextTurn::Auto,
        _ => NextTurn::New,
    })
}

fn constraint(forms: Forms) -> Result<Option<Constraint>> {
    let vllm = forms.structured_outputs;
    ensure!(vllm.structural_tag.is_none(), InvalidInput, "structured_outputs.structural_tag is not supported");
    let format = |name, format| AnswerFormat::schema(format, name).map(|schema| schema.map(Constraint::JsonSchema));
    let schema = |name, schema| match schema {
        Some(Value::String(text)) => parse_json(name, text.as_bytes()).map(Constraint::JsonSchema).map(Some),
        other => Ok(other.map(Constraint::JsonSchema)),
    };
    let choice = |options: Vec<String>| {
        Constraint::Regex(Vec::from_iter(options.iter().map(|option| regex_syntax::escape(option))).join("|"))
    };
    let grammar = |source: Option<String>| source.filter(|source| !source.is_empty()).map(Constraint::Grammar);
    let any_object = vllm.json_object.filter(|&is_wanted| is_wanted).map(|_| json!({"type": "object"}));
    let all = [
        ("response_format", format("response_format", forms.response_format)?),
        ("output_format", format("output_format", forms.output_format)?),
        ("output_config.format", format("output_config.format", forms.output_config.format)?),
        ("text.format", format("text.format", forms.text.format)?),
        ("json_schema", schema("json_schema", forms.json_schema)?),
        ("guided_json", schema("guided_json", forms.guided_json)?),
        ("structured_outputs.json", schema("structured_outputs.json", vllm.json.or(any_object))?),
        ("regex", forms.regex.map(Constraint::Regex)),
        ("guided_regex", forms.guided_regex.map(Constraint::Regex)),
        ("structured_outputs.regex", vllm.regex.map(Constraint::Regex)),
        ("guided_choice", forms.guided_choice.map(choice)),
        ("structured_outputs.choice", vllm.choice.map(choice)),
        ("grammar", grammar(forms.grammar)),
        ("guided_grammar", grammar(forms.guided_grammar)),
        ("structured_outputs.grammar", grammar(vllm.grammar)),
    ];
    let mut given = Vec::from_iter(all.into_iter().filter_map(|(name, constraint)| Some((name, constraint?))));
    given.dedup_by(|one, other| one.1 == other.1);
    // Clients ask for any JSON object beside the schema that says which.
    if let [(_, Constraint::JsonSchema(first)), (_, Constraint::JsonSchema(_))] = &given[..]
        && *first == json!({"type": "object"})
    {
        given.remove(0);
    }
    match &given[..] {
        [(one, _), (other, _), ..] => Err(error!(InvalidInput, "an answer cannot be held to both {one} and {other}")),
        _ => Ok(given.pop().map(|(_, constraint)| constraint)),
    }
}

/// `{"id": bias}`, or `[[id, bias]]`, where `false` bans the token.
fn logit_bias(biases: Value) -> Result<Vec<(u32, f32)>> {
    let pair = |token: &Value, bias: &Value| {
        let bias = if bias == false { f32::NEG_INFINITY } else { read("each bias in logit_bias", bias)? };
        Ok((read("each key of logit_bias", token)?, bias))
    };
    match &biases {
        Value::Object(entries) => entries.iter().map(|(token, bias)| pair(&token.as_str().into(), bias)).collect(),
        Value::Array(pairs) => pairs.iter().map(|entry| pair(&entry[0], &entry[1])).collect(),
        _ => Err(error!(InvalidInput, "logit_bias must be an object from token ids to numbers")),
    }
}
