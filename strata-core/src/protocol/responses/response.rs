//! From events to a response, whole or as a stream of its items, and into the store.

use serde_json::{Value, json};

use super::items::{Items, item_id};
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
    /// The events that wait to be sent, and how many were.
    events: Vec<Value>,
    sent: usize,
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
            events: Vec::new(),
            sent: 0,
            store: store.clone(),
            scope: engine.scope(),
            input,
            _reservation: reservation,
        })
    }

    fn add(&mut self, event: &Event) {
        let more = match (event, self.item.as_ref().map(|item| &item.kind)) {
            (Event::Text(more), Some(Kind::Message))
            | (Event::Reasoning(more), Some(Kind::Reasoning { .. }))
            | (Event::ToolArguments(more), _) => more,
            (Event::Text(text), _) => {
                self.open(Kind::Message);
                text
            }
            (Event::Reasoning(text), _) => {
                self.open(Kind::Reasoning { is_summary: self.shows_summary, is_packed: self.packs_reasoning });
                text
            }
            (Event::ToolCall(call) | Event::ToolCallStart(call), _) => {
                self.open(Kind::Call { call_id: call.id.clone(), target: self.tools.target(&call.name) });
                &call.arguments
            }
            (Event::Done(done), _) => return self.end(done),
            (Event::Progress { .. } | Event::Token(_), _) => return,
        };
        let Some(item) = &mut self.item else { return };
        let delta = item.push(more);
        let event = (!delta.is_empty()).then(|| item.text_event(Some(&delta)));
        self.tell_of_item([event]);
    }

    fn open(&mut self, kind: Kind) {
        self.close(Status::Completed);
        let index = self.output().len();
        let item = Item::new(item_id(kind.id_prefix(), &self.id, index), kind);
        let added = json!({"type": "response.output_item.added", "item": item.to_wire(Status::InProgress)});
        self.tell_of_item([Some(added), item.part_event("added")]);
        self.item = Some(item);
    }

    /// `status` is that of text, as a call shows by itself whether it is whole.
    fn close(&mut self, status: Status) {
        let Some(mut item) = self.item.take() else { return };
        let rest = item.finish();
        let wire = to_value(item.to_wire(match item.kind {
            Kind::Call { .. } if item.is_whole_call() => Status::Completed,
            Kind::Call { .. } => Status::Incomplete,
            _ => status,
        }));
        self.tell_of_item([
            (!rest.is_empty()).then(|| item.text_event(Some(&rest))),
            Some(item.text_event(None)),
            item.part_event("done"),
            Some(json!({"type": "response.output_item.done", "item": wire})),
        ]);
        self.output().push(wire);
    }

    fn end(&mut self, Done { reason, usage, warnings, .. }: &Done) {
        let is_complete = matches!(reason, FinishReason::Stop | FinishReason::ToolCalls);
        let status = if is_complete { Status::Completed } else { Status::Incomplete };
        self.close(status);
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
    }

    fn output(&mut self) -> &mut Vec<Value> {
        self.object["output"].as_array_mut().expect("it was made as a list")
    }

    fn tell_of_item(&mut self, events: impl IntoIterator<Item = Option<Value>>) {
        let index = self.output().len();
        for mut event in events.into_iter().flatten() {
            event["output_index"] = index.into();
            self.events.push(event);
        }
    }

    fn tell_of_response(&mut self, stage: &str) {
        self.events.push(json!({"type": format!("response.{stage}"), "response": self.object}));
    }

    fn start_stream(&mut self) {
        if self.sent == 0 {
            self.tell_of_response("created");
            self.tell_of_response("in_progress");
        }
    }

    fn send(&mut self, out: &mut Output) {
        for mut event in self.events.drain(..) {
            event["sequence_number"] = self.sent.into();
            self.sent += 1;
            out.push_event(&event);
        }
    }
}

impl Format for Response {
    fn whole(&mut self, event: &Event, out: &mut Output) {
        self.add(event);
        self.events.clear();
        if matches!(event, Event::Done(_)) {
            out.push(self.object.to_string());
        }
    }

    fn stream(&mut self, event: &Event, out: &mut Output) {
        self.start_stream();
        self.add(event);
        if matches!(event, Event::Done(_)) {
            self.tell_of_response(if self.object["incomplete_details"].is_null() { "completed" } else { "incomplete" });
        }
        self.send(out);
    }

    /// OpenAI's SDKs raise the first of these two events, and Codex reads the second.
    fn stream_error(&mut self, error: &ApiError, out: &mut Output) {
        self.start_stream();
        let body = error.body(Api::Responses)["error"].take();
        let code = error.code().unwrap_or("server_error");
        self.events.push(
            json!({"type": "error", "code": code, "message": body["message"], "param": body["param"], "error": body}),
        );
        self.object["status"] = to_value(Status::Failed);
        self.object["error"] = json!({"code": code, "message": body["message"]});
        self.tell_of_response("failed");
        self.send(out);
    }
}
