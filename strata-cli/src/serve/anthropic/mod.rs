//! `/v1/messages`: Anthropic's API, as a translation to and from the engine's chats.

mod request;
mod response;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::json;

use self::response::Message;
use super::Server;
use super::answer::{respond, with_json};
use super::failure::{Failure, reply};

pub async fn message(State(server): State<Arc<Server>>, body: Body) -> Result<Response, Failure> {
    respond(&server, body, |engine, json| Ok((request::translate(json)?, Message::new(engine.plan())))).await
}

pub async fn count_tokens(State(server): State<Arc<Server>>, body: Body) -> Result<Response, Failure> {
    let prompt = with_json(&server, body, |engine, json| Ok(engine.render(&request::translate(json)?)?)).await?;
    Ok(reply(&json!({"input_tokens": prompt.tokens.len()})))
}
