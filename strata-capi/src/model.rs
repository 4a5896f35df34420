//! `strata_model`: a model without its weights.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use strata_core::ModelInfo;

use crate::arguments::{Text, given, token_list};
use crate::config::strata_config;
use crate::engine::strata_engine;
use crate::error::{ErrorOut, make, quietly, strata_status};
use crate::request::strata_request;
use crate::results::Arena;
use crate::tokens::{detokenize, release_prompt, strata_prompt, tokenize};

/// A model without its weights: its tokenizer, its chat template and the keys of its file.
pub struct strata_model(ModelInfo);

/// What a model is and what it can do.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_model_info {
    name: *const c_char,
    architecture: *const c_char,
    /// The positions in a conversation that the settings ask for. An engine has fewer where RAM is short.
    context: usize,
    /// The Jinja source of the chat template in use, or null.
    chat_template: *const c_char,
    /// Whether that template works. Otherwise the model takes only raw prompts.
    chat: bool,
    /// Whether it has a place for tools. Any other model reads them in its system message, and may call them badly.
    tools: bool,
    /// Whether it provides for reasoning, and whether strata_request_set_thinking changes the prompt.
    thinking: bool,
    thinking_switch: bool,
    /// Whether the model can be shown images, which takes the setting "mmproj".
    images: bool,
    /// The values in an embedding, or 0 if the model gives none.
    embedding_dimensions: usize,
    /// The sampling of a request that sets none: what the file suggests, or else 0.7 and no filter.
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
}

/// A key of a GGUF file.
#[repr(C)]
pub struct strata_key {
    name: *const c_char,
    /// A string as it is, and any other value as JSON. A list of over 1,024 items, such as the vocabulary, is "null".
    value: *const c_char,
}

/// Reads the header of the config's model. It takes no GPU and reads no weights.
#[unsafe(no_mangle)]
pub extern "C" fn strata_model_open(
    config: Option<&strata_config>,
    model: Option<&mut MaybeUninit<Box<strata_model>>>,
    error: ErrorOut,
) -> strata_status {
    make("model", model, error, || Ok(Box::new(strata_model(ModelInfo::open(&given("config", config)?.settings)?))))
}

/// The same for an engine's model. It reads no file, and does not keep the weights loaded.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_model(
    engine: Option<&strata_engine>,
    model: Option<&mut MaybeUninit<Box<strata_model>>>,
    error: ErrorOut,
) -> strata_status {
    make("model", model, error, || Ok(Box::new(strata_model(given("engine", engine)?.0.info().clone()))))
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_model_describe(
    model: Option<&strata_model>,
    info: Option<&mut MaybeUninit<*mut strata_model_info>>,
    error: ErrorOut,
) -> strata_status {
    make("info", info, error, || {
        let model = &given("model", model)?.0;
        let can = model.capabilities();
        Ok(Arena::release_one(|arena| strata_model_info {
            name: arena.text(&model.name),
            architecture: arena.text(&model.architecture),
            context: model.context,
            chat_template: arena.optional_text(model.chat_template.as_deref()),
            chat: can.chat,
            tools: can.tools,
            thinking: can.thinking,
            thinking_switch: can.thinking_switch,
            images: can.images,
            embedding_dimensions: model.embedding_dimensions.unwrap_or(0),
            temperature: model.temperature,
            top_k: model.top_k,
            top_p: model.top_p,
            min_p: model.min_p,
        }))
    })
}

/// Lists the keys of the model's file, sorted by name.
#[unsafe(no_mangle)]
pub extern "C" fn strata_model_keys(
    model: Option<&strata_model>,
    keys: Option<&mut MaybeUninit<*mut *const strata_key>>,
    error: ErrorOut,
) -> strata_status {
    make("keys", keys, error, || {
        let keys = Vec::from_iter(&given("model", model)?.0.keys);
        Ok(Arena::release_list(&keys, |(name, value), arena| strata_key {
            name: arena.text(name),
            value: arena.text(&value.as_str().map_or_else(|| value.to_string(), str::to_owned)),
        }))
    })
}

/// As strata_engine_tokenize.
#[unsafe(no_mangle)]
pub extern "C" fn strata_model_tokenize(
    model: Option<&strata_model>,
    text: Text,
    special: bool,
    tokens: Option<&mut MaybeUninit<*mut u32>>,
    count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    make("tokens", tokens, error, || tokenize(given("model", model)?.0.tokenizer(), text, special, count))
}

/// As strata_engine_detokenize.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_model_detokenize(
    model: Option<&strata_model>,
    tokens: *const u32,
    count: usize,
    special: bool,
    text: Option<&mut MaybeUninit<*mut c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    // SAFETY: the header's contract.
    let tokens = unsafe { token_list(tokens, count) };
    make("text", text, error, || detokenize(given("model", model)?.0.tokenizer(), tokens?, special, length))
}

/// As strata_engine_render: the prompt that the model would read for a request, such as to count its tokens.
#[unsafe(no_mangle)]
pub extern "C" fn strata_model_render(
    model: Option<&strata_model>,
    request: Option<&strata_request>,
    prompt: Option<&mut MaybeUninit<*mut strata_prompt>>,
    error: ErrorOut,
) -> strata_status {
    make("prompt", prompt, error, || {
        given("model", model)?.0.render(&given("request", request)?.finished()?).map(release_prompt)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn strata_model_free(model: Option<Box<strata_model>>) {
    quietly(|| drop(model));
}
