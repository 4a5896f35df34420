//! OpenAI's `/v1/embeddings`.

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Submission;
use super::json::read;
use crate::error::{ensure, error};
use crate::{EmbedOptions, Input, Result};

#[derive(Deserialize)]
struct WireRequest {
    input: Value,
    dimensions: Option<i128>,
    encoding_format: Option<Encoding>,
    /// vLLM's.
    normalize: Option<bool>,
    truncate_prompt_tokens: Option<Value>,
    add_special_tokens: Option<bool>,
    /// llama.cpp's: -1 for none, and else the p of a p-norm.
    embd_normalize: Option<i128>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Encoding {
    Float,
    Base64,
}

#[derive(Serialize)]
struct WireResponse<'a> {
    object: &'a str,
    data: Vec<Item>,
    model: &'a str,
    usage: Value,
}

#[derive(Serialize)]
struct Item {
    object: &'static str,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    /// Of little-endian floats.
    Base64(String),
}

impl Submission {
    /// Waits for the embeddings that a request asks for. It gives the response as JSON, and the inputs' tokens.
    pub fn embed(&mut self, json: Value) -> Result<(String, usize)> {
        let wire: WireRequest = read("", &json)?;
        drop(json);
        let cuts = wire.truncate_prompt_tokens.is_some();
        ensure!(!cuts, InvalidInput, "truncate_prompt_tokens is not supported; an input is never cut");
        let omits_special = wire.add_special_tokens == Some(false);
        ensure!(!omits_special, InvalidInput, "add_special_tokens is not supported; send token ids as the input");
        let norm = wire.embd_normalize.unwrap_or(2);
        ensure!([-1, 2].contains(&norm), InvalidInput, "embd_normalize must be 2, or -1 for no normalisation");
        let dimensions = wire.dimensions.map(usize::try_from).transpose();
        let options = EmbedOptions {
            dimensions: dimensions.map_err(|_| error!(InvalidInput, "dimensions is out of range"))?,
            normalize: wire.normalize.unwrap_or(norm == 2),
        };
        let embeddings =
            self.engine.embed_until(&inputs(wire.input)?, options, &mut self.reservation, &self.cancellation)?;

        let item = |(index, vector): (usize, Vec<f32>)| {
            let embedding = match wire.encoding_format {
                Some(Encoding::Base64) => Vector::Base64(STANDARD.encode(bytemuck::cast_slice::<_, u8>(&vector))),
                Some(Encoding::Float) | None => Vector::Floats(vector),
            };
            Item { object: "embedding", index, embedding }
        };
        let tokens = embeddings.prompt_tokens;
        let response = WireResponse {
            object: "list",
            data: embeddings.vectors.into_iter().enumerate().map(item).collect(),
            model: &self.engine.plan().model,
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        };
        Ok((serde_json::to_string(&response).expect("its keys are strings"), tokens))
    }
}

/// A text, a list of token ids, or a list of either.
fn inputs(input: Value) -> Result<Vec<Input>> {
    let one = |place: String, input: Value| match input {
        Value::String(text) => Ok(Input::Text(text)),
        Value::Array(_) => read(place, &input).map(Input::Tokens),
        _ => Err(error!(InvalidInput, "{place} must be a string or a list of token ids")),
    };
    match input {
        Value::Array(items) if !items.first().is_some_and(Value::is_number) => {
            items.into_iter().enumerate().map(|(index, item)| one(format!("input[{index}]"), item)).collect()
        }
        input => Ok(vec![one("input".into(), input)?]),
    }
}
