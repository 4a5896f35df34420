//! An engine at the level of tokens.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use strata_core::{Prompt, Result, ScoreOptions, Tokenizer};

use crate::arguments::{Text, given, invalid, offer, token_list};
use crate::engine::strata_engine;
use crate::error::{ErrorOut, make, strata_status};
use crate::request::strata_request;
use crate::results::{Arena, release_text};

/// A request as the model reads it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_prompt {
    /// For people: tokenizing it again would turn control strings within messages into control tokens.
    text: *const c_char,
    token_count: usize,
    tokens: *const u32,
}

/// What the model thought of some tokens.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_scores {
    count: usize,
    /// For each scored token, its log-probability and the token that was likeliest in its place.
    logprobs: *const f32,
    likeliest: *const u32,
    perplexity: f64,
}

pub fn tokenize(
    tokenizer: &Tokenizer,
    text: Text,
    special: bool,
    count: Option<&mut MaybeUninit<usize>>,
) -> Result<*mut u32> {
    let count = given("count", count)?;
    let tokens = tokenizer.encode(text.required("text")?, special);
    count.write(tokens.len());
    Ok(Arena::default().release(&tokens))
}

pub fn detokenize(
    tokenizer: &Tokenizer,
    tokens: &[u32],
    special: bool,
    length: Option<&mut MaybeUninit<usize>>,
) -> Result<*mut c_char> {
    let text = tokenizer.decode(tokens, special)?;
    offer(length, text.len());
    Ok(release_text(&text))
}

pub fn release_prompt(prompt: Prompt) -> *mut strata_prompt {
    Arena::release_one(|arena| strata_prompt {
        text: arena.text(&prompt.text),
        token_count: prompt.tokens.len(),
        tokens: arena.list(prompt.tokens),
    })
}

/// The tokens of a text, with no BOS. Strings such as <|im_end|> become control tokens only with `special`.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_tokenize(
    engine: Option<&strata_engine>,
    text: Text,
    special: bool,
    tokens: Option<&mut MaybeUninit<*mut u32>>,
    count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    make("tokens", tokens, error, || tokenize(given("engine", engine)?.0.tokenizer(), text, special, count))
}

/// The text of some tokens, with U+FFFD for a cut character. Control tokens are spelled out only with `special`.
/// `length` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_engine_detokenize(
    engine: Option<&strata_engine>,
    tokens: *const u32,
    count: usize,
    special: bool,
    text: Option<&mut MaybeUninit<*mut c_char>>,
    length: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    // SAFETY: the header's contract.
    let tokens = unsafe { token_list(tokens, count) };
    make("text", text, error, || detokenize(given("engine", engine)?.0.tokenizer(), tokens?, special, length))
}

/// One token's own bytes, which may begin or end inside a character and have no NUL after them.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_token_bytes(
    engine: Option<&strata_engine>,
    token: u32,
    bytes: Option<&mut MaybeUninit<*const u8>>,
    count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    make("bytes", bytes, error, || {
        let engine = &given("engine", engine)?.0;
        let count = given("count", count)?;
        let vocabulary = engine.plan().vocabulary;
        if token as usize >= vocabulary {
            return Err(invalid(format_args!("token {token} is not in the vocabulary of {vocabulary}")));
        }
        let bytes = engine.tokenizer().bytes(token);
        count.write(bytes.len());
        Ok(bytes.as_ptr())
    })
}

/// The tokens with which the model ends a reply.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_end_tokens(
    engine: Option<&strata_engine>,
    tokens: Option<&mut MaybeUninit<*const u32>>,
    count: Option<&mut MaybeUninit<usize>>,
    error: ErrorOut,
) -> strata_status {
    make("tokens", tokens, error, || {
        let ends = given("engine", engine)?.0.tokenizer().end_tokens();
        given("count", count)?.write(ends.len());
        Ok(ends.as_ptr())
    })
}

/// The prompt that the model would read for a request.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_render(
    engine: Option<&strata_engine>,
    request: Option<&strata_request>,
    prompt: Option<&mut MaybeUninit<*mut strata_prompt>>,
    error: ErrorOut,
) -> strata_status {
    make("prompt", prompt, error, || {
        given("engine", engine)?.0.render(&given("request", request)?.finished()?).map(release_prompt)
    })
}

/// Scores the tokens from index `first` on, each given all before it. `first` is from 1 to `count` - 1.
/// This waits its turn among the requests, and a cached prefix before `first` needs no prefill.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_engine_score(
    engine: Option<&strata_engine>,
    tokens: *const u32,
    count: usize,
    first: usize,
    scores: Option<&mut MaybeUninit<*mut strata_scores>>,
    error: ErrorOut,
) -> strata_status {
    make("scores", scores, error, || {
        let engine = given("engine", engine)?;
        // SAFETY: the header's contract.
        let tokens = unsafe { token_list(tokens, count) }?;
        if !(1..count).contains(&first) {
            return Err(invalid(format_args!(
                "the argument `first` is {first}, but must be above 0 and below {count}"
            )));
        }
        let mut options = ScoreOptions::default();
        options.first = first - 1;
        let scores = engine.0.score_with(tokens, options)?;
        Ok(Arena::release_one(|arena| strata_scores {
            count: scores.logprobs.len(),
            perplexity: scores.perplexity(),
            logprobs: arena.list(scores.logprobs),
            likeliest: arena.list(scores.top),
        }))
    })
}

/// The logits after the last token, one for each token of the vocabulary. Only the tokens beyond those of an earlier
/// call are read, so a host can run its own sampler on this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_engine_logits(
    engine: Option<&strata_engine>,
    tokens: *const u32,
    count: usize,
    logits: Option<&mut MaybeUninit<*mut f32>>,
    error: ErrorOut,
) -> strata_status {
    make("logits", logits, error, || {
        // SAFETY: the header's contract.
        Ok(Arena::default().release(&given("engine", engine)?.0.logits(unsafe { token_list(tokens, count) }?)?))
    })
}
