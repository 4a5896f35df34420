//! From events to a response, whole or as a stream of its items, and into the store.

use serde_json::{Value, json};

use super::items::Items;
use super::output::{Item, Kind, Status};
use super::store::{ResponseStore, Stored};
use super::tools::Tools;
use crate::engine::{Reservation, demand};
use crate::prefill::Scope;
use crate::protocol::encoder::{Format, Output};
use crate::protocol::fields::{new_id, now, to_value};
use crate::protocol::json::read;
use crate::protocol::{Api, ApiError};
use crate::{Done, Engine, Event, FinishReason, Result};

pub struct Response {
    /// The response so far. It repeats the request's options.
    object: Value,
    id: String,
    tools: Tools,
    /// The item that is being written.
    item: Option<Item>,
    shows_summary: bool,
    packs_reasoning: bool,
    events_sent: usize,
    store: ResponseStore,
    scope: Scope,
    /// The items that it answers as JSON text, if it is to be stored.
    input: Option<String>,
    _reservation: Reservation,
}

impl Response {
    pub fn new(engine: &Engine, store: &ResponseStore, mut request: Value, items: Items, tools: Tools) -> Result<Self> {
        let is_stored = read::<Option<bool>>("store", &request["store"])? != Some(false);
        let input = is_stored.then(|| Value::Array(items.all).to_string());
        let shows_summary = request["reasoning"]["summary"].as_str().is_some_and(|detail| detail != "none");
        let packs_reasoning =
            request["include"].as_array().into_iter().flatten().any(|name| name == "reasoning.encrypted_content");
        let id = format!("resp_{}", new_id());
        let mut object = json!({
            "id": id,
            "object": "response",
            "created_at": now(),
            "status": Status::InProgress,
            "error": null,
            "incomplete_details": null,
            "model": engine.plan().model,
            "output": [],
            "usage": null,
            "store": is_stored,
        });
        let defaults = json!({
            "instructions": null,
            "max_output_tokens": null,
            "metadata": {},
            "parallel_tool_calls": true,
            "previous_response_id": null,
            "reasoning": null,
            "temperature": null,
            "text": {"format": {"type": "text"}},
            "tool_choice": "auto",
            "tools": [],
            "top_p": null,
            "truncation": "disabled",
        });
        for (name, default) in defaults.as_object().into_iter().flatten() {
            object[name] = Some(request[name].take()).filter(|value| !value.is_null()).unwrap_or(default.clone());
        }
        let mut reservation = engine.reservation();
        reservation.grow_to(demand::translating(&object) + input.as_ref().map_or(0, String::capacity))?;
        Ok(Self {
            object,
            id,
            tools,
            item: None,
            shows_summary,
            packs_reasoning,
            events_sent: 0,
            store: store.clone(),
            scope: engine.scope(),
            input,
            _reservation: reservation,
        })
    }

    fn open(&mut self, kind: Kind, out: &mut Output) {
        self.close(Status::Completed, out);
        let index = self.output().len();
        let item = Item::new(kind, &self.id, index);
        let added = json!({"type": "response.output_item.added", "item": item.to_json(Status::InProgress)});
        self.tell_of_item([Some(added), item.part_event("added")], out);
        self.item = Some(item);
    }

    fn close(&mut self, status: Status, out: &mut Output) {
        let Some(mut item) = self.item.take() else { return };
        let rest = item.finish();
        let json = item.to_json(status);
        let delta = (!rest.is_empty()).then(|| item.text_event(Some(&rest)));
        let done = json!({"type": "response.output_item.done", "item": json});
        self.tell_of_item([delta, Some(item.text_event(None)), item.part_event("done"), Some(done)], out);
        self.output().push(json);
    }

    fn end(&mut self, Done { reason, usage, warnings, .. }: &Done, out: &mut Output) {
        let is_complete = matches!(reason, FinishReason::Stop | FinishReason::ToolCalls);
        let status = if is_complete { Status::Completed } else { Status::Incomplete };
        self.close(status, out);
        let object = &mut self.object;
        object["status"] = to_value(status);
        match is_complete {
            true => object["completed_at"] = now().into(),
            false => object["incomplete_details"] = json!({"reason": "max_output_tokens"}),
        }
        object["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        let warnings = [&self.tools.warnings[..], warnings].concat();
        if !warnings.is_empty() {
            object["warnings"] = warnings.into();
        }
        if let Some(input) = self.input.take() {
            let output = object["output"].to_string().into();
            let response = object.to_string().into();
            let stored = Stored { scope: self.scope, id: self.id.clone(), input: input.into(), output, response };
            object["store"] = self.store.insert(stored).into();
        }
        match out.is_streamed {
            true => self.tell_of_response(if is_complete { "completed" } else { "incomplete" }, out),
            false => out.push(object.to_string()),
        }
    }

    fn output(&mut self) -> &mut Vec<Value> {
        self.object["output"].as_array_mut().expect("it was made as a list")
    }

    fn tell_of_item(&mut self, events: impl IntoIterator<Item = Option<Value>>, out: &mut Output) {
        for mut event in events.into_iter().flatten() {
            event["output_index"] = self.output().len().into();
            self.send(event, out);
        }
    }

    fn tell_of_response(&mut self, stage: &str, out: &mut Output) {
        self.send(json!({"type": format!("response.{stage}"), "response": self.object}), out);
    }

    fn start_stream(&mut self, out: &mut Output) {
        if out.is_streamed && self.events_sent == 0 {
            self.tell_of_response("created", out);
            self.tell_of_response("in_progress", out);
        }
    }

    fn send(&mut self, mut event: Value, out: &mut Output) {
        event["sequence_number"] = self.events_sent.into();
        self.events_sent += 1;
        out.push_event(event);
    }
}

impl Format for Response {
    fn push(&mut self, event: &Event, out: &mut Output) {
        self.start_stream(out);
        let more = match (event, self.item.as_ref().map(|item| &item.kind)) {
            (Event::Text(more), Some(Kind::Message))
            | (Event::Reasoning(more), Some(Kind::Reasoning { .. }))
            | (Event::ToolArguments(more), _) => more,
            (Event::Text(text), _) => {
                self.open(Kind::Message, out);
                text
            }
            (Event::Reasoning(text), _) => {
                self.open(Kind::Reasoning { is_summary: self.shows_summary, is_packed: self.packs_reasoning }, out);
                text
            }
            (Event::ToolCall(call) | Event::ToolCallStart(call), _) => {
                self.open(Kind::Call { call_id: call.id.clone(), target: self.tools.target(&call.name) }, out);
                &call.arguments
            }
            (Event::Done(done), _) => return self.end(done, out),
            (Event::Progress { .. } | Event::Token(_), _) => return,
        };
        let Some(item) = &mut self.item else { return };
        let delta = item.push(more);
        let event = (out.is_streamed && !delta.is_empty()).then(|| item.text_event(Some(&delta)));
        self.tell_of_item([event], out);
    }

    /// OpenAI's SDKs raise the first of these two events, and Codex reads the second.
    fn push_error(&mut self, error: &ApiError, out: &mut Output) {
        self.start_stream(out);
        let body = error.body(Api::Responses)["error"].take();
        let code = error.code().unwrap_or("server_error");
        let message = &body["message"];
        self.send(
            json!({"type": "error", "code": code, "message": message, "param": body["param"], "error": body}),
            out,
        );
        self.object["status"] = to_value(Status::Failed);
        self.object["error"] = json!({"code": code, "message": message});
        self.tell_of_response("failed", out);
    }
}
