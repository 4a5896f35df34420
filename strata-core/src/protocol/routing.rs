//! For a server of several models.

use serde::Deserialize;

use crate::Result;
use crate::error::error;
use crate::input::{decode_lossy, parse_json_as};

#[derive(Deserialize)]
#[serde(expecting = "a JSON object")]
struct Addressed {
    model: Option<String>,
}

/// The `model` that a request's text names. It keeps nothing else, so it needs no share of an engine's RAM.
pub fn requested_model(text: &[u8]) -> Result<Option<String>> {
    let request: Addressed = parse_json_as(&decode_lossy(text))
        .map_err(|cause| error!(InvalidInput, "the request is not valid JSON with a string as its model: {cause}"))?;
    Ok(request.model.filter(|name| !name.is_empty()))
}
