//! `/v1/chat/completions` and `/v1/completions`, whose JSON the engine speaks itself.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use serde_json::{Value, json};
use strata_core::{Event, Request};

use super::Server;
use super::answer::{Encoder, flag, respond};
use super::failure::{Api, Failure};

pub async fn chat(State(server): State<Arc<Server>>, body: Body) -> Result<Response, Failure> {
    answer(&server, body, "messages").await
}

pub async fn completion(State(server): State<Arc<Server>>, body: Body) -> Result<Response, Failure> {
    answer(&server, body, "prompt").await
}

/// `input` is the field that the route requires.
async fn answer(server: &Server, body: Body, input: &'static str) -> Result<Response, Failure> {
    let translate = move |engine: &_, json: Value| {
        let usage_apart = flag("include_usage", &json["stream_options"]["include_usage"])?;
        let has_input = !json[input].is_null();
        let request = Request::from_value(json)?;
        if !has_input {
            return Err(Failure::invalid(format!("this route needs the field {input}")));
        }
        let response = strata_core::Response::new(engine, &request);
        Ok((request, Completion { response, usage_apart }))
    };
    respond(server, body, translate).await
}

struct Completion {
    response: strata_core::Response,
    /// Whether the usage comes in a chunk of its own, without choices.
    usage_apart: bool,
}

impl Encoder for Completion {
    const KEEP_ALIVE: &str = ": keep-alive\n\n";

    fn whole(&mut self, event: &Event) -> Option<Value> {
        self.response.collect(event)
    }

    fn stream(&mut self, event: &Event, out: &mut String) {
        let Some(mut chunk) = self.response.chunk(event) else { return };
        let is_last = matches!(event, Event::Done(_));
        if is_last && self.usage_apart {
            let usage = chunk["usage"].take();
            frame(&chunk, out);
            (chunk["choices"], chunk["usage"]) = (json!([]), usage);
        }
        frame(&chunk, out);
        if is_last {
            out.push_str("data: [DONE]\n\n");
        }
    }

    fn stream_failure(failure: &Failure, out: &mut String) {
        frame(&failure.body(Api::OpenAi), out);
    }
}

fn frame(data: &Value, out: &mut String) {
    out.extend(["data: ", &data.to_string(), "\n\n"]);
}
