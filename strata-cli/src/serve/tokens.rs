//! The routes that read a request and give no answer: its tokens, their count, and its prompt.

use axum::response::Response;
use serde_json::{Value, json};
use strata_core::protocol::{Api, Submission};

use super::failure::{Failure, reply};
use super::prepare::Call;

pub async fn tokenize(call: Call) -> Result<Response, Failure> {
    inspect(call, Submission::tokenize).await
}

pub async fn detokenize(call: Call) -> Result<Response, Failure> {
    inspect(call, Submission::detokenize).await
}

pub async fn apply_template(call: Call, api: Api) -> Result<Response, Failure> {
    inspect(call, move |submission, json| submission.apply_template(api, json)).await
}

pub async fn count(call: Call, api: Api) -> Result<Response, Failure> {
    let count = move |submission: &mut Submission, json| {
        let request = submission.read(api, json)?;
        let mut body = json!({"input_tokens": submission.render(&request)?.tokens.len()});
        if api == Api::Responses {
            body["object"] = "response.input_tokens".into();
        }
        Ok(body.to_string())
    };
    inspect(call, count).await
}

async fn inspect(
    call: Call,
    work: impl FnOnce(&mut Submission, Value) -> strata_core::Result<String> + Send + 'static,
) -> Result<Response, Failure> {
    call.prepare(work).await.map(|(body, _held)| reply(body))
}
