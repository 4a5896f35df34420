//! The routes that describe the server: its models, its health and its totals.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use strata_core::{Capabilities, Engine, ModelInfo};

use super::Server;
use super::failure::{Failure, reply};
use super::models::Model;

/// With the fields of both APIs. A model's date is unknown, for which both use the epoch.
fn describe(model: &Model) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "type": "model",
        "display_name": model.name,
        "created_at": "1970-01-01T00:00:00Z",
        "context_length": model.context(),
        "loaded": model.is_loaded(),
        "capabilities": model.capabilities,
        "defaults": model.defaults,
    })
}

pub fn capabilities(info: &ModelInfo) -> Value {
    let Capabilities { chat, tools, thinking, thinking_switch, images, .. } = info.capabilities();
    json!({"chat": chat, "tools": tools, "thinking": thinking, "thinking_switch": thinking_switch, "images": images})
}

pub fn defaults(info: &ModelInfo) -> Value {
    // 0.7 would be 0.699999988 once it is widened.
    let decimal = |number: f32| number.to_string().parse::<f64>().ok();
    json!({
        "system_prompt": info.system_prompt,
        "thinking": info.thinking,
        "temperature": decimal(info.temperature),
        "top_k": info.top_k,
        "top_p": decimal(info.top_p),
        "min_p": decimal(info.min_p),
        "repetition_penalty": decimal(info.repetition_penalty),
        "presence_penalty": decimal(info.presence_penalty),
        "frequency_penalty": decimal(info.frequency_penalty),
    })
}

pub async fn models(State(server): State<Arc<Server>>) -> Response {
    let list = &server.models.list;
    let [first, last] = [list.first(), list.last()].map(|model| model.map(|model| &model.name));
    let data = Value::from_iter(list.iter().map(describe));
    reply(json!({"object": "list", "data": data, "has_more": false, "first_id": first, "last_id": last}))
}

pub async fn model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response, Failure> {
    Ok(reply(describe(&server.models.list[server.models.find(Some(&name))?])))
}

pub async fn health(State(server): State<Arc<Server>>) -> Result<Response, Failure> {
    let health = server.models.list.iter().filter_map(|model| model.inspect(Engine::health)).collect::<Result<(), _>>();
    health.map_err(|cause| Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause.to_string()))?;
    Ok(reply(json!({"status": "ok"})))
}

/// In Prometheus's text format. Several models are told apart by a label.
pub async fn metrics(State(server): State<Arc<Server>>) -> Response {
    let models = &server.models;
    let measured = Vec::from_iter(models.list.iter().map(measure));
    let mut text = String::new();
    for (row, (name, help, _)) in measured[0].iter().enumerate() {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP strata_{name} {help}\n# TYPE strata_{name} {kind}\n");
        for (model, metrics) in models.list.iter().zip(&measured) {
            let label = if models.has_several() { format!("{{model={}}}", json!(model.name)) } else { String::new() };
            text += &format!("strata_{name}{label} {}\n", metrics[row].2);
        }
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text).into_response()
}

/// Each metric's name, help and value. They count from the model's last load.
fn measure(model: &Model) -> Vec<(&'static str, &'static str, f64)> {
    let totals = model.inspect(Engine::statistics).unwrap_or_default();
    let slots = model.inspect(|engine| engine.plan().parallel).unwrap_or(0);
    vec![
        ("model_loaded", "Whether the model is loaded.", f64::from(model.is_loaded())),
        ("slots", "Requests that can be answered at once.", slots as f64),
        ("requests_active", "Requests that have a slot.", totals.active as f64),
        ("requests_queued", "Requests that wait for a slot.", totals.queued as f64),
        ("request_memory_bytes", "RAM that requests have reserved.", totals.request_bytes as f64),
        ("answers_total", "Answers that have ended, the cancelled ones included.", totals.answers as f64),
        ("failures_total", "Accepted requests that ended in an error.", totals.failures as f64),
        ("prompt_tokens_total", "Tokens in prompts.", totals.prompt_tokens as f64),
        ("cached_tokens_total", "Prompt tokens that came from the prefix cache.", totals.cached_tokens as f64),
        ("completion_tokens_total", "Tokens in answers.", totals.completion_tokens as f64),
        ("drafts_offered_total", "Drafts that joined a window.", totals.drafts_offered as f64),
        ("drafts_accepted_total", "Drafts that were right.", totals.drafts_accepted as f64),
        ("prompt_seconds_total", "Time spent on prompts.", totals.prompt_time.as_secs_f64()),
        ("decode_seconds_total", "Time spent on windows and drafts.", totals.decode_time.as_secs_f64()),
        ("experts_from_vram_total", "Uses of an expert in VRAM while decoding.", totals.experts_from_vram as f64),
        ("experts_from_link_total", "Uses of an expert over PCIe while decoding.", totals.experts_from_link as f64),
        ("experts_from_cpu_total", "Uses of an expert on the CPU while decoding.", totals.experts_from_cpu as f64),
        ("expert_swaps_total", "Experts swapped into VRAM while decoding.", totals.expert_swaps as f64),
    ]
}
