//! Embeddings of texts.

use std::ffi::c_char;
use std::mem::MaybeUninit;

use strata_core::protocol::Submission;
use strata_core::{EmbedOptions, Input, Result};

use crate::arguments::{Text, given, text_list};
use crate::engine::strata_engine;
use crate::error::{ErrorOut, make, strata_status};
use crate::results::{Arena, release_text};

/// The embeddings of some texts.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct strata_embeddings {
    count: usize,
    dimensions: usize,
    /// `count` vectors of `dimensions` values, one after another.
    values: *const f32,
    /// The tokens of all texts.
    prompt_tokens: usize,
}

/// Embeds from 1 to 2,048 texts. Each vector keeps its first `dimensions` values, or all for 0, and with `normalize`
/// is then scaled to a length of 1. The texts take turns with other requests.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn strata_engine_embed(
    engine: Option<&strata_engine>,
    texts: *const *const c_char,
    count: usize,
    dimensions: usize,
    normalize: bool,
    embeddings: Option<&mut MaybeUninit<*mut strata_embeddings>>,
    error: ErrorOut,
) -> strata_status {
    make("embeddings", embeddings, error, || {
        let engine = &given("engine", engine)?.0;
        let input = |(index, text): (usize, &Text)| Ok(Input::Text(text.required(&format!("texts[{index}]"))?.into()));
        // SAFETY: the header's contract.
        let inputs = unsafe { text_list(texts, count) }?.iter().enumerate().map(input).collect::<Result<Vec<_>>>()?;
        let mut options = EmbedOptions::default();
        options.dimensions = Some(dimensions).filter(|&dimensions| dimensions > 0);
        options.normalize = normalize;
        let made = engine.embed(&inputs, options)?;
        Ok(Arena::release_one(|arena| strata_embeddings {
            count,
            dimensions: made.vectors[0].len(),
            values: arena.list(made.vectors.concat()),
            prompt_tokens: made.prompt_tokens,
        }))
    })
}

/// Answers a request for OpenAI's /v1/embeddings, whose input may also be token ids.
#[unsafe(no_mangle)]
pub extern "C" fn strata_engine_embed_json(
    engine: Option<&strata_engine>,
    json: Text,
    response: Option<&mut MaybeUninit<*mut c_char>>,
    error: ErrorOut,
) -> strata_status {
    make("response", response, error, || {
        let mut submission = Submission::new(&given("engine", engine)?.0);
        let json = submission.parse(json.required("json")?)?;
        submission.embed(json).map(|(response, _)| release_text(&response))
    })
}
