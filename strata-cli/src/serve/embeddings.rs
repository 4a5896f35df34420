//! `/v1/embeddings`.

use axum::response::Response;

use super::failure::{Failure, reply};
use super::prepare::Call;

pub async fn embed(call: Call) -> Result<Response, Failure> {
    let entry = call.entry.clone();
    let ((body, tokens), _held) = call.wait_for(|submission, json| submission.embed(json)).await?;
    entry.count_inputs(tokens);
    Ok(reply(body))
}
